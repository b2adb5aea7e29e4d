//! The Trustee of a scenario: the double, or the real `kbs` that `KBS_BIN` names.

use std::{
    collections::BTreeSet,
    env,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, LazyLock, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use handover_lab::{Process, Sandbox, TestEnv, free_port};
use handover_runtime::lock;
use pcr_store::{
    boot::combine::Tuple,
    managed::keys,
    trustee::values::{ACCESS, Access, TUPLES},
};
use serde_json::{Value, json};
use trustee_double::{Config, Double, Kind, Storage, Version, admin::Admin, storage::ATTESTATION_POLICY};

/// The real program, and the release that it behaves as.
pub static REAL: LazyLock<Option<(PathBuf, Version)>> = LazyLock::new(|| {
    let program = PathBuf::from(env::var_os("KBS_BIN").filter(|name| !name.is_empty())?);
    let has_health = Command::new("grep").args(["-qF", "/healthz"]).arg(&program).status().is_ok_and(|it| it.success());
    Some((program, if has_health { Version::V0_21 } else { Version::V0_20 }))
});

/// The release that a scenario's double plays, if not the latest.
#[derive(Default)]
pub struct Release(pub Mutex<Option<Version>>);

/// A running Trustee, which stops when this is dropped.
pub enum Server {
    Real(Process),
    Double(Double),
}

/// A Trustee that keeps its address and its storage across restarts.
///
/// Its values are read from its files, since a read over HTTP that meets an attestation would hang it.
pub struct Verifier {
    /// Where it listens while it runs.
    pub address: SocketAddr,
    /// The release that it is.
    pub version: Version,
    /// The key that it obeys from its next start, and that the scenario calls it with.
    pub admin: Mutex<Admin>,
    /// Further settings of its identity provider from its next start, in TOML.
    pub token_rules: Mutex<String>,
    /// The CA of its certificate, while it speaks TLS.
    pub authority: Mutex<Option<String>>,
    /// Its files.
    pub storage: Storage,
    /// Its present process.
    pub running: Mutex<Option<Server>>,
    kind: Kind,
    sandbox: Arc<Sandbox>,
}

impl Verifier {
    /// One that does not run yet.
    pub fn new(env: &TestEnv, kind: Kind) -> Result<Self> {
        let (port, sandbox) = (free_port()?, env.cluster().sandbox.clone());
        let played = *lock(&env.state::<Release>().0);
        let storage = Storage::at(kind, sandbox.dir().join(format!("kbs-{port}/storage")));
        storage.wipe()?;
        Ok(Self {
            // An address of its own, so that nothing takes its port while it is down.
            address: ([127, 250, fastrand::u8(..), fastrand::u8(1..255)], port).into(),
            version: REAL.as_ref().map(|(_, version)| *version).or(played).unwrap_or(Version::V0_21),
            admin: Mutex::new(Admin::generate()?),
            token_rules: Mutex::default(),
            authority: Mutex::default(),
            storage,
            running: Mutex::default(),
            kind,
            sandbox,
        })
    }

    /// Stops it if it runs, and starts it as an external Trustee.
    pub async fn restart(&self) -> Result<()> {
        self.stop();
        if self.kind == Kind::Memory {
            self.storage.wipe()?;
        }
        let file = |name: &str, content: &[u8]| self.sandbox.write(&format!("{}/{name}", self.name()), content);
        let signer = keys::complete(keys::Keys::new()).ok().context("cannot make keys")?;
        let [key, chain, authority] =
            [keys::TOKEN_KEY, keys::TOKEN_CHAIN, keys::TOKEN_AUTHORITY].map(|name| file(name, &signer[name].0));
        let (key, chain, authority) = (key?, chain?, authority?);
        let public = file("public.pub", lock(&self.admin).public.as_bytes())?;
        let admin = match self.version {
            Version::V0_20 => {
                format!("type = \"Simple\"\npersonas = [{{ id = \"admin\", public_key_path = {public:?} }}]")
            }
            Version::V0_21 => format!(
                r#"authorization_mode = "AuthenticatedAuthorization"
authentication.bearer_jwt.identity_providers = [{{ {}public_key_uri = {public:?} }}]
authorization.regex_acl.acls = [{{ role = "admin", allowed_endpoints = "^/kbs/.+$" }}]"#,
                lock(&self.token_rules)
            ),
        };
        let (address, directory) = (self.address, self.storage.directory());
        let kind = if self.kind == Kind::LocalJson { "LocalJson" } else { "LocalFs" };
        let config = format!(
            r#"session_storage_type = "Memory"
http_server = {{ sockets = ["{address}"], insecure_http = true }}
attestation_token.trusted_certs_paths = [{authority:?}]
plugins = [{{ name = "resource", storage_backend_type = "kvstorage" }}]
[admin]
{admin}
[attestation_service]
type = "coco_as_builtin"
rvps_config.type = "BuiltIn"
attestation_token_broker = {{ duration_min = 5, signer = {{ key_path = {key:?}, cert_path = {chain:?} }} }}
[storage_backend]
storage_type = "{kind}"
backends.local_fs.dir_path = {directory:?}
backends.local_json.file_dir_path = {directory:?}
"#
        );
        let server = self.serve(&self.name(), &file("config.toml", config.as_bytes())?, self.address).await?;
        *lock(&self.running) = Some(server);
        Ok(())
    }

    /// Starts a Trustee of this release on a configuration file, and waits until it listens at `address`.
    pub async fn serve(&self, name: &str, config: &Path, address: SocketAddr) -> Result<Server> {
        let Some((program, _)) = &*REAL else {
            let config = Config::read(config, self.version)?;
            // The server that was just stopped may still hold the address.
            return retry(|| Double::start(config.clone())).await.map(Server::Double);
        };
        let process = self.sandbox.start(name, self.sandbox.command(program).arg("--config-file").arg(config))?;
        let listens = || async {
            Ok(process.exit_status().is_none() && tokio::net::TcpStream::connect(address).await.map(|_| true)?)
        };
        ensure!(retry(listens).await?, "kbs has ended: {}", process.tail());
        Ok(Server::Real(process))
    }

    /// The name of its folder and its log.
    pub fn name(&self) -> String {
        format!("kbs-{}", self.address.port())
    }

    /// Stops it.
    pub fn stop(&self) {
        lock(&self.running).take();
    }

    /// How many reference values it was asked for over HTTP. Only a difference within one process's life counts.
    pub fn reads(&self) -> Result<usize> {
        Ok(match lock(&self.running).as_ref().context("it does not run")? {
            Server::Double(double) => double.reads(),
            Server::Real(process) => process.log().matches("\"GET /kbs/v0/reference-value/").count(),
        })
    }

    /// A request to a path of its own, as a node would make it.
    pub fn request(&self, method: reqwest::Method, path: &str) -> Result<reqwest::RequestBuilder> {
        let authority = lock(&self.authority).as_ref().map(|pem| reqwest::Certificate::from_pem(pem.as_bytes()));
        let scheme = if authority.is_some() { "https" } else { "http" };
        let client = reqwest::Client::builder().no_proxy().tls_certs_only(authority.transpose()?).http1_only();
        Ok(client
            .timeout(Duration::from_secs(60))
            .build()?
            .request(method, format!("{scheme}://{}{path}", self.address)))
    }

    /// A request with the administrator's token.
    pub fn as_admin(&self, method: reqwest::Method, path: &str) -> Result<reqwest::RequestBuilder> {
        Ok(self.request(method, &format!("/kbs/v0/{path}"))?.bearer_auth(lock(&self.admin).token()?))
    }

    /// A reference value, or null.
    pub async fn read(&self, name: &str) -> Result<Value> {
        // Trustee truncates a file before it writes it.
        retry(|| async { self.storage.value(name) }).await.map(Option::unwrap_or_default)
    }

    /// A reference value that is a list of strings.
    pub async fn list(&self, name: &str) -> Result<Vec<String>> {
        serde_json::from_value(self.read(name).await?).with_context(|| format!("Trustee has no list {name}"))
    }

    /// The keys that pcr-store's policy trusts.
    pub async fn our_keys(&self) -> Result<Vec<String>> {
        Ok(serde_json::from_value::<Access>(self.read(ACCESS).await?)?.keys.into_keys().collect())
    }

    /// The values of PCR 4 that pcr-store's policy approves.
    pub async fn our_pcr4(&self) -> Result<Vec<String>> {
        let tuples: Vec<Tuple> = serde_json::from_value(self.read(TUPLES).await?)?;
        Ok(BTreeSet::from_iter(tuples.iter().map(|tuple| tuple.pcr04.to_string())).into_iter().collect())
    }

    /// Writes a reference value, as another administrator would.
    pub async fn write(&self, name: &str, value: Value) -> Result<()> {
        let payload = STANDARD.encode(json!({name: value}).to_string());
        self.post("reference-value", json!({"version": "0.1.0", "type": "sample", "payload": payload}).to_string())
            .await
    }

    /// Installs the policy `attestation` or `resource`, as another administrator would.
    pub async fn set_policy(&self, which: &str, rego: &str) -> Result<()> {
        let body = json!({"policy_id": "default_cpu", "policy": URL_SAFE_NO_PAD.encode(rego)});
        self.post(&format!("{which}-policy"), body.to_string()).await
    }

    /// Makes an admin call.
    pub async fn post(&self, path: &str, body: String) -> Result<()> {
        Ok(self.as_admin(reqwest::Method::POST, path)?.body(body).send().await?.error_for_status().map(drop)?)
    }

    /// Whether it has pcr-store's attestation policy.
    pub fn has_policy(&self) -> bool {
        self.storage.policy(ATTESTATION_POLICY).is_ok_and(|it| it.contains("pcr-store"))
    }

    /// Whether its stored policy and values affirm these claims, which need not be those of a real quote.
    pub async fn accepts(&self, claims: &Value) -> Result<bool> {
        Ok(retry(|| async { self.storage.verdict(claims) }).await?["ear.status"] == "affirming")
    }

    /// Whether they approve these PCRs, whatever the key.
    pub async fn approves(&self, pcrs: &Value) -> Result<bool> {
        let verdict = retry(|| async { self.storage.verdict(&json!({"tpm": pcrs})) }).await?;
        Ok(verdict["ear.trustworthiness-vector"]["configuration"] == 2)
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
