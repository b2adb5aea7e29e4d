//! When a password may be tried. Keystone locks a user out after a few failures, so a refused one is tried seldom.
//!
//! Logins with one password run one at a time, for whichever resource or namespace, and share its refusal. Each
//! resource that meets the refusal notes it in its status, where the next process finds it. A process notes its first
//! try beforehand, so that a crash loop is counted too.
//!
//! These rules are no step of their own. `apply` asks them while it has the password's lock, and keeps that until
//! Keystone has answered: otherwise several reconciles could each be allowed the same try.

use std::collections::BTreeMap;

use handover_common::conditions::Because;
use handover_runtime::whole_second;
use jiff::{SignedDuration, Timestamp};

use crate::{
    api::{IssuerReason, RefusedLogin},
    issuer::{error::Error, login::Login},
};

const FIRST_WAIT: SignedDuration = SignedDuration::from_mins(15);
const LONGEST_WAIT: SignedDuration = SignedDuration::from_hours(24);
/// A try whose answer was lost to a kill is repeated at once. So is one after an edit that keeps the password, as
/// after an unlock. Both end at this many tries.
const MOST_PROMPT_TRIES: u32 = 3;

type Digest = [u8; 32];

/// What is known of one password of one user.
#[derive(Default)]
pub struct Password {
    pub first_try: FirstTry,
    pub refusal: Option<Refusal>,
    /// By UID, the digest that each Secret had when it last met the refusal.
    secrets: BTreeMap<String, Digest>,
}

/// How far this process has got with a password.
#[derive(Default, PartialEq)]
pub enum FirstTry {
    #[default]
    NotBegun,
    /// A status may have the note of it.
    Begun,
    Noted,
}

#[derive(Clone)]
pub struct Refusal {
    pub tries: u32,
    pub retry_at: Timestamp,
    /// There is none if each process stopped before it could store one.
    pub answer: Option<String>,
}

impl Password {
    /// Takes in what a status says, unless this process knows better.
    pub fn recall(&mut self, noted: &RefusedLogin, login: &Login, now: Timestamp) {
        if self.first_try != FirstTry::NotBegun || !login.is_as_in(noted) {
            return;
        }
        self.secrets.entry(login.uid().to_owned()).or_insert(login.digest);
        if self.refusal.as_ref().is_none_or(|known| known.tries < noted.tries) {
            let retry_at = noted.retry_at.0.min(after(now, LONGEST_WAIT));
            self.refusal = Some(Refusal { tries: noted.tries, retry_at, answer: noted.answer.clone() });
        }
    }

    /// Notes what a Secret has when it first meets the refusal, so that a later edit can be told.
    pub fn note_secret(&mut self, secret_uid: &str, digest: Digest) {
        if self.refusal.is_some() {
            self.secrets.entry(secret_uid.to_owned()).or_insert(digest);
        }
    }

    pub fn may_be_tried(&self, secret_uid: &str, digest: Digest, now: Timestamp) -> bool {
        let Some(refusal) = &self.refusal else { return true };
        let is_edited = self.secrets.get(secret_uid).is_some_and(|seen| *seen != digest);
        refusal.retry_at <= now || (is_edited && refusal.tries < MOST_PROMPT_TRIES)
    }

    /// The refusal after one more try, with this answer or with none.
    pub fn after_try(&self, answer: Option<String>, now: Timestamp) -> Refusal {
        let earlier = self.refusal.as_ref().map_or(0, |refusal| refusal.tries);
        let answer = answer.or_else(|| self.refusal.as_ref()?.answer.clone());
        let steps = if answer.is_some() { Some(earlier) } else { earlier.checked_sub(MOST_PROMPT_TRIES - 1) };
        // Not the shared back-off: each try counts towards Keystone's lockout, so this grows faster and has no jitter.
        let wait = FIRST_WAIT.saturating_mul(steps.map_or(0, |steps| 4_i32.saturating_pow(steps))).min(LONGEST_WAIT);
        Refusal { tries: earlier.saturating_add(1), retry_at: after(now, wait), answer }
    }

    pub fn accept(&mut self) {
        self.refusal = None;
        self.secrets.clear();
    }

    pub fn refuse(&mut self, secret_uid: &str, digest: Digest, answer: String, now: Timestamp) {
        self.refusal = Some(self.after_try(Some(answer), now));
        self.secrets.insert(secret_uid.to_owned(), digest);
    }
}

impl Refusal {
    pub fn error(&self, secret: &str) -> Error {
        let why = match &self.answer {
            Some(answer) => {
                format!("{answer} The password in Secret {secret} is wrong, or its user is disabled or locked out")
            }
            None => format!("the controller kept stopping before it had an answer to the password in Secret {secret}"),
        };
        IssuerReason::LoginRefused
            .because(format!(
                "{why}. To avoid a lockout, it is not tried again before {}, unless that Secret changes",
                self.retry_at
            ))
            .into()
    }
}

fn after(now: Timestamp, wait: SignedDuration) -> Timestamp {
    whole_second(now.saturating_add(wait).unwrap_or(now))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(minute: i64) -> Timestamp {
        Timestamp::from_second(minute * 60).unwrap()
    }

    /// The minutes at which a password is tried, if there is a chance in each.
    fn tries(answer: Option<&str>) -> Vec<i64> {
        let mut password = Password::default();
        let mut try_at = |minute: &i64| {
            let may = password.may_be_tried("uid", [0; 32], at(*minute));
            may.then(|| password.refusal = Some(password.after_try(answer.map(Into::into), at(*minute)))).is_some()
        };
        (0..4000).filter(&mut try_at).collect()
    }

    #[test]
    fn a_refused_password_is_tried_ever_less_often() {
        assert_eq!(tries(Some("401")), [0, 15, 75, 315, 1275, 2715]);
    }

    #[test]
    fn a_try_whose_answer_is_lost_is_repeated_at_once_only_twice() {
        assert_eq!(tries(None), [0, 1, 2, 17, 77, 317, 1277, 2717]);
    }

    #[test]
    fn edits_that_keep_the_password_earn_two_more_tries_and_another_secret_none() {
        let mut password = Password::default();
        password.refuse("a", [0; 32], String::new(), at(0));
        password.note_secret("b", [0; 32]);
        assert!(!password.may_be_tried("b", [0; 32], at(1)));
        assert!(password.may_be_tried("b", [1; 32], at(1)), "the other Secret's own edit counts");
        for (edit, expected) in [(1, true), (1, false), (2, true), (3, false)] {
            password.note_secret("a", [edit; 32]);
            assert_eq!(password.may_be_tried("a", [edit; 32], at(1)), expected, "{edit}");
            if expected {
                assert!(password.may_be_tried("a", [edit; 32], at(1)), "an outage of Keystone has used the try up");
                password.refuse("a", [edit; 32], String::new(), at(1));
            }
        }
    }
}
