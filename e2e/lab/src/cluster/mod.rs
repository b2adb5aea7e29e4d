//! A real control plane on loopback: etcd, kube-apiserver and kube-controller-manager, with a stand-in kubelet.

mod apiserver;
pub mod audit;
mod credentials;
mod etcd;

use std::{net::SocketAddr, ops::Range, path::PathBuf, process::Command, sync::Arc};

use anyhow::Result;
use handover_runtime::lock;
use jiff::Timestamp;
use kube::Client;
use serde_json::json;
use tokio::sync::Mutex;

pub use self::{apiserver::ApiServer, credentials::Credentials, etcd::Etcd};
use crate::{Objects, Process, Sandbox, free_port, kubelet::Kubelet, programs, until};

const CONTROLLERS: &str = "deployment,replicaset,statefulset,daemonset,job,cronjob,garbagecollector,namespace,\
                           clusterrole-aggregation";

/// A cluster. Dropping it stops everything that was started for it.
pub struct Cluster {
    /// The stand-in that makes pods Ready, slow or stuck.
    pub kubelet: Kubelet,
    /// The address of the apiserver that scenarios and controllers use.
    pub address: SocketAddr,
    /// Its keys and tokens.
    pub credentials: Arc<Credentials>,
    /// The components that the caller of [`Cluster::around`] started. Its scenarios find them here, and they are
    /// dropped with the cluster.
    pub parts: http::Extensions,
    client: Client,
    own: Option<ControlPlane>,
    restarts: std::sync::Mutex<Vec<Range<Timestamp>>>,
    /// Its folder and processes. Last, so that it is dropped last.
    pub sandbox: Arc<Sandbox>,
}

struct ControlPlane {
    _manager: Process,
    apiserver: Mutex<ApiServer>,
    etcd: Etcd,
}

impl Cluster {
    /// Starts a cluster and waits until it runs workloads.
    pub async fn start() -> Result<Self> {
        handover_runtime::process::install_tls_provider();
        let sandbox = Arc::new(Sandbox::new()?);
        let credentials = Arc::new(Credentials::new(&sandbox)?);
        let etcd = Etcd::start(&sandbox).await?;
        let apiserver = ApiServer::start(&sandbox, &credentials, &etcd.url(), free_port()?, &[]).await?;
        apiserver.ready().await?;
        let mut cluster = Self::around(sandbox, credentials, &apiserver).await?;
        let manager = cluster.start_manager().await?;
        cluster.own = Some(ControlPlane { _manager: manager, apiserver: Mutex::new(apiserver), etcd });
        Ok(cluster)
    }

    /// A cluster around a ready apiserver that the caller assembled and keeps. It has no controller manager.
    pub async fn around(sandbox: Arc<Sandbox>, credentials: Arc<Credentials>, apiserver: &ApiServer) -> Result<Self> {
        let (address, client) = (apiserver.address, apiserver.client.clone());
        let kubelet = Kubelet::start(client.clone()).await?;
        Ok(Self {
            kubelet,
            address,
            credentials,
            parts: http::Extensions::new(),
            client,
            own: None,
            restarts: Default::default(),
            sandbox,
        })
    }

    async fn start_manager(&self) -> Result<Process> {
        let mut command = self.sandbox.command(programs::path("kube-controller-manager").await?);
        command.arg("--kubeconfig").arg(self.admin_kubeconfig("default")?).args([
            "--secure-port=0",
            "--leader-elect=false",
            "--kube-api-qps=500",
            "--kube-api-burst=500",
            &format!("--controllers={CONTROLLERS}"),
        ]);
        let manager = self.sandbox.start("kube-controller-manager", &mut command)?;
        // It serves no health endpoint here, so an aggregated role is the sign that it runs.
        let roles = self.objects("rbac.authorization.k8s.io/v1/clusterroles");
        let aggregated = async || {
            anyhow::ensure!(roles.get("view").await?["rules"].is_array(), "no role is aggregated yet");
            Ok(())
        };
        manager.ready(aggregated).await?;
        Ok(manager)
    }

    /// Kills the apiserver, runs `meanwhile`, and starts it again at the same address.
    pub async fn without_apiserver<T>(&self, meanwhile: impl Future<Output = Result<T>>) -> Result<T> {
        let own = self.own.as_ref().ok_or_else(|| anyhow::anyhow!("this cluster's apiserver is the caller's"))?;
        let mut apiserver = own.apiserver.lock().await;
        apiserver.process.kill();
        let result = meanwhile.await;
        let began = Timestamp::now();
        *apiserver =
            ApiServer::start(&self.sandbox, &self.credentials, &own.etcd.url(), self.address.port(), &[]).await?;
        apiserver.ready().await?;
        lock(&self.restarts).push(began..Timestamp::now());
        result
    }

    /// An administrator's client.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// A cluster-scoped collection, or a namespaced one across all namespaces.
    pub fn objects(&self, resource: &str) -> Objects {
        Objects::new(self.client(), None, resource)
    }

    /// A collection in one namespace.
    pub fn objects_in(&self, namespace: &str, resource: &str) -> Objects {
        Objects::new(self.client(), Some(namespace), resource)
    }

    /// Creates a namespace.
    pub async fn create_namespace(&self, name: &str) -> Result<()> {
        self.objects("v1/namespaces").create(&json!({"metadata": {"name": name}})).await.map(drop)
    }

    /// Applies a CustomResourceDefinition and waits until its kind is served.
    pub async fn install_crd(&self, crd: &serde_json::Value) -> Result<()> {
        self.objects("apiextensions.k8s.io/v1/customresourcedefinitions").apply(crd).await?;
        let text = |pointer| crd.pointer(pointer).and_then(|value| value.as_str()).unwrap_or_default();
        let resource = [text("/spec/group"), text("/spec/versions/0/name"), text("/spec/names/plural")].join("/");
        until(&resource, async || self.objects(&resource).list_where("limit=1").await.map(drop)).await
    }

    /// Writes an administrator's kubeconfig whose default namespace is `namespace`.
    pub fn admin_kubeconfig(&self, namespace: &str) -> Result<PathBuf> {
        let name = format!("admin-{namespace}.kubeconfig");
        let path = self.sandbox.dir().join(&name);
        if path.exists() {
            return Ok(path);
        }
        let kubeconfig = self.credentials.kubeconfig(self.address, &self.credentials.admin_token, namespace);
        self.sandbox.write(&name, kubeconfig.to_string())
    }

    /// A command that runs as the administrator, and leaves the user's own kubectl and Helm folders alone.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>, namespace: &str) -> Result<Command> {
        let mut command = self.sandbox.command(program);
        command.env("KUBECONFIG", self.admin_kubeconfig(namespace)?);
        for variable in ["KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"] {
            command.env(variable, self.sandbox.dir().join("clients"));
        }
        Ok(command)
    }

    /// The finished requests of the service accounts of `namespace`.
    pub fn requests(&self, namespace: &str) -> Result<Vec<audit::Request>> {
        audit::read(self.sandbox.dir(), namespace, &lock(&self.restarts))
    }
}
