//! The `ac-finalizer` program.

use std::process::ExitCode;

use ac_finalizer::cli::Cli;
use clap::Parser;
use handover_runtime::{output, process};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    process::install_tls_provider();
    output::exit(Cli::parse().execute().await)
}
