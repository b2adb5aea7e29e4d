//! Chooses the pods to probe, and keeps their answers.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};

use crate::{
    api::annotations::TlsProbe,
    probe::served_leaf,
    rotation::{Source, memory::Memory},
    workload::Pod,
};

/// One reconcile asks no more pods than this, so that a large workload behind a firewall cannot delay the others.
const MOST_PROBES: usize = 64;
const AT_ONCE: usize = 32;
/// A pod is not asked again sooner than this.
const LEAST_INTERVAL: Duration = Duration::from_secs(1);

/// Probes the pods that are not known to serve a present certificate. Returns whether some have yet to be asked.
pub async fn refresh(memory: &mut Memory, probe: &TlsProbe, sources: &[Source], pods: &[Pod]) -> bool {
    let Memory { served, probed_at, probed_on, .. } = memory;
    if probed_on.as_deref() != Some(probe) {
        served.clear();
        *probed_on = Some(Box::new(probe.clone()));
    }
    served.retain(|uid_prefix, _| pods.iter().any(|pod| pod.uid_prefix == *uid_prefix));
    probed_at.retain(|uid_prefix, _| served.contains_key(uid_prefix));
    let is_present = |id| sources.iter().any(|source| source.leaf().is_some_and(|leaf| leaf.id == id));
    let mut due = Vec::new();
    for pod in pods.iter().filter(|pod| pod.deleted.is_none() && sources.iter().any(|source| source.leaf().is_some())) {
        let is_settled =
            served.get(&pod.uid_prefix).is_some_and(|answer| answer.as_ref().is_ok_and(|id| is_present(*id)));
        match pod.address_to_probe() {
            _ if is_settled => {}
            Err(why) => _ = served.insert(pod.uid_prefix, Err(why.to_owned())),
            Ok(address) => due.push((probed_at.get(&pod.uid_prefix).copied(), pod.uid_prefix, address)),
        }
    }
    due.retain(|(asked, ..)| asked.is_none_or(|asked| asked.elapsed() >= LEAST_INTERVAL));
    due.sort_unstable();
    let unasked_remain = due.get(MOST_PROBES).is_some_and(|(asked, ..)| asked.is_none());
    let ask = async |(_, uid_prefix, address)| {
        (uid_prefix, served_leaf((address, probe.port).into(), probe.server_name.as_deref()).await)
    };
    let answers: Vec<_> = stream::iter(due).take(MOST_PROBES).map(ask).buffer_unordered(AT_ONCE).collect().await;
    for (uid_prefix, answer) in answers {
        served.insert(uid_prefix, answer);
        probed_at.insert(uid_prefix, Instant::now());
    }
    unasked_remain
}
