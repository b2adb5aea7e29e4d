//! A thread for slow work.

use std::thread;

use handover_common::conditions::{Because, Finding};
use tokio::sync::oneshot;

use crate::api::IssuerReason;

/// As the main thread has. The limits on templates are set for it.
const STACK_SIZE: usize = 8 << 20;

/// Works on a user's files and templates away from the thread that serves the probes and the Lease.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Finding<IssuerReason>> + Send + 'static,
) -> Result<T, Finding<IssuerReason>> {
    let (sender, result) = oneshot::channel();
    let started = thread::Builder::new().stack_size(STACK_SIZE).spawn(move || _ = sender.send(work()));
    started.map_err(|error| IssuerReason::InternalError.because(format!("cannot start a thread: {error}")))?;
    result.await.map_err(|_| IssuerReason::InternalError.because("a thread ended without a result"))?
}
