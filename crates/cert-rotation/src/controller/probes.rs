//! Chooses the pods to probe, and keeps their answers.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};

use super::memory::Memory;
use crate::{optin::Wire, plan::Source, probe, workload::Pod};

/// One reconcile asks no more pods than this, so that a large workload behind a firewall cannot hold up the others.
const MOST_PROBES: usize = 64;
const AT_ONCE: usize = 32;
const REST: Duration = Duration::from_secs(1);

/// Probes the pods that are not known to serve a present certificate. Returns whether some have yet to be asked.
pub async fn refresh(memory: &mut Memory, wire: &Wire, sources: &[Source], pods: &[Pod]) -> bool {
    let Memory { served, probed_at, probed_on, .. } = memory;
    if probed_on.as_deref() != Some(wire) {
        served.clear();
        *probed_on = Some(Box::new(wire.clone()));
    }
    served.retain(|tag, _| pods.iter().any(|pod| pod.tag == *tag));
    probed_at.retain(|tag, _| served.contains_key(tag));
    let is_present = |id| sources.iter().any(|source| source.leaf().is_some_and(|leaf| leaf.id == id));
    let mut due = Vec::new();
    for pod in pods.iter().filter(|pod| pod.deleted.is_none() && sources.iter().any(|source| source.leaf().is_some())) {
        let is_settled = served.get(&pod.tag).is_some_and(|answer| answer.as_ref().is_ok_and(|id| is_present(*id)));
        match pod.address_to_probe() {
            _ if is_settled => {}
            Err(why) => _ = served.insert(pod.tag, Err(why.to_owned())),
            Ok(address) => due.push((probed_at.get(&pod.tag).copied(), pod.tag, address)),
        }
    }
    due.retain(|(asked, ..)| asked.is_none_or(|asked| asked.elapsed() >= REST));
    due.sort_unstable();
    let unasked_remain = due.get(MOST_PROBES).is_some_and(|(asked, ..)| asked.is_none());
    let ask = async |(_, tag, address)| {
        (tag, probe::served_leaf((address, wire.port).into(), wire.server_name.as_deref()).await)
    };
    let answers: Vec<_> = stream::iter(due).take(MOST_PROBES).map(ask).buffer_unordered(AT_ONCE).collect().await;
    for (tag, answer) in answers {
        served.insert(tag, answer);
        probed_at.insert(tag, Instant::now());
    }
    unasked_remain
}
