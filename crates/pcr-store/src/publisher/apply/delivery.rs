//! Makes the tests, reads and writes in Trustee that the plan asks for.

use std::time::Instant;

use handover_runtime::clock;

use crate::{
    api::{Finding, Reason},
    managed::rollout::Rollout,
    publisher::{
        connection::{self, Connection, Reachability, Secrets},
        context::Context,
        plan::{
            self, Desired, Inherited,
            contents::{Reads, Unread},
            delivered::{Delivered, LastDelivery, Test},
            delivery::{self, Attempt, Step, Written},
            planner::Planner,
            prepare::{self, Contact},
            writes::{Failures, PolicyKind, ValueWrites},
        },
        snapshot::{Approved, Snapshot, Target},
    },
    trustee::{
        client::Kbs,
        policy::{self, ResourcePolicy},
        record::RECORD,
        selftest,
        values::{self, to_json},
    },
};

/// Connects to Trustee, and brings it in step as far as it can be.
pub async fn deliver(
    context: &Context,
    snapshot: &Snapshot,
    Target { trustee, owner }: &Target,
    rollout: Option<&Rollout>,
    connection: &mut Connection,
) -> Delivered {
    let (approved, intervals) = (&snapshot.approved, context.options.intervals);
    let kbs = connect(context, approved, rollout, connection).await;
    let (delivered, reachability) = match (prepare::first_delivery_blocker(approved, trustee), &kbs, owner) {
        (None, Ok(kbs), Ok(owner)) => {
            let now = clock::now();
            let _lock = context.lock_trustee(kbs).await;
            let planner = Planner::new(trustee, owner, approved, connection.last.as_ref(), now);
            match run(kbs, &planner).await {
                Ok(last) => (connection.last.insert(last).delivered.clone(), Reachability::Answered),
                Err(why) => {
                    let (known_images, silent) = (planner.known_images(), Reachability::Silent(why.reason));
                    let delivered = Delivered { known_images, ..Delivered::nothing(planner.presumed, why) };
                    connection.last.iter_mut().for_each(|last| last.may_have_restarted = true);
                    (delivered, silent)
                }
            }
        }
        (Some(why), ..) | (_, Err(why), _) | (.., Err(why)) => {
            let desired = plan::desired(approved, trustee, &Inherited::default(), clock::now());
            (Delivered::nothing(desired, why.clone()), Reachability::NotAsked)
        }
    };
    connection.note_answer(reachability, intervals);
    (connection.kbs, connection.trusted) = (kbs.ok(), delivered.summary());
    connection.is_contested = approved.operator.is_present() && trustee.has_taken_over();
    connection.discover_upstream_at = snapshot.lacks_upstream.then(|| Instant::now() + intervals.discovery());
    delivered
}

async fn connect(
    context: &Context,
    approved: &Approved,
    rollout: Option<&Rollout>,
    connection: &mut Connection,
) -> Result<Kbs, Finding> {
    let (trustee, deployment) = (&connection.trustee, rollout.and_then(|rollout| rollout.blocker.as_ref()));
    let secrets = Secrets::read(context.manager.client(), trustee).await;
    connection.secret_versions = secrets.versions();
    let kbs = connection::connect(&context.manager, &context.options.egress, trustee, &secrets, connection.kbs.take());
    match prepare::contact(trustee, &approved.operator, deployment, secrets.is_missing(), context.options.external_only)
    {
        Contact::Connect => kbs.await,
        Contact::Try(why) => kbs.await.map_err(|_| why),
        Contact::Blocked(why) => Err(why),
    }
}

/// It is an error only if Trustee does not answer.
async fn run(kbs: &Kbs, planner: &Planner<'_>) -> Result<LastDelivery, Finding> {
    let first = test(kbs, planner, &planner.presumed).await?;
    if let Some(last) = delivery::unchanged(planner, &first.seen, Instant::now()) {
        return Ok(last);
    }
    let try_once = async |first: Test| match attempt(kbs, planner, &first).await {
        Err(why) if why.reason != Reason::TrusteeHung => Ok(Attempt::failed(planner, first, why)),
        result => result,
    };
    let mut latest = try_once(first.clone()).await?;
    let mut repeats = 0;
    while delivery::should_repeat(planner, &latest, repeats) {
        let writes = latest.delivered.writes;
        latest = try_once(test(kbs, planner, &planner.presumed).await?).await?;
        latest.delivered.writes += writes;
        repeats += 1;
    }
    Ok(delivery::remember(planner, latest, &first.seen, Instant::now()))
}

async fn attempt(kbs: &Kbs, planner: &Planner<'_>, first: &Test) -> Result<Attempt, Finding> {
    let mut before = first.clone();
    if let Some(policies) = delivery::policies_to_restore(planner, &first.seen) {
        install(kbs, &policies, &planner.presumed).await?;
        before = test(kbs, planner, &planner.presumed).await?;
    }
    let changes = match with_reads(kbs, planner, |reads| delivery::plan(planner, &before, reads)).await? {
        Step::Stop(attempt) => return Ok(*attempt),
        Step::Write(changes) => *changes,
    };
    let failures = write_values(kbs, &changes.writes, &changes.desired).await?;
    let installed =
        async { install(kbs, &changes.policies(planner, &before.seen, &failures)?, &changes.desired).await }.await;
    let written = Written { failures, installed };

    let after =
        if changes.need_test(planner, &written) { test(kbs, planner, &changes.desired).await? } else { before.clone() };
    let unproven =
        with_reads(kbs, planner, |reads| delivery::verify(planner, &changes, &written, &after.seen, reads)).await?;
    Ok(delivery::conclude(planner, changes, written, unproven, [first, &before, &after]))
}

async fn test(kbs: &Kbs, planner: &Planner<'_>, desired: &Desired) -> Result<Test, Finding> {
    let expectation = planner.expectation(desired);
    Ok(Test { seen: selftest::run(kbs, &expectation).await?, expectation })
}

/// Reads what `decide` asks for, until it has all that it needs.
async fn with_reads<T>(
    kbs: &Kbs,
    planner: &Planner<'_>,
    decide: impl Fn(&Reads) -> Result<T, Unread>,
) -> Result<T, Finding> {
    let mut reads = Reads::default();
    loop {
        let Unread(names) = match decide(&reads) {
            Ok(decision) => return Ok(decision),
            Err(unread) => unread,
        };
        for name in names {
            let stored = kbs.read(&name, planner.trustee.request_limit()).await?;
            reads.0.insert(name, stored);
        }
    }
}

/// Names go one by one, so that each has the whole limit, and one that is refused does not delay a withdrawal.
async fn write_values(kbs: &Kbs, plan: &ValueWrites, desired: &Desired) -> Result<Failures, Finding> {
    let mut failures = Failures::new();
    if !plan.copies.is_empty() {
        kbs.write(RECORD, &to_json(&plan.record)).await?;
    }
    for (name, value) in plan.copies.iter().filter_map(|name| desired.values.get_key_value(name)) {
        let write = async {
            if plan.values.contains(name) {
                kbs.write(name, value).await?;
            }
            kbs.write(&values::copy_name(name), &values::copy(value)).await
        };
        match write.await {
            Err(why) if why.reason == Reason::TrusteeHung => return Err(why),
            result => failures.extend(result.err().map(|why| (*name, why))),
        }
    }
    Ok(failures)
}

/// Returns whether anything was sent. A resource policy that is refused does not keep the attestation policy out.
async fn install(kbs: &Kbs, policies: &[PolicyKind], desired: &Desired) -> Result<bool, Finding> {
    let mut sent = Ok(());
    for kind in policies {
        match kind {
            PolicyKind::Attestation => kbs.set_attestation_policy(&policy::attestation()).await?,
            PolicyKind::Resource => {
                sent = kbs.set_resource_policy(&ResourcePolicy::reserving(&desired.reserved).text).await;
            }
        }
    }
    sent.map(|()| !policies.is_empty())
}
