//! The `pcr-store` program.

use std::process::ExitCode;

use clap::Parser;
use handover_runtime::{output, process};
use mimalloc::MiMalloc;
use pcr_store::cli::Cli;

/// glibc 2.36 does not use the aligned block of a gzip decoder again, and so loses 47 KiB with each layer.
#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

/// More than the namespaces, images and layers in progress can take, each with a lookup of a name, so that none waits.
const MAX_THREADS: usize = 1024;

fn main() -> ExitCode {
    process::install_tls_provider();
    let cli = Cli::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(MAX_THREADS).enable_all().build();
    output::exit(runtime.map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(cli.run());
        // Other threads may still be at work, and a timer of theirs would panic once the runtime has shut down.
        std::mem::forget(runtime);
        result
    }))
}
