//! The agent: copies the wanted keyring to the node's file, and reports what the plugin really does.
//!
//! It is off the serving path. If it dies, the plugin goes on and a rotation waits.

mod sole;
mod uses;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use futures::StreamExt;
use handover_runtime::{
    backoff::Backoff,
    calls::{is_refusal, throttled_for},
    clock,
    output::causes,
    process::{self, Component, Manager, NotLeading, RunArgs, Watch, register},
};
use jiff::SignedDuration;
use kube::{
    Api,
    api::{Patch, PatchParams},
    core::DeserializeGuard,
    runtime::watcher,
};
use prometheus::{IntCounterVec, Opts};
use tokio::time::{Instant, sleep, timeout};
use tonic::Code;
use tracing::{info, warn};

use self::{sole::Sole, uses::Uses};
use crate::{
    api::{EtcdEncryption, KeyState, KeyringReport, MANAGER, NAME, ReportSpec},
    encryption_config::EncryptionConfig,
    keyring::{Keyring, Regression},
    proto::{
        self,
        report::{ReportRequest, reporter_client::ReporterClient},
    },
    report::{KeyUse, PluginReport},
};

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// A watch can go silent, as it does when etcd is restored under it.
const READ_INTERVAL: Duration = Duration::from_secs(30);
const LONGEST_RETRY: Duration = Duration::from_secs(8);
const LONGEST_RETRY_IF_REFUSED: Duration = Duration::from_secs(30);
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
    /// The EncryptionConfiguration that this node's apiserver runs with. No key is retired without it. Only the names
    /// of its resources and providers, its hash and the time of its last change are reported.
    #[arg(long, value_name = "FILE")]
    encryption_config: Option<PathBuf>,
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
    process::run(Component { name: "kms-hsm-agent", version: crate::VERSION }, &process, async |manager| {
        let turns = Opts::new("handover_kms_agent_syncs_total", "Turns of the agent's loop.");
        let turns = register(manager.registry(), IntCounterVec::new(turns, &["result"]))?;
        let readable = manager.check("the EtcdEncryption resource");
        let mut agent = Agent::new(args, &manager);
        let mut failures = 0;
        loop {
            let read = agent.read().await;
            if read.as_ref().err().is_none_or(|error| throttled_for(error.as_ref()).is_none()) {
                readable.set(read.is_ok());
            }
            let result = if read.is_ok() && agent.is_in_charge() { agent.sync().await } else { read };
            turns.with_label_values(&[if result.is_ok() { "ok" } else { "error" }]).inc();
            failures = if result.is_ok() { 0 } else { failures + 1 };
            let mut pause = POLL_INTERVAL;
            if let Err(error) = result {
                warn!(error = causes(error.as_ref()), "will try again");
                let longest = if is_refusal(error.as_ref()) { LONGEST_RETRY_IF_REFUSED } else { LONGEST_RETRY };
                pause = pause
                    .max(Backoff::quick(longest).delay(failures + 2))
                    .max(throttled_for(error.as_ref()).unwrap_or_default());
            }
            tokio::select! {
                () = manager.stopping() => return Ok(()),
                () = sleep(pause) => {}
                () = agent.follow() => {}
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
    manager: &'a Manager,
    watch: Watch<DeserializeGuard<EtcdEncryption>>,
    resource: Option<EtcdEncryption>,
    /// When that was read, unless it has changed since.
    read_at: Option<Instant>,
    uses_file: PathBuf,
    uses: Uses,
    sent: Option<ReportSpec>,
    sole: Sole,
    in_charge: bool,
}

impl<'a> Agent<'a> {
    fn new(args: &'a AgentArgs, manager: &'a Manager) -> Self {
        let watch = manager.watch_cluster(&(), &watcher::Config::default()).optional();
        let uses_file = args.keyring.with_added_extension("uses");
        let (uses, sole) = Default::default();
        Self {
            args,
            manager,
            watch,
            resource: None,
            read_at: None,
            uses,
            uses_file,
            sent: None,
            sole,
            in_charge: false,
        }
    }

    /// Whether this agent serves the node. With a Lease, that decides.
    fn is_in_charge(&mut self) -> bool {
        let serves = if self.args.process.leader_elect {
            self.manager.is_leader()
        } else {
            !self.sole.is_taken(&self.args.keyring)
        };
        if serves && !self.in_charge {
            // Its predecessor may have added to the file until just now.
            self.uses = Uses::load(&self.uses_file);
        }
        self.in_charge = serves;
        serves
    }

    /// Notes each change of the resource, for as long as it is awaited.
    async fn follow(&mut self) {
        while self.watch.updates.next().await.is_some() {
            self.read_at = None;
        }
    }

    /// Reads the resource, unless the watch shows that it is as it was.
    async fn read(&mut self) -> anyhow::Result<()> {
        if !self.watch.health.is_live() || self.read_at.is_none_or(|at| at.elapsed() >= READ_INTERVAL) {
            self.read_at = None;
            self.resource =
                Api::all(self.manager.client()).get_opt(NAME).await.context("cannot read the EtcdEncryption")?;
            self.read_at = Some(Instant::now());
        }
        Ok(())
    }

    async fn sync(&mut self) -> anyhow::Result<()> {
        let question = question(self.resource.as_ref());
        let mut report = ask(&self.args.plugin_addr, question.clone()).await;
        self.manager.ensure_leading()?;
        // With no resource there is nothing to want, and the file is left alone.
        if let Some(wanted) = self.resource.as_ref().and_then(|resource| resource.status.as_ref()?.keyring.as_ref()) {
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
        self.add_uses(&mut report)?;
        match self.args.encryption_config.as_deref().map(EncryptionConfig::load).transpose() {
            Ok(config) => report.encryption_config = config,
            Err(error) => report.encryption_config_problem = Some(causes(error.as_ref())),
        }
        self.send(report).await
    }

    /// Puts all known uses in the place of those that the plugin's present process has counted.
    fn add_uses(&mut self, report: &mut ReportSpec) -> Result<(), NotLeading> {
        self.manager.ensure_leading()?;
        let counted = report.plugin.as_mut().and_then(|plugin| plugin.uses.as_mut());
        let keys = self.resource.as_ref().and_then(|resource| resource.status.as_ref()).map(|status| &status.keys[..]);
        self.uses.update(&self.uses_file, counted.as_deref().map_or(&[], Vec::as_slice), keys.unwrap_or_default());
        if let Some(counted) = counted {
            counted.clone_from(&self.uses.last);
        }
        report.outside_uses = self.uses.outside.clone();
        Ok(())
    }

    async fn send(&mut self, report: ReportSpec) -> anyhow::Result<()> {
        if self.sent.as_ref().is_some_and(|sent| can_wait(&report, sent)) {
            return Ok(());
        }
        if report.problem.is_some() && self.sent.as_ref().is_none_or(|sent| sent.problem != report.problem) {
            warn!(problem = report.problem, "this node is not in order");
        }
        let name = &self.args.node_name;
        let object = Patch::Apply(KeyringReport::new(name, report.clone()));
        let reports: Api<KeyringReport> = Api::all(self.manager.client());
        reports.patch(name, &PatchParams::apply(MANAGER).force(), &object).await.context("cannot store the report")?;
        self.sent = Some(report);
        Ok(())
    }
}

/// Whether `report` can wait for the next heartbeat. A key's first use cannot, but those that soon follow it can.
fn can_wait(report: &ReportSpec, sent: &ReportSpec) -> bool {
    let mut rest = ReportSpec { reported_at: sent.reported_at, node_time: sent.node_time, ..report.clone() };
    let told = || sent.plugin.iter().flat_map(|plugin| plugin.uses.iter().flatten());
    for latest in rest.plugin.iter_mut().flat_map(|plugin| plugin.uses.iter_mut().flatten()) {
        let just_before = |told: &&KeyUse| latest.last_used_at.duration_since(told.last_used_at).abs() < HEARTBEAT * 2;
        if let Some(told) = told().find(|told| told.key == latest.key).filter(just_before) {
            *latest = told.clone();
        }
    }
    rest == *sent && report.reported_at.duration_since(sent.reported_at).abs() < HEARTBEAT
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
    fn a_first_use_is_reported_at_once_and_steady_use_with_the_heartbeat() {
        let report = |second, used: Option<i64>| {
            let at = |second| jiff::Timestamp::from_second(second).unwrap();
            let used = used.map(|count| KeyUse { key: example("1"), count, last_used_at: at(count), failed: false });
            let plugin = PluginReport { uses: Some(used.into_iter().collect()), ..PluginReport::default() };
            ReportSpec { reported_at: at(second), plugin: Some(plugin), ..ReportSpec::default() }
        };
        assert!(!can_wait(&report(102, Some(101)), &report(100, None)));
        assert!(!can_wait(&report(102, Some(101)), &report(100, Some(1))));
        assert!(can_wait(&report(102, Some(101)), &report(100, Some(99))));
        assert!(!can_wait(&report(116, Some(101)), &report(100, Some(99))));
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
