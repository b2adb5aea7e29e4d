//! Watches `ApplicationCredential`s, and takes each through one pass at a time. A pass begins with a live read.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Mutex,
    time::Duration,
};

use futures::StreamExt;
use handover_common::{
    cache::{Cache, Key},
    calls::store_status,
    conditions::{self, Condition},
    finalizer::{self, Edit},
    lock,
    process::{EventType, Next, Queue, Shell},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, Resource, ResourceExt, runtime::watcher};
use tokio::time::Instant;

use super::{
    error::{Cause, Error, Result},
    login,
    plan::Schedule,
    revoked::Revoked,
    status::{self, Outcome},
    usage::Usage,
};
use crate::{
    NAME, announce,
    api::{
        ApplicationCredential, ApplicationCredentialStatus, CONSUMERS_CURRENT, ISSUER_FINALIZER, Intent,
        RENEW_ANNOTATION,
    },
    cluster::{Index, Snapshot, Trigger},
    guard::holds::Basis,
    metrics::Metrics,
};

/// Lets a burst of changes to pods end in one pass.
const SETTLE_DELAY: Duration = Duration::from_millis(250);
/// For a revocation that the caches allow and a live read, or Keystone's clock, does not.
const RECHECK_INTERVAL: Duration = Duration::from_secs(5);
const RESOURCES_AT_ONCE: usize = 8;

/// What decides whether a change concerns a resource.
#[derive(PartialEq)]
struct Interest {
    /// Its UID, generation and renewal annotation.
    version: (Option<String>, Option<i64>, Option<String>),
    secrets: BTreeSet<String>,
    waits_for_consumers: bool,
}

impl Interest {
    fn of(resource: ApplicationCredential) -> Option<Self> {
        let version =
            (resource.uid(), resource.metadata.generation, resource.annotations().get(RENEW_ANNOTATION).cloned());
        let (spec, status) = (resource.spec, resource.status.unwrap_or_default());
        let of_ledger =
            ledger(&status).flat_map(|origin| [origin.secret_name.clone(), origin.auth_secret_ref.name.clone()]);
        let is_behind =
            conditions::find(&status.conditions, CONSUMERS_CURRENT).is_some_and(|found| found.status != "True");
        Some(Self {
            version,
            secrets: of_ledger.chain([spec.target.name, spec.auth_secret_ref.name]).collect(),
            waits_for_consumers: is_behind
                || !status.previous.is_empty()
                || resource.metadata.deletion_timestamp.is_some(),
        })
    }
}

fn ledger(status: &ApplicationCredentialStatus) -> impl Iterator<Item = &Intent> {
    status.previous.iter().chain(&status.current).map(|credential| &credential.origin).chain(&status.pending)
}

/// Routes changes in the cluster to the resources that they concern.
#[derive(Default)]
pub struct Inbox {
    queue: Queue<Key>,
    interests: Mutex<Cache<Interest>>,
    revoked: Revoked,
}

impl Inbox {
    pub fn trigger(&self, trigger: &Trigger) {
        let interests = lock(&self.interests);
        match trigger {
            Trigger::Namespace(namespace) => {
                for (key, _) in interests.in_namespace(namespace).filter(|(_, interest)| interest.waits_for_consumers) {
                    self.queue.add_after(key.clone(), SETTLE_DELAY);
                }
            }
            Trigger::Secret(secret, info) => {
                let concerned =
                    interests.in_namespace(&secret.namespace).filter(|(_, of)| of.secrets.contains(&*secret.name));
                // A hold also brings to mind a resource that is gone, so that its login is let go.
                let logins = info.iter().flat_map(|info| info.holds()).filter(|hold| hold.basis == Basis::Login);
                let named =
                    logins.map(|hold| &*hold.holder.name).chain(info.and_then(|info| info.staged_for.as_deref()));
                let former = info.filter(|info| info.is_issued()).map(|_| self.revoked.owners_of(secret));
                let keys = concerned.map(|(key, _)| key.clone()).chain(named.map(|name| secret.sibling(name)));
                for key in keys.chain(former.unwrap_or_default()) {
                    self.queue.add_after(key, SETTLE_DELAY);
                }
            }
        }
    }
}

pub struct Issuer<'a> {
    pub(super) shell: &'a Shell,
    pub(super) index: &'a Index,
    pub(super) metrics: &'a Metrics,
    pub(super) test_interval: Duration,
    /// When each resource's current credential last logged in.
    pub(super) tested: Mutex<BTreeMap<Key, Instant>>,
}

/// One pass over one resource.
pub(super) struct Pass<'a> {
    pub issuer: &'a Issuer<'a>,
    pub revoked: &'a Revoked,
    pub key: &'a Key,
    pub client: Client,
    pub api: Api<ApplicationCredential>,
    pub secrets: Api<Secret>,
    /// As it is stored.
    pub resource: ApplicationCredential,
    /// As it should be.
    pub status: ApplicationCredentialStatus,
    /// By the ID of a credential that is to be revoked, what may still have it.
    pub users: BTreeMap<String, Option<String>>,
    /// The caches allowed a revocation that did not take place.
    pub unconfirmed: bool,
}

impl<'a> Issuer<'a> {
    pub fn new(shell: &'a Shell, index: &'a Index, metrics: &'a Metrics, test_interval: Duration) -> Self {
        Self { shell, index, metrics, test_interval, tested: Mutex::default() }
    }

    pub async fn run(&self, inbox: &Inbox) {
        let mut updates = self.shell.watch::<ApplicationCredential>(&(), &watcher::Config::default()).updates;
        let feed = async {
            while let Some(update) = updates.next().await {
                let changes = lock(&inbox.interests).absorb(update, Interest::of);
                changes.into_iter().for_each(|change| inbox.queue.add(change.key));
            }
        };
        tokio::select! {
            () = feed => {}
            () = inbox.queue.run(self.shell, "issuer", RESOURCES_AT_ONCE, |key| self.reconcile(key, &inbox.revoked)) => {}
        }
    }

    async fn reconcile(&self, key: Key, revoked: &Revoked) -> Result<Next> {
        let client = self.shell.client();
        let api = Api::<ApplicationCredential>::namespaced(client.clone(), &key.namespace);
        let is_ours = |found: &ApplicationCredential| {
            found.metadata.deletion_timestamp.is_none() || finalizer::has(&found.metadata, ISSUER_FINALIZER)
        };
        let Some(resource) = api.get_opt(&key.name).await?.filter(is_ours) else {
            self.metrics.observe_credential(&key, None);
            lock(&self.tested).remove(&key);
            login::release(&client, self.index, &key, &BTreeSet::new()).await?;
            return revoked.withdraw(&client, self.index, &key, &BTreeSet::new()).await.map(|()| Next::OnChange);
        };
        if self.index.snapshot(&key.namespace).is_loading() {
            return Ok(Next::After(SETTLE_DELAY));
        }
        let secrets = Api::namespaced(client.clone(), &key.namespace);
        let status = resource.status.clone().unwrap_or_default();
        let (users, unconfirmed) = (BTreeMap::new(), false);
        Pass { issuer: self, revoked, key: &key, client, api, secrets, resource, status, users, unconfirmed }
            .run()
            .await
    }
}

impl Pass<'_> {
    async fn run(mut self) -> Result<Next> {
        let (started, before) = (Timestamp::now(), self.status.conditions.clone());
        self.recover().await?;
        self.notice_restores().await?;
        let result = if self.is_deleting() {
            match self.finalize(&self.cached()).await {
                Ok(true) => return Ok(Next::OnChange),
                unfinished => unfinished.map(drop),
            }
        } else {
            self.maintain().await
        };
        match result {
            Err(error) if error.is_lost_race() => Err(error),
            result => {
                self.report(&result, &before).await?;
                match result {
                    Err(error) if error.cause() != Cause::InvalidSpec => Err(error),
                    _ => Ok(Next::After(self.rest(started))),
                }
            }
        }
    }

    async fn maintain(&mut self) -> Result<()> {
        let finalized = Edit::default().with(ISSUER_FINALIZER).apply(&self.api, &self.resource.metadata, NAME).await?;
        if let Some(finalized) = finalized {
            self.resource = finalized;
        }
        let issued = match Schedule::parse(&self.resource.spec) {
            Ok(schedule) if !self.resource.spec.suspend => self.issue(schedule).await,
            unscheduled => unscheduled.map(drop),
        };
        // What is in hand may be ahead of what is stored, and nothing more may rest on it.
        if self.resource.status.as_ref().unwrap_or(&ApplicationCredentialStatus::default()) != &self.status {
            return issued;
        }
        // A failure to issue stops none of the others: revoking may be what makes room.
        let (spec, cached) = (&self.resource.spec, self.cached());
        let restarted =
            if spec.restart_consumers && !spec.suspend { self.restart_consumers(&cached).await } else { Ok(()) };
        let retired = self.retire(&cached).await;
        let swept = self.unstage_strays(&cached).await;
        let target = &self.resource.spec.target;
        let stable = (!target.immutable).then_some(&*target.name);
        let claimed = ledger(&self.status).map(|origin| &*origin.secret_name).chain(stable);
        let withdrawn = self.revoked.withdraw(&self.client, self.issuer.index, self.key, &claimed.collect()).await;
        let needed = ledger(&self.status).map(|origin| origin.auth_secret_ref.name.as_str()).collect();
        issued.and(restarted).and(retired).and(swept).and(withdrawn)?;
        login::release(&self.client, self.issuer.index, self.key, &needed).await
    }

    async fn report(&mut self, result: &Result<()>, before: &[Condition]) -> Result<()> {
        let cached = self.cached();
        let behind = self.status.current.as_ref().and_then(|current| {
            let (name, cutoff) = (&current.origin.secret_name, current.replaced_content.as_ref()?);
            let users = Usage::of_earlier_content(name, cutoff, None, &cached).users;
            Usage { users, ..Usage::default() }.describe()
        });
        let outcome = Outcome { error: result.as_ref().err(), users: &self.users, behind };
        status::conclude(&self.resource, &mut self.status, &outcome, Timestamp::now());
        if let Err(error) = result {
            self.issuer.metrics.issuer_errors.with_label_values(&[format!("{:?}", error.cause())]).inc();
        }
        self.issuer.metrics.observe_credential(self.key, Some(&self.status));
        self.save().await?;
        announce::changes(self.issuer.shell, self.resource.object_ref(&()), before, &self.status.conditions).await;
        Ok(())
    }

    /// How long nothing needs doing, unless something changes. A deadline that passed during this pass still counts.
    fn rest(&self, started: Timestamp) -> Duration {
        let deadline =
            Schedule::parse(&self.resource.spec).ok().and_then(|s| status::next_deadline(&self.status, s, started));
        let until_deadline = deadline.map(|time| time.duration_since(Timestamp::now()).try_into().unwrap_or_default());
        let recheck = (self.unconfirmed || self.is_deleting()).then_some(RECHECK_INTERVAL);
        until_deadline.into_iter().chain(recheck).fold(self.issuer.test_interval, Duration::min)
    }

    fn cached(&self) -> Snapshot {
        self.issuer.index.snapshot(&self.key.namespace)
    }

    pub(super) fn is_deleting(&self) -> bool {
        self.resource.metadata.deletion_timestamp.is_some()
    }

    /// Stores the status, provided that nobody has written the resource since it was read.
    pub(super) async fn save(&mut self) -> Result<()> {
        if let Some(stored) = store_status(&self.api, &self.resource, self.status.clone(), NAME).await? {
            self.resource = stored;
        }
        Ok(())
    }

    /// Keystone has no preconditions, so a leader that wakes after its term must see that for itself.
    pub(super) fn ensure_in_charge(&self) -> Result<()> {
        self.issuer.shell.is_leader().then_some(()).ok_or(Error::Overtaken)
    }

    pub(super) async fn announce(&self, reason: &str, note: &str) {
        announce::event(self.issuer.shell, self.resource.object_ref(&()), EventType::Normal, reason, note).await;
    }
}
