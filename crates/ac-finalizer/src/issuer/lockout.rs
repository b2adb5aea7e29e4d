//! Tries a password once, since Keystone locks a user out after a few failures.
//!
//! Logins with one password take turns, whichever resource or namespace they are for, and share its refusal. Each
//! resource that meets the refusal notes it in its status, where the next process finds it. A process notes its first
//! try beforehand, so that a crash loop is counted too.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use handover_runtime::{clock, lock, whole_second};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Api;
use tokio::sync::{OnceCell, OwnedMutexGuard};

use super::{
    error::{Cause, Error, Result},
    keystone::Session,
    login::Login,
    pass::Pass,
};
use crate::api::RefusedLogin;

const FIRST_WAIT: SignedDuration = SignedDuration::from_mins(15);
const LONGEST_WAIT: SignedDuration = SignedDuration::from_hours(24);
/// A try whose answer was lost to a kill is repeated at once. So is one after an edit that keeps the password, as
/// after an unlock. Both end at this many tries.
const MOST_PROMPT_TRIES: u32 = 3;
const REMEMBERED: usize = 4096;

type Digest = [u8; 32];

#[derive(Default)]
pub struct Passwords {
    by_account: Mutex<BTreeMap<Digest, Arc<tokio::sync::Mutex<Password>>>>,
    recalled: OnceCell<()>,
}

/// What is known of one password of one user.
#[derive(Default)]
struct Password {
    first_try: FirstTry,
    refusal: Option<Refusal>,
    /// By UID, the digest that each Secret had when it last met the refusal.
    secrets: BTreeMap<String, Digest>,
}

/// How far this process has got with a password.
#[derive(Default, PartialEq)]
enum FirstTry {
    #[default]
    NotBegun,
    /// A status may have the note of it.
    Begun,
    Noted,
}

#[derive(Clone)]
struct Refusal {
    tries: u32,
    retry_at: Timestamp,
    /// There is none if each process stopped before it could store one.
    answer: Option<String>,
}

impl Passwords {
    fn of(&self, account: Digest) -> Arc<tokio::sync::Mutex<Password>> {
        let mut all = lock(&self.by_account);
        if all.len() >= REMEMBERED {
            let matters = |known: &Password| known.refusal.as_ref().is_some_and(|it| it.retry_at > clock::now());
            all.retain(|_, known| Arc::strong_count(known) > 1 || known.try_lock().is_ok_and(|known| matters(&known)));
        }
        all.entry(account).or_default().clone()
    }
}

impl Password {
    /// Takes in what a status says, unless this process knows better.
    fn recall(&mut self, noted: &RefusedLogin, login: &Login, now: Timestamp) {
        if self.first_try != FirstTry::NotBegun || !login.is_as_in(noted) {
            return;
        }
        self.secrets.entry(login.uid().to_owned()).or_insert(login.digest);
        if self.refusal.as_ref().is_none_or(|known| known.tries < noted.tries) {
            let retry_at = noted.retry_at.0.min(after(now, LONGEST_WAIT));
            self.refusal = Some(Refusal { tries: noted.tries, retry_at, answer: noted.answer.clone() });
        }
    }

    fn may_be_tried(&mut self, secret_uid: &str, digest: Digest, now: Timestamp) -> bool {
        let Some(refusal) = &self.refusal else { return true };
        let is_edited = *self.secrets.entry(secret_uid.to_owned()).or_insert(digest) != digest;
        refusal.retry_at <= now || (is_edited && refusal.tries < MOST_PROMPT_TRIES)
    }

    /// Where it stands after one more try, with this answer or with none.
    fn after_try(&self, answer: Option<String>, now: Timestamp) -> Refusal {
        let earlier = self.refusal.as_ref().map_or(0, |refusal| refusal.tries);
        let answer = answer.or_else(|| self.refusal.as_ref()?.answer.clone());
        let steps = if answer.is_some() { Some(earlier) } else { earlier.checked_sub(MOST_PROMPT_TRIES - 1) };
        let wait = FIRST_WAIT.saturating_mul(steps.map_or(0, |steps| 4_i32.saturating_pow(steps))).min(LONGEST_WAIT);
        Refusal { tries: earlier.saturating_add(1), retry_at: after(now, wait), answer }
    }

    fn refuse(&mut self, secret_uid: &str, digest: Digest, answer: String, now: Timestamp) {
        self.refusal = Some(self.after_try(Some(answer), now));
        self.secrets.insert(secret_uid.to_owned(), digest);
    }
}

impl Refusal {
    fn error(&self, secret: &str) -> Error {
        let why = match &self.answer {
            Some(answer) => {
                format!("{answer} The password in Secret {secret} is wrong, or its user is disabled or locked out")
            }
            None => format!("the controller kept stopping before it had an answer to the password in Secret {secret}"),
        };
        Cause::LoginRefused.because(format!(
            "{why}. So as not to lock the user out, it is not tried again before {}, unless that Secret changes",
            self.retry_at
        ))
    }
}

fn after(now: Timestamp, wait: SignedDuration) -> Timestamp {
    whole_second(now.saturating_add(wait).unwrap_or(now))
}

impl Pass<'_> {
    /// Logs in, unless Keystone has refused this password of late.
    pub(super) async fn session(&mut self, login: &Login) -> Result<Session> {
        let keystone = login.keystone(&self.turn).await?;
        let Some(mut password) = self.password(login).await else { return keystone.log_in(&login.cloud).await };
        let mut session = None;
        if password.may_be_tried(login.uid(), login.digest, clock::now()) {
            if password.first_try != FirstTry::Noted {
                password.first_try = FirstTry::Begun;
                self.note_refusal(login, Some(&password.after_try(None, clock::now()))).await?;
                password.first_try = FirstTry::Noted;
            }
            // A wrong project gets the same answer as a wrong password, and must not stop this user's other logins.
            match keystone.check_password(&login.cloud).await {
                Ok(()) => {
                    password.refusal = None;
                    password.secrets.clear();
                    session = Some(keystone.log_in(&login.cloud).await.map_err(blame_project));
                }
                Err(error) if error.cause() == Cause::LoginRefused => {
                    password.refuse(login.uid(), login.digest, error.to_string(), clock::now());
                }
                Err(error) => session = Some(Err(error)),
            }
        }
        let refusal = password.refusal.clone();
        drop(password);

        self.note_refusal(login, refusal.as_ref()).await?;
        let refused = refusal.map(|refusal| Err(refusal.error(&login.reference.name)));
        session.or(refused).unwrap_or(Err(Error::Overtaken))
    }

    /// Brings the note of a refusal up to date, also if this resource needs no login now.
    pub(super) async fn refresh_refusal(&mut self, login: &Login) -> Result<()> {
        if self.status.refused_logins.iter().all(|noted| noted.auth_secret_ref != login.reference) {
            return Ok(());
        }
        let refusal = self.password(login).await.and_then(|password| password.refusal.clone());
        self.note_refusal(login, refusal.as_ref()).await
    }

    /// Waits until no other pass is using this login's password, if it has one.
    async fn password(&self, login: &Login) -> Option<OwnedMutexGuard<Password>> {
        let (account, passwords) = (login.cloud.account()?, &self.issuer.passwords);
        // What could not be read is asked for again before the next login.
        _ = passwords.recalled.get_or_try_init(|| self.recall_refusals()).await;
        let mut password = self.turn.wait_for(passwords.of(account).lock_owned()).await;
        self.status.refused_logins.iter().for_each(|noted| password.recall(noted, login, clock::now()));
        Some(password)
    }

    async fn note_refusal(&mut self, login: &Login, refusal: Option<&Refusal>) -> Result<()> {
        let note = refusal.map(|refusal| RefusedLogin {
            auth_secret_ref: login.reference.clone(),
            secret_version: login.version.clone(),
            tries: refusal.tries,
            retry_at: Time(refusal.retry_at),
            answer: refusal.answer.clone(),
        });
        let all = &mut self.status.refused_logins;
        if all.iter().find(|noted| noted.auth_secret_ref == login.reference) == note.as_ref() {
            return Ok(());
        }
        all.retain(|noted| noted.auth_secret_ref != login.reference);
        all.extend(note);
        self.save().await
    }

    /// Learns what earlier processes were refused, before this one tries any password.
    async fn recall_refusals(&self) -> Result<()> {
        let mut outcome = Ok(());
        for (namespace, noted) in self.issuer.inbox.refused_logins() {
            let secrets = Api::namespaced(self.client.clone(), &namespace);
            match Login::read(&secrets, &noted.auth_secret_ref).await.map(|login| (login.cloud.account(), login)) {
                Ok((Some(account), login)) => {
                    self.issuer.passwords.of(account).lock().await.recall(&noted, &login, clock::now());
                }
                Err(error) if error.cause().is_transient() => outcome = Err(error),
                _ => {}
            }
        }
        outcome
    }
}

fn blame_project(error: Error) -> Error {
    if error.cause() != Cause::LoginRefused {
        return error;
    }
    Cause::NoProject.because(format!("the password is right, but the project is unknown or not the user's: {error}"))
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
        assert!(!password.may_be_tried("b", [0; 32], at(1)));
        for (edit, expected) in [(1, true), (1, false), (2, true), (3, false)] {
            assert_eq!(password.may_be_tried("a", [edit; 32], at(1)), expected, "{edit}");
            if expected {
                assert!(password.may_be_tried("a", [edit; 32], at(1)), "an outage of Keystone has used the try up");
                password.refuse("a", [edit; 32], String::new(), at(1));
            }
        }
    }
}
