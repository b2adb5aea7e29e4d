//! The scenarios. Each has a control plane of its own, since each changes how it is encrypted.

mod adoption;
mod chains;
mod disturbances;
mod encodings;
mod faults;
mod going_back;
mod guide;
mod obstacles;
mod operation;
mod restore;
mod retirement;
mod rotation;
mod swap;
mod waiting;

use anyhow::Result;
use handover_lab::{Cluster, Scenario, need::Need, scenarios, workspace::Profile};

pub use self::faults::subjects;
use self::{
    adoption::*, chains::*, disturbances::*, encodings::*, guide::*, obstacles::*, operation::*, retirement::*,
    rotation::*, waiting::*,
};
use crate::{fixture::Fixture, handover::nothing_is_lost, peer, upgrade::*, vault::TestVault};

const KEY_VAULT: &str = "prod.vault.azure.net";
const MANAGED_HSM: &str = "prod.managedhsm.azure.net";

async fn encrypted(host: &str, nodes: u8) -> Result<Cluster> {
    Fixture::encrypted(TestVault::any(host).await?, nodes, Profile::Debug).await
}

fn on(
    found: impl AsyncFn() -> Result<Cluster> + Clone + Send + Sync + 'static,
    scenarios: Vec<Scenario>,
) -> impl Iterator<Item = Scenario> {
    scenarios.into_iter().map(move |scenario| scenario.on(found.clone()))
}

/// The demo's act.
pub fn demo() -> Scenario {
    let name = "the_key_changes_under_running_apiservers";
    Scenario::new(name, the_key_changes_under_running_apiservers, nothing_is_lost)
        .on(async || encrypted(MANAGED_HSM, 2).await)
}

/// Every scenario, the longest first.
pub fn all() -> Vec<Scenario> {
    let pair = scenarios![nothing_is_lost => a_rotation_survives_kills_lag_a_lost_keyring_and_a_restore];
    let single = scenarios![nothing_is_lost =>
        a_blocked_rotation_is_cheap_and_is_still_reported_on,
        a_resource_that_was_never_read_keeps_its_key,
        another_client_of_the_plugin_keeps_its_key,
        every_field_ends_as_on_a_fresh_start,
        obstacles_are_named_and_nothing_is_claimed_past_them,
        new_versions_are_followed_and_a_failing_key_is_announced,
        throttling_is_named_and_clears_no_warning,
        a_throttled_agent_blocks_the_rotation_and_stays_ready,
        a_second_release_stands_by_and_takes_over,
        no_node_drops_a_key_while_a_crd_is_missing,
    ];
    // Earlier versions are judged by their start time, and libfaketime cannot give a Go program its node's wrong clock.
    let clocks = scenarios![nothing_is_lost => wrong_clocks_neither_block_a_key_nor_free_one];
    let plain = scenarios![nothing_is_lost => a_plaintext_cluster_is_encrypted_in_two_stages];
    let inherited = scenarios![nothing_is_lost =>
        a_change_of_encoding_is_rewritten_like_a_change_of_key,
        a_cluster_is_taken_over_from_the_existing_plugins,
        the_forks_encoding_is_kept_with_no_flag_and_no_keyring,
        the_forks_encoding_is_kept_under_kms_v1_with_a_keyring,
        a_stale_keyring_file_hides_neither_the_data_nor_the_flags_key,
        a_backup_holds_plaintext_until_compaction_and_defrag,
        a_local_key_is_kept_through_both_stages,
        an_apiserver_starts_on_a_socket_that_was_made_again,
    ];
    let mut upgrades = scenarios![nothing_is_lost => an_upgrade_in_mid_rotation_rewrites_nothing_and_reads_everything];
    // It moves the EncryptionConfiguration aside and back, after which an earlier version must be restarted.
    let moving = scenarios![nothing_is_lost => an_upgrade_blocks_a_retired_key_until_it_is_proven_again];
    upgrades.extend(moving.into_iter().map(|it| it.needs(Need::Kubernetes("1.34"))));
    use self::{going_back::*, restore::*};
    let ways_back = scenarios![nothing_is_lost =>
        the_way_back_to_hypershift_leads_through_its_name_for_the_new_key,
        a_restore_needs_the_provider_that_audit_names,
    ];
    let guide = scenarios![nothing_is_lost => the_guide_leads_from_install_to_uninstall];
    let readme = scenarios![nothing_is_lost => the_readme_rotates_the_key_after_the_demo];
    let rollbacks = scenarios![nothing_is_lost => a_rollback_and_a_second_upgrade_lose_no_key];
    (on(async || encrypted(KEY_VAULT, 2).await, pair))
        .chain(on(async || encrypted(MANAGED_HSM, 2).await, readme))
        .chain(on(released, upgrades).map(Scenario::upgrading))
        .chain(on(async || encrypted(KEY_VAULT, 1).await, rollbacks).map(Scenario::upgrading))
        .chain(on(async || encrypted(KEY_VAULT, 1).await, single))
        .chain(on(async || encrypted(KEY_VAULT, 1).await, clocks).map(|it| it.needs(Need::Kubernetes("1.34"))))
        .chain(on(async || plaintext(2).await, plain))
        .chain(on(async || plaintext(1).await, inherited))
        .chain(on(async || plaintext(1).await, guide).map(|it| it.needs(Need::Program("jq"))))
        .chain(on(plaintext_beside_the_double, ways_back))
        .collect()
}

/// The scenarios that need the program in `AZURE_KMS`. It never meets a real vault.
pub fn with_peer() -> Vec<Scenario> {
    use self::{going_back::*, swap::*};
    let swaps = scenarios![nothing_is_lost =>
        the_real_peer_reads_all_after_a_rotation_under_hypershifts_names,
        the_real_peer_reads_all_after_a_rotation_from_kms_v1,
        the_real_peer_reads_all_after_a_rotation_under_kms_v2,
        the_peers_arguments_are_enough_to_swap_and_go_back_under_kms_v2,
        the_peers_arguments_are_enough_to_swap_and_go_back_under_kms_v1,
    ];
    on(plaintext_beside_the_double, swaps).map(|scenario| scenario.needs(Need::Variable(peer::VARIABLE))).collect()
}

async fn plaintext_beside_the_double() -> Result<Cluster> {
    Fixture::new(TestVault::double(KEY_VAULT).await?, 1, Profile::Debug).await?.boot().await
}

async fn released() -> Result<Cluster> {
    Fixture::encrypted(TestVault::any(KEY_VAULT).await?, 1, Profile::LastRelease).await
}

async fn plaintext(nodes: u8) -> Result<Cluster> {
    Fixture::new(TestVault::any(KEY_VAULT).await?, nodes, Profile::Debug).await?.boot().await
}
