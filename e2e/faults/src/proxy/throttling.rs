//! An apiserver that answers 429 to everything for a while, and the checks that the controller honours `Retry-After`
//! and loses no Event.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

/// How long it lasts, and the `Retry-After` of each answer.
pub const SPAN: Duration = Duration::from_secs(12);
/// Requests that were sent together arrive within this of each other, even on a busy machine.
const IN_FLIGHT: Duration = Duration::from_secs(4);

#[derive(Debug, Clone)]
pub struct Throttling {
    began: Instant,
    /// When each request was first throttled.
    asked: BTreeMap<String, Instant>,
    early: BTreeSet<String>,
    /// The names of the Events that were throttled, and have not come again.
    events: BTreeSet<String>,
}

impl Throttling {
    pub fn new(now: Instant) -> Self {
        Self { began: now, asked: BTreeMap::new(), early: BTreeSet::new(), events: BTreeSet::new() }
    }

    /// Whether this request is throttled. `event` is the name of the Event that it creates, if any.
    pub fn throttles(&mut self, request: String, event: Option<&str>, now: Instant) -> bool {
        if self.asked.get(&request).is_some_and(|first| (*first + IN_FLIGHT..*first + SPAN).contains(&now)) {
            self.early.insert(request.clone());
        }
        let is_throttled = now < self.began + SPAN;
        if is_throttled {
            self.asked.entry(request).or_insert(now);
            self.events.extend(event.map(str::to_owned));
        } else if let Some(event) = event {
            self.events.remove(event);
        }
        is_throttled
    }

    pub fn check(&self) -> Result<()> {
        ensure!(self.early.is_empty(), "these were repeated before their Retry-After: {:?}", self.early);
        ensure!(self.events.is_empty(), "these Events were throttled, and never published: {:?}", self.events);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_throttled_request_must_wait_and_a_throttled_event_must_come_again() {
        let now = Instant::now();
        let mut throttling = Throttling::new(now);
        assert!(throttling.throttles("POST /events".to_owned(), Some("a"), now));
        assert!(throttling.check().unwrap_err().to_string().contains("never published"));
        assert!(!throttling.throttles("POST /events".to_owned(), Some("a"), now + SPAN));
        throttling.check().unwrap();
        throttling.throttles("POST /events".to_owned(), None, now + IN_FLIGHT);
        assert!(throttling.check().unwrap_err().to_string().contains("before their Retry-After"));
    }
}
