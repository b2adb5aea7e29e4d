//! The `kms-hsm` program.

use std::{alloc::System, process::ExitCode};

use handover_runtime::{output::exit, process::install_tls_provider};
use kms_hsm::cli::Command;
use zeroizing_alloc::ZeroAlloc;

/// Data keys pass through buffers of the SDK, of gRPC and of TLS that we cannot reach. This wipes each as it is freed.
#[global_allocator]
static ALLOCATOR: ZeroAlloc<System> = ZeroAlloc(System);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    install_tls_provider();
    exit(Command::from_env().run().await)
}
