//! A 403 that lasts, and the checks that the controller backs off and reports the cause.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use super::call::{Call, CallClass};

pub const SPAN: Duration = Duration::from_secs(30);
/// The message of the errors that the proxy injects.
pub const MESSAGE: &str = "the fault proxy says so";
/// The most tries for one object in [`SPAN`]. The back-off for a failure would make 9, and the one for a refusal makes
/// 5.
const MOST_TRIES: usize = 8;
/// Several blocked resources may read one Secret or list, or create objects under one path.
const MOST_SHARED_TRIES: usize = 3 * MOST_TRIES;

#[derive(Debug, Clone)]
pub struct Refusal {
    call: Call,
    began: Instant,
    /// By path, so by object.
    tries: BTreeMap<String, usize>,
}

impl Refusal {
    pub fn of(call: &Call, now: Instant) -> Self {
        Self { call: call.clone(), began: now, tries: BTreeMap::new() }
    }

    /// Whether this call is refused.
    pub fn refuses(&mut self, call: &Call, path: &str, now: Instant) -> bool {
        let is_refused = *call == self.call && now < self.began + SPAN;
        *self.tries.entry(path.to_owned()).or_default() += usize::from(is_refused);
        is_refused
    }

    /// `reported` is every Event and status that the controllers wrote.
    pub fn check(&self, reported: &str) -> Result<()> {
        let Call { class, label } = &self.call;
        // Events of all objects share a path, and none is tried twice.
        if label == "post:events" {
            return Ok(());
        }
        let most =
            if *class == CallClass::Write && !label.starts_with("post:") { MOST_TRIES } else { MOST_SHARED_TRIES };
        let busy = self.tries.iter().find(|(_, tries)| **tries > most);
        ensure!(busy.is_none(), "{label} does not back off; in {SPAN:?} there were these tries: {busy:?}");
        // A refused status or report cannot itself carry the error.
        let is_report = label.ends_with("/status") || label.ends_with(":keyringreports");
        let is_reported = *class != CallClass::Write || is_report || reported.contains(MESSAGE);
        ensure!(is_reported, "{label} was refused for {SPAN:?}, and no Event or status says so");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_write_must_back_off_and_be_reported() {
        let (call, now) = (Call { class: CallClass::Write, label: "patch:secrets".to_owned() }, Instant::now());
        let mut refusal = Refusal::of(&call, now);
        (0..MOST_TRIES).for_each(|_| assert!(refusal.refuses(&call, "/a", now) && refusal.refuses(&call, "/b", now)));
        assert!(!refusal.refuses(&call, "/a", now + SPAN));
        refusal.check(MESSAGE).unwrap();
        assert!(refusal.check("all is well").unwrap_err().to_string().contains("no Event or status"));
        refusal.refuses(&call, "/a", now);
        assert!(refusal.check(MESSAGE).unwrap_err().to_string().contains("does not back off"));
    }
}
