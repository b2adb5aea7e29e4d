//! The flags of the reconciler.

use std::time::Duration;

use handover_common::duration;

use crate::{
    api::annotations::{self, Rules},
    limiter::Limits,
    parse,
};

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    /// The pod template annotation that gets the hash, and so starts a roll.
    #[arg(long, env = "HANDOVER_HASH_ANNOTATION", default_value = annotations::HASH, value_name = "KEY")]
    #[arg(value_parser = parse::annotation_key)]
    pub hash_annotation: String,
    #[command(flatten)]
    pub intervals: Intervals,
    #[command(flatten)]
    pub limits: Limits,
    /// The Secret, in the controller's namespace, in which it creates its digest key. It also identifies the release.
    #[arg(long, env = "HANDOVER_KEY_SECRET", default_value = "cert-rotation-key", value_name = "NAME")]
    #[arg(value_parser = parse::object_name)]
    pub key_secret: String,
    /// Take a workload over from another release once that has not answered for this long.
    #[arg(long, env = "HANDOVER_TAKEOVER_AFTER", default_value = "30s", value_name = "DURATION")]
    #[arg(value_parser = parse::seconds_or_more)]
    pub takeover_after: Duration,
    /// Work only in namespaces with these labels. It needs a ClusterRole to list them. Reloader's forms `key:value`
    /// and `key:*` also work.
    #[arg(long, env = "HANDOVER_NAMESPACE_SELECTOR", value_name = "SELECTOR", value_parser = parse::selector)]
    pub namespace_selector: Option<String>,
    #[command(flatten)]
    pub rules: Rules,
}

/// How long a roll waits, and how long its rollout may take.
#[derive(Debug, Clone, clap::Args)]
pub struct Intervals {
    /// How long a workload's sources must stay unchanged before it rolls, so that related changes cause one roll.
    #[arg(long, env = "HANDOVER_SETTLE", default_value = "2s", value_name = "DURATION", value_parser = duration::parse)]
    pub settle: Duration,
    /// The longest that further changes can postpone a roll. It is never less than `--settle`.
    #[arg(long, env = "HANDOVER_SETTLE_MAX", default_value = "30s", value_name = "DURATION")]
    #[arg(value_parser = duration::parse)]
    pub settle_max: Duration,
    /// A rollout that makes no progress for this long has stalled, and no longer counts against `--max-rollouts`.
    #[arg(long, env = "HANDOVER_ROLLOUT_TIMEOUT", default_value = "10m", value_name = "DURATION")]
    #[arg(value_parser = parse::seconds_or_more)]
    pub rollout_timeout: Duration,
}

impl Default for Intervals {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self { settle: seconds(2), settle_max: seconds(30), rollout_timeout: seconds(600) }
    }
}
