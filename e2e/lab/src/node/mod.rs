//! A cluster of one real node: the control plane, the scheduler, kube-proxy, CoreDNS, a kubelet and containerd.
//!
//! It needs root, and runs only in a process that [`run_isolated`] started. It pulls no image.

mod daemons;
mod isolation;

use std::{
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use kube::Client;
use serde_json::json;
use tokio::sync::Mutex;

pub use self::isolation::{check_machine, run_isolated, which};
use crate::{
    Objects, Process, Sandbox,
    cluster::{ApiServer, Credentials, Etcd, audit},
    image::Image,
    output,
};

/// The node's name.
pub const NAME: &str = "node1";
/// Its address, at which pods reach the processes beside it.
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 99, 0, 1);
/// The folder of its static pods. The node has an `/etc`, a `/run` and a `/var/lib` of its own.
pub const MANIFESTS: &str = "/etc/kubernetes/manifests";
const PORT: u16 = 6443;

/// A running node. It ends with its namespaces.
pub struct Node {
    /// An administrator's kubeconfig.
    pub kubeconfig: PathBuf,
    /// Its etcd.
    pub etcd: Etcd,
    apiserver: Mutex<ApiServer>,
    credentials: Credentials,
    daemons: Vec<Process>,
    sandbox: Sandbox,
}

impl Node {
    /// Starts it, and waits until it runs pods.
    pub async fn start() -> Result<Self> {
        let cgroup = isolation::cgroup()?;
        let (programs, sandbox) = (daemons::Programs::fetch().await?, Sandbox::new()?);
        // The static pods of the machine itself must not start here.
        if Path::new(MANIFESTS).exists() {
            fs::remove_dir_all(MANIFESTS)?;
        }
        fs::create_dir_all(MANIFESTS)?;
        let (credentials, kubeconfig) = credentials(&sandbox)?;
        let daemons = vec![sandbox.start("containerd", &mut daemons::containerd(&sandbox)?)?];
        let etcd = Etcd::start(&sandbox).await?;
        let apiserver = Mutex::new(apiserver(&sandbox, &credentials, &etcd, &[]).await?);
        let mut node = Self { kubeconfig, etcd, apiserver, credentials, daemons, sandbox };

        let mut pause = Image::of_program(daemons::PAUSE, &which("sleep")?, "/sleep".as_ref())?;
        pause.config["Cmd"] = json!(["infinity"]);
        let archive = node.sandbox.dir().join("pause.tar");
        pause.write(&archive, false)?;
        node.daemons[0].ready(async || node.load(&archive).await).await?;
        node.apiserver.lock().await.ready().await?;
        for (name, mut command) in programs.commands(&node.sandbox, &cgroup)? {
            node.daemons.push(node.sandbox.start(name, &mut command)?);
        }
        node.ready().await?;
        Ok(node)
    }

    async fn ready(&self) -> Result<()> {
        let client = self.client().await;
        let nodes = Objects::new(client.clone(), None, "v1/nodes");
        let label = json!({"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}});
        let kubelet = self.daemons.last().context("no kubelet was started")?;
        let is_ready = async || {
            let node = nodes.patch(NAME, &label).await?;
            ensure!(node["spec"]["taints"].is_null(), "the node has the taints {}", node["spec"]["taints"]);
            Objects::new(client.clone(), Some("default"), "v1/serviceaccounts").get("default").await.map(drop)
        };
        kubelet.ready(is_ready).await?;
        let ended = self.daemons.iter().find(|daemon| daemon.exit_status().is_some());
        ended.map_or(Ok(()), |daemon| Err(anyhow::anyhow!("a part of the node has ended\n{}", daemon.tail())))
    }

    /// An administrator's client.
    pub async fn client(&self) -> Client {
        self.apiserver.lock().await.client.clone()
    }

    /// Loads an image archive.
    pub async fn load(&self, archive: &Path) -> Result<()> {
        self.ctr(&["images", "import", &archive.to_string_lossy()]).await
    }

    /// Sends SIGKILL to a container, given its `containerID` in a pod's status.
    pub async fn kill(&self, container: &str) -> Result<()> {
        self.ctr(&["tasks", "kill", "--signal=SIGKILL", container.trim_start_matches("containerd://")]).await
    }

    async fn ctr(&self, args: &[&str]) -> Result<()> {
        let mut ctr = self.sandbox.command("ctr");
        ctr.args(["--address=/run/containerd/containerd.sock", "--namespace=k8s.io"]).args(args);
        output(ctr, "").await.map(drop)
    }

    /// Kills the apiserver, starts it with these further flags and empty caches, and waits until it is ready.
    pub async fn restart_apiserver(&self, flags: &[String]) -> Result<()> {
        let mut running = self.apiserver.lock().await;
        running.process.kill();
        *running = apiserver(&self.sandbox, &self.credentials, &self.etcd, flags).await?;
        running.ready().await
    }

    /// The finished requests of the service accounts of `namespace`, oldest first.
    pub fn requests(&self, namespace: &str) -> Result<Vec<audit::Request>> {
        audit::read(self.sandbox.dir(), namespace, &[])
    }
}

/// The control plane's usual credentials, what a kubelet needs on top, and an administrator's kubeconfig.
fn credentials(sandbox: &Sandbox) -> Result<(Credentials, PathBuf)> {
    let credentials = Credentials::new(sandbox)?;
    // One certificate serves the apiserver and the kubelet, and is the apiserver's client certificate for the kubelet.
    let server = credentials.authority.issue(&["127.0.0.1", &ADDRESS.to_string(), "10.96.0.1"])?;
    sandbox.write("server.crt", server.certificate)?;
    sandbox.write("server.key", server.key)?;
    sandbox.write("ca.crt", credentials.authority.certificate())?;
    let token = handover_common::hash::sha256_hex(&credentials.admin_token);
    let tokens = fs::read_to_string(sandbox.dir().join("tokens.csv"))?;
    sandbox.write("tokens.csv", format!("{tokens}{token},system:node:{NAME},{NAME},system:nodes\n"))?;
    let kubeconfig = |token| credentials.kubeconfig((Ipv4Addr::LOCALHOST, PORT).into(), token, "default").to_string();
    sandbox.write("node.kubeconfig", kubeconfig(&token))?;
    let admin = sandbox.write("admin.kubeconfig", kubeconfig(&credentials.admin_token))?;
    Ok((credentials, admin))
}

async fn apiserver(sandbox: &Sandbox, credentials: &Credentials, etcd: &Etcd, more: &[String]) -> Result<ApiServer> {
    let flags = [
        &format!("--advertise-address={ADDRESS}"),
        "--authorization-mode=Node",
        "--enable-admission-plugins=NodeRestriction",
        "--kubelet-client-certificate=server.crt",
        "--kubelet-client-key=server.key",
        "--kubelet-certificate-authority=ca.crt",
        "--kubelet-preferred-address-types=InternalIP",
    ];
    let flags = [&flags.map(str::to_owned), more].concat();
    ApiServer::launch(None, sandbox, credentials, &etcd.url(), PORT, &flags).await
}
