//! One situation each.

use handover_common::conditions;
use kms_hsm::{
    api::{EncryptionStatus, KEY_EXPIRING, KeyState, Phase, Refusal},
    apiserver::{ApiServerMetrics, prefix},
    cause::Cause,
    key::azure::VaultType,
    keyring::Keyring,
    report::Failure,
    rotation::{Membership, Reason},
};

use crate::{
    fixtures::*,
    sim::{Override, Sim},
};

fn refuse(version: u8, cause: Cause) -> Override {
    let failure = Failure { cause, message: format!("key {}: {cause}", key(version)) };
    Box::new(move |seen| plugin(seen, "b").trials[usize::from(version)].failure = Some(failure.clone()))
}

#[test]
fn a_rotation_passes_through_hypershifts_phases_and_then_rests() {
    let mut sim = Sim::new();
    sim.want(1);
    let mut phases: Vec<_> = (0..20).map(|_| (sim.reconcile(), sim.status().phase).1).collect();
    phases.dedup();
    assert_eq!(phases, [Phase::ReadOnlyDeploy, Phase::WritePromote, Phase::Migrating, Phase::Completed]);
    assert_eq!((sim.state(0), sim.state(1)), (KeyState::Retired, KeyState::Active));
    let settled = sim.status().clone();
    sim.reconcile();
    assert_eq!(sim.status(), &settled);
}

#[test]
fn a_third_key_is_queued() {
    let mut sim = Sim::new();
    sim.want(1).until(Phase::WritePromote);
    sim.want(2).reconcile();
    assert_eq!(sim.status().queued_key, Some(key(2)));
    sim.settles_on(Reason::Verified, "v2");
    assert!(sim.status().history.iter().map(|entry| &entry.to).eq(&[key(2), key(1), key(0)]));
    assert_eq!(sim.served[0].superseded, [key(0), key(1)]);
}

#[test]
fn a_rotation_whose_key_breaks_is_overtaken() {
    let mut sim = Sim::new();
    sim.want(1).until(Phase::WritePromote);
    sim.change = refuse(1, Cause::KeyExpired);
    sim.settles_on(Reason::KeyUnusable, "node b");
    sim.want(2).settles_on(Reason::Verified, "v2");
}

#[test]
fn a_key_that_one_plugin_cannot_use_never_enters_the_keyring() {
    for (cause, reason) in
        [(Cause::UnsupportedKeyType, Reason::KeyUnusable), (Cause::Unreachable, Reason::EvidenceUnavailable)]
    {
        let mut sim = Sim::new();
        sim.change = refuse(1, cause);
        sim.want(1).settles_on(reason, "node b");
        assert_eq!((sim.state(1), sim.served[0].contains(&key(1))), (KeyState::Pending, false));
        sim.want(0).settles_on(Reason::Verified, "v0");
    }
}

#[test]
fn the_version_gate_tells_too_old_from_cannot_tell() {
    for (version, reason) in [
        (Some("v1.28.9"), Reason::ApiServerTooOld),
        (Some("v0.0.0-master+$Format:%H$"), Reason::VersionUnknown),
        (Some("banana"), Reason::VersionUnknown),
        (None, Reason::VersionUnknown),
    ] {
        let mut sim = Sim::new();
        sim.servers[1].version = version.map(str::to_owned);
        sim.want(1).settles_on(reason, "apiserver b");
        assert_eq!(sim.status().rotation, None);
        sim.servers[1].version = Some("v1.29.0-rc.1+vendor".to_owned());
        sim.settles_on(Reason::Verified, "v1");
    }
}

#[test]
fn whoever_is_missing_blocks_a_rotation_and_is_named() {
    let cases: [(fn(&mut Membership), _, _); 6] = [
        (|seen| seen.reports.get_mut("b").unwrap().reported_at -= DAY, Reason::MembersDisagree, "stale reports: b"),
        (|seen| seen.reports.get_mut("b").unwrap().reported_at += DAY, Reason::MembersDisagree, "stale reports: b"),
        (|seen| seen.leases[0].renewed -= DAY, Reason::MembersDisagree, "live apiservers: b"),
        (|seen| seen.reports.get_mut("b").unwrap().plugin = None, Reason::PluginUnreachable, "node b"),
        (|seen| plugin(seen, "b").keyring = None, Reason::WaitingForNodes, "served on b"),
        (
            |seen| seen.reports.values_mut().for_each(|report| (report.plugin, report.foreign_plugin) = (None, true)),
            Reason::PluginTooOld,
            "node a",
        ),
    ];
    for (change, reason, mention) in cases {
        let mut sim = Sim::new();
        sim.change = Box::new(change);
        sim.want(1).settles_on(reason, mention);
        assert_eq!((sim.status().phase, &sim.served[0].write), (Phase::ReadOnlyDeploy, &key(0)));
    }
}

#[test]
fn an_apiserver_that_cannot_be_seen_suspends_every_claim() {
    let mut sim = Sim::rotated();
    sim.servers.pop();
    sim.settles_on(Reason::ApiServerUnreachable, "metrics of b");
    assert_eq!((sim.state(0), sim.status().conditions[0].status.as_str()), (KeyState::Unverified, "Unknown"));
}

#[test]
fn nothing_is_rewritten_while_an_apiserver_lags() {
    let mut sim = Sim::new();
    sim.stuck_on = Some(key(0));
    sim.want(1).settles_on(Reason::WaitingForApiServers, "apiserver b");
    assert_eq!((sim.status().phase, &sim.object), (Phase::WritePromote, &key(0)));
}

#[test]
fn a_key_is_retired_after_the_retention_and_any_use_starts_that_again() {
    let mut sim = Sim::new();
    sim.snapshot.spec.backup_retention = "2d".to_owned();
    sim.want(1).settles_on(Reason::Verified, "v1");
    sim.now += DAY;
    count(&mut sim.servers[1].counters.writes, &key(0));
    sim.reconcile();
    assert_eq!((sim.status().phase, sim.state(0)), (Phase::WritePromote, KeyState::ReadOnly));
    for state in [KeyState::Unused, KeyState::Unused, KeyState::Retired] {
        sim.settles_on(Reason::Verified, "v1");
        assert_eq!(sim.state(0), state);
        sim.now += DAY;
    }
}

#[test]
fn a_restart_or_a_new_member_voids_completed_but_keeps_the_clock() {
    let changes: [fn(&mut Sim); 2] = [
        |sim| sim.servers[1] = ApiServerMetrics { started: "later".to_owned(), ..server("b") },
        |sim| {
            sim.change = Box::new(|seen| {
                let report = seen.reports.remove("b").unwrap();
                seen.reports.insert("c".to_owned(), report);
            });
        },
    ];
    for change in changes {
        let mut sim = Sim::rotated();
        let keys = sim.status().keys.clone();
        change(&mut sim);
        sim.reconcile();
        assert!(sim.status().phase != Phase::Completed && sim.state(0) == KeyState::Unverified);
        sim.settles_on(Reason::Verified, "v1");
        assert_eq!(sim.status().keys, keys);
    }
}

#[test]
fn a_key_that_a_node_would_fall_back_to_or_the_spec_names_is_not_retired() {
    let mut sim = Sim::new();
    sim.change = Box::new(|seen| plugin(seen, "b").fallback = Some(key(0)));
    sim.snapshot.spec.azure.backup_key = Some(spec(3).azure.active_key);
    sim.want(1).settles_on(Reason::Verified, "v1");
    assert_eq!([sim.state(0), sim.state(3)], [KeyState::Unused; 2]);
    assert!(sim.status().keys[0].held_by.as_ref().unwrap().contains("plugin on b"));
    assert!(sim.served[1].contains(&key(3)));
    sim.change = Box::new(|seen| plugin(seen, "b").fallback = Some(key(3)));
    sim.reconcile();
    assert!(sim.held_by(3).ends_with("--require-keyring. Also, spec.azure.backupKey names it"), "{}", sim.held_by(3));
}

#[test]
fn a_report_is_deleted_once_it_is_a_week_old() {
    for (days, expired) in [(6, vec![]), (8, vec!["b"])] {
        let mut sim = Sim::new();
        sim.snapshot.membership.reports.get_mut("b").unwrap().reported_at -= DAY * days;
        assert_eq!(decide(&sim.snapshot, sim.now).expired_reports, expired);
    }
}

#[test]
fn an_undeclared_resource_blocks_retirement_even_after_its_series_is_gone() {
    let mut sim = Sim::rotated();
    sim.servers[1].counters.reads.by_prefix.insert(("configmaps".to_owned(), prefix("another-name")), 1);
    sim.settles_on(Reason::UndeclaredResource, "configmaps");
    sim.servers[1] = ApiServerMetrics { started: "later".to_owned(), ..server("b") };
    sim.settles_on(Reason::UndeclaredResource, "configmaps");
    assert_eq!((sim.status().phase, sim.state(0)), (Phase::Migrating, KeyState::ReadOnly));
}

#[test]
fn a_declared_resource_must_be_seen_under_our_provider() {
    let mut sim = Sim::new();
    sim.snapshot.spec.resources.push("configmaps".to_owned());
    sim.settles_on(Reason::ResourceNotEncrypted, "apiserver a lacks configmaps");
    sim.snapshot.spec.provider_name = "other".to_owned();
    sim.settles_on(Reason::ProviderNotConfigured, "apiserver a");
}

#[test]
fn no_apiserver_is_told_to_encrypt_a_resource_that_another_could_not_read() {
    let mut sim = Sim::new();
    sim.snapshot.spec.resources.push("configmaps".to_owned());
    sim.in_the_clear = [Some("configmaps"), None];
    sim.settles_on(Reason::ResourceNotEncrypted, "apiserver b lacks configmaps");
    sim.in_the_clear = [Some("configmaps"); 2];
    sim.settles_on(Reason::ResourceNotEncrypted, "every apiserver has the provider azure, but a writes configmaps");
}

#[test]
fn a_resource_that_leaves_the_spec_blocks_retirement_though_no_series_shows_it() {
    let mut sim = Sim::new();
    sim.snapshot.spec.resources.push("widgets.example.com".to_owned());
    for server in &mut sim.servers {
        server.counters.writes.by_prefix.insert(("widgets.example.com".to_owned(), prefix(PROVIDER)), 1);
    }
    sim.settles_on(Reason::Verified, "widgets.example.com");
    sim.servers = NODES.map(|node| ApiServerMetrics { started: "later".to_owned(), ..server(node) }).into();
    sim.snapshot.spec.resources.pop();
    sim.want(1).settles_on(Reason::UndeclaredResource, "widgets.example.com");
    assert_eq!(sim.state(0), KeyState::ReadOnly);
}

#[test]
fn a_node_that_goes_back_to_an_old_key_starts_its_retention_again() {
    let mut sim = Sim::rotated();
    sim.change = Box::new(|seen| plugin(seen, "b").keyring = Some(Keyring::new(0, key(0))));
    sim.settles_on(Reason::WaitingForNodes, "served on b");
    assert_eq!((sim.state(0), sim.status().keys[0].unused_since), (KeyState::ReadOnly, None));
}

#[test]
fn a_first_keyring_is_made_only_of_a_key_that_works() {
    let mut sim = Sim::new();
    let mistyped = refuse(1, Cause::KeyNotFound);
    sim.snapshot.status = EncryptionStatus::default();
    sim.change = Box::new(move |seen| {
        mistyped(seen);
        NODES.iter().for_each(|node| plugin(seen, node).keyring = None);
    });
    sim.want(1).settles_on(Reason::KeyUnusable, "node b");
    assert_eq!(sim.status().keyring, None);
    sim.want(2).reconcile();
    assert_eq!(sim.status().keyring, Some(Keyring::new(1, key(2))));
}

#[test]
fn a_rotation_to_another_key_is_called_off_while_versions_are_followed() {
    let mut sim = Sim::new();
    let other = "https://prod.vault.azure.net/keys/other/v0";
    sim.change =
        Box::new(|seen| NODES.iter().for_each(|node| plugin(seen, node).trials[3].key = other.parse().unwrap()));
    sim.snapshot.spec.azure.follow_versions = true;
    sim.snapshot.spec.azure.active_key.key_name = "other".to_owned();
    sim.reconcile();
    assert_eq!(sim.status().keys[1].state, KeyState::Staged);
    sim.want(0).settles_on(Reason::Verified, "etcd/v0");
}

#[test]
fn a_refused_object_withholds_completion() {
    let mut sim = Sim::new();
    sim.want(1).until(Phase::Migrating);
    while !sim.status().progress.as_ref().is_some_and(|progress| progress.conclusive) {
        sim.reconcile();
    }
    let progress = sim.snapshot.status.progress.as_mut().unwrap();
    let (resource, namespace) = ("secrets".to_owned(), Some("shop".to_owned()));
    progress.refusals.push(Refusal { resource, namespace, name: "db".to_owned(), message: "denied".to_owned() });
    progress.refused = 30;
    // The apiserver reads it under the old key each time that it refuses the patch.
    count(&mut sim.servers[0].counters.reads, &key(0));
    sim.settles_on(Reason::ObjectsRefused, "secrets shop/db: denied");
    // The named one settles, but 29 more were never named.
    sim.snapshot.status.progress.as_mut().unwrap().refusals.clear();
    sim.reconcile();
    assert_eq!(sim.reason, Reason::Rewriting);
}

#[test]
fn going_back_is_refused_even_by_a_recreated_resource() {
    let mut sim = Sim::rotated();
    sim.want(0).settles_on(Reason::KeyReused, "set activeKey to https://prod.vault.azure.net/keys/etcd/v1");
    let epoch = sim.served[0].epoch;
    sim.snapshot.status = EncryptionStatus::default();
    sim.settles_on(Reason::KeyReused, "v0");
    assert_eq!((&sim.served[0].write, sim.state(0)), (&key(1), KeyState::Unused));
    assert!(sim.served[0].epoch > epoch);
}

#[test]
fn a_recreated_resource_cannot_change_the_type_or_drop_a_key() {
    let mut sim = Sim::new();
    sim.want(1).until(Phase::WritePromote);
    sim.reconcile();
    sim.snapshot.status = EncryptionStatus::default();
    sim.snapshot.spec.azure.key_vault_type = VaultType::ManagedHsm;
    sim.want(2).settles_on(Reason::KeyVaultTypeChanged, "create it again");
    assert!(sim.status().keyring.as_ref().unwrap().keys().eq(&[key(0), key(1)]));
}

#[test]
fn another_spelling_of_the_write_key_is_no_rotation() {
    let mut sim = Sim::new();
    sim.snapshot.spec.azure.active_key.key_version = "V0".to_owned();
    sim.settles_on(Reason::Verified, "v0");
    assert_eq!((sim.status().keys.len(), sim.served[0].epoch), (1, 1));
}

#[test]
fn a_keyring_from_elsewhere_is_read_with_but_not_followed() {
    let mut sim = Sim::new();
    sim.served[1] = Keyring::new(40, key(3));
    sim.settles_on(Reason::Verified, "v0");
    assert!(sim.served.iter().all(|served| served.epoch == 41 && served.contains(&key(3))));
}

#[test]
fn a_keyring_that_was_rebuilt_by_hand_is_taken_over() {
    let mut sim = Sim::rotated();
    sim.served = [1; 2].map(|epoch| Keyring { superseded: vec![key(0), key(1)], ..Keyring::new(epoch, key(2)) });
    sim.settles_on(Reason::KeyReused, "set activeKey to https://prod.vault.azure.net/keys/etcd/v2");
    sim.want(2).settles_on(Reason::Verified, "v2");
}

#[test]
fn the_key_of_a_keyring_that_was_rebuilt_on_one_node_is_staged_and_tried_on_the_others() {
    let mut sim = Sim::new();
    sim.served[0] = Keyring { superseded: vec![key(0)], ..Keyring::new(1, key(1)) };
    let obstacles: [Override; 3] = [
        Box::new(|seen| plugin(seen, "b").keyring = Some(Keyring::new(1, key(0)))),
        Box::new(|seen| seen.reports.get_mut("b").unwrap().reported_at -= DAY),
        refuse(1, Cause::AccessDenied),
    ];
    for obstacle in obstacles {
        sim.change = obstacle;
        (0..5).for_each(|_| sim.reconcile());
        assert_eq!((&sim.served[1].write, sim.served[1].contains(&key(1))), (&key(0), true));
    }
    sim.change = Box::new(|_| {});
    sim.want(1).settles_on(Reason::Verified, "v1");
}

#[test]
fn a_restore_is_got_over_though_one_node_missed_a_rotation() {
    let mut sim = Sim::new();
    let backup = sim.status().clone();
    sim.want(1).settles_on(Reason::Verified, "v1");
    let missed = sim.served[1].clone();
    sim.want(2).settles_on(Reason::Verified, "v2");
    (sim.snapshot.status, sim.served[1]) = (backup, missed);
    sim.settles_on(Reason::Verified, "v2");
}

#[test]
fn a_keyring_file_that_no_plugin_serves_is_taken_in() {
    let mut sim = Sim::new();
    sim.change = Box::new(|seen| seen.reports.get_mut("b").unwrap().unserved = Some(Keyring::new(7, key(3))));
    sim.settles_on(Reason::Verified, "v0");
    assert_eq!(Keyring::new(7, key(3)).admits(&sim.served[1]), Ok(()));
}

#[test]
fn no_rotation_starts_that_could_not_be_verified() {
    let mut sim = Sim::new();
    sim.servers[0].counters.lacks_resources = true;
    sim.want(1).settles_on(Reason::EvidenceUnavailable, "apiserver a");
    assert_eq!(sim.status().rotation, None);
}

#[test]
fn a_new_version_is_followed_once_every_plugin_sees_it() {
    let mut sim = Sim::new();
    sim.snapshot.spec.azure.follow_versions = true;
    sim.change = Box::new(|seen| plugin(seen, "a").newest = Some(key(1)));
    sim.settles_on(Reason::Verified, "v0");
    sim.change = Box::new(|seen| NODES.iter().for_each(|node| plugin(seen, node).newest = Some(key(1))));
    sim.settles_on(Reason::Verified, "v1");
    assert_eq!(sim.state(0), KeyState::Retired);
    sim.change = Box::new(|seen| plugin(seen, "b").newest_problem = Some("no role".to_owned()));
    sim.settles_on(Reason::NewestVersionUnknown, "node b: no role");
}

#[test]
fn a_disabled_key_that_data_needs_is_named_and_an_expired_one_is_fine() {
    for (cause, reason) in
        [(Cause::KeyDisabled, Reason::KeyUnreadable), (Cause::KeyExpired, Reason::WaitingForApiServers)]
    {
        let mut sim = Sim::new();
        (sim.stuck_on, sim.change) = (Some(key(0)), refuse(0, cause));
        sim.want(1).settles_on(reason, "https://prod.vault.azure.net/keys/etcd/");
    }
}

#[test]
fn expiry_is_announced_a_month_ahead() {
    let mut sim = Sim::new();
    sim.change = Box::new(|seen| plugin(seen, "a").trials[0].expires_at = Some(START + DAY * 40));
    for (days, reason) in [(0, "NotSoon"), (11, "ExpiresSoon"), (30, "Expired")] {
        sim.now += DAY * days;
        sim.reconcile();
        assert_eq!(conditions::find(&sim.status().conditions, KEY_EXPIRING).unwrap().reason, reason);
    }
}

#[test]
fn a_suspended_or_senseless_spec_changes_nothing() {
    let mut sim = Sim::new();
    sim.snapshot.spec.suspend = true;
    sim.want(1).settles_on(Reason::Suspended, "spec.suspend");
    sim.snapshot.spec.azure.cloud = "Mars".to_owned();
    sim.settles_on(Reason::InvalidSpec, "Mars");
    assert_eq!(sim.served[0], Keyring::new(1, key(0)));
}
