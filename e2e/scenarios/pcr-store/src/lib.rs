//! Scenarios, demo act and benchmark of pcr-store, and the recorder of real boots.

mod addresses;
mod admission;
pub mod bench;
mod chains;
pub mod churn;
mod clocks;
mod coexistence;
mod delivery;
mod faults;
mod fixture;
mod front;
pub mod generated;
mod guide;
mod images;
mod import;
mod import_again;
mod import_checks;
mod import_guide;
mod leaks;
mod limits;
mod lockout;
mod managed;
mod operator;
pub mod record;
mod releases;
mod removal;
mod restore;
mod rule;
mod store;
mod takeover;
mod tenants;
mod throttled;
mod tpm;
mod upgrade;
mod upstream_deletions;
mod upstream_history;
mod upstream_keys;
mod upstream_nodes;
mod verifier;
mod waiting;
mod webhook;

use handover_lab::{Scenario, TestEnv, need::Need, scenarios};
use handover_runtime::lock;
use trustee_double::Version;

pub use self::faults::subjects;
use crate::{
    addresses::*,
    admission::*,
    chains::*,
    clocks::*,
    coexistence::*,
    delivery::*,
    guide::*,
    import::*,
    import_again::*,
    import_checks::*,
    import_guide::*,
    leaks::*,
    limits::*,
    lockout::*,
    managed::*,
    releases::*,
    removal::*,
    restore::*,
    rule::rule,
    store::*,
    takeover::*,
    tenants::*,
    throttled::*,
    upgrade::*,
    upstream_deletions::*,
    upstream_history::*,
    upstream_keys::*,
    upstream_nodes::*,
    verifier::{REAL, Release},
    waiting::*,
};

/// The demo's act.
pub fn act() -> Scenario {
    Scenario::new("two_images_are_published_healed_and_withdrawn", two_images_are_published_healed_and_withdrawn, rule)
}

/// The scenario, played against this release of Trustee.
fn on(version: Version, scenario: Scenario) -> Scenario {
    let name = format!("{}_on_{version:?}", scenario.name).to_lowercase().leak();
    let script = async move |env: &TestEnv| {
        *lock(&env.state::<Release>().0) = Some(version);
        scenario.run_script(env).await
    };
    let scenario = Scenario::new(name, script, rule);
    match REAL.as_ref() {
        // No variable has this name, which is what the report gives as missing.
        Some((_, real)) if *real != version => scenario.needs(Need::Unmet("KBS_BIN is another release of Trustee")),
        _ => scenario,
    }
}

fn with_shared_data(scenario: Scenario) -> Scenario {
    scenario.needs(Need::SHARED_DATA)
}

/// Every scenario. With `KBS_BIN`, those for the other release of Trustee are ignored.
pub fn all() -> Vec<Scenario> {
    let mut all = scenarios![rule =>
        every_field_of_an_image_key_or_platform_ends_as_on_a_fresh_start,
        huge_input_is_refused_by_name_and_stops_nothing,
        a_date_out_of_range_stops_no_watch,
        a_leak_is_found_after_its_object_and_its_process_are_gone,
        the_demo_and_then_the_readme_approve_and_withdraw_images,
        fifty_images_at_once_all_commit,
        a_passing_failure_is_retried_and_a_lasting_one_is_a_condition,
        a_private_registry_opens_to_its_pull_secret,
        a_changed_platform_recomputes,
        a_sealed_image_passes_in_its_initrd_with_or_without_the_os_separator,
        the_chart_and_the_examples_are_valid_and_bad_specs_are_not,
        an_unreachable_trustee_blocks_ready_and_deletion,
        what_others_wrote_is_overwritten_only_with_take_over,
        take_over_waits_while_anyone_would_gain_or_lose_access,
        only_the_very_difference_that_was_shown_can_be_accepted,
        a_trustee_that_someone_else_filled_is_not_emptied,
        a_trustee_without_an_admin_api_is_named,
        the_operators_names_are_left_alone_while_we_cannot_tell_whether_it_runs,
        the_same_keys_in_another_order_are_no_disagreement,
        keys_are_trusted_changed_and_withdrawn,
        a_failed_list_or_a_restart_shrinks_nothing,
        a_refused_write_does_not_delay_a_repair,
        the_size_limit_is_announced_and_keeps_only_newcomers_out,
        tls_and_a_rotated_admin_key_need_no_restart,
        a_restore_without_status_or_registry_withdraws_only_what_is_deleted,
        a_second_resource_on_one_trustee_writes_nothing_until_it_is_claimed,
        a_renamed_image_keeps_its_values_until_its_successor_has_them,
        an_address_that_is_not_listed_is_never_called_and_withdraws_nothing,
        a_managed_trustees_address_needs_no_listing_until_it_is_redirected,
        a_throttled_read_is_called_so_and_ends_no_warning,
        a_throttled_image_waits_as_asked_and_a_refused_one_stays_so,
        a_throttled_deployment_is_not_called_a_failure,
        a_clock_that_is_behind_and_then_ahead_changes_nothing,
        a_clock_that_is_ahead_and_then_behind_changes_nothing,
        admin_tokens_follow_a_trustees_clock_by_up_to_fifteen_minutes,
        slow_images_delay_no_other,
        naming_a_private_layer_reveals_nothing_of_it,
        tangled_images_are_refused_away_from_the_main_thread,
        large_images_are_read_one_by_one_and_delay_no_other,
        slow_admission_delays_no_other,
        a_shared_login_is_not_barred_by_a_repository_that_it_cannot_read,
        trustees_that_hang_delay_no_other,
        a_deleted_namespace_stops_no_other,
        a_listed_namespace_goes_by_the_steps_of_the_guide,
        what_goes_with_the_trustee_resource_is_not_withdrawn,
        nothing_is_withdrawn_while_a_crd_cannot_be_read,
        a_second_release_waits_until_the_first_has_gone,
        a_failed_call_to_the_lease_does_not_make_a_second_release_serve,
        a_revision_that_deploys_no_trustee_still_withdraws_from_one,
        a_newline_or_an_escape_in_a_path_stays_text,
        every_wait_is_reported_and_takes_under_ten_requests_a_minute,
        a_refused_write_is_not_repeated_at_every_event,
        what_cannot_be_listed_is_unknown_and_the_rest_goes_on,
        a_wrong_login_is_tried_once_across_images_and_restarts,
        a_leader_that_wakes_without_its_lease_writes_nothing_to_trustee,
        a_managed_trustee_that_cannot_be_read_is_unknown,
        a_managed_trustee_without_an_image_says_what_to_set,
        a_managed_trustee_converges_and_upgrades,
        a_managed_trustee_is_deployed_and_gets_a_new_image,
        a_managed_trustee_speaks_plain_http_only_when_told_to,
        the_last_good_image_serves_while_a_new_one_does_not_start,
        a_trustee_that_we_did_not_deploy_is_left_alone,
        an_object_that_appears_during_a_deployment_is_left_alone,
        a_removed_node_is_denied_before_its_objects_go,
        upstreams_deletions_wait_for_proof_and_say_why,
        an_annotation_that_admission_strips_moves_no_path_and_lets_no_copy_go,
        nodes_wait_for_a_trustee_that_outlives_the_cluster,
        keys_that_are_ignored_are_neither_trusted_nor_given_a_finalizer,
        upstream_keys_are_imported_and_followed,
        an_import_that_would_go_wrong_writes_nothing,
        the_import_needs_only_the_role_of_the_guide_and_can_be_stopped,
        a_repeated_import_undoes_nothing,
        a_withdrawn_image_stays_until_the_imports_record_has_it,
        differences_after_an_import_are_on_the_resource_and_in_its_last_warning,
    ];
    let with_nodes = scenarios![rule =>
        the_operator_keeps_running_and_our_rules_apply,
        a_managed_trustee_takes_its_keys_ca_and_volume_back,
        the_guide_leads_from_a_new_trustee_to_a_nodes_secret,
        every_way_in_which_upstream_removes_a_node_denies_it,
        upstreams_secret_says_which_key_is_trusted,
        a_node_gets_its_own_disk_key_and_no_other,
        nodes_are_restored_without_owners_or_statuses,
        nodes_are_restored_without_owners_and_with_statuses,
        the_import_guide_leads_there_and_back_with_five_disk_keys,
        after_the_guide_a_node_has_only_its_own_key_and_its_withdrawal_is_named,
    ];
    let with_samples = scenarios![rule =>
        operator_0_2_2_is_refused_and_its_format_is_imported,
        the_later_format_is_imported_alongside_what_we_have,
    ];
    all.extend(with_nodes.into_iter().map(tpm::needed_by).chain(with_samples.into_iter().map(with_shared_data)));
    let recorded_on_both = scenarios![rule =>
        a_recorded_boot_gets_its_secret_from_an_external_trustee,
        a_recorded_boot_gets_its_secret_from_a_managed_trustee,
    ];
    let with_nodes_on_both = scenarios![rule =>
        an_external_trustee_is_not_ready_until_it_has_our_policies,
        a_managed_trustee_serves_nothing_until_it_has_a_resource_policy,
        nodes_attest_undisturbed_as_no_value_is_read,
    ];
    let with_nodes_on_v0_20 = scenarios![rule =>
        a_verdict_key_with_a_short_coordinate_is_replaced,
    ];
    let on_both = scenarios![rule =>
        a_replaced_policy_is_noticed_and_put_back_where_it_is_ours,
        what_a_crash_left_empty_or_someone_changed_is_written_again,
    ];
    let on_v0_20 = scenarios![rule =>
        a_dropped_write_is_not_taken_for_success,
    ];
    let on_v0_21 = scenarios![rule =>
        a_hung_trustee_is_named_with_its_version,
        a_hung_managed_trustee_is_restarted_by_its_liveness_probe,
        an_issuer_and_an_audience_are_sent_and_a_refusal_names_them,
    ];
    for (version, own, own_with_nodes) in
        [(Version::V0_20, on_v0_20, with_nodes_on_v0_20), (Version::V0_21, on_v0_21, vec![])]
    {
        let on = |scenario: &Scenario| on(version, scenario.clone());
        all.extend(on_both.iter().chain(&own).map(on));
        all.extend(with_nodes_on_both.iter().chain(&own_with_nodes).map(on).map(tpm::needed_by));
        all.extend(recorded_on_both.iter().map(on).map(tpm::needed_by).map(with_shared_data));
    }
    // Their controller works in every namespace, or they change a CRD that the others use.
    let meddling = scenarios![rule =>
        every_field_of_a_trustee_ends_as_on_a_fresh_start,
        upstream_keys_stay_when_their_version_is_no_longer_served,
        upstream_keys_stay_when_their_kind_goes_before_a_status_names_it,
        upstream_keys_and_their_copies_outlive_their_crd,
        uninstalling_the_operator_by_any_crd_withdraws_nothing,
        our_finalizer_strands_none_of_upstreams_objects,
        a_deleted_namespace_takes_upstreams_objects_with_it,
        a_deleted_namespace_withdraws_nothing_and_goes,
        values_in_upstreams_status_are_imported_where_they_replay,
        the_images_outlive_their_crd_until_they_are_back_or_given_up,
        the_keys_and_platforms_outlive_their_crds,
        without_crds_it_does_what_it_can_and_every_deletion_ends,
        uninstalling_withdraws_nothing_with_or_without_the_steps,
    ];
    let upgrades = scenarios![rule =>
        an_upgrade_keeps_the_values_and_the_record_in_trustee,
        an_upgrade_leaves_policies_that_the_user_installed_in_force,
        an_upgrade_alongside_the_operator_denies_no_node_at_any_write,
        an_upgrade_alongside_the_operator_ends_no_deletion_that_the_users_policy_misses,
        an_import_after_an_upgrade_approves_nothing_that_may_have_been_withdrawn,
    ];
    let upgrades_with_nodes = scenarios![rule =>
        an_upgrade_keeps_upstreams_nodes_and_denies_one_that_was_removed,
        an_upgrade_fails_closed_and_each_refusal_names_its_edit,
    ];
    all.extend(
        upgrades.into_iter().chain(upgrades_with_nodes.into_iter().map(tpm::needed_by)).map(Scenario::upgrading),
    );
    all.extend(meddling.into_iter().map(Scenario::alone));
    all
}
