//! `ac-finalizer holds`. It judges from live reads, so it works whether or not the controller runs.

use anyhow::Context;
use handover_runtime::{output::OutputArgs, process};
use jiff::Timestamp;
use serde::Serialize;

use super::scope::{Scope, all_read};
use crate::{
    api::Basis,
    guard::{Decision, Origin, PlannedHold, SecretPlan, plan_live},
};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Default, Serialize)]
struct HoldRow {
    namespace: String,
    secret: String,
    holder: Option<String>,
    guard: Option<String>,
    finalizer: Option<String>,
    since: Option<Timestamp>,
    state: &'static str,
    why: String,
}

pub async fn execute(args: Args) -> anyhow::Result<()> {
    let client = process::connect(&args.scope.cluster).await?;
    let mut rows = Vec::new();
    let (by_namespace, mut unread) = args.scope.secrets(&client).await;
    for (namespace, secrets) in by_namespace {
        let planned = plan_live(&client, &namespace, secrets, |_| false).await;
        match planned.with_context(|| format!("cannot read namespace {namespace}")) {
            Ok((_, plan)) => plan.secrets.values().for_each(|planned| rows.extend(describe(&namespace, planned))),
            Err(error) => unread.push(error),
        }
    }
    let cells = rows.iter().map(|row| {
        let (holder, guard) = (row.holder.clone().unwrap_or_default(), row.guard.clone().unwrap_or_default());
        let since = row.since.map(|since| since.to_string()).unwrap_or_default();
        [row.namespace.clone(), row.secret.clone(), holder, guard, since, row.state.to_owned(), row.why.clone()]
    });
    args.output.print(&rows, ["NAMESPACE", "SECRET", "HOLDER", "GUARD", "SINCE", "STATE", "WHY"], cells)?;
    all_read(&unread)
}

fn describe(namespace: &str, planned: &SecretPlan) -> Vec<HoldRow> {
    let secret = &planned.secret;
    let blank = || HoldRow { namespace: namespace.to_owned(), secret: secret.name.to_string(), ..HoldRow::default() };
    if secret.is_marked() && secret.holds().is_empty() {
        let why = secret.unreadable().unwrap_or("it has the guard's finalizer but no record of holds").to_owned();
        return vec![HoldRow { state: "Unknown", why, ..blank() }];
    }
    // A summary's members have rows of their own, and it needs one only when it is all that is left.
    let is_shown = |entry: &&PlannedHold| {
        let is_idle = entry.hold.summary().is_some() && entry.decision.is_released() && !planned.releases;
        entry.origin != Origin::New && !is_idle
    };
    let row = |PlannedHold { hold, decision, .. }: &PlannedHold| {
        let (state, why) = match (decision, &hold.basis) {
            (Decision::InUse, Basis::Claim(claim)) => ("InUse", format!("named at {}", claim.path)),
            (Decision::InUse, Basis::Workload | Basis::Summary(_)) => ("InUse", "its pods refer to it".to_owned()),
            (Decision::InUse, Basis::Login | Basis::Logins) => {
                ("InUse", "the issuer needs this login to revoke credentials".to_owned())
            }
            (Decision::Blocked(why), _) => ("Blocked", why.clone()),
            (Decision::Release | Decision::Waived, _) => ("Releasable", "a running controller releases it".to_owned()),
        };
        let (holder, finalizer) = (Some(hold.holder.to_string()), Some(hold.finalizer.clone()));
        HoldRow { holder, guard: hold.guard.clone(), finalizer, since: Some(hold.since), state, why, ..blank() }
    };
    planned.entries().filter(is_shown).map(row).collect()
}
