//! The Trustee of a scenario: the double, or the real `kbs` that `KBS_BIN` names.

use std::{
    collections::BTreeMap,
    env,
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use fs_err as fs;
use handover_common::lock;
use handover_lab::{Sandbox, Stage, free_port};
use pcr_store::trustee::{ATTESTATION_POLICY, wanted::NAMES};
use serde_json::{Value, json};
use trustee_double::{Double, Kind, Storage, admin::Admin, policy};

/// A Trustee that keeps its address and its storage across restarts.
pub struct Verifier {
    /// Where it listens while it runs.
    pub address: SocketAddr,
    /// The key that it obeys from its next start, and that the scenario calls it with.
    pub admin: Mutex<Admin>,
    kind: Kind,
    storage: Storage,
    real: Option<PathBuf>,
    sandbox: Arc<Sandbox>,
    http: reqwest::Client,
    running: Mutex<Option<Box<dyn Send>>>,
}

impl Verifier {
    /// One that does not run yet.
    pub fn new(stage: &Stage, kind: Kind) -> Result<Self> {
        Ok(Self {
            // An address of its own, so that nothing takes its port while it is down.
            address: ([127, 250, fastrand::u8(..), fastrand::u8(1..255)], free_port()?).into(),
            admin: Mutex::new(Admin::generate()?),
            kind,
            storage: Storage::new(kind),
            real: env::var_os("KBS_BIN").filter(|name| !name.is_empty()).map(PathBuf::from),
            sandbox: stage.cluster().sandbox.clone(),
            http: reqwest::Client::builder().no_proxy().tls_certs_only([]).pool_max_idle_per_host(0).build()?,
            running: Mutex::default(),
        })
    }

    /// Whether it is the real one.
    pub fn is_real(&self) -> bool {
        self.real.is_some()
    }

    /// Stops it if it runs, and starts it.
    pub async fn restart(&self) -> Result<()> {
        let config = format!(
            r#"session_storage_type = "Memory"
http_server = {{ sockets = ["0.0.0.0:8080"], insecure_http = true }}
admin = {{ type = "Simple", personas = [{{ id = "admin", public_key_path = "/etc/kbs/keys/public.pub" }}] }}
[attestation_service]
type = "coco_as_builtin"
rvps_config.type = "BuiltIn"
attestation_token_broker.duration_min = 5
[storage_backend]
storage_type = "{:?}"
backends.local_fs.dir_path = "/var/lib/kbs"
backends.local_json.file_dir_path = "/var/lib/kbs"
"#,
            self.kind
        );
        let keys = BTreeMap::from([("public.pub".to_owned(), lock(&self.admin).public.clone())]);
        self.start_with(&config, &keys).await
    }

    /// Starts it as in a pod, with a configuration and the files of `/etc/kbs/keys`. The double reads only the key.
    pub async fn start_with(&self, config: &str, keys: &BTreeMap<String, String>) -> Result<()> {
        self.stop();
        let Some(program) = &self.real else {
            let key = keys.get("public.pub").context("there is no public.pub")?;
            // The server that was just stopped may still hold the address.
            let double = retry(|| Double::start(self.address, key, &self.storage)).await?;
            *lock(&self.running) = Some(Box::new(double));
            return Ok(());
        };
        let (name, directory) = (format!("kbs-{}", self.address.port()), self.directory());
        for (file, content) in keys {
            self.sandbox.write(&format!("{name}/{file}"), content)?;
        }
        fs::create_dir_all(directory.join("storage"))?;
        let config = (config.replace("0.0.0.0:8080", &self.address.to_string()))
            .replace("/etc/kbs/keys", &directory.display().to_string())
            .replace("/var/lib/kbs", &directory.join("storage").display().to_string());
        let config = self.sandbox.write(&format!("{name}/config.toml"), config)?;
        let process = self.sandbox.start(&name, self.sandbox.command(program).arg("--config-file").arg(config))?;
        retry(|| self.read("tpm_svn")).await.with_context(|| process.tail())?;
        *lock(&self.running) = Some(Box::new(process));
        Ok(())
    }

    fn directory(&self) -> PathBuf {
        self.sandbox.dir().join(format!("kbs-{}", self.address.port()))
    }

    /// Stops it.
    pub fn stop(&self) {
        lock(&self.running).take();
    }

    /// A reference value, or null.
    pub async fn read(&self, name: &str) -> Result<Value> {
        let token = lock(&self.admin).token()?;
        let url = format!("http://{}/kbs/v0/reference-value/{name}", self.address);
        let response = self.http.get(url).bearer_auth(token).send().await?;
        let (status, body) = (response.status(), response.text().await?);
        if body.contains("No reference value found") {
            return Ok(Value::Null);
        }
        ensure!(status.is_success(), "{status}: {body}");
        Ok(serde_json::from_str(&body)?)
    }

    /// A reference value that is a list of strings.
    pub async fn list(&self, name: &str) -> Result<Vec<String>> {
        serde_json::from_value(self.read(name).await?).with_context(|| format!("Trustee has no list {name}"))
    }

    /// Writes a reference value, as another administrator would.
    pub async fn write(&self, name: &str, value: Value) -> Result<()> {
        let payload = STANDARD.encode(json!({name: value}).to_string());
        self.post("reference-value", json!({"version": "0.1.0", "type": "sample", "payload": payload}).to_string())
            .await
    }

    /// Makes an admin call.
    pub async fn post(&self, path: &str, body: String) -> Result<()> {
        let token = lock(&self.admin).token()?;
        let request = self.http.post(format!("http://{}/kbs/v0/{path}", self.address)).bearer_auth(token).body(body);
        Ok(request.send().await?.error_for_status().map(drop)?)
    }

    /// Whether its storage holds a resource with this path and content.
    pub fn holds_resource(&self, path: &str, content: &str) -> Result<bool> {
        if !self.is_real() {
            return Ok(self.storage.resource(path).is_some_and(|stored| stored == content.as_bytes()));
        }
        let mut files = fs::read_dir(self.directory().join("storage/repository"))?.flatten();
        Ok(files.any(|file| fs::read(file.path()).is_ok_and(|stored| stored == content.as_bytes())))
    }

    /// Whether the double has been given any policy. The real one does not tell.
    pub fn has_policy(&self) -> Option<bool> {
        (!self.is_real()).then(|| self.storage.policies().iter().any(Option::is_some))
    }

    /// Whether a quote with these claims passes. The real one takes only real quotes, so there our policy is run on
    /// the values that it holds.
    pub async fn accepts(&self, claims: &Value) -> Result<bool> {
        if !self.is_real() {
            return Ok(self.storage.attest(claims)? == 3);
        }
        let mut values = BTreeMap::new();
        for name in NAMES {
            values.insert(name.to_owned(), self.read(name).await?);
        }
        Ok(policy::executables(ATTESTATION_POLICY, &values, claims)? == 3)
    }
}

/// Like the lab's `until`, whose future the stand-in kubelet cannot send between threads.
async fn retry<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(_) if began.elapsed() < Duration::from_secs(120) => {}
            result => return result,
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
