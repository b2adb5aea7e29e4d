//! One pass over one resource: its steps in order, and its report.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use handover_common::{
    conditions::{self, Condition},
    finalizer::Edit,
};
use handover_runtime::{
    cache::Key,
    calls::store_status,
    clock, lock,
    process::{EventType, Next},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::{Api, Client, Resource, ResourceExt};
use tokio::time::Instant;

use super::{
    INHERITED,
    caches::{Caches, Watched},
    controller::Context,
    copies::Place,
    error::{Cause, Error, Result},
    inbox, login,
    owner::Owner,
    pace::Setback,
    pending::NOT_OURS,
    plan::Schedule,
    status::{self, Outcome},
    turns::Turn,
};
use crate::{
    NAME, announce,
    api::{ApplicationCredential, ApplicationCredentialStatus, EXPIRING, ISSUER_FINALIZER},
    metrics::CredentialGauges,
};

/// Timers run on the monotonic clock, and these stand for a time of day.
const LONGEST_REST: Duration = Duration::from_secs(3600);

pub(super) struct Pass<'a> {
    pub issuer: &'a Context<'a>,
    pub turn: Arc<Turn>,
    pub key: &'a Key,
    pub owner: Owner,
    pub client: Client,
    pub api: Api<ApplicationCredential>,
    pub secrets: Api<Secret>,
    pub caches: Caches<'a>,
    /// As it is stored.
    pub resource: ApplicationCredential,
    /// As it should be.
    pub status: ApplicationCredentialStatus,
    /// By the ID of a credential that is to be revoked, what may still have it.
    pub users: BTreeMap<String, Option<String>>,
    /// By the same, the copy that it waits for.
    pub places: BTreeMap<String, Place>,
    /// The caches allowed a revocation that did not take place.
    pub unconfirmed: bool,
}

impl<'a> Pass<'a> {
    pub async fn run(
        issuer: &'a Context<'a>,
        key: &'a Key,
        turn: Arc<Turn>,
        resource: ApplicationCredential,
    ) -> Result<Next> {
        let (started, client) = (clock::now(), issuer.manager.client());
        let home = namespace_uid(issuer, key, &resource).await;
        let mut pass = Self {
            issuer,
            turn,
            key,
            owner: Owner::new(&resource, home.as_deref().unwrap_or_default()),
            api: Api::namespaced(client.clone(), &key.namespace),
            secrets: Api::namespaced(client.clone(), &key.namespace),
            client,
            caches: Caches::new(issuer.index, &key.namespace),
            status: resource.status.clone().unwrap_or_default(),
            resource,
            users: BTreeMap::new(),
            places: issuer.inbox.remember(key, |memory| memory.watched.places.clone()),
            unconfirmed: false,
        };
        let (before, knows_owner) = (pass.status.conditions.clone(), home.is_ok());
        let worked = match home {
            Ok(_) => pass.work().await,
            Err(error) => Err(error),
        };
        let result = match worked {
            Ok(true) => return Ok(Next::OnChange),
            Err(error) if error.is_lost_race() => return Err(error),
            unfinished => unfinished.map(drop),
        };
        let reported = pass.report(&result, &before, knows_owner).await;
        match result.and(reported) {
            Err(error) if error.is_lost_race() => Err(error),
            Err(error) if error.cause() != Cause::InvalidSpec => {
                pass.rest(started, Some(error.cause()));
                Err(error)
            }
            _ => Ok(Next::After(pass.rest(started, None))),
        }
    }

    /// Returns whether the resource is gone.
    async fn work(&mut self) -> Result<bool> {
        if self.status.ledger().any(|origin| origin.owner.is_none()) {
            self.owner.assign(&mut self.status);
            self.save().await?;
        }
        self.recover().await?;
        if self.status.pending.as_ref().is_some_and(|pending| !self.owner.has_issued(pending)) {
            self.forget_pending(NOT_OURS).await?;
        }
        self.notice_restores().await?;
        let gave_way = self.make_room_for_others().await;
        let done = if self.is_deleting() { self.finalize().await? } else { self.maintain().await.map(|()| false)? };
        if done { Ok(true) } else { gave_way.map(|()| false) }
    }

    async fn maintain(&mut self) -> Result<()> {
        self.edit_finalizers(Edit::default().with(ISSUER_FINALIZER)).await?;
        let issued = match Schedule::parse(&self.resource.spec) {
            Ok(schedule) if !self.resource.spec.suspend => self.issue(schedule).await,
            unscheduled => unscheduled.map(drop),
        };
        // What is in hand may be ahead of what is stored, and nothing more may rest on it.
        if self.resource.status.as_ref().unwrap_or(&ApplicationCredentialStatus::default()) != &self.status {
            return issued;
        }
        // A failure to issue stops none of the others: revoking may be what makes room.
        let (cached, spec) = (self.caches.home(), &self.resource.spec);
        let restarted =
            if spec.restart_consumers && !spec.suspend { self.restart_consumers(&cached).await } else { Ok(()) };
        let retired = self.retire().await;
        let swept = self.unstage_strays(&cached).await;
        let (target, Context { inbox, index, .. }) = (&self.resource.spec.target, self.issuer);
        let stable = (!target.immutable).then_some(&*target.name);
        let claimed = self.status.ledger().map(|origin| &*origin.secret_name).chain(stable);
        let withdrawn = inbox.revoked.withdraw(&self.client, index, self.key, &claimed.collect()).await;
        let needed = self.status.ledger().map(|origin| origin.auth_secret_ref.name.as_str()).collect();
        issued.and(restarted).and(retired).and(swept).and(withdrawn)?;
        login::release(&self.client, index, self.key, &needed).await
    }

    async fn report(&mut self, result: &Result<()>, before: &[Condition], knows_owner: bool) -> Result<()> {
        if let Err(error) = result {
            self.issuer.metrics.issuer_errors.with_label_values(&[format!("{:?}", error.cause())]).inc();
        }
        // A step that failed may have kept these from being judged, which does not make them unused.
        for credential in self.retiring() {
            let judge = || self.caches.usage(&credential, self.places.get(&credential.id)).describe();
            self.users.entry(credential.id.clone()).or_insert_with(judge);
        }
        let (behind, owner) = (self.caches.behind(&self.status), knows_owner.then_some(&self.owner));
        let outcome = Outcome { error: result.as_ref().err(), users: &self.users, behind, owner };
        status::conclude(&self.resource, &mut self.status, &outcome, clock::now());
        self.issuer.metrics.observe_credential(self.key, Some(CredentialGauges::of(&self.status)));
        self.save().await?;
        announce::changes(self.issuer.manager, self.resource.object_ref(&()), before, &self.for_events()).await;
        let inherited = conditions::find(&self.status.conditions, INHERITED);
        if let Some(inherited) = inherited.filter(|_| conditions::find(before, INHERITED).is_none()) {
            self.warn(&inherited.reason, &inherited.message).await;
        }
        Ok(())
    }

    /// The conditions, less the names of other namespaces' objects. More people may read Events than this resource.
    fn for_events(&self) -> Vec<Condition> {
        let mut all = self.status.conditions.clone();
        if self.places.values().any(|place| place.secret.namespace != self.key.namespace) {
            for condition in all.iter_mut().filter(|it| it.type_ == EXPIRING || it.reason == "InUse") {
                "A credential is still in use, also in another namespace: see the status"
                    .clone_into(&mut condition.message);
            }
        }
        all
    }

    /// How long nothing needs doing, unless something changes. A deadline that passed during this pass still counts.
    fn rest(mut self, started: Timestamp, failure: Option<Cause>) -> Duration {
        let deadline =
            Schedule::parse(&self.resource.spec).ok().and_then(|s| status::next_deadline(&self.status, s, started));
        let until_deadline = deadline.map(|time| time.duration_since(clock::now()).try_into().unwrap_or_default());
        let setback = failure.map(Setback::Failed).or(self.unconfirmed.then_some(Setback::Unconfirmed));
        let next_test = failure.is_none().then_some(self.issuer.test_interval);

        let (version, is_deleting) = (inbox::version(&self.resource), self.is_deleting());
        self.places.retain(|id, _| self.status.published().any(|credential| credential.id == *id));
        let watched = Watched { status: self.status, is_deleting, places: self.places };
        let outlook = self.caches.outlook(&watched);
        self.issuer.inbox.watch(self.key, watched);
        self.issuer.inbox.remember(self.key, |memory| {
            let retry = memory.pace.finish(version, outlook, setback);
            let rest = [until_deadline, retry, next_test].into_iter().flatten().fold(LONGEST_REST, Duration::min);
            let rest = rest.max(*lock(&self.turn.retry_after));
            memory.pace.rest_until(Instant::now() + rest);
            rest
        })
    }

    pub fn is_deleting(&self) -> bool {
        self.resource.metadata.deletion_timestamp.is_some()
    }

    pub async fn edit_finalizers(&mut self, edit: Edit) -> Result<()> {
        let edited = edit.apply(&self.api, &self.resource.metadata, NAME).await;
        if let Some(edited) = edited.map_err(|error| Error::of_finalizer("this resource", error))? {
            self.resource = edited;
        }
        Ok(())
    }

    /// Stores the status, provided that nobody has written the resource since it was read.
    pub async fn save(&mut self) -> Result<()> {
        if let Some(stored) = store_status(&self.api, &self.resource, self.status.clone(), NAME).await? {
            self.resource = stored;
        }
        let owners = |status: &ApplicationCredentialStatus| status.ledger().filter(|it| it.owner.is_some()).count();
        if self.resource.status.as_ref().map_or(0, owners) < owners(&self.status) {
            let why = "the apiserver drops the owners from the status: apply the CRDs of this release";
            return Err(Cause::ApiserverRefused.because(why));
        }
        Ok(())
    }

    pub async fn announce(&self, reason: &str, note: &str) {
        announce::event(self.issuer.manager, self.resource.object_ref(&()), EventType::Normal, reason, note).await;
    }

    pub async fn warn(&self, reason: &str, note: &str) {
        announce::event(self.issuer.manager, self.resource.object_ref(&()), EventType::Warning, reason, note).await;
    }
}

/// A resource cannot outlive its Namespace, so one read serves for as long as its own UID is the same.
async fn namespace_uid(issuer: &Context<'_>, key: &Key, resource: &ApplicationCredential) -> Result<String> {
    let known = issuer.inbox.remember(key, |memory| memory.home.clone());
    if let Some((_, uid)) = known.filter(|(of, _)| *of == resource.metadata.uid) {
        return Ok(uid);
    }
    let namespace = Api::<Namespace>::all(issuer.manager.client()).get_metadata(&key.namespace).await?;
    let uid = namespace.uid().ok_or_else(|| Cause::ApiserverError.because("the Namespace has no UID"))?;
    issuer.inbox.remember(key, |memory| memory.home = Some((resource.uid(), uid.clone())));
    Ok(uid)
}
