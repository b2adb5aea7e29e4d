//! Tries a password once, since Keystone locks a user out after a few failures.
//!
//! Logins with one password take turns, whichever resource or namespace they are for, and share its refusal. Each
//! resource that meets the refusal notes it in its status, where the next process finds it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use handover_common::{lock, whole_second};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Api;
use tokio::sync::OnceCell;

use super::{
    error::{Cause, Result},
    keystone::Session,
    login::Login,
    pass::Pass,
};
use crate::api::RefusedLogin;

const FIRST_WAIT: SignedDuration = SignedDuration::from_mins(15);
const LONGEST_WAIT: SignedDuration = SignedDuration::from_hours(24);
/// An edit that keeps the password earns another try, as after an unlock, but only while failures are this few.
const MOST_TRIES_FOR_EDITS: u32 = 3;
const REMEMBERED: usize = 4096;

#[derive(Default)]
pub struct Passwords {
    by_account: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<Password>>>>,
    recalled: OnceCell<()>,
}

/// What is known of one password of one user.
#[derive(Default)]
struct Password {
    /// The projects that it has logged in to since it last failed.
    projects: BTreeSet<String>,
    refusal: Option<Refusal>,
    /// By UID, the digest that each Secret had when it last met the refusal.
    secrets: BTreeMap<String, String>,
}

#[derive(Clone)]
struct Refusal {
    tries: u32,
    retry_at: Timestamp,
    answer: String,
}

impl Passwords {
    fn of(&self, account: String) -> Arc<tokio::sync::Mutex<Password>> {
        let mut all = lock(&self.by_account);
        if all.len() >= REMEMBERED {
            let matters = |known: &Password| known.refusal.as_ref().is_some_and(|it| it.retry_at > Timestamp::now());
            all.retain(|_, known| Arc::strong_count(known) > 1 || known.try_lock().is_ok_and(|known| matters(&known)));
        }
        all.entry(account).or_default().clone()
    }
}

impl Password {
    /// Takes in what a status says, unless this process knows better.
    fn recall(&mut self, noted: &RefusedLogin, secret_uid: &str, now: Timestamp) {
        if !self.projects.is_empty() {
            return;
        }
        self.secrets.entry(secret_uid.to_owned()).or_insert_with(|| noted.digest.clone());
        if self.refusal.as_ref().is_none_or(|known| known.tries < noted.tries) {
            let retry_at = noted.retry_at.0.min(after(now, LONGEST_WAIT));
            self.refusal = Some(Refusal { tries: noted.tries, retry_at, answer: noted.answer.clone() });
        }
    }

    fn may_be_tried(&mut self, secret_uid: &str, digest: &str, now: Timestamp) -> bool {
        let Some(refusal) = &self.refusal else { return true };
        let is_edited = self.secrets.insert(secret_uid.to_owned(), digest.to_owned()).is_some_and(|was| was != digest);
        refusal.retry_at <= now || (is_edited && refusal.tries < MOST_TRIES_FOR_EDITS)
    }

    fn refuse(&mut self, secret_uid: &str, digest: &str, answer: String, now: Timestamp) {
        let earlier = self.refusal.as_ref().map_or(0, |refusal| refusal.tries);
        let wait = FIRST_WAIT.saturating_mul(4_i32.saturating_pow(earlier)).min(LONGEST_WAIT);
        self.refusal = Some(Refusal { tries: earlier.saturating_add(1), retry_at: after(now, wait), answer });
        self.secrets.insert(secret_uid.to_owned(), digest.to_owned());
        self.projects.clear();
    }
}

fn after(now: Timestamp, wait: SignedDuration) -> Timestamp {
    whole_second(now.saturating_add(wait).unwrap_or(now))
}

impl Pass<'_> {
    /// Logs in, unless Keystone has refused this password of late.
    pub(super) async fn session(&mut self, login: &Login) -> Result<Session> {
        let keystone = login.keystone(&self.turn).await?;
        let Some((account, project)) = login.cloud.account() else { return keystone.log_in(&login.cloud).await };
        let passwords = &self.issuer.passwords;
        passwords.recalled.get_or_init(|| self.recall_refusals()).await;
        let mut password = self.turn.wait_for(passwords.of(account).lock_owned()).await;
        for noted in self.status.refused_logins.iter().filter(|noted| login.is_as_in(noted)) {
            password.recall(noted, login.uid(), Timestamp::now());
        }

        let mut session = None;
        if password.may_be_tried(login.uid(), &login.digest, Timestamp::now()) {
            // A wrong project gets the same answer as a wrong password, and must not stop this user's other logins.
            let is_new = !password.projects.contains(&project);
            let checked = if is_new { keystone.check_password(&login.cloud).await } else { Ok(()) };
            let is_right = is_new && checked.is_ok();
            if is_right {
                password.refusal = None;
            }
            match async {
                checked?;
                keystone.log_in(&login.cloud).await
            }
            .await
            {
                Ok(opened) => {
                    password.projects.insert(project);
                    password.secrets.clear();
                    session = Some(Ok(opened));
                }
                Err(error) if error.cause() != Cause::LoginRefused => return Err(error),
                Err(error) if is_right => {
                    let why = format!("the password is right, but the project is unknown or not the user's: {error}");
                    session = Some(Err(Cause::NoProject.because(why)));
                }
                Err(error) => password.refuse(login.uid(), &login.digest, error.to_string(), Timestamp::now()),
            }
        }
        let refusal = password.refusal.clone();
        drop(password);

        let noted = refusal.map(|Refusal { tries, retry_at, answer }| RefusedLogin {
            auth_secret_ref: login.reference.clone(),
            digest: login.digest.clone(),
            tries,
            retry_at: Time(retry_at),
            answer,
        });
        self.note_refusal(login, noted.clone()).await?;
        session.unwrap_or_else(|| {
            let (answer, time) = noted.map(|it| (it.answer, it.retry_at.0.to_string())).unwrap_or_default();
            Err(Cause::LoginRefused.because(format!(
                "{answer} The password in Secret {} is wrong, or its user is disabled or locked out. So as not to lock \
                 the user out, it is not tried again before {time}, unless that Secret changes",
                login.reference.name
            )))
        })
    }

    /// Drops the note of a refusal whose Secret has changed since.
    pub(super) async fn drop_outdated_refusal(&mut self, login: &Login) -> Result<()> {
        let is_outdated = |noted: &RefusedLogin| noted.auth_secret_ref == login.reference && !login.is_as_in(noted);
        if self.status.refused_logins.iter().any(is_outdated) { self.note_refusal(login, None).await } else { Ok(()) }
    }

    async fn note_refusal(&mut self, login: &Login, refusal: Option<RefusedLogin>) -> Result<()> {
        let all = &mut self.status.refused_logins;
        if all.iter().find(|noted| noted.auth_secret_ref == login.reference) == refusal.as_ref() {
            return Ok(());
        }
        all.retain(|noted| noted.auth_secret_ref != login.reference);
        all.extend(refusal);
        self.save().await
    }

    /// Learns what earlier processes were refused, before this one tries any password.
    async fn recall_refusals(&self) {
        for (namespace, noted) in self.issuer.inbox.refused_logins() {
            let secrets = Api::namespaced(self.client.clone(), &namespace);
            if let Ok(login) = Login::read(&secrets, &noted.auth_secret_ref).await
                && let Some((account, _)) = login.cloud.account().filter(|_| login.is_as_in(&noted))
            {
                self.issuer.passwords.of(account).lock().await.recall(&noted, login.uid(), Timestamp::now());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(minute: i64) -> Timestamp {
        Timestamp::from_second(minute * 60).unwrap()
    }

    #[test]
    fn a_refused_password_is_tried_ever_less_often() {
        let mut password = Password::default();
        let mut try_at = |minute: &i64| {
            let may = password.may_be_tried("uid", "same", at(*minute));
            may.then(|| password.refuse("uid", "same", String::new(), at(*minute))).is_some()
        };
        assert_eq!((0..4000).filter(&mut try_at).collect::<Vec<_>>(), [0, 15, 75, 315, 1275, 2715]);
    }

    #[test]
    fn edits_that_keep_the_password_earn_two_more_tries_and_another_secret_none() {
        let mut password = Password::default();
        password.refuse("a", "0", String::new(), at(0));
        assert!(!password.may_be_tried("b", "0", at(1)));
        for (digest, expected) in [("1", true), ("1", false), ("2", true), ("3", false)] {
            assert_eq!(password.may_be_tried("a", digest, at(1)), expected, "{digest}");
            if expected {
                password.refuse("a", digest, String::new(), at(1));
            }
        }
    }
}
