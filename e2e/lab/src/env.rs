//! The environment of one run of a scenario: a namespace, the controllers started there, and a log of its steps.

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use handover_runtime::lock;
use serde_json::Value;

use crate::{
    Cluster, Controller, Launch, Objects,
    cluster::audit::Request,
    leaks::Secrets,
    output, programs,
    route::{Route, Upstream},
    workspace::{self, Profile},
};

/// A command that hangs must fail its scenario, not stall the whole run.
pub(crate) const COMMAND_DEADLINE: Duration = Duration::from_secs(300);

const LOG: &str = "a log";

/// The environment of one run of a scenario. Cheap to clone.
#[derive(Clone)]
pub struct TestEnv(Arc<Parts>);

struct Parts {
    namespace: String,
    route: Arc<dyn Route>,
    verbose: bool,
    recorded: Mutex<Recorded>,
    cluster: Arc<Cluster>,
}

#[derive(Default)]
struct Recorded {
    steps: Vec<String>,
    controllers: Vec<Controller>,
    neighbours: Vec<TestEnv>,
    secrets: Secrets,
    suggestions: Vec<String>,
    exports: Vec<(String, String)>,
    forbidden_expected: bool,
    state: http::Extensions,
}

impl TestEnv {
    /// Makes the namespace. With `verbose`, [`Self::say`] prints at once.
    pub async fn new(cluster: Arc<Cluster>, namespace: &str, route: Arc<dyn Route>, verbose: bool) -> Result<Self> {
        cluster.create_namespace(namespace).await?;
        Ok(Self(Arc::new(Parts {
            namespace: namespace.to_owned(),
            route,
            verbose,
            recorded: Mutex::default(),
            cluster,
        })))
    }

    /// A second tenant: another namespace of the same cluster. Its registered secrets are searched for too.
    pub async fn neighbour(&self, suffix: &str) -> Result<Self> {
        self.neighbour_by(suffix, self.0.route.clone()).await
    }

    /// A neighbour whose controllers take another route, such as one without faults.
    pub async fn neighbour_by(&self, suffix: &str, route: Arc<dyn Route>) -> Result<Self> {
        let namespace = format!("{}-{suffix}", self.namespace());
        let neighbour = Self::new(self.0.cluster.clone(), &namespace, route, false).await?;
        lock(&self.0.recorded).neighbours.push(neighbour.clone());
        Ok(neighbour)
    }

    /// The cluster, which other tests may share.
    pub fn cluster(&self) -> &Cluster {
        &self.0.cluster
    }

    /// This test's namespace. Its name is unique in the cluster, so it can also name cluster-scoped objects.
    pub fn namespace(&self) -> &str {
        &self.0.namespace
    }

    /// A collection in the namespace, such as `v1/secrets` or `apps/v1/deployments`, as the administrator.
    pub fn objects(&self, resource: &str) -> Objects {
        self.cluster().objects_in(self.namespace(), resource)
    }

    /// Prepares to start the controller `name` from its chart.
    pub fn controller(&self, name: &str) -> Launch {
        Launch::new(self, name)
    }

    /// The address to give a controller for a server.
    pub async fn route(&self, upstream: Upstream) -> Result<SocketAddr> {
        self.0.route.to(self, upstream).await
    }

    /// Whether this run goes through the fault proxy. A kill resets counters and may lose an Event, so a script then
    /// relies on neither. The safety rule is then checked after every write, and may not skip a check.
    pub fn has_faults(&self) -> bool {
        self.0.route.has_faults()
    }

    /// Runs a test's setup: no fault is injected meanwhile, and no write is counted.
    pub async fn without_faults<T>(&self, setup: impl Future<Output = T>) -> T {
        self.0.route.suspend_faults(true);
        let result = setup.await;
        self.0.route.suspend_faults(false);
        result
    }

    pub(crate) fn lease(&self) -> Option<Duration> {
        self.0.route.lease()
    }

    /// Logs what happens next, or what was just seen. The demo prints it, and so does a failed test.
    pub fn say(&self, line: impl Into<String>) {
        let line = line.into();
        if self.0.verbose {
            println!("  {line}");
        }
        lock(&self.0.recorded).steps.push(line);
    }

    /// Adds a line to the things to try that `demo --keep` prints.
    pub fn suggest(&self, line: impl Into<String>) {
        lock(&self.0.recorded).suggestions.push(line.into());
    }

    /// Adds a variable to those that `demo --keep` prints, and that the manual's commands are run with.
    pub fn export(&self, name: &str, value: impl ToString) {
        lock(&self.0.recorded).exports.push((name.to_owned(), value.to_string()));
    }

    /// The value that [`Self::export`] was given.
    pub fn exported(&self, name: &str) -> Result<String> {
        let found = self.exports().into_iter().find(|(exported, _)| exported == name);
        Ok(found.with_context(|| format!("{name} was not exported"))?.1)
    }

    /// This test's scratch folder, where [`Self::write`] puts files and the manual's commands run.
    pub fn folder(&self) -> PathBuf {
        self.cluster().sandbox.dir().join(self.namespace())
    }

    /// Registers a secret. The run fails if it turns up in a controller's log or metrics, an Event or a status.
    pub fn register_secret(&self, secret: impl AsRef<[u8]>) {
        lock(&self.0.recorded).secrets.add(secret.as_ref());
    }

    /// Says that this scenario withholds a right on purpose. Otherwise any refusal by RBAC fails the run.
    pub fn expect_forbidden(&self) {
        lock(&self.0.recorded).forbidden_expected = true;
    }

    /// State that the script and its safety rule share: one value of each type, created on first use.
    pub fn state<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        lock(&self.0.recorded).state.get_or_insert_default::<Arc<T>>().clone()
    }

    /// Writes a scratch file of this test's own.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        self.cluster().sandbox.write(&format!("{}/{name}", self.namespace()), content)
    }

    /// Runs `kubectl` as the administrator, in the namespace.
    pub async fn kubectl(&self, args: &[&str], input: &str) -> Result<String> {
        self.run_command(programs::path("kubectl").await?, args, input).await
    }

    /// Runs `helm` as the administrator, in the namespace.
    pub async fn helm(&self, args: &[&str]) -> Result<String> {
        self.run_command(programs::path("helm").await?, args, "").await
    }

    /// Runs a command of one of our binaries as the administrator, in the namespace.
    pub async fn cli(&self, name: &str, args: &[&str], input: &str) -> Result<String> {
        self.run_command(workspace::binary(name, Profile::Debug).await?, args, input).await
    }

    async fn run_command(&self, program: PathBuf, args: &[&str], input: &str) -> Result<String> {
        let mut command = self.cluster().command(program, self.namespace())?;
        command.args(args);
        let ended = tokio::time::timeout(COMMAND_DEADLINE, output(command, input)).await;
        ended.with_context(|| format!("the command with {args:?} did not end"))?
    }

    /// The notes of the Events with this reason on the object of this name in the namespace, oldest first.
    pub async fn events(&self, object: &str, reason: &str) -> Result<Vec<String>> {
        let query = format!("fieldSelector=regarding.name={object},reason={reason}");
        let mut events = self.objects("events.k8s.io/v1/events").list_where(&query).await?;
        events.sort_by_key(|event| event["eventTime"].to_string());
        Ok(events.iter().filter_map(|event| event["note"].as_str().map(str::to_owned)).collect())
    }

    /// The finished requests of this test's controllers, by the apiserver's audit log.
    pub fn requests(&self) -> Result<Vec<Request>> {
        self.cluster().requests(self.namespace())
    }

    /// The controllers that were started here.
    pub fn controllers(&self) -> Vec<Controller> {
        lock(&self.0.recorded).controllers.clone()
    }

    pub(crate) fn add_controller(&self, controller: &Controller) {
        lock(&self.0.recorded).controllers.push(controller.clone());
    }

    pub(crate) fn exports(&self) -> Vec<(String, String)> {
        lock(&self.0.recorded).exports.clone()
    }

    pub(crate) fn suggestions(&self) -> Vec<String> {
        lock(&self.0.recorded).suggestions.clone()
    }

    /// Checks what must hold at the end of every scenario: no right was missing, nothing panicked, no secret leaked,
    /// and no outside text brought a control character into a log, an Event or a condition.
    pub async fn check_invariants(&self) -> Result<()> {
        let refused = self.requests()?.into_iter().find(|request| request.forbidden);
        ensure!(refused.is_none() || lock(&self.0.recorded).forbidden_expected, "the chart lacks a right: {refused:?}");
        let published = self.published().await?;
        ensure!(!published.iter().any(|(_, text)| text.contains("panicked at")), "a controller panicked");
        let notes = self.requests()?.into_iter().filter_map(|request| serde_json::from_str(&request.published).ok());
        let logs = published.iter().filter(|(place, _)| *place == LOG).flat_map(|(_, log)| log.split('\n'));
        let raw = notes.flat_map(messages).chain(logs.map(str::to_owned)).find(|text| text.contains(char::is_control));
        ensure!(raw.is_none(), "a control character was published: {raw:?}");
        let neighbours = lock(&self.0.recorded).neighbours.clone();
        neighbours.iter().chain([self]).try_for_each(|env| lock(&env.0.recorded).secrets.ensure_absent(&published))
    }

    /// All that the controllers ever wrote or logged, killed ones included, and the metrics of those that still run.
    pub async fn published(&self) -> Result<Vec<(&'static str, String)>> {
        let written = self.requests()?.into_iter().map(|request| request.published);
        let mut published = vec![("an Event or status", written.collect())];
        for controller in self.controllers() {
            published.push((LOG, controller.process().log()));
            if controller.process().exit_status().is_none() {
                published.push(("a metric", controller.get("/metrics").await?));
            }
        }
        Ok(published)
    }

    /// The kubeconfig of a new service account with every right. Unlike the administrator, it is audited.
    pub async fn cluster_admin_kubeconfig(&self, account: &str) -> Result<PathBuf> {
        let subject = format!("--serviceaccount={}:{account}", self.namespace());
        self.kubectl(&["create", "serviceaccount", account], "").await?;
        self.kubectl(&["create", "clusterrolebinding", account, "--clusterrole=cluster-admin", &subject], "").await?;
        let token = self.kubectl(&["create", "token", account, "--duration=24h"], "").await?;
        let kubeconfig = self.cluster().credentials.kubeconfig(self.cluster().address, token.trim(), self.namespace());
        self.write(&format!("{account}.kubeconfig"), kubeconfig.to_string())
    }

    /// For a failure's message: the logged steps, and the last lines of the controllers' logs.
    pub fn diagnostics(&self) -> String {
        let mut lines = if self.0.verbose { Vec::new() } else { lock(&self.0.recorded).steps.clone() };
        lines.extend(self.controllers().iter().map(|controller| controller.process().tail()));
        lines.join("\n")
    }

    /// Ends the controllers and drops the run's state, even if a clone of the environment still exists.
    pub fn tear_down(&self) {
        let recorded = std::mem::take(&mut *lock(&self.0.recorded));
        recorded.controllers.iter().for_each(|controller| controller.process().kill());
    }
}

/// The note of an Event, or the messages of a status.
fn messages(written: Value) -> Vec<String> {
    let conditions = written["conditions"].as_array().into_iter().flatten();
    let texts = conditions.map(|condition| &condition["message"]).chain([&written["note"]]);
    texts.filter_map(Value::as_str).map(str::to_owned).collect()
}
