//! A model of one workload, its Secret and its own controller, around the real `plan`.

#![allow(clippy::unwrap_used, reason = "only tests and fuzz targets have it")]
#![cfg_attr(not(test), allow(unused, reason = "the fuzz targets need only a part"))]

use std::{collections::BTreeMap, sync::Arc};

use handover_runtime::{cache::Key, whole_second};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::{
    Intervals, Snapshot, Source,
    memory::Served,
    plan::{Method, Plan, Update, plan},
};
use crate::{
    api::{
        Reason, Workload,
        annotations::{Follow, OptIn, Policy},
        record::Record,
    },
    limiter::Admission,
    source::{Content, DigestKey, Scope, SourceId, SourceKind},
    workload::{Kind, Pod, Progress, Reference, RolloutBlocker, WorkloadId},
};

/// A certificate and a key.
pub type Pair = (&'static str, &'static str);

macro_rules! pair {
    ($name:literal) => {
        (
            include_str!(concat!("../../tests/forms/loads/", $name, ".crt")),
            include_str!(concat!("../../tests/forms/loads/", $name, ".key")),
        )
    };
}

pub const A: Pair = pair!("sec1");
pub const B: Pair = pair!("pkcs8_p256");
pub const C: Pair = pair!("ed25519");
pub const GARBAGE: Pair = ("garbage", "garbage");

pub struct Replica {
    pub pod: Pod,
    pub template: u32,
    /// What it really started with.
    pub started_with: Pair,
}

pub struct Model {
    pub now: Timestamp,
    pub intervals: Intervals,
    pub policy: Policy,
    pub scope: Scope,
    pub key: DigestKey,
    pub record: Option<Record>,
    pub undone: bool,
    pub stamp: Option<String>,
    pub template: u32,
    pub blocker: Option<RolloutBlocker>,
    pub observed: Option<bool>,
    pub replicas: Vec<Replica>,
    pub served: Served,
    pub pair: Pair,
    pub extra: BTreeMap<&'static str, &'static str>,
    pub content: Option<Arc<Content>>,
    pub rolls: usize,
    pub admission: Admission,
    /// Its pods are there, and we do not find them.
    pub hidden: bool,
    pub active_at: Option<Timestamp>,
    secret: Secret,
    created: Timestamp,
    version: u64,
}

impl Model {
    /// Two pods on the pair `A`, not yet adopted.
    pub fn new() -> Self {
        let now = "2030-01-01T00:00:00Z".parse().unwrap();
        let mut model = Self {
            now,
            intervals: Intervals { settle: std::time::Duration::ZERO, ..Intervals::default() },
            policy: Policy::default(),
            scope: Scope::Material,
            key: DigestKey::new(b"key"),
            record: None,
            undone: false,
            stamp: None,
            template: 0,
            blocker: None,
            observed: Some(true),
            replicas: Vec::new(),
            served: Served::new(),
            pair: A,
            extra: BTreeMap::new(),
            content: None,
            rolls: 0,
            admission: Admission::Granted,
            hidden: false,
            active_at: None,
            secret: Secret::default(),
            created: now,
            version: 0,
        };
        model.write(A).wait(5).add_pod().add_pod().wait(5);
        model
    }

    pub fn adopted() -> Self {
        let mut model = Self::new();
        model.expect(Reason::StartedAfterChange, 0).wait(5);
        model
    }

    pub fn wait(&mut self, seconds: i64) -> &mut Self {
        self.now += SignedDuration::from_secs(seconds);
        self
    }

    pub fn write(&mut self, pair: Pair) -> &mut Self {
        (self.pair, self.version) = (pair, self.version + 1);
        let mut values = self.extra.clone();
        values.extend([("tls.crt", pair.0), ("tls.key", pair.1)]);
        values.retain(|_, value| !value.is_empty());
        let fields = json!([{"time": whole_second(self.now), "fieldsV1": {"f:data": {"f:tls.crt": {}}}}]);
        let metadata = json!({"creationTimestamp": self.created, "resourceVersion": self.version.to_string(), "managedFields": fields});
        self.secret = serde_json::from_value(json!({"metadata": metadata, "stringData": values})).unwrap();
        self.read()
    }

    pub fn read(&mut self) -> &mut Self {
        let object = self.secret.clone().into();
        self.content = Some(Arc::new(Content::read(&object, Some(&self.key), self.content.as_deref(), self.now)));
        self
    }

    pub fn delete(&mut self) -> &mut Self {
        (self.content, self.created) = (None, self.now);
        self
    }

    /// The controller loses all that it had in memory.
    pub fn restart(&mut self) -> &mut Self {
        self.replicas.iter_mut().for_each(|replica| replica.pod.created_version = None);
        self.content = None;
        self.read()
    }

    pub fn add_pod(&mut self) -> &mut Self {
        self.version += 1;
        let (uid_prefix, created_version) = (self.version.try_into().unwrap(), Some(self.version));
        let pod = Pod { uid_prefix, created_version, ..Pod::assumed(whole_second(self.now)) };
        self.replicas.push(Replica { pod, template: self.template, started_with: self.pair });
        self
    }

    /// Replaces up to `count` pods of earlier templates.
    pub fn advance_rollout(&mut self, count: usize) -> &mut Self {
        for _ in 0..count {
            let Some(outdated) = self.replicas.iter().position(|replica| replica.template != self.template) else {
                break;
            };
            self.replicas.remove(outdated);
            self.add_pod();
        }
        self
    }

    pub fn finish_rollout(&mut self) -> &mut Self {
        self.advance_rollout(self.replicas.len())
    }

    pub fn edit_template(&mut self) -> &mut Self {
        self.template += 1;
        self
    }

    pub fn source(&self) -> Source {
        let reference = Some(Reference { mounted: true, required: true });
        let follow = Follow { id: SourceId::new(SourceKind::Secret, "tls"), scope: self.scope, reference };
        Source { follow, content: self.content.clone() }
    }

    /// All evidence but the limiter's answer.
    pub fn snapshot(&self) -> Snapshot<'_> {
        let (observed, blocker, replicas) = (self.observed, self.blocker, self.replicas.len());
        let updated = self.replicas.iter().filter(|replica| replica.template == self.template).count();
        let mut opt_in = OptIn::default();
        opt_in.policy = self.policy.clone();
        let workload = Workload {
            uid: "uid".into(),
            version: "1".into(),
            opt_in: Some(opt_in),
            annotated: self.record.is_some(),
            record: self.record.clone().map(Arc::new),
            stamp: self.stamp.as_deref().map(Box::from),
            progress: Progress { observed, desired: 2, replicas, updated, blocker, failed: false },
        };
        let id = WorkloadId { key: Key::new("ns", "web"), kind: Kind::Deployment };
        let pods = self.replicas.iter().filter(|_| !self.hidden).map(|replica| replica.pod.clone()).collect();
        let mut snapshot = Snapshot::offline(&self.intervals, id, workload, vec![self.source()], pods);
        (snapshot.release, snapshot.undone) = ("ns/key", self.undone);
        (snapshot.memory.served, snapshot.can_probe) = (self.served.clone(), true);
        Snapshot { active_at: self.active_at.unwrap_or(self.now), ..snapshot }
    }

    /// Plans, and carries the plan out.
    pub fn reconcile(&mut self) -> Update {
        let snapshot = Snapshot { admission: Some(self.admission.clone()), ..self.snapshot() };
        let Plan::Update(plan) = plan(&snapshot, self.now) else { unreachable!("the snapshot lacks no evidence") };
        self.record = Some(Record::parse(&json!(plan.record).to_string()).unwrap());
        if let Some(action) = &plan.roll {
            if let Method::Stamp(hash) = &action.method {
                self.stamp = Some(hash.clone());
            }
            self.rolls += 1;
            self.edit_template();
        }
        plan
    }

    /// Reconciles, and checks the reason and the number of rolls so far.
    #[track_caller]
    pub fn expect(&mut self, reason: Reason, rolls: usize) -> &mut Self {
        let finding = self.reconcile().report.finding;
        assert_eq!((finding.reason, self.rolls), (reason, rolls), "{}", finding.message);
        self
    }
}
