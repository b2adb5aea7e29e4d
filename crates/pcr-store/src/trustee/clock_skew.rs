//! How far a Trustee's clock is ahead of the apiserver's. Trustee judges the end of an admin token by its own.

use std::sync::atomic::{AtomicI64, Ordering};

use http::{HeaderMap, header::DATE};
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};

/// In whole minutes, by the `Date` of its last reply.
#[derive(Default)]
pub struct ClockSkew(AtomicI64);

impl ClockSkew {
    /// Any server can state a late date, and must not get a lasting token for that.
    pub const MOST_MINUTES: i64 = 15;

    pub fn observe(&self, reply: &HeaderMap, now: Timestamp) {
        if let Some(Ok(date)) = reply.get(DATE).map(|date| DateTimeParser::new().parse_timestamp(date)) {
            self.0.store(date.duration_since(now).as_mins(), Ordering::Relaxed);
        }
    }

    /// What to add to a token's life. It is never shortened, as the date may be that of a proxy.
    pub fn seconds(&self) -> i64 {
        self.0.load(Ordering::Relaxed).clamp(0, Self::MOST_MINUTES) * 60
    }

    pub fn is_excessive(&self) -> bool {
        self.0.load(Ordering::Relaxed) > Self::MOST_MINUTES
    }
}
