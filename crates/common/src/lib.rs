//! What the Handover controllers share. It knows none of their types.

pub mod bounded;
pub mod cache;
pub mod calls;
pub mod clock;
pub mod conditions;
pub mod duration;
pub mod egress;
pub mod finalizer;
pub mod hash;
pub mod metadata;
pub mod output;
pub mod process;

use std::sync::{Mutex, MutexGuard, PoisonError};

use jiff::Timestamp;

/// The annotation by which a restored resource takes over what it inherited. Its value is the UID of its Namespace.
pub const CLAIM: &str = "handover.dev/claim";

/// Locks a mutex, poisoned or not: our critical sections leave plain data behind, and a second panic helps nobody.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Cuts `text` to at most `limit` bytes, on a character boundary.
pub fn truncate(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}

/// A time as the apiserver would store it, so that it can be compared with the apiserver's own.
pub fn whole_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
