//! What `cargo xtask gen`, `bundle` and `lint` run.

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use handover_packaging::{bundle, generate, lint};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Write the generated files.
    Gen {
        /// Write nothing, and fail if one is stale.
        #[arg(long)]
        check: bool,
        /// Only those that come from this.
        #[arg(long)]
        only: Option<generate::Source>,
    },
    /// Write pcr-store's OLM bundle for your own images.
    Bundle {
        #[command(flatten)]
        images: bundle::Images,
        /// The folder to write.
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Check the workflows, and the dependencies' licences, bans and sources.
    Lint,
}

fn main() -> ExitCode {
    let task = Task::parse();
    handover_lab::harness::main(async {
        match task {
            Task::Gen { check, only } => generate::run(check, only).await,
            Task::Bundle { images, out } => generate::write(&out, bundle::files(&images).await?),
            Task::Lint => lint::run().await,
        }
    })
}
