//! The reconciler of a namespace: its Trustee, and whether that holds the namespace's images and keys.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use handover_common::{
    conditions::{self, Condition, READY},
    finalizer::Edit,
    lock,
    output::causes,
    process::{EventType, Next, Shell},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Resource, ResourceExt,
    api::ListParams,
    core::{NamespaceResourceScope, object::HasStatus},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Notify;

use super::{
    client::Kbs,
    connection,
    delivery::{Delivered, Delivery, Last, Repair},
    managed,
    record::Owner,
    report::{self, Evidence, Step},
    wanted::{self, Approved, Inherited},
};
use crate::{
    api::{ApprovedImage, AttestationKey, BootPlatform, FINALIZER, Trustee},
    controller::{Error, Settings},
    metrics::Metrics,
    status::{self, Reason, Verdict},
    upstream::{self, UpstreamKey},
};

/// Even if nothing seems to have changed, everything is done again after this long.
const RESYNC: Duration = Duration::from_secs(60);

pub struct Publisher {
    shell: Shell,
    metrics: Arc<Metrics>,
    settings: Settings,
    changed: Mutex<BTreeSet<Arc<str>>>,
    memories: Mutex<BTreeMap<Arc<str>, Memory>>,
    /// By URL. Two namespaces may name one Trustee, and a test of one must not meet a read of the other.
    turns: Mutex<BTreeMap<String, Weak<tokio::sync::Mutex<()>>>>,
    upstream_found: Notify,
}

/// How the last full pass left a Trustee. It only saves work: a check that finds the same needs no lists or reads.
struct Memory {
    trustee: Trustee,
    kbs: Result<Arc<Kbs>, Verdict>,
    last: Option<Last>,
    /// Why Trustee did not answer, if it did not.
    silence: Option<Verdict>,
    upstream_missing: bool,
    good_until: Instant,
}

impl Publisher {
    pub fn new(shell: Shell, metrics: Arc<Metrics>, settings: Settings) -> Self {
        Self {
            shell,
            metrics,
            settings,
            changed: Mutex::default(),
            memories: Mutex::default(),
            turns: Mutex::default(),
            upstream_found: Notify::new(),
        }
    }

    /// Says that an object of the namespace has changed.
    pub fn note_change(&self, namespace: &Arc<str>) {
        lock(&self.changed).insert(namespace.clone());
    }

    /// Completes once upstream's AttestationKey kind was found to exist.
    pub async fn upstream_found(&self) {
        self.upstream_found.notified().await;
    }

    pub async fn reconcile(&self, namespace: Arc<str>) -> Result<Next, Error> {
        let changed = lock(&self.changed).remove(&namespace);
        let mut memory = lock(&self.memories).remove(&namespace);
        let undisturbed = match &mut memory {
            Some(memory) if !changed => self.is_as_left(&namespace, memory).await,
            _ => false,
        };
        let result = if undisturbed { Ok(()) } else { self.full_pass(&namespace, &mut memory).await };
        let next = match memory {
            Some(memory) => {
                lock(&self.memories).insert(namespace.clone(), memory);
                Next::After(self.settings.check_interval)
            }
            None => Next::OnChange,
        };
        if result.is_err() {
            self.note_change(&namespace);
        }
        result.map(|()| next)
    }

    async fn is_as_left(&self, namespace: &str, memory: &mut Memory) -> bool {
        if Instant::now() >= memory.good_until {
            return false;
        }
        if memory.upstream_missing
            && !matches!(upstream::list(self.shell.client(), namespace, "AttestationKey").await, Ok(None))
        {
            return false;
        }
        let kbs = match (self.connect(&memory.trustee, memory.kbs.clone().ok()).await, &memory.kbs) {
            (Ok(kbs), Ok(old)) if Arc::ptr_eq(old, &kbs) => kbs,
            (now, before) => return now.is_err_and(|why| before.as_ref().err() == Some(&why)),
        };
        let _turn = self.turn(&kbs).await;
        match (&memory.silence, &mut memory.last) {
            (Some(before), _) => kbs.takes_token().await.is_err_and(|why| why == *before),
            (None, Some(last)) => last.still_stands(&kbs).await,
            (None, None) => false,
        }
    }

    async fn turn(&self, kbs: &Kbs) -> tokio::sync::OwnedMutexGuard<()> {
        let turn = {
            let mut turns = lock(&self.turns);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let slot = turns.entry(kbs.endpoint().url.trim_end_matches('/').to_owned()).or_default();
            let turn = slot.upgrade().unwrap_or_default();
            *slot = Arc::downgrade(&turn);
            turn
        };
        turn.lock_owned().await
    }

    async fn full_pass(&self, namespace: &str, memory: &mut Option<Memory>) -> Result<(), Error> {
        let (images, mut keys) =
            (self.list::<ApprovedImage>(namespace).await?, self.list::<AttestationKey>(namespace).await?);
        let trustees = self.list::<Trustee>(namespace).await?;
        let platforms = self.api::<BootPlatform>(namespace).list_metadata(&ListParams::default()).await?;
        let platforms = platforms.iter().map(ResourceExt::name_any).collect();
        let keys_incomplete = self.hold(namespace, &mut keys).await?;
        let mut approved = Approved { images, platforms, keys, keys_incomplete, upstream_keys: Ok(Vec::new()) };
        let Some(trustee) = report::active(&trustees) else {
            *memory = None;
            self.metrics.forget(namespace);
            return self.report_objects(namespace, &approved, None).await;
        };

        let mut upstream_missing = false;
        if !trustee.spec.ignore_upstream_keys {
            match upstream::list(self.shell.client(), namespace, "AttestationKey").await {
                Ok(None) => upstream_missing = true,
                Ok(Some(keys)) => {
                    self.upstream_found.notify_one();
                    approved.upstream_keys = Ok(keys.iter().map(UpstreamKey::from).collect());
                }
                Err(error) => {
                    let message =
                        format!("no key is removed while upstream's cannot be listed: {}", causes(error.as_ref()));
                    approved.upstream_keys = Err(Reason::ListFailed.because(message));
                }
            }
        }

        let image = self.settings.trustee_image.as_deref();
        let rollout = match &trustee.spec.managed {
            Some(_) if self.settings.external_only => {
                Some(Reason::NotOurs.because("pcr-store runs with --external-only").into())
            }
            Some(spec) => Some(managed::converge(&self.shell, trustee, spec, image).await),
            None => None,
        };
        let url = connection::url(trustee);
        let before =
            memory.take().filter(|it| it.trustee.uid() == trustee.uid() && connection::url(&it.trustee) == url);
        let (kbs, mut last) = before.map_or((None, None), |before| (before.kbs.ok(), before.last));
        let kbs = match rollout.as_ref().and_then(|rollout| rollout.shortfall.as_ref()) {
            Some(why) if why.reason == Reason::NotOurs => Err(why.clone()),
            _ => self.connect(trustee, kbs).await,
        };
        let owner = self.namespace_uid(namespace).await.map(|uid| Owner::new(trustee, &uid, &url));
        let now = Timestamp::now();
        let delivered = match (&kbs, &owner) {
            (Ok(kbs), Ok(owner)) => {
                let _turn = self.turn(kbs).await;
                Delivery { kbs, trustee, owner, approved: &approved, now }.run(&mut last).await
            }
            (Err(why), _) | (_, Err(why)) => {
                Delivered::nothing(wanted::wanted(&approved, trustee, &Inherited::default(), now), why.clone())
            }
        };
        self.count_writes(namespace, trustee, &delivered).await;

        let (evidence, wanted) = (Evidence { trustee, delivered: &delivered }, &delivered.wanted);
        let status = report::trustee(&evidence, owner.as_ref().ok(), rollout.as_ref(), Timestamp::now());
        // These may pass without any change that a watch or a check would show.
        let unfinished = conditions::find(&status.conditions, READY).is_some_and(|ready| {
            [Reason::ListFailed, Reason::DeploymentFailed, Reason::Restoring].iter().any(|it| it.word() == ready.reason)
        });
        *memory = Some(Memory {
            trustee: trustee.clone(),
            kbs,
            last,
            silence: delivered
                .pcrs
                .clone()
                .err()
                .filter(|why| matches!(why.reason, Reason::TrusteeUnreachable | Reason::TrusteeHung)),
            upstream_missing,
            good_until: Instant::now() + if unfinished { Duration::ZERO } else { RESYNC },
        });

        self.metrics.clear(namespace);
        for (gauges, value) in [
            (&self.metrics.combinations, wanted.combinations),
            (&self.metrics.request_bytes, wanted.needed_bytes),
            (&self.metrics.request_limit, trustee.request_limit()),
            (&self.metrics.in_step, conditions::is_true(&status.conditions, READY).into()),
        ] {
            gauges.with_label_values(&[namespace]).set(value.try_into().unwrap_or(i64::MAX));
        }
        // First, so that a kill cannot let a key go before its paths are in the status. Trustee has them in any case.
        let own = self.apply(trustee, Step::Report(status), |status| &status.conditions).await;
        let objects = self.report_objects(namespace, &approved, Some(&evidence)).await;
        own?;
        for other in trustees.iter().filter(|other| other.uid() != trustee.uid()) {
            let status = report::bystander(other, trustee, Timestamp::now());
            self.apply(other, Step::Report(status), |status| &status.conditions).await?;
        }
        objects
    }

    async fn namespace_uid(&self, namespace: &str) -> Result<String, Verdict> {
        match Api::<Namespace>::all(self.shell.client()).get_metadata(namespace).await {
            Ok(found) => Ok(found.uid().unwrap_or_default()),
            Err(error) => Err(Reason::ListFailed.because(format!(
                "nothing is written without the UID of the Namespace, which tells whose the values are: {}",
                causes(&error)
            ))),
        }
    }

    /// Gives each key its finalizer. A new key that is refused one is taken out of `keys`, so that it cannot stop the
    /// rest from being published. The list is then incomplete, and the verdict says why.
    async fn hold(&self, namespace: &str, keys: &mut Vec<AttestationKey>) -> Result<Option<Verdict>, Error> {
        let (api, mut refused) = (self.api::<AttestationKey>(namespace), None);
        for key in std::mem::take(keys) {
            if key.metadata.deletion_timestamp.is_some() {
                keys.push(key);
                continue;
            }
            match Edit::default().with(FINALIZER).apply(&api, &key.metadata, crate::NAME).await.map_err(Error::from) {
                Ok(held) => keys.push(held.unwrap_or(key)),
                Err(Error::Kube(kube::Error::Api(status))) if status.is_conflict() || status.is_not_found() => {
                    return Err(kube::Error::Api(status).into());
                }
                Err(error) => {
                    let (name, why) = (key.name_any(), causes(&error));
                    let message = format!("no key is removed while key {name} cannot be given its finalizer: {why}");
                    refused = Some(Reason::ListFailed.because(message));
                    if key.status.as_ref().is_some_and(|status| status.ak_public.is_some()) {
                        keys.push(key);
                    }
                }
            }
        }
        Ok(refused)
    }

    /// Reads the credentials anew, and keeps the `old` connection if they are the same.
    async fn connect(&self, trustee: &Trustee, old: Option<Arc<Kbs>>) -> Result<Arc<Kbs>, Verdict> {
        let endpoint = connection::endpoint(&self.api(&trustee.namespace().unwrap_or_default()), trustee).await?;
        match old.filter(|old| *old.endpoint() == endpoint) {
            Some(old) => Ok(old),
            None => Ok(Arc::new(Kbs::new(endpoint)?.of_replica(self.shell.clone()))),
        }
    }

    async fn count_writes(&self, namespace: &str, trustee: &Trustee, delivered: &Delivered) {
        self.metrics.writes.with_label_values(&[namespace]).inc_by(delivered.writes as u64);
        let (type_, reason, note) = match delivered.repair {
            Some(Repair::Content) => {
                (EventType::Normal, "Repaired", "Trustee had lost or could not use what we wrote, and holds it again")
            }
            Some(Repair::Policy) => {
                (EventType::Warning, "PolicyRestored", "someone had replaced a policy of ours, and it is back in force")
            }
            None => return,
        };
        self.metrics.repairs.with_label_values(&[namespace]).inc();
        self.shell.event(trustee.object_ref(&()), type_, reason, note).await;
    }

    /// Acts on every image and key. One that fails does not hold up the others.
    async fn report_objects(
        &self,
        namespace: &str,
        approved: &Approved,
        evidence: Option<&Evidence<'_>>,
    ) -> Result<(), Error> {
        let mut results = Vec::new();
        for image in &approved.images {
            let step = report::image(image, approved, evidence, Timestamp::now());
            results.push(("ApprovedImage", self.apply(image, step, |status| &status.conditions).await));
        }
        for key in &approved.keys {
            let step = report::key(key, approved, evidence, Timestamp::now());
            results.push(("AttestationKey", self.apply(key, step, |status| &status.conditions).await));
        }
        for (kind, result) in &results {
            if let Ok(Some(state)) = result {
                self.metrics.objects.with_label_values(&[namespace, kind, state]).inc();
            }
        }
        results.into_iter().try_for_each(|(_, result)| result.map(drop))
    }

    /// Carries out a step, and returns the object's state for the metrics unless it was released.
    async fn apply<K>(
        &self,
        object: &K,
        step: Step<K::Status>,
        conditions_of: impl Fn(&K::Status) -> &Vec<Condition>,
    ) -> Result<Option<&'static str>, Error>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + HasStatus<Status: PartialEq>,
        K: Clone + Debug + Serialize + DeserializeOwned,
    {
        let api = self.api::<K>(&object.namespace().unwrap_or_default());
        let ready = |status: &K::Status| conditions::find(conditions_of(status), READY).cloned();
        let status = match step {
            Step::Leave => return Ok(Some("uncommitted")),
            Step::Report(status) => status,
            Step::Release => {
                Edit::default().without(FINALIZER).apply(&api, object.meta(), crate::NAME).await?;
                return Ok(None);
            }
        };
        let (before, Some(now)) = (object.status().and_then(ready), ready(&status)) else { return Ok(None) };
        let is_ready = now.status == "True";
        if status::write(&api, object, status).await? && before.is_none_or(|before| before.reason != now.reason) {
            let type_ = if is_ready || now.reason == Reason::RollingOut.word() {
                EventType::Normal
            } else {
                EventType::Warning
            };
            self.shell.event(object.object_ref(&()), type_, &now.reason, &now.message).await;
        }
        let waiting = if object.meta().deletion_timestamp.is_some() { "withdrawing" } else { "unpublished" };
        Ok(Some(if is_ready { "ready" } else { waiting }))
    }

    /// One consistent read from storage. If it fails, nothing is published.
    async fn list<K>(&self, namespace: &str) -> Result<Vec<K>, Error>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned,
    {
        Ok(self.api(namespace).list(&ListParams::default()).await?.items)
    }

    fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.shell.client(), namespace)
    }
}
