//! What runs on a node beside etcd and the apiserver, and how each is set up.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::json;

use super::{ADDRESS, MANIFESTS};
use crate::{
    Sandbox,
    programs::{self, Package},
};

/// The image that holds each pod's namespaces open.
pub(super) const PAUSE: &str = "localhost/handover/pause:1";
const PODS: &str = "10.244.0.0/24";

const NODE: Package = Package {
    file: "kubernetes-node-1.34.3-h6950dcc_0.conda",
    sha256: "d1f62e267993e810823d9feecd9937b0295115d285a703e345630a9df4131c16",
    programs: &["kubelet", "kube-proxy"],
};

const COREDNS: Package = Package {
    file: "coredns-1.8.4-ha8f183a_0.tar.bz2",
    sha256: "c08a38880c25d4e5ac2be81f308530d3be55a25b7ee6cbeea67552a449273c7e",
    programs: &["coredns"],
};

/// The folders of the downloaded programs.
pub(super) struct Programs {
    server: PathBuf,
    node: PathBuf,
    dns: PathBuf,
}

pub(super) fn cni_plugins() -> Result<&'static str> {
    let has_bridge = |dir: &&str| Path::new(dir).join("bridge").is_file();
    let found = ["/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"].into_iter().find(has_bridge);
    found.context("a node needs the package containernetworking-plugins")
}

impl Programs {
    /// Downloads all that a node runs, unless it is cached.
    pub(super) async fn fetch() -> Result<Self> {
        let (apiserver, node, dns, _) = tokio::try_join!(
            programs::path("kube-apiserver"),
            NODE.install(),
            COREDNS.install(),
            programs::path("etcd")
        )?;
        Ok(Self { server: apiserver.with_file_name(""), node, dns })
    }

    /// The controller manager, the scheduler, kube-proxy, CoreDNS and the kubelet, by name.
    pub(super) fn commands(&self, sandbox: &Sandbox, cgroup: &str) -> Result<[(&'static str, Command); 5]> {
        let file = |name: &str| sandbox.dir().join(name);
        let command = |dir: &Path, name: &'static str, args: &[&str]| {
            let mut command = sandbox.command(dir.join(name));
            command.current_dir(sandbox.dir()).args(args);
            (name, command)
        };
        let proxy = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
            "mode": "iptables", "clusterCIDR": PODS, "clientConnection": {"kubeconfig": file("admin.kubeconfig")},
            // The limits of connection tracking are the whole machine's.
            "conntrack": {"maxPerCore": 0}, "oomScoreAdj": 0,
        });
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "cgroupDriver": "cgroupfs", "cgroupRoot": format!("/{cgroup}"), "failCgroupV1": false,
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            // With this it fails where it would otherwise change the machine's settings.
            "protectKernelDefaults": true, "failSwapOn": false, "oomScoreAdj": 0,
            "staticPodPath": MANIFESTS, "fileCheckFrequency": "2s", "syncFrequency": "5s",
            "volumePluginDir": file("flex"), "resolvConf": "", "clusterDomain": "cluster.local", "clusterDNS": [ADDRESS],
            "tlsCertFile": file("server.crt"), "tlsPrivateKeyFile": file("server.key"),
            "authentication": {"x509": {"clientCAFile": file("ca.crt")}}, "authorization": {"mode": "AlwaysAllow"},
            // No image could be pulled again, and a full disk on the host must not evict pods.
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi", "nodefs.available": "0%", "imagefs.available": "0%"},
        });
        sandbox.write("kube-proxy.json", proxy.to_string())?;
        let zone = "kubernetes cluster.local in-addr.arpa {\nkubeconfig admin.kubeconfig lab\n}";
        sandbox.write("Corefile", format!(".:53 {{\nbind {ADDRESS}\n{zone}\n}}\n"))?;
        sandbox.write("kubelet.json", kubelet.to_string())?;

        let alone = ["--kubeconfig=admin.kubeconfig", "--secure-port=0", "--leader-elect=false"];
        let manager = [
            "--service-account-private-key-file=sa.key",
            "--root-ca-file=ca.crt",
            "--flex-volume-plugin-dir=flex",
            "--kube-api-qps=200",
            "--kube-api-burst=200",
        ];
        let (root, address) = (format!("--root-dir={}", file("kubelet").display()), format!("--node-ip={ADDRESS}"));
        Ok([
            command(&self.server, "kube-controller-manager", &[&alone[..], &manager].concat()),
            command(&self.server, "kube-scheduler", &alone),
            command(&self.node, "kube-proxy", &["--config=kube-proxy.json"]),
            command(&self.dns, "coredns", &[]),
            command(&self.node, "kubelet", &["--kubeconfig=node.kubeconfig", "--config=kubelet.json", &root, &address]),
        ])
    }
}

/// containerd, with a bridge for the pods.
pub(super) fn containerd(sandbox: &Sandbox) -> Result<Command> {
    let addresses = json!({"type": "host-local", "ranges": [[{"subnet": PODS}]], "routes": [{"dst": "0.0.0.0/0"}]});
    let bridge = json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true, "ipam": addresses});
    let network = json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [bridge]});
    sandbox.write("cni/10-lab.conflist", network.to_string())?;
    let (dir, plugins) = (sandbox.dir().display(), cni_plugins()?);
    let config = format!(
        r#"version = 2
root = "{dir}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
restrict_oom_score_adj = true
cni = {{ bin_dir = "{plugins}", conf_dir = "{dir}/cni" }}
"#
    );
    let mut command = sandbox.command("containerd");
    command.arg("--config").arg(sandbox.write("containerd.toml", config)?);
    Ok(command)
}
