//! Every interleaving of two nodes, a writer, the user and the controller, around the real `plan`, the agent's real
//! `should_write` and the plugin's real `admits`.
//!
//! Any part may stall for ever, and a report counts as fresh however old it is, so lagging and dying need no actions
//! of their own. The controller keeps nothing between reconciles, so neither does killing it.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use kms_hsm::{
    agent::plan::should_write,
    api::{EncryptionStatus, KeyState, Phase},
    apiserver::Scrape,
    keyring::Keyring,
    rotation::{Membership, Snapshot, plan::Step},
};
use serde::Serialize;
use stateright::{Checker, Model, Property};

use crate::fixtures::*;

/// A value in a [`Pool`]. States hold these, so that they are quick to copy and to hash.
type Id = usize;
/// A set of key versions.
type Mask = u8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct ClusterState {
    etcd: Etcd,
    nodes: [Node; 2],
    /// The key of a write that is encrypted and not yet stored.
    in_flight: Option<u8>,
    backup: Option<Etcd>,
    edits: u8,
    faulted: bool,
    key_id_reused: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Etcd {
    active_key: u8,
    status: Id,
    reports: [Option<Id>; 2],
    /// The key of the one Secret.
    object: u8,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Node {
    file: Option<Id>,
    served: Option<Id>,
    apiserver: ApiServer,
}

/// Its counters are kept as what moved since the last scrape.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
struct ApiServer {
    key: u8,
    former_keys: Mask,
    reads: Mask,
    writes: Mask,
    restarted: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Action {
    Edit(u8),
    Plan,
    Patch(usize),
    WriteFile(usize),
    Reload(usize),
    Report(usize),
    Poll(usize),
    BeginWrite(usize),
    Land,
    Drain,
    Fault(Fault),
    BackUp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Fault {
    LoseKeyring,
    RestartApiServer,
    RecreateResource,
    RestoreEtcd,
}

struct Pool<T> {
    ids: Mutex<HashMap<String, Id>>,
    values: Mutex<Vec<Arc<T>>>,
}

impl<T: Serialize> Pool<T> {
    fn new() -> Self {
        Self { ids: Mutex::default(), values: Mutex::default() }
    }

    fn id(&self, value: T) -> Id {
        cached(&self.ids, serde_json::to_string(&value).unwrap(), || {
            let mut values = self.values.lock().unwrap();
            values.push(Arc::new(value));
            values.len() - 1
        })
    }

    fn get(&self, id: Id) -> Arc<T> {
        self.values.lock().unwrap()[id].clone()
    }
}

/// What the actions and the properties need to know of a status.
#[derive(Clone, Copy)]
struct Facts {
    keyring: Option<Id>,
    write: Option<u8>,
    retired: Mask,
    completed: bool,
    /// The status after the pass in hand has ended, and after the drain has.
    after_pass: Option<Id>,
    after_drain: Option<Id>,
}

type Question = (u8, Id, [Option<Id>; 2], [ApiServer; 2]);

struct KeyringModel {
    edits: u8,
    faults: &'static [Fault],
    write_drain: Duration,
    /// A broken agent, which reports the wanted keyring and not the served one.
    agents_lie: bool,
    statuses: Pool<EncryptionStatus>,
    keyrings: Pool<Keyring>,
    facts: Mutex<HashMap<Id, Facts>>,
    keyring_facts: Mutex<HashMap<Id, (u8, Mask)>>,
    plans: Mutex<HashMap<Question, (Id, bool)>>,
}

fn cached<K: Eq + std::hash::Hash, V: Copy>(cache: &Mutex<HashMap<K, V>>, key: K, work: impl FnOnce() -> V) -> V {
    *cache.lock().unwrap().entry(key).or_insert_with(work)
}

fn version(of: &kms_hsm::key::Key) -> u8 {
    of.azure().version()[1..].parse().unwrap()
}

impl KeyringModel {
    fn new(edits: u8, faults: &'static [Fault]) -> Self {
        let (facts, keyring_facts, plans) = Default::default();
        let (statuses, keyrings) = (Pool::new(), Pool::new());
        Self { edits, faults, write_drain: DRAIN, agents_lie: false, statuses, keyrings, facts, keyring_facts, plans }
    }

    /// A keyring's write key, and all its keys.
    fn keyring(&self, id: Id) -> (u8, Mask) {
        cached(&self.keyring_facts, id, || {
            let keyring = self.keyrings.get(id);
            (version(&keyring.write), keyring.keys().map(|key| 1 << version(key)).sum())
        })
    }

    fn facts(&self, id: Id) -> Facts {
        cached(&self.facts, id, || {
            let status = self.statuses.get(id);
            let (mut passed, mut drained) = ((*status).clone(), (*status).clone());
            passed.progress.iter_mut().for_each(|progress| progress.pending.clear());
            drained.proof.iter_mut().for_each(|proof| proof.since = START - DRAIN);
            let retired = status.keys.iter().filter(|key| key.state == KeyState::Retired);
            Facts {
                keyring: status.keyring.clone().map(|keyring| self.keyrings.id(keyring)),
                write: status.keyring.as_ref().map(|keyring| version(&keyring.write)),
                retired: retired.map(|key| 1 << version(&key.url)).sum(),
                completed: status.phase == Phase::Completed,
                after_pass: Some(self.statuses.id(passed)).filter(|next| *next != id),
                after_drain: Some(self.statuses.id(drained)).filter(|next| *next != id),
            }
        })
    }

    /// One reconcile of the controller. Returns the new status, and whether the counters were taken in.
    fn reconcile(&self, (active_key, status, reports, apiservers): Question) -> (Id, bool) {
        let report = |served: Option<Id>| report(served.map(|id| (*self.keyrings.get(id)).clone()), START);
        let membership = Membership {
            reports: NODES.iter().zip(reports).map(|(node, served)| ((*node).to_owned(), report(served))).collect(),
            leases: NODES.map(|node| lease(node, START)).into(),
            ..Membership::default()
        };
        let status = (*self.statuses.get(status)).clone();
        let (spec, write_drain) = (spec(active_key), self.write_drain);
        let mut snapshot = Snapshot {
            created: None,
            uid: None,
            generation: None,
            spec,
            status,
            api_servers: 2,
            membership,
            scrape: None,
            write_drain,
        };
        let mut decided = decide(&snapshot, START);
        if let Step::Scrape { canary } = decided.step {
            let servers = NODES.iter().zip(apiservers).map(|(node, apiserver)| {
                let mut server = server(node);
                server.started = u8::from(apiserver.restarted).to_string();
                for (mask, counts) in
                    [(apiserver.reads, &mut server.counters.reads), (apiserver.writes, &mut server.counters.writes)]
                {
                    KEYS.filter(|version| mask & 1 << version != 0).for_each(|version| count(counts, &key(version)));
                }
                if canary {
                    server.canary = Some(Ok(server.counters.clone()));
                    count(&mut server.counters.writes, &key(apiserver.key));
                }
                server
            });
            snapshot.scrape = Some(Scrape { servers: servers.collect(), ..Scrape::default() });
            decided = decide(&snapshot, START);
        }
        (self.statuses.id(normalised(decided.status)), snapshot.scrape.is_some())
    }

    /// Moves a counter. Uses of the write key are left out, which gives the planner less to go on, not more.
    fn used(&self, state: &ClusterState, key: u8) -> Mask {
        Mask::from(self.facts(state.etcd.status).write != Some(key)) << key
    }

    /// Every apiserver's watch cache decodes what is stored.
    fn store(&self, state: &mut ClusterState, key: u8) {
        state.etcd.object = key;
        let read = self.used(state, key);
        state.nodes.iter_mut().for_each(|node| node.apiserver.reads |= read);
    }

    fn restart(&self, state: &mut ClusterState, index: usize) {
        let (reads, node) = (self.used(state, state.etcd.object), &mut state.nodes[index]);
        node.apiserver = ApiServer { reads, writes: 0, restarted: true, ..node.apiserver };
    }

    /// The nodes are alike, so a fault on the first stands for either.
    fn suffer(&self, state: &mut ClusterState, fault: Fault) -> Option<()> {
        state.faulted = true;
        match fault {
            Fault::LoseKeyring => (state.nodes[0].file, state.nodes[0].served) = (None, None),
            Fault::RestartApiServer => self.restart(state, 0),
            Fault::RecreateResource => state.etcd.status = self.statuses.id(EncryptionStatus::default()),
            Fault::RestoreEtcd => {
                (state.etcd, state.in_flight) = (state.backup.take()?, None);
                (0..2).for_each(|index| self.restart(state, index));
            }
        }
        Some(())
    }

    /// The keys that data is under, or is about to be.
    fn in_use(state: &ClusterState) -> Mask {
        let writers = state.nodes.iter().map(|node| node.apiserver.key);
        writers.chain(state.in_flight).chain([state.etcd.object]).fold(0, |mask, key| mask | 1 << key)
    }
}

/// Drops what only people read, and what only grows, so that the states are finite.
fn normalised(mut status: EncryptionStatus) -> EncryptionStatus {
    (status.conditions, status.nodes, status.history, status.keys_checked_at) = Default::default();
    status.proof.iter_mut().for_each(|proof| proof.passes = proof.passes.min(1));
    for baseline in &mut status.api_servers {
        (baseline.started, baseline.old_reads, baseline.old_writes) = ("0".to_owned(), [].into(), [].into());
    }
    status
}

impl Model for KeyringModel {
    type State = ClusterState;
    type Action = Action;

    /// A cluster that is being adopted: its plugins run on their flags.
    fn init_states(&self) -> Vec<ClusterState> {
        let served = Some(self.keyrings.id(Keyring::new(0, key(0))));
        let status = self.statuses.id(EncryptionStatus::default());
        let etcd = Etcd { active_key: 0, status, reports: [served; 2], object: 0 };
        let nodes = [Node { file: None, served, apiserver: ApiServer::default() }; 2];
        vec![ClusterState {
            etcd,
            nodes,
            in_flight: None,
            backup: None,
            edits: 0,
            faulted: false,
            key_id_reused: false,
        }]
    }

    fn actions(&self, state: &ClusterState, actions: &mut Vec<Action>) {
        actions.extend([Action::Plan, Action::Land, Action::Drain]);
        for action in
            [Action::Patch, Action::WriteFile, Action::Reload, Action::Report, Action::Poll, Action::BeginWrite]
        {
            actions.extend([action(0), action(1)]);
        }
        if state.edits < self.edits {
            // On to the next key, or back to the first.
            actions.push(Action::Edit(state.edits + 1));
            actions.extend((state.edits > 0).then_some(Action::Edit(0)));
        }
        if !state.faulted {
            actions.extend(self.faults.iter().copied().map(Action::Fault));
            actions.extend(
                (self.faults.contains(&Fault::RestoreEtcd) && state.backup.is_none()).then_some(Action::BackUp),
            );
        }
    }

    fn next_state(&self, before: &ClusterState, action: Action) -> Option<ClusterState> {
        let mut state = *before;
        let facts = self.facts(state.etcd.status);
        let keyring = |id: Option<Id>| id.map(|id| self.keyrings.get(id));
        match action {
            Action::Edit(key) => (state.etcd.active_key, state.edits) = (key, state.edits + 1),
            Action::Plan => {
                let Etcd { active_key, status, reports, .. } = state.etcd;
                let apiservers = state.nodes.map(|node| ApiServer { former_keys: 0, ..node.apiserver });
                let question = (active_key, status, reports, apiservers);
                let (status, scraped) = cached(&self.plans, question, || self.reconcile(question));
                state.etcd.status = status;
                for Node { apiserver, .. } in state.nodes.iter_mut().filter(|_| scraped) {
                    (apiserver.reads, apiserver.writes, apiserver.restarted) = (0, 0, false);
                }
            }
            Action::Patch(index) => {
                state.etcd.status = facts.after_pass?;
                let (object, key) = (state.etcd.object, state.nodes[index].apiserver.key);
                state.nodes[index].apiserver.reads |= self.used(before, object);
                if object != key {
                    state.nodes[index].apiserver.writes |= self.used(before, key);
                    self.store(&mut state, key);
                }
            }
            Action::WriteFile(index) => {
                let Node { file, served, .. } = state.nodes[index];
                let wanted = keyring(facts.keyring.filter(|wanted| Some(*wanted) != file))?;
                should_write(&wanted, keyring(file).as_deref(), keyring(served).as_deref()).ok().filter(|yes| *yes)?;
                state.nodes[index].file = facts.keyring;
            }
            Action::Reload(index) => {
                let Node { file, served, .. } = state.nodes[index];
                let offered = keyring(file.filter(|_| file != served))?;
                keyring(served).map_or(Ok(()), |served| served.admits(&offered)).ok()?;
                state.nodes[index].served = file;
            }
            Action::Report(index) => {
                state.etcd.reports[index] = facts.keyring.filter(|_| self.agents_lie).or(state.nodes[index].served);
            }
            Action::Poll(index) => {
                let Node { served, apiserver, .. } = &mut state.nodes[index];
                let key = Some(self.keyring((*served)?).0).filter(|key| *key != apiserver.key)?;
                state.key_id_reused |= apiserver.former_keys & 1 << key != 0;
                (apiserver.former_keys, apiserver.key) = (apiserver.former_keys | 1 << apiserver.key, key);
            }
            Action::BeginWrite(index) => {
                let key = state.in_flight.is_none().then_some(state.nodes[index].apiserver.key)?;
                state.nodes[index].apiserver.writes |= self.used(before, key);
                state.in_flight = Some(key);
            }
            Action::Land => {
                let key = state.in_flight.take()?;
                self.store(&mut state, key);
            }
            Action::Drain => state.etcd.status = facts.after_drain.filter(|_| state.in_flight.is_none())?,
            Action::BackUp => state.backup = Some(state.etcd),
            Action::Fault(fault) => self.suffer(&mut state, fault)?,
        }
        (state != *before).then_some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(READABLE, |model: &Self, state: &ClusterState| {
                let mut live = state.nodes.iter().filter_map(|node| node.served);
                live.all(|served| Self::in_use(state) & !model.keyring(served).1 == 0)
            }),
            Property::always(RETIRED_IS_UNUSED, |model: &Self, state: &ClusterState| {
                Self::in_use(state) & model.facts(state.etcd.status).retired == 0
            }),
            Property::always("no key id is used twice", |_, state: &ClusterState| !state.key_id_reused),
            Property::sometimes(
                "the last key is reached and the first retired",
                |model: &Self, state: &ClusterState| {
                    let facts = model.facts(state.etcd.status);
                    let suffered = state.faulted || model.faults.is_empty();
                    suffered && facts.completed && facts.retired & 1 != 0 && state.etcd.object == model.edits
                },
            ),
        ]
    }
}

const READABLE: &str = "every live plugin can read every object";
const RETIRED_IS_UNUSED: &str = "nothing is under a retired key";

fn check(cluster: KeyringModel) {
    let checker = cluster.checker().spawn_bfs().join();
    println!("{} states", checker.unique_state_count());
    checker.assert_properties();
}

#[test]
fn safe_when_a_third_key_arrives_or_the_user_goes_back() {
    check(KeyringModel::new(2, &[]));
}

#[test]
fn safe_when_a_keyring_or_the_resource_is_lost_or_an_apiserver_restarts() {
    check(KeyringModel::new(1, &[Fault::LoseKeyring, Fault::RestartApiServer, Fault::RecreateResource]));
}

#[test]
fn safe_when_the_resource_is_recreated_for_a_third_key() {
    check(KeyringModel::new(2, &[Fault::RecreateResource]));
}

#[test]
fn safe_when_etcd_is_restored_to_any_earlier_moment() {
    check(KeyringModel::new(1, &[Fault::RestoreEtcd]));
}

#[test]
fn the_search_finds_the_fault_when_a_safeguard_is_taken_away() {
    let lying = KeyringModel { agents_lie: true, ..KeyringModel::new(1, &[]) };
    let hasty = KeyringModel { write_drain: Duration::ZERO, ..KeyringModel::new(1, &[]) };
    for (cluster, broken) in [(lying, READABLE), (hasty, RETIRED_IS_UNUSED)] {
        let until = stateright::HasDiscoveries::AnyOf([broken].into());
        cluster.checker().finish_when(until).spawn_bfs().join().assert_any_discovery(broken);
    }
}
