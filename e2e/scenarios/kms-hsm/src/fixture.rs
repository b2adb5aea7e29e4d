//! A control plane whose every part a scenario can stop: a vault, one etcd, and nodes of a plugin and an apiserver.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use futures::future::try_join_all;
use handover_lab::{
    Cluster, Objects, TestEnv,
    cluster::{ApiServer, Credentials, Etcd},
    free_port, output, programs, until,
    workspace::Profile,
};
use handover_runtime::lock;
use kms_hsm::key::Key;
use serde_json::{Value, json};

use crate::{
    balancer::Balancer,
    plugin::{Plugin, loopback_client},
    vault::TestVault,
};

pub(crate) const PROVIDER: &str = "azurekmsprovider";

pub(crate) struct Fixture {
    pub nodes: Vec<Node>,
    /// The key that the cluster starts with.
    pub first_key: Key,
    /// The build of whatever is started next.
    pub profile: Mutex<Profile>,
    etcd: Mutex<Arc<Etcd>>,
    balancer: Balancer,
    credentials: Arc<Credentials>,
    pub vault: Arc<TestVault>,
}

pub(crate) struct Node {
    pub name: String,
    pub keyring: PathBuf,
    pub socket: PathBuf,
    pub encryption: PathBuf,
    address: SocketAddr,
    plugin: Mutex<Option<Arc<Plugin>>>,
    apiserver: Mutex<Option<Arc<ApiServer>>>,
}

impl Node {
    pub(crate) fn plugin(&self) -> Result<Arc<Plugin>> {
        lock(&self.plugin).clone().context("the plugin was never started")
    }

    pub(crate) fn apiserver(&self) -> Result<Arc<ApiServer>> {
        lock(&self.apiserver).clone().context("the apiserver was never started")
    }

    /// A collection, through this node's apiserver alone.
    pub(crate) fn objects(&self, namespace: &str, resource: &str) -> Result<Objects> {
        Ok(Objects::new(self.apiserver()?.client.clone(), Some(namespace), resource))
    }

    /// Sets the EncryptionConfiguration for the apiserver's next start.
    pub(crate) fn configure(&self, resources: &[&str], providers: &[Value]) -> Result<()> {
        let resources = json!([{"resources": resources, "providers": providers}]);
        let config = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources});
        Ok(fs_err::write(&self.encryption, config.to_string())?)
    }

    /// A provider on this node's socket.
    pub(crate) fn provider(&self, version: &str, name: &str) -> Value {
        let endpoint = format!("unix://{}", self.socket.display());
        json!({"kms": {"apiVersion": version, "name": name, "endpoint": endpoint, "timeout": "35s"}})
    }
}

impl Fixture {
    /// Starts etcd and makes the first key. Nothing runs on the nodes yet.
    pub(crate) async fn new(vault: TestVault, nodes: u8, profile: Profile) -> Result<Self> {
        let node = |letter: u8| {
            let name = format!("node-{}", char::from(letter));
            let file = |extension| vault.sandbox.dir().join(&name).with_extension(extension);
            let (keyring, socket, encryption) = (file("keyring.json"), file("sock"), file("encryption.yaml"));
            let (address, plugin, apiserver) = ((Ipv4Addr::LOCALHOST, free_port()?).into(), None.into(), None.into());
            Ok(Node { name, keyring, socket, address, encryption, plugin, apiserver })
        };
        Ok(Self {
            nodes: (b'a'..b'a' + nodes).map(node).collect::<Result<_>>()?,
            first_key: vault.new_version().await?,
            profile: profile.into(),
            etcd: Mutex::new(Arc::new(Etcd::start(&vault.sandbox).await?)),
            balancer: Balancer::start().await?,
            credentials: Arc::new(Credentials::new(&vault.sandbox)?),
            vault: Arc::new(vault),
        })
    }

    /// A cluster that is encrypted from its first start, with the files that `kms-hsm config` prints.
    pub(crate) async fn encrypted(vault: TestVault, nodes: u8, profile: Profile) -> Result<Cluster> {
        let fixture = Self::new(vault, nodes, profile).await?;
        for node in &fixture.nodes {
            fixture.set_up(node, &[]).await?;
        }
        fixture.boot().await
    }

    /// One of the files of `kms-hsm config`.
    pub(crate) async fn config(&self, file: &str, flags: &[&str]) -> Result<String> {
        let (key, count) = (self.first_key.to_string(), self.nodes.len().to_string());
        self.vault
            .cli_of(self.profile(), &[&["config", &key, "--api-servers", &count, "--only", file], flags].concat())
            .await
    }

    /// Gives a node its files from `kms-hsm config`, and a plugin if it has none.
    pub(crate) async fn set_up(&self, node: &Node, flags: &[&str]) -> Result<()> {
        let stage = flags.iter().all(|flag| !flag.starts_with("--stage")).then_some("--stage=write");
        let config = self.config("encryption-config.yaml", &[flags, stage.as_slice()].concat()).await?;
        self.put(node, &config).await
    }

    /// The same, with this EncryptionConfiguration.
    pub(crate) async fn put(&self, node: &Node, config: &str) -> Result<()> {
        let config = config.replace("timeout: 10s", "timeout: 35s");
        fs_err::write(&node.encryption, config.replace("/run/kms-hsm/plugin.sock", &node.socket.to_string_lossy()))?;
        if node.plugin().is_err() {
            fs_err::write(&node.keyring, self.config("keyring.json", &[]).await?)?;
            self.restart_plugin(node).await?;
        }
        Ok(())
    }

    /// Starts the apiservers, and makes a cluster of it all.
    pub(crate) async fn boot(self) -> Result<Cluster> {
        self.start_apiservers().await?;
        let first = self.nodes[0].apiserver()?;
        let mut cluster = Cluster::around(self.vault.sandbox.clone(), self.credentials.clone(), &first).await?;
        cluster.address = self.balancer.address;
        cluster.parts.insert(Arc::new(self));
        Ok(cluster)
    }

    pub(crate) fn of(env: &TestEnv) -> Result<Arc<Self>> {
        env.cluster().parts.get().cloned().context("this scenario needs a fixture")
    }

    pub(crate) fn profile(&self) -> Profile {
        *lock(&self.profile)
    }

    /// Kills a node's plugin, and starts it as the static pod does.
    pub(crate) async fn restart_plugin(&self, node: &Node) -> Result<()> {
        self.restart_plugin_with(node, vec!["--require-keyring".to_owned()]).await
    }

    pub(crate) async fn restart_plugin_with(&self, node: &Node, mut flags: Vec<String>) -> Result<()> {
        node.plugin().iter().for_each(|plugin| plugin.process.kill());
        flags.extend([
            format!("--keyring={}", node.keyring.display()),
            "--health-cache=5s".into(),
            "--attribute-cache=5s".into(),
        ]);
        let plugin = Plugin::start(&self.vault, &node.name, &flags, self.profile()).await?;
        *lock(&node.plugin) = Some(Arc::new(plugin));
        Ok(())
    }

    pub(crate) fn stop_apiserver(&self, node: &Node) {
        self.balancer.set(node.address, false);
        node.apiserver().iter().for_each(|apiserver| apiserver.process.kill());
    }

    /// Kills a node's apiserver, starts it with empty caches, and waits until it is ready.
    pub(crate) async fn restart_apiserver(&self, node: &Node) -> Result<()> {
        self.stop_apiserver(node);
        if programs::kubernetes_is_before("1.34") && node.encryption.exists() {
            // Its start is the proof that it has loaded the file, and is known only to a second or two.
            let age = || anyhow::Ok(fs_err::metadata(&node.encryption)?.modified()?.elapsed()?);
            until("the file to predate the start", async || {
                (age()?.as_secs() >= 2).then_some(()).context("it is too new")
            })
            .await?;
        }
        let mut flags = vec!["--feature-gates=KMSv1=true".to_owned()];
        flags.extend(
            node.encryption.exists().then(|| format!("--encryption-provider-config={}", node.encryption.display())),
        );
        let (sandbox, etcd, port) = (&self.vault.sandbox, self.etcd_url(), node.address.port());
        let apiserver = ApiServer::start_on(Some(&node.name), sandbox, &self.credentials, &etcd, port, &flags).await?;
        apiserver.ready().await?;
        *lock(&node.apiserver) = Some(Arc::new(apiserver));
        self.balancer.set(node.address, true);
        Ok(())
    }

    pub(crate) async fn start_apiservers(&self) -> Result<()> {
        try_join_all(self.nodes.iter().map(|node| self.restart_apiserver(node))).await.map(drop)
    }

    pub(crate) fn etcd_url(&self) -> String {
        lock(&self.etcd).url()
    }

    pub(crate) async fn etcdctl(&self, args: &[&str]) -> Result<()> {
        let mut command = self.vault.sandbox.command(programs::path("etcdctl").await?);
        command.current_dir(self.vault.sandbox.dir()).arg(format!("--endpoints={}", self.etcd_url())).args(args);
        output(command, "").await.map(drop)
    }

    pub(crate) async fn back_up(&self) -> Result<()> {
        self.etcdctl(&["snapshot", "save", "snapshot.db"]).await
    }

    /// Stops the apiservers and etcd, and starts etcd from the snapshot.
    pub(crate) async fn restore(&self) -> Result<()> {
        let peer = lock(&self.etcd).peer_url.clone();
        let member = [format!("--initial-cluster=default={peer}"), format!("--initial-advertise-peer-urls={peer}")];
        self.etcdctl(&["snapshot", "restore", "snapshot.db", "--data-dir=restored", &member[0], &member[1]]).await?;
        self.restart_etcd(Some(&self.vault.sandbox.dir().join("restored"))).await
    }

    /// Stops the apiservers and etcd, and starts etcd on `data_dir` or on its own data.
    pub(crate) async fn restart_etcd(&self, data_dir: Option<&Path>) -> Result<()> {
        self.nodes.iter().for_each(|node| self.stop_apiserver(node));
        let old = lock(&self.etcd).clone();
        // The lab's etcd does not sync its writes, so only a clean stop keeps them.
        old.process.terminate().await?;
        let data_dir = data_dir.unwrap_or(&old.data_dir).to_owned();
        let new = Etcd::start_at(&self.vault.sandbox, old.port, old.peer_url.clone(), data_dir).await?;
        *lock(&self.etcd) = Arc::new(new);
        Ok(())
    }

    /// The raw values under `/registry/FOLDER/`, by etcd's own JSON gateway and with none of the product's code.
    pub(crate) async fn raw(&self, folder: &str) -> Result<BTreeMap<String, String>> {
        self.raw_below(&format!("/registry/{folder}")).await
    }

    /// The same for any path. The empty one gives all of etcd.
    pub(crate) async fn raw_below(&self, path: &str) -> Result<BTreeMap<String, String>> {
        let [key, range_end] = ['/', '0'].map(|end| BASE64.encode(format!("{path}{end}")));
        let text = |field: &Value| {
            let bytes = BASE64.decode(field.as_str().unwrap_or_default())?;
            anyhow::Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        let (client, url) = (loopback_client()?, format!("{}/v3/kv/range", self.etcd_url()));
        // The gateway refuses an answer of over 4 MiB.
        let (mut page, mut values) = (json!({"key": key, "range_end": range_end, "limit": 1000}), BTreeMap::new());
        loop {
            let answer: Value = client.post(&url).json(&page).send().await?.error_for_status()?.json().await?;
            for entry in answer["kvs"].as_array().into_iter().flatten() {
                values.insert(text(&entry["key"])?, text(&entry["value"])?);
            }
            let Some(last) = values.keys().last().filter(|_| answer["more"] == true) else { return Ok(values) };
            page["key"] = BASE64.encode(format!("{last}\0")).into();
            if page["revision"].is_null() {
                page["revision"] = answer["header"]["revision"].clone();
            }
        }
    }

    /// Checks that every raw value in `folder` is under our provider and `key`, and returns how many there are.
    pub(crate) async fn all_under(&self, folder: &str, key: &Key) -> Result<usize> {
        let (values, prefix, id) = (self.raw(folder).await?, format!("k8s:enc:kms:v2:{PROVIDER}:"), key.id());
        let misplaced = values.iter().find(|(_, value)| !value.starts_with(&prefix) || !value.contains(&id));
        ensure!(misplaced.is_none() && !values.is_empty(), "{:?} is not under {key}", misplaced.map(|(path, _)| path));
        Ok(values.len())
    }
}
