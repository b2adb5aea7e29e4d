//! What it takes to call a key safe to disable, one situation each.

use std::time::Duration;

use jiff::Timestamp;
use kms_hsm::{
    api::{EncryptionStatus, KeyState},
    apiserver::{ApiServerMetrics, metric_hash, prefix},
    cause::Cause,
    report::Failure,
    rotation::{Membership, Reason},
};

use crate::{fixtures::*, sim::Sim};

/// Every apiserver runs with a file that has these resources.
fn configure(sim: &mut Sim, resources: &[&str]) {
    let file = config(resources);
    sim.servers.iter_mut().for_each(|server| server.config_hash = Some(file.hash.clone()));
    sim.change =
        Box::new(move |seen| seen.reports.values_mut().for_each(|it| it.encryption_config = Some(file.clone())));
}

#[track_caller]
fn is_blocked(sim: &mut Sim, by: &str) {
    sim.settles_on(Reason::Verified, "v1");
    assert!(sim.state(0) == KeyState::Unused && sim.held_by(0).contains(by), "{:?}", sim.status().keys[0]);
}

#[track_caller]
fn retires(sim: &mut Sim) {
    sim.settles_on(Reason::Verified, "v1");
    assert_eq!(sim.state(0), KeyState::Retired, "{}", sim.held_by(0));
}

#[test]
fn a_configured_resource_that_no_series_shows_blocks_the_key_until_it_is_declared() {
    let mut sim = Sim::new();
    configure(&mut sim, &["secrets", WIDGETS]);
    is_blocked(sim.want(1), "widgets.example.com for KMS, and that data is not checked; add that to spec.resources");
    configure(&mut sim, &["secrets"]);
    is_blocked(&mut sim, WIDGETS);
    sim.snapshot.spec.resources.push(WIDGETS.to_owned());
    for server in &mut sim.servers {
        server.counters.writes.by_prefix.insert((WIDGETS.to_owned(), prefix(PROVIDER)), 1);
    }
    retires(&mut sim);
}

#[test]
fn no_list_of_names_covers_a_wildcard() {
    for wildcard in ["*.*", "*.", "*.example.com"] {
        let mut sim = Sim::rotated();
        configure(&mut sim, &["secrets", wildcard]);
        is_blocked(&mut sim, "replace each wildcard");
    }
}

#[test]
fn without_proof_of_the_loaded_configuration_a_key_says_what_it_needs_and_keeps_its_clock() {
    let cases: [(fn(&mut Membership), _); 3] = [
        (|seen| seen.reports.values_mut().for_each(|it| it.encryption_config = None), "--encryption-config"),
        (
            |seen| seen.reports.values_mut().for_each(|it| it.encryption_config = Some(config(&["secrets."]))),
            "apiserver a runs with another",
        ),
        (|seen| plugin(seen, "b").uses = None, "on b does not count uses"),
    ];
    for (change, need) in cases {
        let mut sim = Sim::rotated();
        let keys = sim.status().keys.clone();
        sim.change = Box::new(change);
        is_blocked(&mut sim, need);
        sim.change = Box::new(|_| {});
        sim.reconcile();
        assert_eq!(sim.status().keys, keys);
    }
}

#[test]
fn without_the_metric_only_a_start_after_the_files_last_change_is_proof() {
    fn edit(seen: &mut Membership, node: &str, at: Timestamp) {
        seen.reports.get_mut(node).unwrap().encryption_config.as_mut().unwrap().changed_at = at;
    }
    fn rename(seen: &mut Membership) {
        seen.leases[1].host = Some("b.internal".to_owned());
    }
    let cases: [(fn(&mut Membership), _); 8] = [
        (|_| {}, None),
        (|seen| edit(seen, "b", START), Some("apiserver b has not started since")),
        (|seen| seen.reports.get_mut("b").unwrap().encryption_config = None, Some("node b shows no")),
        (
            |seen| seen.reports.get_mut("b").unwrap().encryption_config.as_mut().unwrap().entries.clear(),
            Some("apiserver b runs with another"),
        ),
        (|seen| seen.reports.get_mut("b").unwrap().encryption_config = Some(config(&["secrets."])), None),
        (rename, None),
        (|seen| (rename(seen), edit(seen, "b", START)).1, Some("apiserver b.internal has not started since")),
        (
            |seen| (rename(seen), seen.reports.get_mut("a").unwrap().encryption_config = Some(config(&["secrets."]))).1,
            Some("any of a, b"),
        ),
    ];
    for (change, need) in cases {
        let mut sim = Sim::rotated();
        sim.servers = NODES
            .map(|node| ApiServerMetrics { started: "1.8e+09".to_owned(), config_hash: None, ..server(node) })
            .into();
        sim.change = Box::new(change);
        match need {
            Some(need) => is_blocked(&mut sim, need),
            None => retires(&mut sim),
        }
    }
}

#[test]
fn a_report_from_before_an_apiservers_start_does_not_show_its_file() {
    let mut sim = Sim::rotated();
    let started = (sim.now + DAY).as_second().to_string();
    sim.servers[1] = ApiServerMetrics { started, config_hash: None, ..server("b") };
    is_blocked(&mut sim, "node b has not reported since");
}

#[test]
fn a_failed_decryption_of_an_undeclared_resource_takes_ready_and_the_key_back() {
    let mut sim = Sim::rotated();
    sim.servers[1].counters.failed_reads.insert((WIDGETS.to_owned(), prefix(PROVIDER)), 41);
    sim.reconcile();
    assert_eq!((sim.reason, sim.state(0)), (Reason::UndeclaredResource, KeyState::ReadOnly));
}

#[test]
fn failed_decryptions_withhold_ready_while_they_go_on_and_the_plugin_names_the_key() {
    let mut sim = Sim::rotated();
    let keys = sim.status().keys.clone();
    let fail = |sim: &mut Sim| {
        *sim.servers[1].counters.failed_reads.entry(("secrets".to_owned(), prefix(PROVIDER))).or_default() += 1;
        sim.reconcile();
        (sim.reason, sim.state(0))
    };
    // As while a node boots, and its plugin is not yet there.
    (0..3).for_each(|_| assert_eq!(fail(&mut sim), (Reason::DecryptionFailed, KeyState::Unverified)));
    retires(&mut sim);
    assert_eq!(sim.status().keys, keys);

    let at = sim.now;
    sim.change = Box::new(move |seen| {
        plugin(seen, "b").uses = one_use(0, at, true);
        plugin(seen, "b").trials[0].failure = Some(Failure { cause: Cause::KeyDisabled, message: String::new() });
    });
    assert_eq!(fail(&mut sim), (Reason::KeyUnreadable, KeyState::ReadOnly));
    assert_eq!((sim.status().keys[0].unused_since, &sim.status().keys[0].outside_use), (None, &None));
}

#[test]
fn a_use_that_no_apiserver_counts_blocks_the_key_until_the_user_has_dealt_with_it() {
    let mut sim = Sim::rotated();
    let at = sim.now;
    sim.change = Box::new(move |seen| plugin(seen, "b").uses = one_use(0, at, false));
    for rewritten_at in [None, Some(at - DAY)] {
        sim.snapshot.spec.outside_data_rewritten_at = rewritten_at.map(|time| time.to_string());
        sim.settles_on(Reason::Verified, "v1");
        assert!(sim.state(0) == KeyState::ReadOnly && sim.held_by(0).contains("the plugin on b"), "{}", sim.held_by(0));
    }
    let dealt_with = sim.now;
    sim.snapshot.spec.outside_data_rewritten_at = Some(dealt_with.to_string());
    retires(&mut sim);
    assert!(sim.status().keys[0].unused_since > Some(dealt_with));
}

#[test]
fn a_use_while_the_controller_was_down_ends_both_claims_and_costs_one_pass() {
    // An apiserver that once failed to decrypt, as while its node booted, explains no later failure.
    for (failed, failed_long_ago) in [(false, false), (true, false), (false, true), (true, true)] {
        let mut sim = Sim::rotated();
        let failures = &mut sim.servers[0].counters.failed_reads;
        failures.extend(failed_long_ago.then(|| (("secrets".to_owned(), prefix(PROVIDER)), 1)));
        retires(&mut sim);
        let passes = sim.status().proof.as_ref().unwrap().passes;
        let use_it = |sim: &mut Sim| {
            let at = sim.now;
            sim.change = Box::new(move |seen| plugin(seen, "b").uses = one_use(0, at, failed));
            sim.reconcile();
            (sim.reason, sim.state(0))
        };
        assert_eq!(use_it(&mut sim), (Reason::Rewriting, KeyState::ReadOnly), "{failed} {failed_long_ago}");
        sim.settles_on(Reason::Verified, "v1");
        assert_eq!(sim.state(0), KeyState::ReadOnly, "{failed} {failed_long_ago}");
        assert_eq!(use_it(&mut sim), (Reason::Verified, KeyState::ReadOnly));
        assert_eq!(sim.status().proof.as_ref().unwrap().passes, passes + 1);
    }
}

#[test]
fn a_time_in_the_future_excuses_no_use() {
    let mut sim = Sim::rotated();
    let at = sim.now;
    sim.change = Box::new(move |seen| plugin(seen, "b").uses = one_use(0, at, false));
    // As from a local time with a `Z` after it.
    sim.snapshot.spec.outside_data_rewritten_at = Some((at + DAY / 12).to_string());
    sim.settles_on(Reason::InvalidSpec, "spec.outsideDataRewrittenAt: it is in the future");
    assert_eq!(sim.state(0), KeyState::ReadOnly);
}

#[test]
fn a_use_after_the_apiservers_last_read_is_anothers_even_with_no_status_to_compare_with() {
    for (seconds_later, state) in [(1, KeyState::Retired), (10, KeyState::ReadOnly)] {
        let mut sim = Sim::rotated();
        let at = sim.now + Duration::from_secs(seconds_later);
        sim.servers[0].counters.last_reads.insert(metric_hash(&key(0).id()), sim.now.as_second());
        sim.snapshot.status = EncryptionStatus::default();
        sim.change = Box::new(move |seen| plugin(seen, "a").uses = one_use(0, at, false));
        sim.settles_on(Reason::Verified, "v1");
        assert_eq!(sim.state(0), state);
    }
}

#[test]
fn an_apiservers_own_use_only_starts_the_retention_again_in_whichever_order_it_is_seen() {
    for lag in [0, 1, 10] {
        let mut sim = Sim::rotated();
        let at = sim.now;
        count(&mut sim.servers[0].counters.reads, &key(0));
        (0..lag).for_each(|_| sim.reconcile());
        sim.change = Box::new(move |seen| plugin(seen, "a").uses = one_use(0, at, false));
        retires(&mut sim);
        assert!(sim.status().keys[0].unused_since > Some(at));
    }
}

#[test]
fn what_one_node_shows_counts_while_another_cannot_be_seen() {
    let gaps: [fn(&mut Membership); 2] =
        [|seen| seen.gap = Some("a report cannot be read".to_owned()), |seen| _ = seen.reports.remove("a")];
    for gap in gaps {
        let mut sim = Sim::rotated();
        let at = sim.now;
        sim.change = Box::new(move |seen| {
            gap(seen);
            plugin(seen, "b").uses = one_use(0, at, true);
            plugin(seen, "b").trials[0].failure = Some(Failure { cause: Cause::KeyDisabled, message: String::new() });
        });
        sim.settles_on(Reason::KeyUnreadable, "node b");
        assert!(sim.status().nodes.iter().any(|node| node.name == "b" && node.current));
    }
}

#[test]
fn a_restored_resource_claims_nothing_that_it_inherited() {
    let backups: [fn(&mut EncryptionStatus); 3] =
        [|_| {}, |status| status.observed_uid = None, |status| *status = EncryptionStatus::default()];
    for restore in backups {
        let mut sim = Sim::rotated();
        sim.snapshot.spec.backup_retention = "1d".to_owned();
        sim.now += DAY;
        retires(&mut sim);
        (sim.snapshot.uid, sim.snapshot.created) = (Some("restored".to_owned()), Some(sim.now));
        restore(&mut sim.snapshot.status);
        sim.reconcile();
        assert!(sim.reason != Reason::Verified && sim.state(0) == KeyState::ReadOnly);
        is_blocked(&mut sim, "");
    }
}

#[test]
fn a_claim_shows_when_it_was_last_confirmed() {
    let mut sim = Sim::rotated();
    sim.now += Duration::from_secs(300);
    sim.reconcile();
    let confirmed = Some(sim.now);
    assert_eq!(sim.status().keys_checked_at, confirmed);
    sim.servers.pop();
    sim.settles_on(Reason::ApiServerUnreachable, "b");
    assert_eq!(sim.status().keys_checked_at, confirmed);
}
