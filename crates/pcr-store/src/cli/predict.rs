//! `pcr-store predict` and `pcr-store explain`.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use handover_runtime::{egress::Egress, output::OutputArgs};
use indicatif::{ProgressBar, ProgressStyle};
use oci_spec::distribution::Reference;
use serde_json::json;

use super::machine::{self, MachineArgs};
use crate::{
    boot::{
        chain::Chain,
        event::{Digest, Pcr},
        eventlog,
        explain::{self, PcrComparison},
        layout::Layout,
        machine::Phase,
        prediction::Prediction,
        quirks::Overrides,
    },
    registry::{
        Limits,
        cache::LayerCache,
        client::{RegistryArgs, Repository},
        credentials::{self, Login},
        discover,
        source::{Loader, Source},
    },
};

const MAX_AUTH_FILE: usize = 1 << 20;

#[derive(Debug, clap::Args)]
pub struct PredictArgs {
    /// The image: a registry reference, oci:DIR[:TAG] or dir:ROOTFS.
    source: String,
    /// How the image boots.
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    chain: Chain,
    /// A file of registry logins. Credential helpers are not run [default: podman's, then docker's].
    #[arg(long, env = "REGISTRY_AUTH_FILE", value_name = "FILE")]
    authfile: Option<PathBuf>,
    /// Keep a small summary of each layer here, so that later runs do not download it again.
    #[arg(long, env = "HANDOVER_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    #[command(flatten)]
    registries: RegistryArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    machine: MachineArgs,
    #[command(flatten, next_help_heading = "Overrides")]
    overrides: Overrides,
}

#[derive(Debug, clap::Args)]
pub struct ExplainArgs {
    /// The machine's event log, such as /sys/kernel/security/tpm0/binary_bios_measurements.
    #[arg(long, value_name = "FILE")]
    event_log: PathBuf,
    #[command(flatten)]
    predict: PredictArgs,
}

pub async fn predict(args: &PredictArgs) -> Result<()> {
    let (layout, prediction) = args.predict().await?;
    let words: Vec<&str> = prediction.phases.iter().map(|phase| phase.word()).collect();
    let stage = if words.is_empty() { "the kernel's start".to_owned() } else { format!("after {}", words.join(", ")) };
    eprintln!("note: these are the values at this stage: {stage}");
    if layout.stages.iter().any(|stage| stage.contains(&Phase::OsSeparator)) && !words.contains(&"os-separator") {
        eprintln!("note: this image's systemd may go on to measure os-separator; see --phases");
    }
    if prediction.pcr(7).is_none() {
        eprintln!("note: PCR 7 is left out; it needs --efivars");
    }
    let document = json!({"pcrs": prediction.pcrs, "chain": layout.chain, "phases": words, "files": layout.files});
    Ok(args.output.print(&document, ["PCR", "EVENT", "SHA-256"], prediction.pcrs.iter().flat_map(rows))?)
}

fn rows(pcr: &Pcr) -> impl Iterator<Item = [String; 3]> {
    let row = |what: &str, digest: Digest| [pcr.id.to_string(), what.to_owned(), digest.to_string()];
    pcr.events.iter().map(move |event| row(&event.id, event.hash)).chain([row("= value", pcr.value)])
}

pub async fn explain(args: &ExplainArgs) -> Result<()> {
    let bytes = machine::read(&args.event_log, eventlog::MAX_LOG_BYTES)?;
    let log = eventlog::parse(&bytes).with_context(|| args.event_log.display().to_string())?;
    let (_, prediction) = args.predict.predict().await?;
    let comparisons = explain::compare(&prediction.pcrs, &log);
    let first = explain::earliest(&comparisons);
    let cells = |pcr: &PcrComparison| {
        let result =
            pcr.first_difference.as_ref().map_or("matches".to_owned(), |d| format!("differs at event {}", d.index + 1));
        [pcr.id.to_string(), result, pcr.predicted.to_string(), pcr.logged.to_string()]
    };
    let document = json!({"matches": first.is_none(), "firstDifference": first, "pcrs": comparisons});
    args.predict.output.print(&document, ["PCR", "RESULT", "PREDICTED", "LOGGED"], comparisons.iter().map(cells))?;
    if prediction.pcr(7).is_none() {
        eprintln!("note: PCR 7 was not compared; it needs --efivars");
    }
    match first {
        Some(difference) => bail!("{}", difference.message),
        None => Ok(()),
    }
}

impl PredictArgs {
    async fn predict(&self) -> Result<(Layout, Prediction)> {
        let machine = self.machine.machine()?;
        let source = self.source()?;
        let style = ProgressStyle::with_template("reading layers {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}")?;
        let progress = ProgressBar::new(0).with_style(style);
        let tree =
            Loader::new(LayerCache::new(self.cache_dir.clone())).load(&source, "", Limits::LARGEST, &progress).await;
        progress.finish_and_clear();
        let layout = discover::discover(&tree?, self.chain)?;
        let first = Prediction::all(&layout, None, &machine, &self.overrides)?.into_iter().next();
        Ok((layout, first.context("there is no stage to predict")?))
    }

    fn source(&self) -> Result<Source> {
        if let Some(root) = self.source.strip_prefix("dir:") {
            return Ok(Source::Directory(root.into()));
        }
        if let Some(layout) = self.source.strip_prefix("oci:") {
            return Ok(match layout.split_once(':').filter(|_| !Path::new(layout).is_dir()) {
                Some((directory, tag)) => Source::Oci(directory.into(), Some(tag.to_owned())),
                None => Source::Oci(layout.into(), None),
            });
        }
        let text = self.source.strip_prefix("docker://").unwrap_or(&self.source);
        let not_one = || format!("{text:?} is not a registry reference, oci:DIR or dir:ROOTFS");
        // A folder without its prefix would be looked for on Docker Hub.
        if Path::new(text).is_dir() {
            bail!(not_one());
        }
        let reference: Reference = text.parse().with_context(not_one)?;
        let logins = self.logins(&reference)?;
        Ok(Source::Registry(Box::new(Repository::new(reference, logins, &self.registries, &Egress::default())?)))
    }

    fn logins(&self, reference: &Reference) -> Result<Vec<Login>> {
        let under = |variable, path| env::var_os(variable).map(|directory| Path::new(&directory).join(path));
        let usual = [
            under("XDG_RUNTIME_DIR", "containers/auth.json"),
            under("DOCKER_CONFIG", "config.json").or_else(|| under("HOME", ".docker/config.json")),
        ];
        let files = match &self.authfile {
            Some(file) => vec![file.clone()],
            None => usual.into_iter().flatten().filter(|file| file.is_file()).collect(),
        };
        let mut logins = Vec::new();
        for file in files {
            let found = credentials::logins(
                &machine::read(&file, MAX_AUTH_FILE)?,
                reference.registry(),
                reference.repository(),
            );
            logins.extend(found.with_context(|| file.display().to_string())?);
        }
        Ok(logins)
    }
}
