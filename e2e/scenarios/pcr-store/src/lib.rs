//! Scenarios, demo act and benchmark of pcr-store, and the recorder of real boots.

pub mod bench;
mod chains;
pub mod churn;
mod delivery;
mod faults;
pub mod fixtures;
mod import;
mod leaks;
mod limits;
mod managed;
pub mod record;
mod store;
mod upgrade;
mod verifier;
mod world;

use handover_lab::{Scenario, scenarios};

pub use self::faults::subjects;
use crate::{chains::*, delivery::*, import::*, leaks::*, limits::*, managed::*, store::*, upgrade::*, world::rule};

/// The demo's act.
pub fn act() -> Scenario {
    Scenario::new("two_images_are_published_healed_and_withdrawn", two_images_are_published_healed_and_withdrawn, rule)
}

/// Every scenario.
pub fn all() -> Vec<Scenario> {
    let mut all = scenarios![rule =>
        every_field_of_an_image_key_or_platform_ends_as_on_a_fresh_start,
        huge_input_is_refused_by_name_and_stops_nothing,
        a_leak_is_found_after_its_object_and_its_process_are_gone,
        fifty_images_at_once_all_commit,
        a_passing_failure_is_retried_and_a_lasting_one_is_a_condition,
        a_private_registry_opens_to_its_pull_secret,
        a_changed_platform_recomputes,
        a_sealed_image_passes_in_its_initrd_with_or_without_the_os_separator,
        the_chart_and_the_examples_are_valid_and_bad_specs_are_not,
        an_unreachable_trustee_holds_back_ready_and_deletion,
        a_dropped_write_is_not_taken_for_success,
        what_others_wrote_is_overwritten_only_with_take_over,
        keys_are_trusted_changed_and_withdrawn,
        a_failed_list_or_a_restart_shrinks_nothing,
        a_refused_write_does_not_hold_up_a_repair,
        the_size_limit_is_announced_and_keeps_only_newcomers_out,
        tls_and_a_rotated_admin_key_need_no_restart,
        a_managed_trustee_converges_and_upgrades,
        a_trustee_that_we_did_not_deploy_is_left_alone,
        upstream_keys_are_imported_and_followed,
        version_0_2_2_is_imported,
        the_later_format_is_imported_beside_what_we_have,
    ];
    // The first's controller works in every namespace, and the second changes a CRD that the others use.
    let meddling = scenarios![rule =>
        every_field_of_a_trustee_ends_as_on_a_fresh_start,
        upstream_keys_stay_when_their_version_is_no_longer_served,
    ];
    let upgrades = scenarios![rule => an_upgrade_keeps_the_values_and_the_record_in_trustee];
    all.extend(upgrades.into_iter().map(Scenario::upgrading));
    all.extend(meddling.into_iter().map(Scenario::alone).chain([act()]));
    all
}
