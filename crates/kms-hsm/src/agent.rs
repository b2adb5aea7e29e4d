//! The agent: copies the wanted keyring to the node's file, and reports what the plugin really does.
//!
//! It is off the serving path. If it dies, the plugin goes on and a rotation waits.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use handover_common::{
    output::causes,
    process::{self, Component, RunArgs, register},
};
use jiff::{SignedDuration, Timestamp};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use prometheus::{IntCounterVec, Opts};
use tokio::time::{sleep, timeout};
use tonic::Code;
use tracing::{info, warn};

use crate::{
    api::{EtcdEncryption, KeyState, KeyringReport, MANAGER, NAME, ReportSpec},
    keyring::{Keyring, Regression},
    proto::{
        self,
        report::{ReportRequest, reporter_client::ReporterClient},
    },
    report::PluginReport,
};

const POLL_INTERVAL: Duration = Duration::from_secs(2);
const HEARTBEAT: SignedDuration = SignedDuration::from_secs(15);
const PLUGIN_DEADLINE: Duration = Duration::from_secs(10);

/// The flags of `agent`.
#[derive(Debug, Clone, clap::Args)]
pub struct AgentArgs {
    /// The keyring file that the plugin reads.
    #[arg(long, value_name = "FILE")]
    keyring: PathBuf,
    /// The plugin's socket.
    #[arg(long, value_name = "unix://PATH", value_parser = proto::socket_path)]
    plugin_addr: PathBuf,
    /// The name to report under, one for each apiserver. No Node of that name need exist.
    #[arg(long, env = "NODE_NAME", value_name = "NAME", value_parser = node_name)]
    node_name: String,
    #[command(flatten)]
    process: RunArgs,
}

fn node_name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().to_ascii_lowercase();
    let is_label = |label: &str| {
        let inner = label.trim_matches('-');
        !label.is_empty() && inner == label && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    (name.len() <= 253 && name.split('.').all(is_label)).then_some(name).ok_or("use letters, digits, dashes and dots")
}

/// Runs the agent until the process is told to stop.
pub async fn run(args: &AgentArgs) -> anyhow::Result<()> {
    let mut process = args.process.clone();
    // Agents elect only among those of one node.
    process.lease_name.get_or_insert_with(|| format!("kms-hsm-agent-{}", args.node_name));
    process::run(Component { name: "kms-hsm-agent", version: crate::VERSION }, &process, async |shell| {
        let turns = Opts::new("handover_kms_agent_syncs_total", "Turns of the agent's loop.");
        let turns = register(shell.registry(), IntCounterVec::new(turns, &["result"]))?;
        let readable = shell.check("the EtcdEncryption resource");
        let mut agent = Agent { args, client: shell.client(), sent: None };
        loop {
            let found = Api::all(shell.client()).get_opt(NAME).await.context("cannot read the EtcdEncryption");
            readable.set(found.is_ok());
            let result = match found {
                Ok(resource) if shell.is_leader() => agent.sync(resource.as_ref()).await,
                other => other.map(drop),
            };
            turns.with_label_values(&[if result.is_ok() { "ok" } else { "error" }]).inc();
            if let Err(error) = result {
                warn!(error = causes(error.as_ref()), "will try again");
            }
            tokio::select! {
                () = shell.stopping() => return Ok(()),
                () = sleep(POLL_INTERVAL) => {}
            }
        }
    })
    .await
}

/// Whether to write `wanted` to the keyring file, given what the file and the plugin hold.
pub fn should_write(wanted: &Keyring, file: Option<&Keyring>, served: Option<&Keyring>) -> Result<bool, Regression> {
    if file == Some(wanted) {
        return Ok(false);
    }
    file.into_iter().chain(served).filter(|held| *held != wanted).try_for_each(|held| held.admits(wanted))?;
    Ok(true)
}

struct Agent<'a> {
    args: &'a AgentArgs,
    client: Client,
    sent: Option<ReportSpec>,
}

impl Agent<'_> {
    async fn sync(&mut self, resource: Option<&EtcdEncryption>) -> anyhow::Result<()> {
        let question = question(resource);
        let mut report = ask(&self.args.plugin_addr, question.clone()).await;
        // With no resource there is nothing to want, and the file is left alone.
        if let Some(wanted) = resource.and_then(|resource| resource.status.as_ref()?.keyring.as_ref()) {
            let served = report.plugin.as_ref().and_then(|plugin| plugin.keyring.as_ref());
            match install(&self.args.keyring, wanted, served) {
                Ok(true) => report = ask(&self.args.plugin_addr, question).await,
                Ok(false) => {}
                Err(error) => _ = report.problem.get_or_insert(causes(error.as_ref())),
            }
        }
        // The file may know keys that the plugin does not, and no keyring that lacks them could replace it.
        let served = report.plugin.as_ref().and_then(|plugin| plugin.keyring.as_ref());
        report.unserved = Keyring::load(&self.args.keyring).ok().flatten().filter(|file| Some(file) != served);
        self.send(report).await
    }

    async fn send(&mut self, report: ReportSpec) -> anyhow::Result<()> {
        let repeats = self.sent.as_ref().is_some_and(|sent| {
            let unchanged = *sent == ReportSpec { reported_at: sent.reported_at, ..report.clone() };
            unchanged && report.reported_at.duration_since(sent.reported_at).abs() < HEARTBEAT
        });
        if repeats {
            return Ok(());
        }
        if report.problem.is_some() && self.sent.as_ref().is_none_or(|sent| sent.problem != report.problem) {
            warn!(problem = report.problem, "this node is not in order");
        }
        let name = &self.args.node_name;
        let object = Patch::Apply(KeyringReport::new(name, report.clone()));
        let reports: Api<KeyringReport> = Api::all(self.client.clone());
        reports.patch(name, &PatchParams::apply(MANAGER).force(), &object).await.context("cannot store the report")?;
        self.sent = Some(report);
        Ok(())
    }
}

/// Asks about the keys that data may need or is about to. Unused ones are left in peace.
fn question(resource: Option<&EtcdEncryption>) -> ReportRequest {
    let known = resource.iter().flat_map(|resource| &resource.status).flat_map(|status| &status.keys);
    let needed = known.filter(|key| !matches!(key.state, KeyState::Unverified | KeyState::Unused | KeyState::Retired));
    // Where no node has a keyring, the first one is made from the spec, once its key is known to work.
    let first = resource.filter(|resource| resource.status.as_ref().is_none_or(|status| status.keyring.is_none()));
    let first = first.and_then(|resource| resource.spec.azure.key(&resource.spec.azure.active_key).ok());
    ReportRequest {
        keys: needed.map(|key| &key.url).chain(&first).map(ToString::to_string).collect(),
        follow_versions: resource.is_some_and(|resource| resource.spec.azure.follow_versions),
    }
}

async fn ask(socket: &Path, question: ReportRequest) -> ReportSpec {
    let mut report = ReportSpec {
        reported_at: Timestamp::now(),
        plugin: None,
        unserved: None,
        foreign_plugin: false,
        problem: None,
    };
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

/// Returns whether the file was written.
fn install(path: &Path, wanted: &Keyring, served: Option<&Keyring>) -> anyhow::Result<bool> {
    let file = Keyring::load(path);
    let held = file.as_ref().ok().and_then(Option::as_ref);
    if !should_write(wanted, held, served).with_context(|| format!("not taking keyring {}", wanted.epoch))? {
        return Ok(false);
    }
    if let Err(error) = &file {
        // It may be the only record of a key, so it is kept for a person to look at.
        let aside = path.with_added_extension("damaged");
        warn!(error = causes(error.as_ref()), copy = %aside.display(), "replacing a damaged keyring file");
        fs_err::copy(path, aside)?;
    }
    wanted.store(path)?;
    info!(epoch = wanted.epoch, write = %wanted.write, "wrote the keyring");
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::example;

    #[test]
    fn a_lost_file_is_restored_but_never_to_less_than_the_plugin_serves() {
        let older = Keyring::new(1, example("1"));
        let newer = Keyring { epoch: 2, read: vec![example("2")], ..older.clone() };
        assert_eq!(should_write(&newer, None, Some(&newer)), Ok(true));
        assert_eq!(should_write(&newer, Some(&newer), Some(&older)), Ok(false));
        assert!(should_write(&older, None, Some(&newer)).is_err());
        assert!(should_write(&Keyring::new(3, example("2")), Some(&newer), None).is_err());
    }

    #[test]
    fn the_specs_key_is_tried_until_there_is_a_keyring() {
        let key = serde_json::json!({"keyVaultName": "prod", "keyName": "etcd", "keyVersion": "1"});
        let spec = serde_json::json!({"providerName": "p", "apiServers": 1, "azure": {"activeKey": key}});
        let mut resource = EtcdEncryption::new(NAME, serde_json::from_value(spec).unwrap());
        assert_eq!(question(Some(&resource)).keys, [example("1").to_string()]);
        resource.status.get_or_insert_default().keyring = Some(Keyring::new(1, example("2")));
        assert!(question(Some(&resource)).keys.is_empty());
    }

    #[test]
    fn a_damaged_file_is_set_aside_before_it_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let (path, wanted) = (folder.path().join("keyring.json"), Keyring::new(1, example("1")));
        fs_err::write(&path, "{half").unwrap();
        assert!(install(&path, &wanted, None).unwrap());
        assert_eq!(Keyring::load(&path).unwrap(), Some(wanted));
        assert_eq!(fs_err::read_to_string(folder.path().join("keyring.json.damaged")).unwrap(), "{half");
    }
}
