//! Runs one of our binaries as its chart would: under the chart's service account, with only the chart's rights.

use std::{
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU16, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use handover_common::duration;
use handover_runtime::lock;
use serde_json::{Value, json};

use crate::{
    Process, TestEnv, chart, free_port, programs,
    route::Upstream,
    until,
    workspace::{self, Profile},
};

/// How to start a controller. By default it is `NAME run`, confined to the test's namespace.
#[derive(Clone)]
#[must_use]
pub struct Launch {
    env: TestEnv,
    name: String,
    values: Value,
    workload: &'static str,
    command: Option<Vec<String>>,
    args: Vec<String>,
    variables: Vec<(String, String)>,
    profile: Profile,
    clock_offset: Option<i64>,
}

impl Launch {
    pub(crate) fn new(env: &TestEnv, name: &str) -> Self {
        let lease = env.lease().map(|lease| ("HANDOVER_LEASE_DURATION".to_owned(), duration::format(lease)));
        Self {
            env: env.clone(),
            name: name.to_owned(),
            // Without election, a killed controller's successor need not wait for the Lease.
            values: json!({"namespaces": [env.namespace()], "leaderElection": {"enabled": lease.is_some()}}),
            workload: "Deployment",
            command: None,
            args: Vec::new(),
            variables: Vec::from_iter(lease),
            profile: Profile::Debug,
            clock_offset: None,
        }
    }

    /// Sets a top-level chart value. The rights and the arguments both come from the rendered chart.
    pub fn value(mut self, key: &str, value: Value) -> Self {
        self.values[key] = value;
        self
    }

    /// Leaves a top-level chart value at the chart's default.
    pub fn default_value(mut self, key: &str) -> Self {
        self.values.as_object_mut().map(|values| values.remove(key));
        self
    }

    /// Works in all namespaces, as a chart with no values does. For scenarios with a cluster of their own.
    pub fn cluster_wide(self) -> Self {
        self.default_value("namespaces")
    }

    /// Takes the account of another kind of workload in the chart, and runs `command` in place of its arguments.
    pub fn role(mut self, workload: &'static str, command: &[&str]) -> Self {
        (self.workload, self.command) = (workload, Some(command.iter().map(|&arg| arg.to_owned()).collect()));
        self
    }

    /// Adds arguments after the chart's.
    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|&arg| arg.to_owned()));
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl Into<String>) -> Self {
        self.variables.push((name.to_owned(), value.into()));
        self
    }

    /// Sets its clock ahead of the apiserver's by `seconds`, or behind if they are negative.
    pub fn wrong_clock(mut self, seconds: i64) -> Self {
        self.clock_offset = Some(seconds);
        self
    }

    /// Runs the optimised build, for benchmarks.
    pub fn release(self) -> Self {
        self.profile(Profile::Release)
    }

    /// Runs this build, with the chart and the CRDs of its commit.
    pub fn profile(mut self, profile: Profile) -> Self {
        self.profile = profile;
        self
    }

    /// All the objects of its chart. Starting it installs only the CRDs and the rights among them.
    pub async fn render(&self) -> Result<Vec<Value>> {
        chart::render_dir(&self.env, &self.chart().await?, &self.values).await
    }

    async fn chart(&self) -> Result<PathBuf> {
        Ok(chart::dir_in(self.profile.root().await?, &self.name))
    }

    /// Starts it and waits until it is ready.
    pub async fn start(self) -> Result<Controller> {
        let controller = self.spawn().await?;
        controller.ready().await?;
        Ok(controller)
    }

    /// Starts it without waiting.
    pub async fn spawn(self) -> Result<Controller> {
        let env = &self.env;
        let binary = workspace::binary(&self.name, self.profile).await?;
        let objects = chart::install(env, &self.chart().await?, &self.values).await?;
        let pod = chart::pod_spec(&objects, self.workload)?;
        let account = pod["serviceAccountName"].as_str().context("the chart's pods have no service account")?;
        let mut args = match self.command {
            Some(command) => command,
            None => serde_json::from_value(pod["containers"][0]["args"].clone()).context("the chart gives no args")?,
        };
        args.extend(self.args);
        let mut variables: Vec<(String, String)> = (pod["containers"][0]["env"].as_array().into_iter().flatten())
            .filter_map(|entry| Some((entry["name"].as_str()?.to_owned(), entry["value"].as_str()?.to_owned())))
            .collect();
        if env.has_faults() {
            // A debug build spends more time on loading the system's authorities than on the rest of such a run.
            let only = env.write("authorities/lab.pem", env.cluster().credentials.authority.certificate())?;
            let paths = [("SSL_CERT_FILE", only.as_path()), ("SSL_CERT_DIR", only.parent().unwrap_or(&only))];
            variables.extend(paths.map(|(name, path)| (name.to_owned(), path.display().to_string())));
        }
        if let Some(seconds) = self.clock_offset {
            variables.extend(programs::wrong_clock(seconds).await?);
        }
        variables.extend(self.variables);

        let port = free_port()?;
        let request = json!({"spec": {"expirationSeconds": 7 * 86_400}});
        let issued = env.objects("v1/serviceaccounts").post(&format!("{account}/token"), &request).await?;
        let token = issued["status"]["token"].as_str().context("no token was issued")?;
        let server = env.route(Upstream::ApiServer(env.cluster().address)).await?;
        let kubeconfig = env.cluster().credentials.kubeconfig(server, token, env.namespace());
        let name = format!("{}-{port}", self.name);
        let kubeconfig = env.write(&format!("{name}.kubeconfig"), kubeconfig.to_string())?;
        let spec = ProcessSpec { name, binary, args, variables, kubeconfig, port: port.into() };
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(Duration::from_secs(30)).build()?;
        let process = Mutex::new(spec.start(env)?);
        let controller = Controller(Arc::new(Parts { spec, process, http }));
        env.add_controller(&controller);
        Ok(controller)
    }
}

struct ProcessSpec {
    name: String,
    binary: PathBuf,
    args: Vec<String>,
    variables: Vec<(String, String)>,
    kubeconfig: PathBuf,
    port: AtomicU16,
}

impl ProcessSpec {
    fn start(&self, env: &TestEnv) -> Result<Arc<Process>> {
        let sandbox = &env.cluster().sandbox;
        let mut command = sandbox.command(&self.binary);
        command.args(&self.args).env("KUBECONFIG", &self.kubeconfig);
        command.env("HANDOVER_ADMIN_ADDR", self.admin_address()).envs(self.variables.iter().cloned());
        Ok(Arc::new(sandbox.start(&self.name, &mut command)?))
    }

    fn admin_address(&self) -> String {
        format!("127.0.0.1:{}", self.port.load(Ordering::Relaxed))
    }
}

/// A controller's process. It runs until its scenario ends.
#[derive(Clone)]
pub struct Controller(Arc<Parts>);

struct Parts {
    spec: ProcessSpec,
    process: Mutex<Arc<Process>>,
    http: reqwest::Client,
}

impl Controller {
    /// The current process: to kill, signal, measure or read its log.
    pub fn process(&self) -> Arc<Process> {
        lock(&self.0.process).clone()
    }

    /// Kills it, if it still runs, starts it again and waits until it is ready.
    pub async fn restart(&self, env: &TestEnv) -> Result<()> {
        self.crash(env)?;
        self.ready().await
    }

    /// Kills it, if it still runs, and starts it again without waiting.
    pub fn crash(&self, env: &TestEnv) -> Result<()> {
        self.process().kill();
        *lock(&self.0.process) = self.0.spec.start(env)?;
        Ok(())
    }

    /// Starts another replica, which this handle stands for from now on, and returns the one that it stood for.
    pub fn replace(&self, env: &TestEnv) -> Result<Arc<Process>> {
        self.0.spec.port.store(free_port()?, Ordering::Relaxed);
        let successor = self.0.spec.start(env)?;
        Ok(std::mem::replace(&mut lock(&self.0.process), successor))
    }

    /// The address of its admin port.
    pub fn admin_url(&self) -> String {
        format!("http://{}", self.0.spec.admin_address())
    }

    /// Reads a path of its admin port. Any status but 200 is an error that quotes the body.
    pub async fn get(&self, path: &str) -> Result<String> {
        let response = self.0.http.get(self.admin_url() + path).send().await?;
        let (status, body) = (response.status(), response.text().await?);
        ensure!(status.is_success(), "{path} answered {status}: {body}");
        Ok(body)
    }

    /// Waits until `/readyz` passes, in this process or in one that takes its place.
    pub async fn ready(&self) -> Result<()> {
        loop {
            let process = self.process();
            let result = process.ready(async || self.get("/readyz").await.map(drop)).await;
            if result.is_ok() || Arc::ptr_eq(&process, &self.process()) {
                return result;
            }
        }
    }

    /// The sum of a metric over the series that have all of `labels`, or `None` if there is no such series.
    pub async fn metric(&self, name: &str, labels: &[(&str, &str)]) -> Result<Option<f64>> {
        Ok(sum(&self.get("/metrics").await?, name, labels))
    }

    /// Waits until a counter has risen by `more`, such as that of reconciles. A restart begins the wait anew.
    pub async fn counts(&self, name: &str, labels: &[(&str, &str)], more: u32) -> Result<()> {
        let mut first: Option<(u32, f64)> = None;
        until(&format!("{name} with {labels:?} to rise by {more}"), async || {
            let (pid, count) = (self.process().pid(), self.metric(name, labels).await?.unwrap_or_default());
            first.take_if(|(counted, _)| *counted != pid);
            let (_, start) = *first.get_or_insert((pid, count));
            ensure!(count >= start + f64::from(more), "it went from {start} to {count}");
            Ok(())
        })
        .await
    }
}

fn sum(exposition: &str, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
    let has = |series: &str, (label, value): &(&str, &str)| {
        ["{", ","].iter().any(|before| series.contains(&format!("{before}{label}=\"{value}\"")))
    };
    (exposition.lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' ')))
        .filter(|(series, _)| series.is_empty() || series.starts_with('{'))
        .filter(|(series, _)| labels.iter().all(|label| has(series, label)))
        .filter_map(|(_, value)| value.parse::<f64>().ok())
        .reduce(|a, b| a + b)
}
