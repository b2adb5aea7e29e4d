//! Every order of the events that can make `Retired` or `Ready` false, around the real `plan`.
//!
//! `keyrings` searches how a keyring spreads, and here it spreads at once. In its place, etcd holds more than the spec
//! declares: a custom resource that no metric shows until it is read, or the data of another client of the plugin.

use std::time::Duration;

use kms_hsm::{
    api::{EncryptionStatus, KeyState, OutsideUse},
    apiserver::{Scrape, metric_hash, prefix},
    keyring::Keyring,
    rotation::{Membership, Reason, Snapshot, plan::Step},
};
use stateright::{Checker, HasDiscoveries, Model, Property};

use crate::fixtures::*;

const MOMENT: Duration = Duration::from_secs(10);

/// One node, in a rotation from key 0 to key 1. Counters are kept as what moved since the last scrape.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct NodeState {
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
    /// Another client has asked for key 0 after that was called unused, and the controller has had a reconcile since.
    outsider_asked: bool,
    outsider_shown: bool,
    ready_despite_evidence: bool,
    restored: bool,
    status_is_inherited: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum ClaimAction {
    Reconcile,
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

struct ClaimsModel {
    actions: &'static [ClaimAction],
    has_widget: bool,
    has_hash_metric: bool,
    withheld: Option<Evidence>,
}

impl NodeState {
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

impl ClaimsModel {
    fn sees(&self, evidence: Evidence) -> bool {
        self.withheld != Some(evidence)
    }

    fn snapshot(&self, state: &NodeState) -> Snapshot {
        let mut report = report(serde_json::from_str(&state.keyring).unwrap(), START);
        let file = report.encryption_config.insert(config(self.resources(!state.file_edited)));
        if state.file_edited && self.sees(Evidence::FileChange) {
            file.changed_at = START - MOMENT;
        }
        // The controller's clock stands still, so a use is later than whatever it has found so far.
        let used = state.plugin_use.filter(|_| self.sees(Evidence::PluginUses));
        report.plugin.as_mut().unwrap().uses =
            used.map_or(Some(Vec::new()), |failed| one_use(0, START + MOMENT, failed));
        if state.node_knows_outsider && self.sees(Evidence::NodesCopy) {
            report.outside_uses.insert(key(0).to_string(), OutsideUse { node: "a".to_owned(), at: START + MOMENT });
        }
        let membership = Membership {
            reports: [("a".to_owned(), report)].into(),
            leases: vec![lease("a", START)],
            ..Membership::default()
        };
        let (mut spec, uid) = (spec(1), Some(state.restored.to_string()));
        spec.resources.extend(state.declared.then(|| WIDGETS.to_owned()));
        Snapshot {
            created: None,
            uid,
            generation: None,
            spec,
            status: state.status(),
            api_servers: 1,
            membership,
            scrape: None,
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

    fn scrape(&self, state: &NodeState, canary: bool) -> Scrape {
        let mut server = server("a");
        server.started = started(state.restarted);
        server.config_hash = self.has_hash_metric.then(|| config(self.resources(true)).hash);
        let (counters, widgets) = (&mut server.counters, (WIDGETS.to_owned(), prefix(PROVIDER)));
        counters.reads.by_prefix.extend(state.widget_has_series.then(|| (widgets.clone(), 1)));
        counters.reads.by_key.extend(state.read_old.then(|| (metric_hash(&key(0).id()), 1)));
        if state.use_precedes_start {
            // The clock stands still, so this stands for a start after the use: the metrics cannot tell whose it was.
            counters.reads.by_prefix.insert(("secrets".to_owned(), "k8s:enc:kms:v1:former:".to_owned()), 0);
        }
        let failed = if state.secret_is_old { ("secrets".to_owned(), prefix(PROVIDER)) } else { widgets.clone() };
        counters.failed_reads.extend((state.read_failed && self.sees(Evidence::Failures)).then_some((failed, 1)));
        if canary {
            server.canary = Some(Ok(counters.clone()));
            count(&mut counters.writes, &serde_json::from_str::<Keyring>(&state.keyring).unwrap().write);
            counters.writes.by_prefix.extend(state.declared.then_some((widgets, 1)));
        }
        Scrape { servers: vec![server], ..Scrape::default() }
    }

    fn reconcile(&self, state: &mut NodeState) {
        let mut snapshot = self.snapshot(state);
        let mut decided = decide(&snapshot, START);
        if let Step::Scrape { canary } = decided.step {
            snapshot.scrape = Some(self.scrape(state, canary));
            decided = decide(&snapshot, START);
            let is_belied = state.read_failed || (state.plugin_use.is_some() && state.is_claimed());
            state.ready_despite_evidence |= is_belied && decided.ready.reason == Reason::Verified;
            (state.restarted, state.read_old, state.read_failed, state.plugin_use) = Default::default();
            state.use_precedes_start = false;
        }
        if decided.step == Step::Rewrite {
            let widget_is_due = state.declared && state.widget_is_old;
            if !(state.secret_is_old || widget_is_due) || state.read() {
                (state.secret_is_old, state.widget_is_old) = (false, state.widget_is_old && !widget_is_due);
                decided.status.progress.as_mut().unwrap().pending.clear();
            }
        }
        let mut status = decided.status;
        (status.conditions, status.nodes, status.history, status.keys_checked_at) = Default::default();
        status.proof.iter_mut().for_each(|proof| proof.passes = proof.passes.min(1));
        for baseline in &mut status.api_servers {
            (baseline.old_reads, baseline.old_writes, baseline.failed_reads) = Default::default();
            baseline.started = started(false);
        }
        status.keys.iter_mut().for_each(|key| (key.last_uses, key.held_by) = Default::default());
        state.node_knows_outsider |= status.keys.iter().any(|key| key.outside_use.is_some());
        (state.outsider_shown, state.status_is_inherited) = (state.outsider_asked, false);
        state.keyring = serde_json::to_string(&status.keyring).unwrap();
        state.status = serde_json::to_string(&status).unwrap();
    }
}

fn started(again: bool) -> String {
    (START.as_second() - 60 + i64::from(again)).to_string()
}

impl Model for ClaimsModel {
    type State = NodeState;
    type Action = ClaimAction;

    fn init_states(&self) -> Vec<NodeState> {
        let (status, keyring) = ("{}".to_owned(), serde_json::to_string(&Keyring::new(1, key(0))).unwrap());
        vec![NodeState { status, keyring, secret_is_old: true, widget_is_old: self.has_widget, ..NodeState::default() }]
    }

    fn actions(&self, _: &NodeState, actions: &mut Vec<ClaimAction>) {
        actions.extend(self.actions);
    }

    fn next_state(&self, before: &NodeState, action: ClaimAction) -> Option<NodeState> {
        let mut state = before.clone();
        match action {
            ClaimAction::Reconcile => self.reconcile(&mut state),
            ClaimAction::ReadWidget => state.widget_has_series |= !state.widget_is_old || state.read(),
            // With the edited file it could not read the widget whatever became of the key.
            ClaimAction::Restart if !state.file_edited => {
                state.use_precedes_start = state.plugin_use.is_some();
                (state.restarted, state.widget_has_series, state.read_old, state.read_failed) =
                    (true, false, false, false);
            }
            ClaimAction::Declare => state.declared = true,
            ClaimAction::EditFile => state.file_edited = true,
            ClaimAction::Disable if before.is_claimed() => state.disabled = true,
            ClaimAction::OutsiderReads if before.is_claimed() => {
                (state.plugin_use, state.outsider_asked) = (Some(state.disabled), true);
            }
            ClaimAction::Restore { with_status } if !state.restored => {
                (state.restored, state.status_is_inherited) = (true, true);
                if !with_status {
                    "{}".clone_into(&mut state.status);
                }
            }
            _ => {}
        }
        // With both the status and the apiserver's counters gone, a use can only start the retention again.
        let is_untraceable = state.outsider_asked && state.restored && state.use_precedes_start;
        (state != *before && !is_untraceable).then_some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        fn retired(state: &NodeState) -> bool {
            state.old_key() == Some(KeyState::Retired)
        }
        vec![
            Property::always(ALL_OF_ETCD, |_, state: &NodeState| {
                !(state.secret_is_old || state.widget_is_old) || !retired(state)
            }),
            Property::always(OUTSIDER, |_, state: &NodeState| !state.outsider_shown || !retired(state)),
            Property::always(FAILURES, |_, state: &NodeState| !state.ready_despite_evidence),
            Property::sometimes("the key is retired, also after a restore", |_, state: &NodeState| {
                state.restored && !state.status_is_inherited && retired(state)
            }),
        ]
    }
}

const ALL_OF_ETCD: &str = "no resource, declared or not, is under a retired key";
const OUTSIDER: &str = "a key that another client has asked for is not retired";
const FAILURES: &str = "a reconcile that is shown a failed decryption, or a use of an unused key, does not end Ready";

const KEPT: ClaimAction = ClaimAction::Restore { with_status: true };
const DROPPED: ClaimAction = ClaimAction::Restore { with_status: false };

fn with_widget(has_hash_metric: bool, withheld: Option<Evidence>) -> ClaimsModel {
    use ClaimAction::*;
    let actions = &[Reconcile, ReadWidget, Restart, Declare, EditFile, Disable, KEPT, DROPPED];
    ClaimsModel { actions, has_widget: true, has_hash_metric, withheld }
}

fn with_outsider(withheld: Option<Evidence>) -> ClaimsModel {
    use ClaimAction::*;
    let actions = &[Reconcile, OutsiderReads, Restart, Disable, KEPT, DROPPED];
    ClaimsModel { actions, has_widget: false, has_hash_metric: true, withheld }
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
