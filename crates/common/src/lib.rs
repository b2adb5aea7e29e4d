//! What the Handover controllers share. It knows none of their types.

pub mod cache;
pub mod conditions;
pub mod duration;
pub mod finalizer;
pub mod hash;
pub mod output;
pub mod process;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex, poisoned or not: our critical sections leave plain data behind, and a second panic helps nobody.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Cuts `text` to at most `limit` bytes, on a character boundary.
pub fn truncate(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}
