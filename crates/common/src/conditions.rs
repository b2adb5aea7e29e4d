//! Status conditions, as `kubectl wait` and kstatus read them.

use jiff::Timestamp;
pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::{one_line, truncate};

/// The condition that every kind with a status has.
pub const READY: &str = "Ready";
/// Present only while work is under way.
pub const RECONCILING: &str = "Reconciling";
/// Present only while nothing can happen until someone edits the resource.
pub const STALLED: &str = "Stalled";

const MESSAGE_LIMIT: usize = 32_768;

/// Whether a condition holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    /// It holds.
    True,
    /// It does not.
    False,
    /// We cannot tell.
    Unknown,
}

impl Status {
    fn as_str(self) -> &'static str {
        match self {
            Self::True => "True",
            Self::False => "False",
            Self::Unknown => "Unknown",
        }
    }
}

impl From<bool> for Status {
    fn from(holds: bool) -> Self {
        if holds { Self::True } else { Self::False }
    }
}

/// A reason, which is one of a controller's own `enum`, and a message for people.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[error("{message}")]
pub struct Finding<R> {
    /// What code decides on, and what conditions, Events and metrics are labelled with.
    pub reason: R,
    /// It names the objects concerned. No code reads it back.
    pub message: String,
}

/// For a controller's `enum` of reasons.
pub trait Because: Sized {
    /// This reason, with its message.
    fn because(self, message: impl Into<String>) -> Finding<Self> {
        Finding { reason: self, message: message.into() }
    }
}

/// Edits the conditions of one object at one generation and time.
pub struct Conditions<'a> {
    list: &'a mut Vec<Condition>,
    generation: Option<i64>,
    now: Timestamp,
}

impl<'a> Conditions<'a> {
    /// Starts editing `list`.
    pub fn new(list: &'a mut Vec<Condition>, generation: Option<i64>, now: Timestamp) -> Self {
        // The apiserver keeps whole seconds; so do we, or a status would never equal its stored form.
        let now = Timestamp::from_second(now.as_second()).unwrap_or(now);
        Self { list, generation, now }
    }

    /// Sets a condition. Its transition time moves only when its status flips. `Ready` stays first, the rest by name.
    pub fn set(&mut self, type_: &str, status: impl Into<Status>, reason: &str, message: &str) -> &mut Self {
        let status = status.into().as_str();
        let since =
            find(self.list, type_).filter(|old| old.status == status).map(|old| old.last_transition_time.clone());
        self.remove(type_);
        self.list.push(Condition {
            type_: type_.to_owned(),
            status: status.to_owned(),
            reason: reason.to_owned(),
            message: truncate(&one_line(message), MESSAGE_LIMIT).to_owned(),
            observed_generation: self.generation,
            last_transition_time: since.unwrap_or(Time(self.now)),
        });
        self.list.sort_by(|a, b| (a.type_ != READY, &a.type_).cmp(&(b.type_ != READY, &b.type_)));
        self
    }

    /// Removes a condition, if it is there.
    pub fn remove(&mut self, type_: &str) -> &mut Self {
        self.list.retain(|condition| condition.type_ != type_);
        self
    }
}

/// The condition of this type.
pub fn find<'a>(list: &'a [Condition], type_: &str) -> Option<&'a Condition> {
    list.iter().find(|condition| condition.type_ == type_)
}

/// Whether the condition of this type is there and true.
pub fn is_true(list: &[Condition], type_: &str) -> bool {
    find(list, type_).is_some_and(|condition| condition.status == "True")
}

/// Checks the rules that every status of ours obeys, and names the first that is broken. For tests.
pub fn check(list: &[Condition], generation: Option<i64>) -> Result<(), String> {
    if find(list, READY).is_none() {
        return Err("there is no Ready condition".to_owned());
    }
    for Condition { type_, status, reason, observed_generation, .. } in list {
        if *observed_generation != generation {
            return Err(format!("{type_} is of generation {observed_generation:?}, not {generation:?}"));
        }
        if !reason.starts_with(|c: char| c.is_ascii_uppercase()) || !reason.chars().all(|c| c.is_ascii_alphanumeric()) {
            return Err(format!("the reason {reason:?} of {type_} is not PascalCase"));
        }
        if [RECONCILING, STALLED].contains(&type_.as_str()) && status != "True" {
            return Err(format!("{type_} must be absent unless it is true"));
        }
    }
    if is_true(list, STALLED) && (is_true(list, RECONCILING) || is_true(list, READY)) {
        return Err("Stalled excludes Reconciling and Ready".to_owned());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn the_transition_time_moves_only_when_the_status_flips() {
        let mut list = Vec::new();
        Conditions::new(&mut list, Some(1), Timestamp::new(10, 999).unwrap()).set(READY, false, "Waiting", "a");
        Conditions::new(&mut list, Some(2), at(20)).set(READY, false, "Blocked", "b");
        assert_eq!((list[0].last_transition_time.0, list[0].observed_generation), (at(10), Some(2)));
        Conditions::new(&mut list, Some(2), at(30)).set(READY, true, "Done", "c");
        assert_eq!((list.len(), list[0].last_transition_time.0), (1, at(30)));
    }

    #[test]
    fn ready_comes_first_and_long_messages_are_cut_between_characters() {
        let mut list = Vec::new();
        Conditions::new(&mut list, Some(1), at(0))
            .set("Synced", true, "Done", &"€".repeat(20_000))
            .set(READY, Status::Unknown, "Waiting", "")
            .set("Committed", true, "Done", "");
        assert_eq!(list.iter().map(|c| c.type_.as_str()).collect::<Vec<_>>(), [READY, "Committed", "Synced"]);
        assert_eq!(list[2].message.len(), 32_766);
    }

    #[test]
    fn the_checker_finds_each_broken_rule() {
        let mut list = Vec::new();
        assert!(check(&list, Some(1)).unwrap_err().contains("no Ready"));
        Conditions::new(&mut list, Some(1), at(0)).set(READY, true, "Done", "");
        assert_eq!(check(&list, Some(1)), Ok(()));
        assert!(check(&list, Some(2)).unwrap_err().contains("generation"));
        for (status, reason, complaint) in
            [(true, "Bad", "excludes"), (false, "Bad", "absent"), (true, "a b", "Pascal")]
        {
            Conditions::new(&mut list, Some(1), at(0)).set(STALLED, status, reason, "");
            assert!(check(&list, Some(1)).unwrap_err().contains(complaint));
        }
    }
}
