//! Drives the planner through histories of one consumer, with a model of its operator and of its pods, among other
//! consumers, guards that come and go, and the apiserver's limits.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ObjectMeta;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, from_value, json};

use super::plan;
use crate::{
    api::{Basis, DEFAULT_FINALIZER, GuardReason, Hold, Holder},
    cluster::{
        Consumer, Consumers, Failure, Known, Lookup, NamespaceView, Pod, Presence, Profile, SecretInfo, Workload,
        WorkloadKind, Workloads, holds,
    },
    guard::snapshot::Snapshot,
};

const SECRETS: [&str; 3] = ["a", "b", "c"];
const ALL_ANNOTATIONS: usize = 256 << 10;

#[derive(Debug, Clone, Copy)]
enum Change {
    /// The spec names this Secret.
    Name(usize),
    /// The operator writes the Deployment's template, which mounts this Secret or none.
    WriteTemplate(Option<usize>),
    /// A pod starts: from the Deployment if there is one, and otherwise on what the spec names.
    StartPod,
    /// The oldest pod is gone.
    StopPod,
    /// The operator says Ready at the current generation, whatever the pods are on.
    ClaimReady,
    /// The other consumers all name this Secret, and then all say Ready.
    OthersName(usize),
    OthersReady,
    /// A guard with a new name is created, and the oldest is deleted.
    CreateGuard,
    DeleteGuard,
    /// The time for a new guard to take over runs out.
    EndGracePeriod,
    /// The controller runs, and may fail to list some kind.
    Reconcile(Visibility),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Visibility {
    Full,
    NoConsumers,
    NoPods,
    NoDeployments,
    /// The guards list the profile under a name that it does not have yet.
    NoProfile,
}

/// What stays the same throughout a history.
#[derive(Debug, Clone, Copy)]
struct Parameters {
    /// The label by which the profile finds pods, if it has one. Only `heat` is right.
    selects: Option<&'static str>,
    /// Whether a bare pod refers to its Secret.
    mounts: bool,
    others: usize,
    /// How many bytes the Secrets' own annotations leave.
    room: usize,
}

const PLAIN: Parameters = Parameters { selects: Some("heat"), mounts: false, others: 0, room: ALL_ANNOTATIONS - 8 };

struct GuardModel {
    parameters: Parameters,
    now: Timestamp,
    named: (usize, Timestamp),
    generation: i64,
    ready_at: i64,
    /// Each with the Secret that it really has.
    pods: Vec<(Arc<Pod>, usize)>,
    /// With the Secret that its pods get.
    deployment: Option<(Arc<Workload>, usize)>,
    secrets: [ObjectMeta; 3],
    /// What the others name, since when and at which generation, and what they may have until they are Ready.
    others: (usize, Timestamp, i64),
    others_had: BTreeSet<usize>,
    guards: Vec<String>,
    awaits_successor: bool,
}

impl GuardModel {
    fn new(parameters: Parameters) -> Self {
        let now = Timestamp::UNIX_EPOCH;
        let own = json!({"own": "x".repeat(ALL_ANNOTATIONS - "own".len() - parameters.room)});
        let secret = |name| json!({"name": name, "uid": name, "resourceVersion": "1", "annotations": own});
        let secrets = SECRETS.map(|name| from_value(secret(name)).unwrap());
        Self {
            now,
            named: (0, now),
            generation: 1,
            ready_at: 0,
            pods: Vec::new(),
            deployment: None,
            secrets,
            parameters,
            others: (0, now, 1),
            others_had: BTreeSet::new(),
            guards: vec!["g".to_owned()],
            awaits_successor: false,
        }
    }

    /// Takes the steps, with a reconcile after each.
    fn watch(&mut self, steps: &[Change]) {
        for step in steps {
            self.take(*step);
            self.take(Change::Reconcile(Visibility::Full));
        }
    }

    fn take(&mut self, step: Change) {
        self.now += SignedDuration::from_secs(1);
        let labels =
            SecretInfo::new(&from_value(json!({"labels": {"service": "heat", "owner": "heat"}})).unwrap()).labels;
        match step {
            Change::WriteTemplate(mounted) => {
                let deployment = Workload {
                    kind: WorkloadKind::Deployment,
                    id: Holder::new("Deployment", "heat"),
                    owner: None,
                    terminating: false,
                    labels,
                    secrets: mounted.map(|secret| SECRETS[secret].into()).into_iter().collect(),
                    rolling: false,
                    written: Some(self.now),
                    edited: self.deployment.is_some(),
                    restarted_for: [].into(),
                };
                self.deployment = Some((Arc::new(deployment), mounted.unwrap_or(self.named.0)));
            }
            Change::Name(secret) if secret == self.named.0 => {}
            Change::Name(secret) => (self.named, self.generation) = ((secret, self.now), self.generation + 1),
            Change::StartPod => {
                let name: Box<str> = self.now.to_string().into();
                let workload = self.deployment.as_ref();
                let mounted = || self.parameters.mounts.then(|| SECRETS[self.named.0].into()).into_iter().collect();
                let (created, secrets) =
                    (self.now, workload.map_or_else(mounted, |(workload, _)| workload.secrets.clone()));
                let pod = Pod {
                    uid: name.clone(),
                    name,
                    created,
                    restarted: None,
                    terminating: false,
                    labels,
                    owner: workload.map(|(workload, _)| workload.id.clone()),
                    secrets,
                };
                self.pods.push((Arc::new(pod), workload.map_or(self.named.0, |(_, secret)| *secret)));
            }
            Change::StopPod => _ = self.pods.drain(..self.pods.len().min(1)),
            Change::ClaimReady => self.ready_at = self.generation,
            Change::OthersName(secret) if secret == self.others.0 => {}
            Change::OthersName(secret) => {
                self.others_had.insert(self.others.0);
                self.others = (secret, self.now, self.others.2 + 1);
            }
            Change::OthersReady => self.others_had.clear(),
            Change::CreateGuard => self.guards.push(format!("g{}", self.now.as_second())),
            Change::DeleteGuard => (_, self.awaits_successor) = (self.guards.remove(0), true),
            Change::EndGracePeriod => self.awaits_successor = false,
            Change::Reconcile(visibility) => _ = self.reconcile(visibility),
        }
    }

    /// Places holds, and then releases them. Returns whether either wrote.
    fn reconcile(&mut self, visibility: Visibility) -> bool {
        let is_incomplete = visibility != Visibility::Full
            && (visibility != Visibility::NoDeployments || self.parameters.selects.is_some());
        let mut wrote = false;
        for releasing in [false, true] {
            for planned in plan(&self.snapshot(visibility), self.now).secrets.values() {
                let name = &*planned.secret.name;
                assert!(!(is_incomplete && planned.releases), "a failed list released {name}");
                if if releasing { planned.releases } else { planned.adds } {
                    let meta = self.secrets.iter_mut().find(|meta| meta.name.as_deref() == Some(name)).unwrap();
                    store(meta, &if releasing { planned.kept() } else { planned.all() });
                    assert!(releasing || SecretInfo::new(meta).is_marked(), "a cache released {name}");
                    wrote = true;
                }
            }
        }
        wrote
    }

    fn snapshot(&self, visibility: Visibility) -> Snapshot {
        let pods =
            self.parameters.selects.map(|label| json!({"matchLabels": {"service": label}, "nameLabel": "owner"}));
        let spec = json!({"kind": "Heat", "secretPaths": ["spec.secret"], "pods": pods});
        let profile = Arc::new(Profile::parse("heat", &from_value(spec).unwrap()).unwrap());
        let consumer = |(secret, written, generation): (usize, Timestamp, i64), ready_at: i64| {
            let managers = json!([{"time": written, "fieldsV1": {"f:spec": {"f:secret": {}}}}]);
            let heat = json!({
                "metadata": {"name": "heat", "uid": "1", "generation": generation, "managedFields": managers},
                "spec": {"secret": SECRETS[secret]},
                "status": {"observedGeneration": ready_at, "conditions": [{"type": "Ready", "status": "True"}]},
            });
            profile.read(from_value(heat).unwrap())
        };
        let other = consumer(self.others, if self.others_had.is_empty() { self.others.2 } else { 0 });
        let others =
            (0..self.parameters.others).map(|number| Consumer { name: format!("other-{number:05}"), ..other.clone() });
        let heat = consumer((self.named.0, self.named.1, self.generation), self.ready_at);
        let items = [heat].into_iter().chain(others).map(Arc::new).collect();
        let consumers = Consumers { profile, resource: "heats".to_owned(), items };
        let workloads = self.deployment.iter().map(|(deployment, _)| deployment.clone()).collect();
        let pods = self.pods.iter().map(|(pod, _)| pod.clone()).collect();
        let listed = if visibility == Visibility::NoProfile { "renamed" } else { "heat" };
        let guard = |name| from_value(json!({"metadata": {"name": name}, "spec": {"profiles": [listed]}})).unwrap();
        let unless =
            |hidden| if visibility == hidden { Err(Failure::new(GuardReason::ListFailed, "down")) } else { Ok(()) };
        let deployments = (WorkloadKind::Deployment, unless(Visibility::NoDeployments).map(|()| workloads));
        Snapshot {
            guards_undefined: false,
            awaits_successor: self.awaits_successor,
            guards: self.guards.iter().map(|name| Arc::new(guard(name))).collect(),
            view: NamespaceView {
                terminating: false,
                secrets: self.secrets.iter().map(|meta| Arc::new(SecretInfo::new(meta))).collect(),
                workloads: Ok(Workloads::partial(unless(Visibility::NoPods).map(|()| pods), [deployments])),
                profiles: Ok([("heat".to_owned(), unless(Visibility::NoConsumers).map(|()| consumers))].into()),
            },
            listings: BTreeMap::new(),
        }
    }

    fn is_held(&self, secret: usize) -> bool {
        SecretInfo::new(&self.secrets[secret]).has_finalizer(DEFAULT_FINALIZER)
    }

    /// What a guard can know to be in use: a pod's Secret counts if the profile finds the pod, or the pod refers to it.
    fn in_use(&self) -> BTreeSet<usize> {
        let is_seen =
            |(pod, _): &&(Arc<Pod>, usize)| self.parameters.selects == Some("heat") || !pod.secrets.is_empty();
        let of_others = self.others_had.iter().copied().chain([self.others.0]).filter(|_| self.parameters.others > 0);
        self.pods.iter().filter(is_seen).map(|(_, secret)| *secret).chain([self.named.0]).chain(of_others).collect()
    }
}

/// Applies the real patch, so that the record goes through its stored form. Like the apiserver, refuses one too large.
fn store(meta: &mut ObjectMeta, holds: &[Cow<Hold>]) {
    let holds = Vec::from_iter(holds.iter().map(Cow::as_ref));
    let patch: Value = holds::patch(&SecretInfo::new(meta), &holds).unwrap().unwrap()["metadata"].take();
    let mut after = meta.clone();
    after.finalizers = from_value(patch["finalizers"].clone()).unwrap();
    for (map, changes) in [(&mut after.annotations, &patch["annotations"]), (&mut after.labels, &patch["labels"])] {
        for (key, value) in changes.as_object().into_iter().flatten() {
            match value.as_str() {
                Some(value) => map.get_or_insert_default().insert(key.clone(), value.to_owned()),
                None => map.get_or_insert_default().remove(key),
            };
        }
    }
    let size: usize = after.annotations.iter().flatten().map(|(key, value)| key.len() + value.len()).sum();
    if size <= ALL_ANNOTATIONS && after.labels.iter().flatten().all(|(_, value)| value.len() <= 63) {
        *meta = after;
    }
}

#[test]
fn a_young_pod_of_an_old_template_is_no_rollout() {
    let mut model = GuardModel::new(PLAIN);
    model.watch(&[
        Change::WriteTemplate(None),
        Change::StartPod,
        Change::Name(1),
        Change::StopPod,
        Change::StartPod,
        Change::ClaimReady,
    ]);
    assert!(model.is_held(0));
    model.watch(&[Change::StopPod, Change::WriteTemplate(None), Change::StartPod]);
    assert!(!model.is_held(0));
}

#[test]
fn going_back_needs_no_rollout_of_a_template_that_never_moved() {
    let mut model = GuardModel::new(PLAIN);
    model.watch(&[Change::WriteTemplate(None), Change::Name(1), Change::Name(0), Change::StartPod]);
    assert!(model.is_held(1));
    model.watch(&[Change::ClaimReady]);
    assert!(!model.is_held(1));
}

#[test]
fn going_back_keeps_the_other_secret_for_a_restart_that_a_slow_node_may_have_dated_too_early() {
    for (minutes_before, is_held) in [(-1, true), (14, true), (16, false)] {
        let mut model = GuardModel::new(PLAIN);
        model.watch(&[Change::StartPod]);
        model.now += SignedDuration::from_hours(1);
        model.watch(&[Change::Name(1)]);
        let restarted = model.now - SignedDuration::from_mins(minutes_before);
        Arc::get_mut(&mut model.pods[0].0).unwrap().restarted = Some(restarted);
        model.now += SignedDuration::from_mins(2);
        model.watch(&[Change::Name(0), Change::ClaimReady]);
        assert_eq!(model.is_held(1), is_held, "a restart {minutes_before} minutes before");
    }
}

#[test]
fn a_template_or_a_pod_that_mounts_the_old_secret_keeps_it() {
    let mut model = GuardModel::new(PLAIN);
    model.watch(&[Change::WriteTemplate(Some(0)), Change::Name(1), Change::WriteTemplate(Some(0)), Change::ClaimReady]);
    assert!(model.is_held(0));
    model.watch(&[Change::StartPod, Change::WriteTemplate(Some(1))]);
    assert!(model.is_held(0));
    model.watch(&[Change::StopPod]);
    assert!(!model.is_held(0));
}

#[test]
fn a_secret_that_is_deleted_with_its_guard_gives_the_consumer_time_to_follow() {
    let mut model = GuardModel::new(PLAIN);
    model.watch(&[Change::StartPod]);
    (model.secrets[0].deletion_timestamp, model.guards) = (Some(Time(model.now)), Vec::new());
    model.now += SignedDuration::from_secs(8);
    model.take(Change::Reconcile(Visibility::Full));
    assert!(model.is_held(0));
    model.take(Change::Reconcile(Visibility::Full));
    assert!(!model.is_held(0));
}

#[test]
fn any_number_of_consumers_hold_a_secret_however_little_room_it_has() {
    for room in [0, 5000, PLAIN.room] {
        let mut model = GuardModel::new(Parameters { others: 3000, room, ..PLAIN });
        model.watch(&[Change::StartPod, Change::Name(1), Change::OthersName(1), Change::ClaimReady]);
        assert!(model.is_held(0) && model.is_held(1));
        model.watch(&[Change::OthersReady]);
        assert!(model.is_held(0), "the pod is from before the change");
        model.watch(&[Change::StopPod]);
        assert!(!model.is_held(0) && !SecretInfo::new(&model.secrets[0]).is_marked());
        assert!(!model.reconcile(Visibility::Full));
    }
}

#[test]
fn without_a_guard_a_rotation_is_finished_and_then_everything_goes() {
    let mut model = GuardModel::new(Parameters { mounts: true, ..PLAIN });
    model.watch(&[
        Change::StartPod,
        Change::Name(1),
        Change::DeleteGuard,
        Change::EndGracePeriod,
        Change::StartPod,
        Change::ClaimReady,
    ]);
    assert!(model.is_held(0) && model.is_held(1));
    model.watch(&[Change::StopPod, Change::EndGracePeriod]);
    assert!(!model.is_held(0) && !model.is_held(1));
}

#[test]
fn any_number_of_resources_hold_their_login_until_none_names_it() {
    let mut model = GuardModel::new(Parameters { room: 20_000, ..PLAIN });
    model.guards.clear();
    let holds_of = |meta: &ObjectMeta| SecretInfo::new(meta).holds().to_vec();
    for number in 0..500 {
        let (holder, since) = (Holder::new("ApplicationCredential", &format!("cloud-{number}")), model.now);
        let own = Hold { holder, guard: None, finalizer: DEFAULT_FINALIZER.to_owned(), since, basis: Basis::Login };
        let secret = SecretInfo::new(&model.secrets[1]);
        let fitted = holds::fit_logins(&secret, &Vec::from_iter(secret.holds().iter().chain([&own])));
        store(&mut model.secrets[1], &Vec::from_iter(fitted.iter().map(Cow::Borrowed)));
        assert_eq!(holds_of(&model.secrets[1]), fitted, "the write was refused");
    }
    let is_released = |model: &GuardModel, logins: Known<&[&str]>| {
        let listing = logins.map(|names| names.iter().map(|name| ((*name).into(), Presence::Present)).collect());
        let snapshot = Snapshot { listings: [(Lookup::Logins, listing)].into(), ..model.snapshot(Visibility::Full) };
        plan(&snapshot, model.now).secrets["b"].releases
    };
    assert!(!is_released(&model, Ok(&[])), "some resources have holds of their own");
    let shared = holds_of(&model.secrets[1]).into_iter().filter(|hold| hold.basis == Basis::Logins);
    store(&mut model.secrets[1], &Vec::from_iter(shared.map(Cow::Owned)));
    assert!(!is_released(&model, Ok(&["b"])) && !is_released(&model, Err(Failure::new(GuardReason::Forbidden, "no"))));
    assert!(is_released(&model, Ok(&["a"])));
}

fn any_parameters() -> impl Strategy<Value = Parameters> {
    let selects = prop::sample::select(vec![Some("heat"), Some("heat"), Some("typo"), None]);
    let sizes = prop::sample::select(vec![(0, PLAIN.room), (0, PLAIN.room), (2, 0), (12, 0), (12, 3000)]);
    (selects, any::<bool>(), sizes).prop_map(|(selects, mounts, (others, room))| Parameters {
        selects,
        mounts,
        others,
        room,
    })
}

/// What happens between two checks. A new name is always seen, though perhaps late: what is never seen cannot be held.
fn actions() -> impl Strategy<Value = Vec<Change>> {
    let alone = prop::sample::select(vec![
        Change::StartPod,
        Change::StopPod,
        Change::ClaimReady,
        Change::Reconcile(Visibility::Full),
        Change::Reconcile(Visibility::NoConsumers),
        Change::Reconcile(Visibility::NoPods),
        Change::Reconcile(Visibility::NoDeployments),
        Change::Reconcile(Visibility::NoProfile),
        Change::OthersReady,
    ]);
    let (seen, meanwhile) = (Change::Reconcile(Visibility::Full), prop::collection::vec(alone.clone(), 0..3));
    let naming = (0..SECRETS.len()).prop_flat_map(|secret| {
        prop::sample::select(vec![Change::Name(secret), Change::Name(secret), Change::OthersName(secret)])
    });
    let rotation = (naming, meanwhile).prop_map(move |(name, meanwhile)| [vec![name], meanwhile, vec![seen]].concat());
    let rename = prop::sample::select(vec![
        vec![Change::CreateGuard, seen, Change::DeleteGuard, Change::EndGracePeriod, seen],
        vec![Change::CreateGuard, Change::DeleteGuard, Change::EndGracePeriod, seen],
        vec![Change::DeleteGuard, seen, Change::CreateGuard, Change::EndGracePeriod, seen],
    ]);
    prop_oneof![6 => alone.prop_map(|step| vec![step]), 3 => rotation, 1 => rename]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 128,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_history_exposes_a_secret_in_use_or_holds_one_for_ever(
        parameters in any_parameters(),
        history in prop::collection::vec(actions(), 0..30),
    ) {
        let mut model = GuardModel::new(parameters);
        model.take(Change::Reconcile(Visibility::Full));
        for steps in history {
            steps.into_iter().for_each(|step| model.take(step));
            for secret in model.in_use() {
                prop_assert!(model.is_held(secret), "{} is in use and not held", SECRETS[secret]);
            }
        }
        model.pods.clear();
        model.watch(&[Change::StartPod, Change::ClaimReady, Change::OthersReady, Change::EndGracePeriod]);
        for secret in 0..SECRETS.len() {
            prop_assert_eq!(model.is_held(secret), model.in_use().contains(&secret));
        }
        prop_assert!(!model.reconcile(Visibility::Full), "it wrote with nothing changed");
        model.watch(&[Change::DeleteGuard, Change::EndGracePeriod]);
        prop_assert!((0..SECRETS.len()).all(|secret| !model.is_held(secret)), "a hold outlived its guard");
    }

    /// What a holder names may go unheld while there is no guard. What it is leaving may not, as no guard could tell.
    #[test]
    fn a_guard_that_comes_late_inherits_every_rotation(
        parameters in any_parameters(),
        before in prop::collection::vec(actions(), 0..10),
        after in prop::collection::vec(actions(), 0..10),
    ) {
        let mut model = GuardModel::new(Parameters { selects: Some("heat"), ..parameters });
        let seen = Change::Reconcile(Visibility::Full);
        let gap = vec![Change::DeleteGuard, Change::EndGracePeriod, seen, Change::CreateGuard, seen];
        model.take(Change::Reconcile(Visibility::Full));
        for steps in before.into_iter().chain([gap]).chain(after) {
            steps.into_iter().for_each(|step| model.take(step));
            for secret in model.in_use() {
                prop_assert!(model.is_held(secret), "{} is in use and not held", SECRETS[secret]);
            }
        }
    }
}
