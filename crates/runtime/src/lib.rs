//! What makes a program a controller. It knows no controller's types. Start with [`process`].

pub mod backoff;
pub mod bounded;
pub mod cache;
pub mod calls;
pub mod clock;
pub mod egress;
pub mod jwt;
pub mod metric;
pub mod output;
pub mod process;
pub mod text;
pub mod workload;

use std::sync::{Mutex, MutexGuard, PoisonError};

use jiff::{SignedDuration, Timestamp};

/// Two readings of the apiserver's clock differ by less than this.
pub const CLOCK_SLACK: SignedDuration = SignedDuration::from_secs(5);

/// The annotation by which a restored resource takes over what it inherited. Its value is the UID of its Namespace.
pub const CLAIM: &str = "handover.dev/claim";

/// Locks a mutex, poisoned or not: our critical sections leave plain data behind, and a second panic helps nobody.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A time as the apiserver would store it, so that it can be compared with the apiserver's own.
pub fn whole_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
