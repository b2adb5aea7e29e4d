//! The agent: copies the wanted keyring to the node's file, and reports what the plugin really does.
//!
//! It is off the serving path. If it dies, the plugin goes on and a rotation waits. No watch shows the plugin or the
//! node's files, so it polls them. Its watch only tells when the resource must be read again.

mod apply;
mod context;
mod error;
mod lock;
pub mod plan;
mod snapshot;
mod status;
mod uses;

use std::{sync::atomic::Ordering, time::Duration};

use futures::StreamExt;
use handover_runtime::{
    cache::Key as ResourceKey,
    calls::throttled_for,
    process::{Manager, Next, Queue},
};
use kube::{core::DeserializeGuard, runtime::watcher};

pub(crate) use self::context::Node;
use self::{
    context::Context,
    error::Error,
    plan::{Plan, plan},
};
use crate::{
    api::{EtcdEncryption, NAME},
    cluster::resource::longest_retry,
};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Reconciles until the process is told to stop.
pub(crate) async fn run(manager: &Manager, node: Node) -> prometheus::Result<()> {
    let watch = manager.watch_cluster::<DeserializeGuard<EtcdEncryption>>(&(), &watcher::Config::default()).optional();
    let (context, queue) = (&Context::new(manager, node, watch.health)?, &Queue::default());
    queue.add(ResourceKey::new("", NAME));
    let reconcile_and_requeue = async |key: ResourceKey| {
        let result = reconcile(context, &key).await;
        context.reconciles.count(&result);
        // The queue's own back-off grows to minutes, and a report is stale after one.
        result.map(|()| Next::After(POLL_INTERVAL)).inspect_err(|error| {
            queue.add_after(key, longest_retry(error).max(throttled_for(error).unwrap_or_default()));
        })
    };
    let work = async {
        context.reader.probe_until_leading(manager, &context.reconciles).await;
        queue.run(manager, "agent", 1, &reconcile_and_requeue).await;
    };
    tokio::select! {
        () = work => {}
        () = watch.updates.for_each(async |_| context.resource_changed.store(true, Ordering::Relaxed)) => {}
    }
    Ok(())
}

async fn reconcile(context: &Context, key: &ResourceKey) -> Result<(), Error> {
    let memory = &mut *context.memory.lock().await;
    let resource = snapshot::resource(context, memory, &key.name).await?;
    if !context.serves_node(memory) {
        return Ok(());
    }
    let mut snapshot = snapshot::gather(&context.node, memory, resource.as_ref()).await;
    loop {
        context.manager.ensure_leading()?;
        match plan(&snapshot) {
            Plan::WriteKeyring { keyring, damage } => {
                let written = apply::write_keyring(&context.node.keyring, &keyring, damage.as_deref());
                if written.is_ok() {
                    snapshot = snapshot::gather(&context.node, memory, resource.as_ref()).await;
                }
                snapshot.written = Some(written);
            }
            Plan::Report { uses, report } => {
                apply::keep_uses(&context.node, memory, uses);
                return status::publish(context, memory, report).await;
            }
        }
    }
}
