//! The program without a cluster: against a registry, and against the recordings.

#![cfg(test)]

mod recorded;
mod registry;

use std::process::{Command, ExitCode};

use anyhow::Result;
use handover_lab::{
    need::{self, Need},
    workspace::{self, Profile},
};
use serde_json::Value;
use tokio::runtime::Runtime;

macro_rules! tests {
    ($needs:expr, $module:ident => $($test:ident),+ $(,)?) => {
        [$(need::test(stringify!($test), $needs, || Runtime::new()?.block_on($module::$test()))),+]
    };
}

fn main() -> ExitCode {
    let anywhere = tests![&[], registry =>
        a_digest_a_tag_an_index_and_a_layout_give_the_same_values,
        nothing_is_used_or_cached_before_its_digest_holds,
        a_second_image_downloads_only_its_new_layers,
        a_login_is_exchanged_for_tokens_as_often_as_they_run_out,
        a_path_in_an_image_cannot_forge_a_line,
        an_unknown_authority_is_answered_with_its_flag,
    ];
    let with_data = tests![&[Need::SHARED_DATA], recorded =>
        the_three_recorded_boots_match_their_tpms_in_every_predicted_pcr,
        the_recorded_binaries_read_as_the_crate_authenticode_reads_them,
        the_mixed_states_equal_those_of_compute_pcrs,
    ];
    need::main(anywhere.into_iter().chain(with_data).collect())
}

/// Runs `pcr-store ARGS -o json`. An error is what it printed.
async fn run(args: &[&str]) -> Result<Value> {
    let mut command = Command::new(workspace::binary("pcr-store", Profile::Debug).await?);
    command.args(args).args(["-o", "json"]).env("NO_PROXY", "*").env_remove("HOME").env_remove("XDG_RUNTIME_DIR");
    Ok(serde_json::from_str(&handover_lab::output(command, "").await?)?)
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, impl std::fmt::Display>, complaint: &str) {
    match result {
        Ok(value) => panic!("expected an error with {complaint:?}, got {value:?}"),
        Err(error) => assert!(error.to_string().contains(complaint), "{complaint:?} is not in: {error}"),
    }
}
