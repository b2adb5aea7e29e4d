//! Logging to standard error, as text or JSON.

use std::{fmt::Debug, io::IsTerminal};

use anyhow::Context;
use tracing::{field::Field, level_filters::LevelFilter};
use tracing_subscriber::{
    Layer,
    field::MakeExt,
    filter::filter_fn,
    fmt::{
        self,
        format::{Writer, debug_fn},
    },
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use handover_common::one_line;

/// The crates whose messages are ours. Libraries are silent at every level: they quote request and reply bodies,
/// which may be Secrets, and the errors that they return are logged by us.
const OURS: [&str; 5] = ["handover_", "cert_rotation", "ac_finalizer", "kms_hsm", "pcr_store"];

/// The logging flags.
#[derive(Debug, Clone, clap::Args)]
pub struct LogArgs {
    /// How to write log lines.
    #[arg(long, env = "HANDOVER_LOG_FORMAT", value_enum, ignore_case = true, default_value = "text")]
    pub log_format: LogFormat,
    /// The lowest level to log: error, warn, info, debug or trace.
    #[arg(long, env = "HANDOVER_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    pub log_level: LevelFilter,
}

/// The values of `--log-format`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    /// For people.
    Text,
    /// One object a line.
    Json,
}

/// The library writes a newline in a value as it is, which would let outside text forge a line.
fn field(writer: &mut Writer<'_>, field: &Field, value: &dyn Debug) -> std::fmt::Result {
    let value = one_line(&format!("{value:?}"));
    match field.name() {
        "message" => write!(writer, "{value}"),
        name => write!(writer, "{name}={value}"),
    }
}

/// Starts logging.
pub fn init(args: &LogArgs) -> anyhow::Result<()> {
    let lines = fmt::layer().with_writer(std::io::stderr).with_target(false);
    let lines = match args.log_format {
        LogFormat::Text => {
            lines.with_ansi(std::io::stderr().is_terminal()).fmt_fields(debug_fn(field).delimited(" ")).boxed()
        }
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    let ours = filter_fn(|site| OURS.iter().any(|prefix| site.target().starts_with(prefix)));
    tracing_subscriber::registry()
        .with(lines)
        .with(args.log_level)
        .with(ours)
        .try_init()
        .context("cannot start logging")
}
