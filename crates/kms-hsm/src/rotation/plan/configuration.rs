//! Which EncryptionConfiguration an apiserver runs with. A file on its node is not yet one that it has loaded.

use std::collections::BTreeSet;

use jiff::SignedDuration;

use crate::{
    api::ReportSpec, apiserver::ApiServerMetrics, encryption_config::EncryptionConfig, heartbeat::Lease,
    rotation::reason::list,
};

/// A process's start is known to a second or so, and is never given as later than it was.
const START_ERROR: SignedDuration = SignedDuration::from_secs(2);

/// Why the `declared` resources are not proven to be all that these apiservers encrypt, if they are not.
///
/// Metrics cannot show what was never read, so only the configurations can. What one has had is added to `unchecked`,
/// since taking a resource out of the file leaves its data as it is.
pub(super) fn gap(
    seen: &[(&Lease, &ApiServerMetrics)],
    reports: &[(&str, &ReportSpec)],
    declared: &[String],
    unchecked: &mut BTreeSet<String>,
) -> Option<String> {
    let mut first_need = None;
    for (lease, server) in seen {
        match configuration(lease, server, reports) {
            Ok(file) => unchecked.extend(file.under_kms().filter(|name| !declared.contains(name)).cloned()),
            Err(need) => _ = first_need.get_or_insert(need),
        }
    }
    if unchecked.is_empty() {
        return first_need;
    }
    let remedy = if unchecked.iter().any(|name| name.contains('*')) {
        "replace each wildcard by its resources, there and in spec.resources, then create this resource again"
    } else {
        "add that to spec.resources"
    };
    Some(format!(
        "an EncryptionConfiguration has listed {} for KMS, and that data is not checked; {remedy}",
        list(&*unchecked)
    ))
}

/// The file that this apiserver is proven to run with, or what that proof needs.
fn configuration<'a>(
    lease: &Lease,
    server: &ApiServerMetrics,
    reports: &[(&str, &'a ReportSpec)],
) -> Result<&'a EncryptionConfig, String> {
    // A hash names the content, so any node's copy will do.
    let mut files = reports.iter().filter_map(|(_, report)| report.encryption_config.as_ref());
    if let Some(loaded) = files.find(|file| server.config_hash.as_ref() == Some(&file.hash)) {
        return Ok(loaded);
    }
    // Where no node has the apiserver's host name, any could be its own, and so all must pass.
    let own: Vec<_> = reports.iter().filter(|(node, _)| lease.is_on(node)).copied().collect();
    let nodes = if own.is_empty() { reports } else { &own };
    let files = nodes.iter().map(|(node, report)| loaded_at_start(lease, server, node, report));
    match &files.collect::<Result<Vec<_>, _>>()?[..] {
        [first, others @ ..] if others.iter().all(|other| other.hash == first.hash) => Ok(first),
        _ => Err(format!(
            "apiserver {lease} could run with the EncryptionConfiguration of any of {}; make them the same, or give \
             its agent its host name as --node-name",
            list(nodes.iter().map(|(node, _)| node))
        )),
    }
}

/// The node's file, if it was as it is now from before the apiserver's start until after it.
fn loaded_at_start<'a>(
    lease: &Lease,
    server: &ApiServerMetrics,
    node: &str,
    report: &'a ReportSpec,
) -> Result<&'a EncryptionConfig, String> {
    let Some(file) = &report.encryption_config else {
        let why = report.encryption_config_problem.as_deref().unwrap_or("its agent was given none");
        return Err(format!(
            "node {node} shows no EncryptionConfiguration ({why}); name the apiserver's file in the agent's \
             --encryption-config, which is the chart's agent.encryptionConfig"
        ));
    };
    if server.config_hash.is_some() || !server.providers.iter().all(|name| file.has_provider(name)) {
        return Err(format!(
            "apiserver {lease} runs with another EncryptionConfiguration than the file on node {node}; restart it, \
             or correct the agent's --encryption-config"
        ));
    }
    match server.start().filter(|start| file.changed_at < *start) {
        None => Err(format!(
            "apiserver {lease} has not started since the EncryptionConfiguration on node {node} last changed, and its \
             metrics do not say which one it runs with; restart it"
        )),
        Some(start) if report.by_node_clock().duration_since(start) <= START_ERROR => {
            Err(format!("node {node} has not reported since apiserver {lease} started"))
        }
        Some(_) => Ok(file),
    }
}
