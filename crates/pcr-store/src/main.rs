//! The `pcr-store` program.

use std::process::ExitCode;

use clap::Parser;
use handover_common::{output, process};
use mimalloc::MiMalloc;
use pcr_store::cli::Cli;

/// glibc 2.36 does not use the aligned block of a gzip decoder again, and so loses 47 KiB with each layer.
#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

fn main() -> ExitCode {
    process::install_tls_provider();
    let cli = Cli::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    output::exit(runtime.map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(cli.run());
        // A layer that nobody waits for any more may still be stuck on the network.
        runtime.shutdown_background();
        result
    }))
}
