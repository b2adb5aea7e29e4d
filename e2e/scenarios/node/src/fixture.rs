//! The cluster that the suite runs on: our own node, or one that the user names.

use std::{
    ffi::OsStr,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use handover_lab::{
    Objects, Sandbox,
    node::{self, Node},
    output, programs, until,
};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::{Value, json};

/// The label on every namespace that the suite makes.
const LABEL: &str = "handover.dev/suite";
const CRDS: &str = "apiextensions.k8s.io/v1/customresourcedefinitions";
/// Longer than any `--timeout` that we give a command.
const COMMAND_DEADLINE: Duration = Duration::from_secs(360);

/// The user's cluster.
pub struct Existing {
    pub kubeconfig: PathBuf,
    /// The command that loads an image archive.
    pub load: String,
    pub host: Ipv4Addr,
}

enum Cluster {
    Own(Box<Node>),
    Existing(Existing),
}

pub struct Fixture {
    /// The address at which pods reach this process.
    pub host: Ipv4Addr,
    pub client: Client,
    /// Commands run in its folder, away from the checkout.
    pub sandbox: Sandbox,
    kubeconfig: PathBuf,
    cluster: Cluster,
    began: Instant,
}

impl Fixture {
    pub async fn own() -> Result<Self> {
        let (began, node) = (Instant::now(), Node::start().await?);
        let (client, kubeconfig) = (node.client().await, node.kubeconfig.clone());
        let cluster = Cluster::Own(node.into());
        Ok(Self { host: node::ADDRESS, client, sandbox: Sandbox::new()?, kubeconfig, cluster, began })
    }

    /// Connects to the user's cluster, and refuses one where the suite could harm an installation.
    pub async fn existing(existing: Existing) -> Result<Self> {
        let (host, kubeconfig) = (existing.host, existing.kubeconfig.clone());
        std::net::TcpListener::bind((host, 0)).with_context(|| format!("{host} is no address of this machine"))?;
        let file = Kubeconfig::read_from(&kubeconfig).context("KUBECONFIG must name one file")?;
        let client = Client::try_from(Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?)?;
        let cluster = Cluster::Existing(existing);
        let fixture = Self { host, client, sandbox: Sandbox::new()?, kubeconfig, cluster, began: Instant::now() };
        let mut found = fixture.definitions().await?;
        let ours = "labelSelector=app.kubernetes.io/part-of=handover";
        found.extend(names(&fixture.all("apps/v1/deployments").list_where(ours).await?));
        found.extend(fixture.namespaces().await?);
        ensure!(found.is_empty(), "the suite needs a cluster without Handover, and this one has {}", found.join(", "));
        Ok(fixture)
    }

    /// Our own node, or `None` on an existing cluster.
    pub fn node(&self) -> Option<&Node> {
        match &self.cluster {
            Cluster::Own(node) => Some(node),
            Cluster::Existing(_) => None,
        }
    }

    pub fn say(&self, line: impl AsRef<str>) {
        println!("{:4} s  {}", self.began.elapsed().as_secs(), line.as_ref());
    }

    pub fn skip(&self, what: &str) {
        self.say(format!("SKIPPED, as it needs our own node: {what}."));
    }

    pub async fn load(&self, archive: &Path) -> Result<()> {
        match &self.cluster {
            Cluster::Own(node) => node.load(archive).await,
            Cluster::Existing(existing) => {
                let mut load = Command::new("sh");
                load.args(["-c", &format!("{} \"$0\"", existing.load)]).arg(archive);
                output(load, "").await.map(drop).context("the command of --load failed")
            }
        }
    }

    /// A cluster-scoped collection, or a namespaced one across all namespaces.
    pub fn all(&self, resource: &str) -> Objects {
        Objects::new(self.client.clone(), None, resource)
    }

    pub fn objects(&self, namespace: &str, resource: &str) -> Objects {
        Objects::new(self.client.clone(), Some(namespace), resource)
    }

    /// Runs a program as the administrator, and returns what it printed.
    pub async fn run(&self, program: impl AsRef<OsStr>, args: &[&str], input: &str) -> Result<String> {
        let mut command = self.sandbox.command(program);
        command.args(args).current_dir(self.sandbox.dir()).env("KUBECONFIG", &self.kubeconfig);
        for variable in ["KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"] {
            command.env(variable, self.sandbox.dir().join("clients"));
        }
        let ended = tokio::time::timeout(COMMAND_DEADLINE, output(command, input)).await;
        ended.with_context(|| format!("the command with {args:?} did not end"))?
    }

    pub async fn kubectl(&self, namespace: &str, args: &[&str]) -> Result<String> {
        self.run(programs::path("kubectl").await?, &[&["--namespace", namespace], args].concat(), "").await
    }

    /// Deletes every object of these kinds in the cluster, and waits until they have gone.
    pub async fn delete_all(&self, kinds: &str) -> Result<()> {
        let args = ["delete", kinds, "--all", "--all-namespaces", "--timeout=120s"];
        self.run(programs::path("kubectl").await?, &args, "").await.map(drop)
    }

    /// Reads a path from a port of a pod, through the apiserver.
    pub async fn get(&self, namespace: &str, pod: &str, port: u16, path: &str) -> Result<String> {
        let request = http::Request::get(format!("/api/v1/namespaces/{namespace}/pods/{pod}:{port}/proxy{path}"));
        Ok(self.client.request_text(request.body(Vec::new())?).await?)
    }

    /// Makes a namespace that admits only pods of the restricted Pod Security level.
    pub async fn create_namespace(&self, name: &str) -> Result<()> {
        let labels = json!({LABEL: "true", "pod-security.kubernetes.io/enforce": "restricted"});
        self.all("v1/namespaces").create(&json!({"metadata": {"name": name, "labels": labels}})).await?;
        let accounts = self.objects(name, "v1/serviceaccounts");
        until("the default account", async || accounts.get("default").await.map(drop)).await
    }

    /// Waits until an object has exactly `count` Events with this reason.
    pub async fn expect_events(&self, namespace: &str, object: &str, reason: &str, count: u32) -> Result<()> {
        let events = self.objects(namespace, "events.k8s.io/v1/events");
        let query = format!("fieldSelector=regarding.name={object},reason={reason}");
        until(&format!("{count} Events {reason} on {object}"), async || {
            let found = events.list_where(&query).await?.len();
            ensure!(found == count as usize, "there are {found}");
            Ok(())
        })
        .await
    }

    async fn namespaces(&self) -> Result<Vec<String>> {
        Ok(names(&self.all("v1/namespaces").list_where(&format!("labelSelector={LABEL}")).await?))
    }

    /// The names of our CRDs.
    pub async fn definitions(&self) -> Result<Vec<String>> {
        let mut names = names(&self.all(CRDS).list().await?);
        names.retain(|name| name.ends_with(".handover.dev"));
        Ok(names)
    }

    /// Deletes the suite's namespaces and our CRDs. No controller runs any more, so one finalizer would stop it.
    pub async fn clear(&self) -> Result<()> {
        let (namespaces, definitions) = (self.namespaces().await?, self.definitions().await?);
        for (objects, names) in [(self.all("v1/namespaces"), namespaces), (self.all(CRDS), definitions)] {
            for name in &names {
                objects.delete(name).await?;
            }
            for name in &names {
                gone(&objects, name).await?;
            }
        }
        Ok(())
    }

    /// For a failure's message: the pods, the warning Events, and the last lines of our logs.
    pub async fn diagnostics(&self) -> String {
        let logs = ["logs", "--selector=app.kubernetes.io/name", "--prefix", "--tail=25", "--ignore-errors"];
        let mut text = String::new();
        for (namespace, args) in [
            ("default", &["get", "pods", "--all-namespaces"][..]),
            ("default", &["events", "--all-namespaces", "--types=Warning"]),
            (crate::jobs::CONTROLLERS, &logs),
            ("kube-system", &logs),
        ] {
            text += &self.kubectl(namespace, args).await.unwrap_or_else(|error| format!("{error:#}\n"));
        }
        text
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn names(objects: &[Value]) -> Vec<String> {
    objects.iter().map(|object| name(object).to_owned()).collect()
}

/// Whether `Ready` is true, and of the present generation if it names one.
pub fn is_ready(object: &Value) -> bool {
    items(&object["status"]["conditions"]).iter().any(|condition| {
        let is_current = condition.get("observedGeneration").is_none_or(|it| *it == object["metadata"]["generation"]);
        condition["type"] == "Ready" && condition["status"] == "True" && is_current
    })
}

/// Waits until an object passes `check`, and returns it.
pub async fn expect(objects: &Objects, name: &str, what: &str, check: impl Fn(&Value) -> bool) -> Result<Value> {
    let passes = async || {
        let object = objects.get(name).await?;
        ensure!(check(&object), "it has {} and the status {}", object["metadata"]["annotations"], object["status"]);
        Ok(object)
    };
    // An apiserver takes a minute to notice a new key, and the machine may be busy.
    handover_lab::until_within(Duration::from_secs(240), &format!("{name} to be {what}"), passes).await
}

pub async fn gone(objects: &Objects, name: &str) -> Result<()> {
    let left = async || objects.find(name).await?.map_or(Ok(()), |it| Err(anyhow::anyhow!("{}", it["status"])));
    until(&format!("{name} to go"), left).await
}
