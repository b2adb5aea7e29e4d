//! The `cert-rotation` program.

use std::process::ExitCode;

use cert_rotation::cli::Command;
use clap::Parser;
use handover_runtime::{output, process};

// The work is waiting on the apiserver; more threads would only cost memory.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    process::install_tls_provider();
    output::exit(Command::parse().run().await)
}
