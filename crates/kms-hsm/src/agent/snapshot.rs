//! What the plan is given: the resource's keyring, the plugin's answer and the node's files.

use std::{path::Path, sync::atomic::Ordering, time::Duration};

use handover_runtime::{clock, output::causes};
use tokio::time::{Instant, timeout};
use tonic::Code;

use super::{
    context::{Context, Node, NodeMemory},
    error::Error,
    uses::UseLog,
};
use crate::{
    api::{EncryptionStatus, EtcdEncryption, ReportSpec},
    encryption_config::EncryptionConfig,
    files,
    keyring::Keyring,
    proto::{
        self,
        report::{ReportRequest, reporter_client::ReporterClient},
    },
    report::PluginReport,
};

/// A watch can go silent, as it does when etcd is restored under it.
const READ_INTERVAL: Duration = Duration::from_secs(30);
const PLUGIN_DEADLINE: Duration = Duration::from_secs(10);

pub(super) struct Snapshot {
    /// The resource's status. It is empty if there is none.
    pub status: EncryptionStatus,
    /// The plugin's answer, or why it gave none, with the time of asking.
    pub answer: ReportSpec,
    /// The keyring file, or why it cannot be read.
    pub file: Result<Option<Keyring>, String>,
    pub encryption_config: Result<Option<EncryptionConfig>, String>,
    pub uses: UseLog,
    /// The last report that was stored.
    pub sent: Option<ReportSpec>,
    /// How this reconcile's write of the keyring file ended, if it has made one.
    pub written: Option<Result<(), String>>,
}

/// Reads the resource, unless the watch shows that it is as it was.
pub(super) async fn resource(
    context: &Context,
    memory: &mut NodeMemory,
    name: &str,
) -> Result<Option<EtcdEncryption>, Error> {
    let is_unchanged = !context.resource_changed.swap(false, Ordering::Relaxed) && context.watch.is_live();
    let read = match memory.resource.take().filter(|(at, _)| is_unchanged && at.elapsed() < READ_INTERVAL) {
        Some(read) => read,
        None => (Instant::now(), context.reader.get(context.manager.client(), name).await?),
    };
    Ok(memory.resource.insert(read).1.clone())
}

pub(super) async fn gather(node: &Node, memory: &NodeMemory, resource: Option<&EtcdEncryption>) -> Snapshot {
    let words = |error: anyhow::Error| causes(error.as_ref());
    Snapshot {
        status: resource.and_then(|resource| resource.status.clone()).unwrap_or_default(),
        answer: ask(&node.socket, question(resource)).await,
        file: files::load_keyring(&node.keyring).map_err(words),
        encryption_config: node
            .encryption_config
            .as_deref()
            .map(files::load_encryption_config)
            .transpose()
            .map_err(words),
        uses: memory.uses.clone(),
        sent: memory.sent.clone(),
        written: None,
    }
}

/// Asks about the keys that data may need or is about to. Unused ones are not tried.
fn question(resource: Option<&EtcdEncryption>) -> ReportRequest {
    let known = resource.iter().flat_map(|resource| &resource.status).flat_map(|status| &status.keys);
    let needed = known.filter(|key| key.state.is_needed());
    // Where no node has a keyring, the first one is made from the spec, once its key is known to work.
    let first = resource.filter(|resource| resource.status.as_ref().is_none_or(|status| status.keyring.is_none()));
    let first = first.and_then(|resource| resource.spec.active_key().ok());
    ReportRequest {
        keys: needed.map(|key| &key.url).chain(&first).map(ToString::to_string).collect(),
        follow_versions: resource.is_some_and(|resource| resource.spec.follows_versions()),
    }
}

async fn ask(socket: &Path, question: ReportRequest) -> ReportSpec {
    let mut report = ReportSpec { reported_at: clock::now(), node_time: Some(clock::local()), ..ReportSpec::default() };
    let mut request = tonic::Request::new(question);
    request.set_timeout(PLUGIN_DEADLINE);
    let answer = match timeout(PLUGIN_DEADLINE, ReporterClient::new(proto::channel(socket)).report(request)).await {
        Ok(Ok(reply)) => serde_json::from_str::<PluginReport>(&reply.get_ref().json).map_err(|error| error.to_string()),
        Ok(Err(status)) => {
            report.foreign_plugin = status.code() == Code::Unimplemented;
            Err(if report.foreign_plugin { "it is not kms-hsm" } else { status.message() }.to_owned())
        }
        Err(_) => Err("it does not answer".to_owned()),
    };
    match answer {
        Ok(plugin) => report.plugin = Some(plugin),
        Err(why) => report.problem = Some(format!("no report from the plugin at {}: {why}", socket.display())),
    }
    report
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{api::NAME, key::example};

    #[test]
    fn the_specs_key_is_tried_until_there_is_a_keyring() {
        let key = serde_json::json!({"keyVaultName": "prod", "keyName": "etcd", "keyVersion": "1"});
        let spec = serde_json::json!({"providerName": "p", "apiServers": 1, "azure": {"activeKey": key}});
        let mut resource = EtcdEncryption::new(NAME, serde_json::from_value(spec).unwrap());
        assert_eq!(question(Some(&resource)).keys, [example("1").to_string()]);
        resource.status.get_or_insert_default().keyring = Some(Keyring::new(1, example("2")));
        assert!(question(Some(&resource)).keys.is_empty());
    }
}
