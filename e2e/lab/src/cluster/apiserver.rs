//! One kube-apiserver.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use kube::Client;

use super::{Credentials, audit};
use crate::{Process, Sandbox, programs};

/// A running apiserver.
pub struct ApiServer {
    /// Where it listens.
    pub address: SocketAddr,
    /// An administrator's client for this very server.
    pub client: Client,
    /// The running server.
    pub process: Process,
}

impl ApiServer {
    /// Starts one, with further `flags`. It is not ready yet.
    pub async fn start(
        sandbox: &Sandbox,
        credentials: &Credentials,
        etcd_url: &str,
        port: u16,
        flags: &[String],
    ) -> Result<Self> {
        Self::start_on(None, sandbox, credentials, etcd_url, port, flags).await
    }

    /// Starts one that sees `host` as its host name, which names its identity Lease. That needs Linux, and either
    /// root or user namespaces.
    pub async fn start_on(
        host: Option<&str>,
        sandbox: &Sandbox,
        credentials: &Credentials,
        etcd_url: &str,
        port: u16,
        flags: &[String],
    ) -> Result<Self> {
        let on_loopback = [
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            // Nothing here would make default accounts or lift a new node's taint.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        ];
        let flags = [&on_loopback.map(str::to_owned), flags].concat();
        Self::launch(host, sandbox, credentials, etcd_url, port, &flags).await
    }

    /// Starts one that listens on every address, unless `flags` say otherwise.
    pub(crate) async fn launch(
        host: Option<&str>,
        sandbox: &Sandbox,
        credentials: &Credentials,
        etcd_url: &str,
        port: u16,
        flags: &[String],
    ) -> Result<Self> {
        let program = programs::path("kube-apiserver").await?;
        sandbox.write("audit-policy.json", audit::policy().to_string())?;
        let mut command = sandbox.command(if host.is_some() { "unshare".as_ref() } else { program.as_os_str() });
        if let Some(host) = host {
            command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
            command.args(["--uts", "sh", "-c", r#"hostname "$0" && exec "$@""#, host]).arg(&program);
        }
        command.current_dir(sandbox.dir()).args([
            &format!("--etcd-servers={etcd_url}"),
            &format!("--secure-port={port}"),
            &format!("--audit-log-path=audit-{port}.jsonl"),
            "--audit-log-maxsize=0",
            "--audit-policy-file=audit-policy.json",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--authorization-mode=RBAC",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=sa.pub",
            "--service-account-signing-key-file=sa.key",
            "--shutdown-watch-termination-grace-period=1s",
            // etcd 3.4.16 cannot report a watch's progress, which streaming lists need.
            "--feature-gates=WatchList=false",
        ]);
        // The priority level of `Throttling` has no shares, which 1.29 takes only with this.
        let is_1_29 = programs::kubernetes_is_before("1.30");
        command.args(is_1_29.then_some("--feature-gates=ZeroLimitedNominalConcurrencyShares=true"));
        let process = sandbox.start(&format!("kube-apiserver-{port}"), command.args(flags))?;
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        Ok(Self { address, client: credentials.admin(address).await?, process })
    }

    /// Reads a path, such as `/metrics`, as text.
    pub async fn get(&self, path: &str) -> Result<String> {
        Ok(self.client.request_text(http::Request::get(path).body(Vec::new())?).await?)
    }

    /// Waits until `/readyz` passes.
    pub async fn ready(&self) -> Result<()> {
        self.process.ready(async || self.get("/readyz").await.map(drop)).await
    }
}
