//! Remembers the logins that a registry has rejected, since a few more tries may lock the account.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex},
};

use handover_runtime::{clock, lock};
use jiff::{SignedDuration, Timestamp};
use secrecy::ExposeSecret;
use tokio::sync::OwnedMutexGuard;

use super::credentials::Login;
use crate::boot::event::Digest;

const WAIT: SignedDuration = SignedDuration::from_hours(1);
/// Some registries reject a good login for a repository that it cannot read, so the others get the next try.
const WAIT_FOR_OTHER_REPOSITORIES: SignedDuration = SignedDuration::from_mins(15);

/// An image may still come with a version of a Secret that has just been replaced.
const KEPT_VERSIONS: usize = 8;

/// By registry, user and password, and so for all images and namespaces that have that login.
#[derive(Default)]
pub struct Rejections(Mutex<HashMap<Digest, Arc<tokio::sync::Mutex<LoginHistory>>>>);

/// What is known of one login.
#[derive(Default)]
pub struct LoginHistory {
    /// When it was last rejected, and for which repository.
    rejected: Option<(Timestamp, String)>,
    /// Whether a Secret that has it has changed since.
    has_secret_changed: bool,
    /// The last versions that were seen of each of those Secrets, the newest first.
    versions: HashMap<String, VecDeque<String>>,
}

impl Rejections {
    /// The login's history. Whoever has this lock is the only one to try the login, and notes the result.
    pub async fn history(&self, registry: &str, login: &Login) -> OwnedMutexGuard<LoginHistory> {
        let id = Digest::of([&registry.to_ascii_lowercase(), &login.user, login.password.expose_secret()].join("\n"));
        let history = {
            let (mut all, now) = (lock(&self.0), clock::now());
            let matters =
                |it: &LoginHistory| it.rejected.as_ref().is_some_and(|(at, _)| now.duration_since(*at) < WAIT);
            all.retain(|_, it| Arc::strong_count(it) > 1 || it.try_lock().is_ok_and(|it| matters(&it)));
            all.entry(id).or_default().clone()
        };
        history.lock_owned().await
    }
}

impl LoginHistory {
    /// When it was rejected, if it is too early to try it for `repository`.
    pub fn blocked_since(&self, repository: &str, now: Timestamp) -> Option<Timestamp> {
        let (at, cause) = self.rejected.as_ref().filter(|_| !self.has_secret_changed)?;
        let wait = if cause == repository { WAIT } else { WAIT_FOR_OTHER_REPOSITORIES };
        (now.duration_since(*at) < wait).then_some(*at)
    }

    /// Notes a rejection, unless that one or a later one is known.
    pub fn reject(&mut self, repository: &str, at: Timestamp) {
        if self.rejected.as_ref().is_none_or(|(known, _)| *known < at) {
            (self.rejected, self.has_secret_changed) = (Some((at, repository.to_owned())), false);
        }
    }

    /// Notes that the login was read from this version of a Secret. Each change to the Secret allows one more try.
    pub fn see(&mut self, secret: &str, version: &str) {
        let seen = self.versions.entry(secret.to_owned()).or_default();
        if !seen.iter().any(|known| known == version) {
            self.has_secret_changed |= !seen.is_empty();
            seen.push_front(version.to_owned());
            seen.truncate(KEPT_VERSIONS);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rejected_login_waits_and_one_change_of_its_secret_buys_one_try() {
        let (mut history, at) = (LoginHistory::default(), |minutes: i64| Timestamp::from_second(minutes * 60).unwrap());
        history.see("pull", "1");
        history.reject("os", at(0));
        history.see("a copy", "7");
        let blocked = |repository, minutes| history.blocked_since(repository, at(minutes)).is_some();
        assert!(blocked("os", 59) && !blocked("os", 60) && blocked("other", 14) && !blocked("other", 15));

        history.see("pull", "2");
        history.reject("os", at(0));
        assert_eq!(history.blocked_since("os", at(1)), None, "the earlier rejection, as another image recalls it");
        history.reject("os", at(1));
        ["1", "2"].into_iter().for_each(|version| history.see("pull", version));
        assert_eq!(history.blocked_since("os", at(1)), Some(at(1)));
    }
}
