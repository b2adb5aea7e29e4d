//! Drives the planner through histories of one consumer, with a model of its operator and of its pods.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ObjectMeta;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, from_value, json};

use super::{
    holds::{self, Hold},
    plan::{SecretPlan, plan},
};
use crate::{
    api::{DEFAULT_FINALIZER, HOLDS_ANNOTATION},
    cluster::{
        Consumers, Failure, Holder, Pod, Profile, Reason, Runtime, SecretInfo, Snapshot, Workload, WorkloadKind,
    },
};

const SECRETS: [&str; 3] = ["a", "b", "c"];

#[derive(Debug, Clone, Copy)]
enum Step {
    /// The spec names this Secret.
    Name(usize),
    /// The operator writes the Deployment's template, which mounts this Secret or none.
    Roll(Option<usize>),
    /// A pod starts: from the Deployment if there is one, and otherwise on what the spec names.
    StartPod,
    /// The oldest pod is gone.
    StopPod,
    /// The operator says Ready at the current generation, whatever the pods are on.
    ClaimReady,
    /// The controller runs, and may fail to list the consumers or the pods.
    Reconcile(Sight),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Sight {
    Full,
    NoConsumers,
    NoPods,
}

struct World {
    now: Timestamp,
    named: (usize, Timestamp),
    generation: i64,
    ready_at: i64,
    /// Each with the Secret that it really has.
    pods: Vec<(Arc<Pod>, usize)>,
    /// With the Secret that its pods get.
    deployment: Option<(Arc<Workload>, usize)>,
    secrets: [ObjectMeta; 3],
    guarded: bool,
}

impl World {
    fn new() -> Self {
        let now = Timestamp::UNIX_EPOCH;
        let secrets =
            SECRETS.map(|name| from_value(json!({"name": name, "uid": name, "resourceVersion": "1"})).unwrap());
        Self {
            now,
            named: (0, now),
            generation: 1,
            ready_at: 0,
            pods: Vec::new(),
            deployment: None,
            secrets,
            guarded: true,
        }
    }

    /// Takes the steps, with a reconcile after each.
    fn watch(&mut self, steps: &[Step]) {
        for step in steps {
            self.take(*step);
            self.take(Step::Reconcile(Sight::Full));
        }
    }

    fn take(&mut self, step: Step) {
        self.now += SignedDuration::from_secs(1);
        let labels = SecretInfo::new(&from_value(json!({"labels": {"service": "heat"}})).unwrap()).labels;
        match step {
            Step::Roll(mounted) => {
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
            Step::Name(secret) if secret == self.named.0 => {}
            Step::Name(secret) => (self.named, self.generation) = ((secret, self.now), self.generation + 1),
            Step::StartPod => {
                let name: Box<str> = self.now.to_string().into();
                let maker = self.deployment.as_ref();
                let (created, secrets) = (self.now, maker.map(|(maker, _)| maker.secrets.clone()).unwrap_or_default());
                let pod = Pod {
                    uid: name.clone(),
                    name,
                    created,
                    restarted: None,
                    terminating: false,
                    labels,
                    owner: maker.map(|(maker, _)| maker.id.clone()),
                    secrets,
                };
                self.pods.push((Arc::new(pod), maker.map_or(self.named.0, |(_, secret)| *secret)));
            }
            Step::StopPod => _ = self.pods.drain(..self.pods.len().min(1)),
            Step::ClaimReady => self.ready_at = self.generation,
            Step::Reconcile(sight) => _ = self.reconcile(sight),
        }
    }

    /// Returns whether it wrote.
    fn reconcile(&mut self, sight: Sight) -> bool {
        let plan = plan(&self.snapshot(sight), self.now);
        let writes: Vec<&SecretPlan> = plan.secrets.values().filter(|found| found.adds() || found.releases()).collect();
        for planned in &writes {
            assert!(sight == Sight::Full || !planned.releases(), "a failed list released {}", planned.secret.name);
            let meta = self.secrets.iter_mut().find(|meta| meta.name.as_deref() == Some(&planned.secret.name)).unwrap();
            store(meta, &planned.kept());
        }
        !writes.is_empty()
    }

    fn snapshot(&self, sight: Sight) -> Snapshot {
        let spec =
            json!({"kind": "Heat", "secretPaths": ["spec.secret"], "pods": {"matchLabels": {"service": "heat"}}});
        let profile = Arc::new(Profile::parse("heat", &from_value(spec).unwrap()).unwrap());
        let managers = json!([{"time": self.named.1, "fieldsV1": {"f:spec": {"f:secret": {}}}}]);
        let heat = json!({
            "metadata": {"name": "heat", "uid": "1", "generation": self.generation, "managedFields": managers},
            "spec": {"secret": SECRETS[self.named.0]},
            "status": {"observedGeneration": self.ready_at, "conditions": [{"type": "Ready", "status": "True"}]},
        });
        let items = vec![Arc::new(profile.read(from_value(heat).unwrap()))];
        let consumers = Consumers { profile, resource: "heats".to_owned(), items };
        let workloads = self.deployment.iter().map(|(deployment, _)| deployment.clone()).collect();
        let runtime = Runtime::new(self.pods.iter().map(|(pod, _)| pod.clone()).collect(), workloads);
        let guard = from_value(json!({"metadata": {"name": "g"}, "spec": {"profiles": ["heat"]}})).unwrap();
        let failure = || Failure::new(Reason::ListFailed, "down");
        Snapshot {
            terminating: false,
            guards: Vec::from_iter(self.guarded.then(|| Arc::new(guard))),
            secrets: self.secrets.iter().map(|meta| Arc::new(SecretInfo::new(meta))).collect(),
            runtime: if sight == Sight::NoPods { Err(failure()) } else { Ok(runtime) },
            profiles: Ok([(
                "heat".to_owned(),
                if sight == Sight::NoConsumers { Err(failure()) } else { Ok(consumers) },
            )]
            .into()),
            presence: BTreeMap::new(),
        }
    }

    fn is_held(&self, secret: usize) -> bool {
        SecretInfo::new(&self.secrets[secret]).has_finalizer(DEFAULT_FINALIZER)
    }
}

/// Applies the real patch, so that the record goes through its stored form.
fn store(meta: &mut ObjectMeta, holds: &[&Hold]) {
    let secret = SecretInfo::new(meta);
    let patch: Value = holds::edit(&secret, holds).patch(&secret.precondition()).unwrap().unwrap()["metadata"].take();
    meta.finalizers = from_value(patch["finalizers"].clone()).unwrap();
    let record = patch["annotations"][HOLDS_ANNOTATION].as_str();
    meta.annotations = record.map(|record| [(HOLDS_ANNOTATION.to_owned(), record.to_owned())].into());
}

#[test]
fn a_young_pod_of_an_old_template_is_no_rollout() {
    let mut world = World::new();
    world.watch(&[Step::Roll(None), Step::StartPod, Step::Name(1), Step::StopPod, Step::StartPod, Step::ClaimReady]);
    assert!(world.is_held(0));
    world.watch(&[Step::StopPod, Step::Roll(None), Step::StartPod]);
    assert!(!world.is_held(0));
}

#[test]
fn going_back_needs_no_rollout_of_a_template_that_never_moved() {
    let mut world = World::new();
    world.watch(&[Step::Roll(None), Step::Name(1), Step::Name(0), Step::StartPod]);
    assert!(world.is_held(1));
    world.watch(&[Step::ClaimReady]);
    assert!(!world.is_held(1));
}

#[test]
fn a_template_or_a_pod_that_mounts_the_old_secret_keeps_it() {
    let mut world = World::new();
    world.watch(&[Step::Roll(Some(0)), Step::Name(1), Step::Roll(Some(0)), Step::ClaimReady]);
    assert!(world.is_held(0));
    world.watch(&[Step::StartPod, Step::Roll(Some(1))]);
    assert!(world.is_held(0));
    world.watch(&[Step::StopPod]);
    assert!(!world.is_held(0));
}

#[test]
fn a_secret_that_is_deleted_with_its_guard_gives_the_consumer_time_to_follow() {
    let mut world = World::new();
    world.watch(&[Step::StartPod]);
    (world.secrets[0].deletion_timestamp, world.guarded) = (Some(Time(world.now)), false);
    world.now += SignedDuration::from_secs(8);
    world.take(Step::Reconcile(Sight::Full));
    assert!(world.is_held(0));
    world.take(Step::Reconcile(Sight::Full));
    assert!(!world.is_held(0));
}

/// One move of the world. A change of name is always seen, though perhaps late: what is never seen cannot be held.
fn moves() -> impl Strategy<Value = Vec<Step>> {
    let alone = prop::sample::select(vec![
        Step::StartPod,
        Step::StopPod,
        Step::ClaimReady,
        Step::Reconcile(Sight::Full),
        Step::Reconcile(Sight::NoConsumers),
        Step::Reconcile(Sight::NoPods),
    ]);
    let rotation = (0..SECRETS.len(), prop::collection::vec(alone.clone(), 0..3)).prop_map(|(secret, meanwhile)| {
        [vec![Step::Name(secret)], meanwhile, vec![Step::Reconcile(Sight::Full)]].concat()
    });
    prop_oneof![2 => alone.prop_map(|step| vec![step]), 1 => rotation]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_history_exposes_a_secret_in_use_or_strands_one(history in prop::collection::vec(moves(), 0..30)) {
        let mut world = World::new();
        world.take(Step::Reconcile(Sight::Full));
        for steps in history {
            steps.into_iter().for_each(|step| world.take(step));
            for secret in world.pods.iter().map(|(_, secret)| *secret).chain([world.named.0]) {
                prop_assert!(world.is_held(secret), "{} is in use and not held", SECRETS[secret]);
            }
        }
        world.pods.clear();
        [Step::StartPod, Step::ClaimReady, Step::Reconcile(Sight::Full)].into_iter().for_each(|step| world.take(step));
        for secret in 0..SECRETS.len() {
            prop_assert_eq!(world.is_held(secret), secret == world.named.0);
        }
        prop_assert!(!world.reconcile(Sight::Full), "it wrote with nothing changed");
    }
}
