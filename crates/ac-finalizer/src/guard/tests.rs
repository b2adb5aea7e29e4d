//! Drives the planner through histories of one consumer, with a model of its operator and of its pods.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use kube::api::ObjectMeta;
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, from_value, json};

use super::{
    holds::{self, Hold},
    plan::{SecretPlan, plan},
};
use crate::{
    api::{DEFAULT_FINALIZER, HOLDS_ANNOTATION},
    cluster::{Consumers, Failure, Pod, Profile, Reason, Runtime, SecretInfo, Snapshot},
};

const SECRETS: [&str; 3] = ["a", "b", "c"];

#[derive(Debug, Clone, Copy)]
enum Step {
    /// The spec names this Secret.
    Name(usize),
    /// A pod starts on what the spec names.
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
    secrets: [ObjectMeta; 3],
}

impl World {
    fn new() -> Self {
        let now = Timestamp::UNIX_EPOCH;
        let secrets =
            SECRETS.map(|name| from_value(json!({"name": name, "uid": name, "resourceVersion": "1"})).unwrap());
        Self { now, named: (0, now), generation: 1, ready_at: 0, pods: Vec::new(), secrets }
    }

    fn take(&mut self, step: Step) {
        self.now += SignedDuration::from_secs(1);
        match step {
            Step::Name(secret) if secret == self.named.0 => {}
            Step::Name(secret) => (self.named, self.generation) = ((secret, self.now), self.generation + 1),
            Step::StartPod => {
                let name: Box<str> = self.now.to_string().into();
                let labels = SecretInfo::new(&from_value(json!({"labels": {"service": "heat"}})).unwrap()).labels;
                let (created, secrets) = (self.now, [].into());
                let pod = Pod {
                    uid: name.clone(),
                    name,
                    created,
                    restarted: None,
                    terminating: false,
                    labels,
                    owner: None,
                    secrets,
                };
                self.pods.push((Arc::new(pod), self.named.0));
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
        let runtime = Runtime::new(self.pods.iter().map(|(pod, _)| pod.clone()).collect(), Vec::new());
        let failure = || Failure::new(Reason::ListFailed, "down");
        Snapshot {
            terminating: false,
            guards: vec![Arc::new(
                from_value(json!({"metadata": {"name": "g"}, "spec": {"profiles": ["heat"]}})).unwrap(),
            )],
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
