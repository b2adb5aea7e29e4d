//! A simulated cluster, in which everything works unless a case says otherwise.

use std::time::Duration;

use handover_common::conditions;
use jiff::Timestamp;
use kms_hsm::{
    api::{EncryptionStatus, KeyState, Phase},
    apiserver::{ApiServerMetrics, Scrape},
    key::Key,
    keyring::Keyring,
    rotation::{Membership, Reason, Snapshot, plan::Step},
};

use crate::fixtures::*;

/// Changes the reports and Leases on their way to the planner.
pub type Override = Box<dyn Fn(&mut Membership)>;

pub struct Sim {
    pub snapshot: Snapshot,
    pub now: Timestamp,
    pub served: [Keyring; 2],
    pub servers: Vec<ApiServerMetrics>,
    pub object: Key,
    /// The key id of that object, while it is not the plain one.
    interim_id: Option<String>,
    pub reason: Reason,
    pub change: Override,
    /// Whether the second apiserver keeps this key, whatever its plugin says.
    pub stuck_on: Option<Key>,
    /// A further resource that each apiserver's configuration lists, with `identity` first.
    pub in_the_clear: [Option<&'static str>; 2],
}

impl Sim {
    /// A cluster that is adopted and verified under key 0.
    pub fn new() -> Self {
        let (status, membership) = (EncryptionStatus::default(), Membership::default());
        let mut sim = Self {
            snapshot: Snapshot {
                created: None,
                uid: Some("first".to_owned()),
                generation: Some(1),
                spec: spec(0),
                status,
                api_servers: 2,
                membership,
                scrape: None,
                write_drain: DRAIN,
            },
            now: START,
            served: [0; 2].map(|epoch| Keyring::new(epoch, key(0))),
            servers: NODES.map(server).into(),
            object: key(0),
            interim_id: None,
            reason: Reason::Verified,
            change: Box::new(|_| {}),
            stuck_on: None,
            in_the_clear: [None; 2],
        };
        sim.settles_on(Reason::Verified, "v0");
        sim
    }

    /// The same, and then rotated to key 1.
    pub fn rotated() -> Self {
        let mut sim = Self::new();
        sim.want(1).settles_on(Reason::Verified, "v1");
        sim
    }

    pub fn want(&mut self, version: u8) -> &mut Self {
        self.snapshot.spec.azure.active_key = spec(version).azure.active_key;
        self
    }

    pub fn status(&self) -> &EncryptionStatus {
        &self.snapshot.status
    }

    pub fn state(&self, version: u8) -> KeyState {
        self.status().keys.iter().find(|known| known.url == key(version)).unwrap().state
    }

    pub fn held_by(&self, version: u8) -> &str {
        self.status()
            .keys
            .iter()
            .find(|known| known.url == key(version))
            .unwrap()
            .held_by
            .as_deref()
            .unwrap_or_default()
    }

    pub fn reconcile(&mut self) {
        self.now += Duration::from_secs(20);
        for served in &mut self.served {
            if let Some(wanted) = self.snapshot.status.keyring.as_ref().filter(|wanted| served.admits(wanted).is_ok()) {
                *served = wanted.clone();
            }
        }
        let reports = NODES
            .iter()
            .zip(&self.served)
            .map(|(node, served)| ((*node).into(), report(Some(served.clone()), self.now)));
        let mut membership = Membership {
            reports: reports.collect(),
            leases: NODES.map(|node| lease(node, self.now)).into(),
            ..Membership::default()
        };
        (self.change)(&mut membership);
        (self.snapshot.membership, self.snapshot.scrape) = (membership, None);
        let mut decided = decide(&self.snapshot, self.now);
        if let Step::Scrape { canary } = decided.step {
            let keys = [self.served[0].write_id(), self.stuck_on.as_ref().map_or(self.served[1].write_id(), Key::id)];
            for ((server, key), clear) in self.servers.iter_mut().zip(keys).zip(self.in_the_clear) {
                server.canary = canary.then(|| Ok(server.counters.clone()));
                if canary {
                    count_id(&mut server.counters.writes, &key);
                    if let Some(resource) = clear {
                        *server.counters.writes.by_prefix.entry((resource.to_owned(), String::new())).or_default() += 1;
                    }
                }
            }
            self.snapshot.scrape = Some(Scrape { servers: self.servers.clone(), ..Scrape::default() });
            decided = decide(&self.snapshot, self.now);
        }
        if decided.step == Step::Rewrite {
            count_id(&mut self.servers[0].counters.reads, &self.interim_id.take().unwrap_or(self.object.id()));
            self.interim_id = self.served[0].interim.then(|| self.served[0].write_id());
            self.object = self.served[0].write.clone();
            decided.status.progress.as_mut().unwrap().pending.clear();
        }
        conditions::check(&decided.status.conditions, Some(1)).unwrap();
        (self.snapshot.status, self.reason) = (decided.status, decided.ready.reason);
    }

    pub fn until(&mut self, phase: Phase) {
        let reached = (0..40).any(|_| {
            self.reconcile();
            self.status().phase == phase
        });
        assert!(reached, "{:#?}", self.status());
    }

    #[track_caller]
    pub fn settles_on(&mut self, reason: Reason, mention: &str) {
        (0..40).for_each(|_| self.reconcile());
        let ready = &self.status().conditions[0];
        assert!(self.reason == reason && ready.message.contains(mention), "{ready:?}");
    }
}
