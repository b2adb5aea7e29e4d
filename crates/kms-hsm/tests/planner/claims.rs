//! Every order of the events that can make `Retired` or `Ready` false, around the real `plan`.
//!
//! `model` searches how a keyring spreads, and here it spreads at once. In its place, etcd holds more than the spec
//! declares: a custom resource that no metric shows until it is read, or the data of another client of the plugin.

use std::time::Duration;

use kms_hsm::{
    api::{EncryptionStatus, KeyState, OutsideUse},
    keyring::Keyring,
    rotation::{
        Next, Reason, Snapshot,
        evidence::{Roll, Survey, metric_hash, prefix},
        plan,
    },
};
use stateright::{Checker, HasDiscoveries, Model, Property};

use crate::fixtures::*;

const MOMENT: Duration = Duration::from_secs(10);

/// One node, in a rotation from key 0 to key 1. Counters are kept as what moved since the last survey.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct World {
    status: String,
    keyring: String,
    secret_is_old: bool,
    widget_is_old: bool,
    declared: bool,
    /// The file on the node no longer has widgets, while the apiserver still runs with them.
    file_edited: bool,
    disabled: bool,
    restarted: bool,
    widget_has_series: bool,
    read_old: bool,
    read_failed: bool,
    /// A use of key 0 that the controller has yet to take in, and whether it failed.
    plugin_use: Option<bool>,
    use_precedes_start: bool,
    /// The node's copy of the controller's finding.
    node_knows_outsider: bool,
    /// Another client has asked for key 0 after that was called unused, and the controller has had a turn since.
    outsider_asked: bool,
    outsider_shown: bool,
    ready_despite_evidence: bool,
    restored: bool,
    status_is_inherited: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Action {
    Turn,
    ReadWidget,
    Restart,
    Declare,
    EditFile,
    /// The user disables key 0, whatever the status says.
    Disable,
    OutsiderReads,
    Restore {
        with_status: bool,
    },
}

/// A safeguard can be taken away by keeping its evidence from the planner.
#[derive(Clone, Copy, PartialEq)]
enum Evidence {
    Configuration,
    FileChange,
    Failures,
    PluginUses,
    NodesCopy,
}

struct Cluster {
    actions: &'static [Action],
    has_widget: bool,
    has_hash_metric: bool,
    withheld: Option<Evidence>,
}

impl World {
    fn status(&self) -> EncryptionStatus {
        serde_json::from_str(&self.status).unwrap()
    }

    fn old_key(&self) -> Option<KeyState> {
        self.status().keys.first().map(|known| known.state)
    }

    fn is_claimed(&self) -> bool {
        matches!(self.old_key(), Some(KeyState::Unused | KeyState::Retired))
    }

    /// The apiserver reads a value under key 0. Returns whether it could.
    fn read(&mut self) -> bool {
        self.plugin_use = Some(self.disabled);
        *(if self.disabled { &mut self.read_failed } else { &mut self.read_old }) = true;
        !self.disabled
    }
}

impl Cluster {
    fn sees(&self, evidence: Evidence) -> bool {
        self.withheld != Some(evidence)
    }

    fn snapshot(&self, world: &World) -> Snapshot {
        let mut report = report(serde_json::from_str(&world.keyring).unwrap(), START);
        let file = report.encryption_config.insert(config(self.resources(!world.file_edited)));
        if world.file_edited && self.sees(Evidence::FileChange) {
            file.changed_at = START - MOMENT;
        }
        // The controller's clock stands still, so a use is later than whatever it has found so far.
        let used = world.plugin_use.filter(|_| self.sees(Evidence::PluginUses));
        report.plugin.as_mut().unwrap().uses =
            used.map_or(Some(Vec::new()), |failed| one_use(0, START + MOMENT, failed));
        if world.node_knows_outsider && self.sees(Evidence::NodesCopy) {
            report.outside_uses.insert(key(0).to_string(), OutsideUse { node: "a".to_owned(), at: START + MOMENT });
        }
        let roll =
            Roll { reports: [("a".to_owned(), report)].into(), leases: vec![lease("a", START)], ..Roll::default() };
        let (mut spec, uid) = (spec(1), Some(world.restored.to_string()));
        spec.api_servers = 1;
        spec.resources.extend(world.declared.then(|| WIDGETS.to_owned()));
        Snapshot {
            created: None,
            uid,
            generation: None,
            spec,
            status: world.status(),
            roll,
            survey: None,
            write_drain: Duration::ZERO,
        }
    }

    fn resources(&self, with_widgets: bool) -> &'static [&'static str] {
        if with_widgets && self.has_widget && self.sees(Evidence::Configuration) {
            &["secrets", WIDGETS]
        } else {
            &["secrets"]
        }
    }

    fn survey(&self, world: &World, canary: bool) -> Survey {
        let mut visit = visit("a");
        visit.started = started(world.restarted);
        visit.config_hash = self.has_hash_metric.then(|| config(self.resources(true)).hash);
        let (counters, widgets) = (&mut visit.counters, (WIDGETS.to_owned(), prefix(PROVIDER)));
        counters.reads.by_prefix.extend(world.widget_has_series.then(|| (widgets.clone(), 1)));
        counters.reads.by_key.extend(world.read_old.then(|| (metric_hash(&key(0).id()), 1)));
        if world.use_precedes_start {
            // The clock stands still, so this stands for a start after the use: the metrics cannot tell whose it was.
            counters.reads.by_prefix.insert(("secrets".to_owned(), "k8s:enc:kms:v1:former:".to_owned()), 0);
        }
        let failed = if world.secret_is_old { ("secrets".to_owned(), prefix(PROVIDER)) } else { widgets.clone() };
        counters.failed_reads.extend((world.read_failed && self.sees(Evidence::Failures)).then_some((failed, 1)));
        if canary {
            visit.canary = Some(Ok(counters.clone()));
            count(&mut counters.writes, &serde_json::from_str::<Keyring>(&world.keyring).unwrap().write);
            counters.writes.by_prefix.extend(world.declared.then_some((widgets, 1)));
        }
        Survey { visits: vec![visit], ..Survey::default() }
    }

    fn turn(&self, world: &mut World) {
        let mut snapshot = self.snapshot(world);
        let mut decided = plan(&snapshot, START);
        if let Next::Survey { canary } = decided.next {
            snapshot.survey = Some(self.survey(world, canary));
            decided = plan(&snapshot, START);
            let is_belied = world.read_failed || (world.plugin_use.is_some() && world.is_claimed());
            world.ready_despite_evidence |= is_belied && decided.reason == Reason::Verified;
            (world.restarted, world.read_old, world.read_failed, world.plugin_use) = Default::default();
            world.use_precedes_start = false;
        }
        if decided.next == Next::Rewrite {
            let widget_is_due = world.declared && world.widget_is_old;
            if !(world.secret_is_old || widget_is_due) || world.read() {
                (world.secret_is_old, world.widget_is_old) = (false, world.widget_is_old && !widget_is_due);
                decided.status.progress.as_mut().unwrap().pending.clear();
            }
        }
        let mut status = decided.status;
        (status.conditions, status.nodes, status.history, status.keys_checked_at) = Default::default();
        status.proof.iter_mut().for_each(|proof| proof.passes = proof.passes.min(1));
        for witness in &mut status.api_servers {
            (witness.old_reads, witness.old_writes, witness.failed_reads) = Default::default();
            witness.started = started(false);
        }
        status.keys.iter_mut().for_each(|key| (key.last_uses, key.held_by) = Default::default());
        world.node_knows_outsider |= status.keys.iter().any(|key| key.outside_use.is_some());
        (world.outsider_shown, world.status_is_inherited) = (world.outsider_asked, false);
        world.keyring = serde_json::to_string(&status.keyring).unwrap();
        world.status = serde_json::to_string(&status).unwrap();
    }
}

fn started(again: bool) -> String {
    (START.as_second() - 60 + i64::from(again)).to_string()
}

impl Model for Cluster {
    type State = World;
    type Action = Action;

    fn init_states(&self) -> Vec<World> {
        let (status, keyring) = ("{}".to_owned(), serde_json::to_string(&Keyring::new(1, key(0))).unwrap());
        vec![World { status, keyring, secret_is_old: true, widget_is_old: self.has_widget, ..World::default() }]
    }

    fn actions(&self, _: &World, actions: &mut Vec<Action>) {
        actions.extend(self.actions);
    }

    fn next_state(&self, before: &World, action: Action) -> Option<World> {
        let mut world = before.clone();
        match action {
            Action::Turn => self.turn(&mut world),
            Action::ReadWidget => world.widget_has_series |= !world.widget_is_old || world.read(),
            // With the edited file it could not read the widget whatever became of the key.
            Action::Restart if !world.file_edited => {
                world.use_precedes_start = world.plugin_use.is_some();
                (world.restarted, world.widget_has_series, world.read_old, world.read_failed) =
                    (true, false, false, false);
            }
            Action::Declare => world.declared = true,
            Action::EditFile => world.file_edited = true,
            Action::Disable if before.is_claimed() => world.disabled = true,
            Action::OutsiderReads if before.is_claimed() => {
                (world.plugin_use, world.outsider_asked) = (Some(world.disabled), true);
            }
            Action::Restore { with_status } if !world.restored => {
                (world.restored, world.status_is_inherited) = (true, true);
                if !with_status {
                    "{}".clone_into(&mut world.status);
                }
            }
            _ => {}
        }
        // With both the status and the apiserver's counters gone, a use can only start the retention again.
        let is_untraceable = world.outsider_asked && world.restored && world.use_precedes_start;
        (world != *before && !is_untraceable).then_some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        fn retired(world: &World) -> bool {
            world.old_key() == Some(KeyState::Retired)
        }
        vec![
            Property::always(ALL_OF_ETCD, |_, world: &World| {
                !(world.secret_is_old || world.widget_is_old) || !retired(world)
            }),
            Property::always(OUTSIDER, |_, world: &World| !world.outsider_shown || !retired(world)),
            Property::always(FAILURES, |_, world: &World| !world.ready_despite_evidence),
            Property::sometimes("the key is retired, also after a restore", |_, world: &World| {
                world.restored && !world.status_is_inherited && retired(world)
            }),
        ]
    }
}

const ALL_OF_ETCD: &str = "no resource, declared or not, is under a retired key";
const OUTSIDER: &str = "a key that another client has asked for is not retired";
const FAILURES: &str = "a turn that is shown a failed decryption, or a use of an unused key, does not end Ready";

const KEPT: Action = Action::Restore { with_status: true };
const DROPPED: Action = Action::Restore { with_status: false };

fn with_widget(has_hash_metric: bool, withheld: Option<Evidence>) -> Cluster {
    use Action::*;
    let actions = &[Turn, ReadWidget, Restart, Declare, EditFile, Disable, KEPT, DROPPED];
    Cluster { actions, has_widget: true, has_hash_metric, withheld }
}

fn with_outsider(withheld: Option<Evidence>) -> Cluster {
    use Action::*;
    let actions = &[Turn, OutsiderReads, Restart, Disable, KEPT, DROPPED];
    Cluster { actions, has_widget: false, has_hash_metric: true, withheld }
}

#[test]
fn no_claim_is_false_whatever_else_etcd_holds() {
    for cluster in [with_widget(true, None), with_widget(false, None), with_outsider(None)] {
        let checker = cluster.checker().spawn_bfs().join();
        println!("{} states", checker.unique_state_count());
        checker.assert_properties();
    }
}

#[test]
fn the_search_finds_the_false_claim_when_evidence_is_withheld() {
    for (cluster, broken) in [
        (with_widget(true, Some(Evidence::Configuration)), ALL_OF_ETCD),
        (with_widget(false, Some(Evidence::FileChange)), ALL_OF_ETCD),
        (with_widget(true, Some(Evidence::Failures)), FAILURES),
        (with_outsider(Some(Evidence::PluginUses)), OUTSIDER),
        (with_outsider(Some(Evidence::NodesCopy)), OUTSIDER),
    ] {
        let until = HasDiscoveries::AnyOf([broken].into());
        cluster.checker().finish_when(until).spawn_bfs().join().assert_any_discovery(broken);
    }
}
