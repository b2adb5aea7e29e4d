//! The reconciler of a namespace: it gives the namespace's Trustee what the namespace approves, and says on each image,
//! key and Trustee what is proven. The rules are in [`plan`].
//!
//! It runs when an image, key, platform or Trustee changes, when an object of a managed Trustee or of upstream's does,
//! and when a periodic check finds that Trustee has changed. A check asks the apiserver next to nothing.

mod apply;
mod check;
mod connection;
mod context;
pub mod plan;
pub mod snapshot;
pub mod status;

pub(crate) use self::context::{Context, Options};

use std::{sync::Arc, time::Instant};

use handover_runtime::process::Next;

use self::{
    apply::{delivery, finalizers},
    connection::Connection,
    context::NamespaceState,
    plan::{delivered::Delivery, prepare},
    snapshot::Snapshot,
    status::Report,
};
use crate::{
    cluster::{Error, Writer},
    managed,
};

pub(crate) async fn reconcile(context: &Context, namespace: Arc<str>) -> Result<Next, Error> {
    let mut state = context.take_state(&namespace);
    let mut error = None;
    if check::is_due(context, &namespace, &mut state).await {
        let began = Instant::now();
        let mut refusals = std::mem::take(&mut state.refusals);
        let mut writer = Writer::new(&context.manager, &mut refusals, state.retry.is_due(began));
        let may_clear = publish(context, &namespace, &mut state, &mut writer).await;
        let ending = writer.finish();
        state.schedule(context.options.intervals, ending.is_unfinished || may_clear, began);
        (state.refusals, error) = (refusals, ending.error);
    }
    let next = context.keep_state(namespace, state);
    error.map_or(Ok(next), Err)
}

/// Each step goes on with what the ones before have left it, so the status is never skipped. Returns whether something
/// is in the way that may clear without any event.
async fn publish(context: &Context, namespace: &str, state: &mut NamespaceState, writer: &mut Writer<'_>) -> bool {
    let mut snapshot = Snapshot::gather(context, namespace, &mut state.key_secrets, writer).await;
    finalizers::add_to_keys(&mut snapshot, writer).await;
    prepare::qualify(&mut snapshot);
    status::trustee_left(context, &snapshot, state.connection.as_ref()).await;

    let delivery = deliver(context, &mut snapshot, state, writer).await;
    let plan = plan::finalizers::plan(&snapshot, delivery.as_ref().map(|it| &it.delivered));

    // The Trustee's status comes first, so that a kill cannot let a key go before its paths are reserved there.
    let mut report = Report::new(context, namespace, &snapshot);
    report.trustees(delivery.as_ref(), plan.nodes.as_ref(), state, writer).await;
    for (image, decision) in snapshot.approved.images.iter().zip(plan.images) {
        let applied = finalizers::carry_out(image, decision, writer).await;
        report.image(image, applied, &plan.for_images, writer).await;
    }
    for (key, decision) in snapshot.approved.keys.iter().zip(plan.keys) {
        let applied = finalizers::carry_out(key, decision, writer).await;
        report.key(key, applied, &plan.for_keys, writer).await;
    }
    report.keys_without_finalizer(writer).await;
    if let Some(nodes) = plan.nodes {
        let waiting = finalizers::remove_from_nodes(&context.manager, namespace, nodes, writer).await;
        report.nodes(waiting, &mut state.node_blockers).await;
    }
    report.metrics(&mut state.counts);
    let differences = state.connection.as_ref().and_then(|it| it.differences.as_ref());
    plan::retry::may_clear(&snapshot, delivery.as_ref(), differences)
}

/// Deploys the Trustee that counts if it is managed, and gives it the values, if there is such a Trustee.
async fn deliver(
    context: &Context,
    snapshot: &mut Snapshot,
    state: &mut NamespaceState,
    writer: &mut Writer<'_>,
) -> Option<Delivery> {
    state.are_trustees_unknown = snapshot.target.is_err();
    // While the Trustees cannot be listed, the last one is remembered.
    let target = snapshot.target.clone().ok()?;
    let (earlier, target) = (state.connection.take(), target?);
    let (manager, trustee) = (&context.manager, &target.trustee);

    finalizers::annotate_copies(manager, prepare::copy_edits(snapshot), snapshot, writer).await;
    let before = finalizers::add_to_nodes(manager, prepare::nodes_to_protect(snapshot, trustee, None), writer).await;
    let mut connection = Connection::resume(trustee, earlier, context.options.intervals);
    let rollout = match &trustee.spec.managed {
        Some(spec) => Some(managed::reconcile(manager, trustee, spec, &context.options.managed_image).await),
        None => None,
    };
    let mut delivered = delivery::deliver(context, snapshot, &target, rollout.as_ref(), &mut connection).await;
    delivered.unrecorded = apply::import_record::add_images(manager.client(), trustee, &snapshot.approved).await.err();
    let nodes = prepare::nodes_to_protect(snapshot, trustee, Some(&delivered));
    let unprotected = before.or(finalizers::add_to_nodes(manager, nodes, writer).await);

    state.connection = Some(connection);
    Some(Delivery { delivered, rollout, unprotected })
}
