//! The vault that a test uses: the double, or a real one that the environment names.
//!
//! Keys are made and changed over REST in both cases, so the same test runs on either.

use std::{
    env,
    ffi::OsString,
    path::PathBuf,
    process::Command,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use handover_lab::{
    Sandbox,
    leaks::Secrets,
    programs,
    workspace::{self, Profile},
};
use handover_runtime::lock;
use kms_hsm::key::Key;
use reqwest::{Certificate, Client, Method, Proxy};
use serde_json::{Value, json};
use vault_double::{Azure, CLOUDS, Cloud, Vault};

/// The host name of a real vault to test against.
const REAL_VAULT: &str = "KMS_HSM_TEST_VAULT";
/// An `azure.json` with a client secret that may create, update and use keys there.
const REAL_CONFIG: &str = "KMS_HSM_TEST_AZURE_JSON";

/// A vault, and all that a plugin needs to reach it.
pub struct TestVault {
    /// Where files and processes go.
    pub sandbox: Arc<Sandbox>,
    /// The vault's host name.
    pub host: String,
    /// The plugin's `azure.json`.
    pub config: PathBuf,
    double: Option<Azure>,
    env: Vec<(&'static str, OsString)>,
    /// The variables that give a program a wrong clock.
    clock: Mutex<Vec<(String, String)>>,
    http: Client,
    token: String,
    key_name: String,
}

impl TestVault {
    /// The real vault if one is named, and else the double at `host`.
    pub async fn any(host: &str) -> Result<Self> {
        let Ok(host) = env::var(REAL_VAULT) else { return Self::double(host).await };
        let config = env::var_os(REAL_CONFIG).with_context(|| format!("{REAL_VAULT} needs {REAL_CONFIG}"))?;
        let passed_on = ["HTTPS_PROXY", "NO_PROXY"].into_iter().filter_map(|name| Some((name, env::var_os(name)?)));
        handover_runtime::process::install_tls_provider();
        let host = host.trim_start_matches("https://").trim_end_matches('/');
        Self::open(Sandbox::new()?, host, config.into(), None, passed_on.collect(), Client::new()).await
    }

    /// The double, for tests that make the vault misbehave or look inside it.
    pub async fn double(host: &str) -> Result<Self> {
        let (azure, sandbox) = (Azure::start().await?, Sandbox::new()?);
        azure.vault(host, |_| ());
        let config = sandbox.write("azure.json", azure.azure_json(cloud_of(host)?).to_string())?;
        let env = vec![
            ("HTTPS_PROXY", azure.proxy_url().into()),
            ("SSL_CERT_FILE", sandbox.write("azure-ca.pem", azure.authority())?.into()),
            // Always set, so that no test can reach a real metadata service, whatever its azure.json says.
            ("IDENTITY_ENDPOINT", azure.identity_url().into()),
            ("IDENTITY_HEADER", azure.directory(|directory| directory.identity_header.clone()).into()),
        ];
        let trusted = [Certificate::from_pem(azure.authority().as_bytes())?];
        let http = Client::builder().proxy(Proxy::all(azure.proxy_url())?).tls_certs_only(trusted).build()?;
        Self::open(sandbox, host, config, Some(azure), env, http).await
    }

    async fn open(
        sandbox: Sandbox,
        host: &str,
        config: PathBuf,
        double: Option<Azure>,
        env: Vec<(&'static str, OsString)>,
        http: Client,
    ) -> Result<Self> {
        let settings: Value = serde_json::from_str(&fs_err::read_to_string(&config)?)?;
        let field = |name: &str| settings[name].as_str().with_context(|| format!("azure.json lacks {name}"));
        let scope = format!("https://{}/.default", host.split_once('.').unwrap_or_default().1);
        let form = [
            ("grant_type", "client_credentials"),
            ("client_id", field("aadClientId")?),
            ("client_secret", field("aadClientSecret")?),
            ("scope", &scope),
        ];
        let url = format!("https://{}/{}/oauth2/v2.0/token", cloud_of(host)?.authority, field("tenantId")?);
        let answer: Value = http.post(url).form(&form).send().await?.error_for_status()?.json().await?;
        let token = answer["access_token"].as_str().context("no token was issued")?.to_owned();
        // In a real vault each test needs a key of its own.
        let unique = format!("handover-test-{}", jiff::Timestamp::now().as_nanosecond());
        let key_name = if double.is_some() { "etcd".to_owned() } else { unique };
        let clock = Mutex::default();
        Ok(Self {
            sandbox: Arc::new(sandbox),
            host: host.to_owned(),
            config,
            double,
            env,
            clock,
            http,
            token,
            key_name,
        })
    }

    /// The double.
    pub fn azure(&self) -> Result<&Azure> {
        self.double.as_ref().context("this test needs the double")
    }

    /// Looks at or changes the double's vault.
    pub fn inspect<T>(&self, with: impl FnOnce(&mut Vault) -> T) -> Result<T> {
        Ok(self.azure()?.vault(&self.host, with))
    }

    /// Makes a new RSA version of the test's key.
    pub async fn new_version(&self) -> Result<Key> {
        self.create(&json!({"kty": "RSA-HSM"})).await
    }

    /// Makes a new version of the test's key with these parameters.
    pub async fn create(&self, parameters: &Value) -> Result<Key> {
        let url = format!("https://{}/keys/{}/create", self.host, self.key_name);
        let made = self.call(Method::POST, &url, parameters).await?;
        Ok(made["key"]["kid"].as_str().context("the key has no URL")?.parse()?)
    }

    /// Changes a version's attributes, such as `enabled` or `exp`.
    pub async fn update(&self, key: &Key, attributes: Value) -> Result<()> {
        self.call(Method::PATCH, &key.to_string(), &json!({"attributes": attributes})).await.map(drop)
    }

    /// Has the vault encrypt or decrypt, with no plugin in between.
    pub async fn operate(&self, key: &Key, operation: &str, algorithm: &str, value: &[u8]) -> Result<Vec<u8>> {
        let body = json!({"alg": algorithm, "value": BASE64.encode(value)});
        let answer = self.call(Method::POST, &format!("{key}/{operation}"), &body).await?;
        Ok(BASE64.decode(answer["value"].as_str().context("the answer has no value")?)?)
    }

    async fn call(&self, method: Method, url: &str, body: &Value) -> Result<Value> {
        let request = self.http.request(method, format!("{url}?api-version=2025-07-01"));
        let response = request.bearer_auth(&self.token).json(body).send().await?;
        let (status, text) = (response.status(), response.text().await?);
        ensure!(status.is_success(), "{url} answered {status}: {text}");
        Ok(serde_json::from_str(&text)?)
    }

    /// Fails if a file named `plugin-*` holds a secret that the double knows of.
    pub fn search(&self) -> Result<()> {
        let mut secrets = Secrets::default();
        self.double.iter().flat_map(Azure::secrets).for_each(|secret| secrets.add(&secret));
        let mut texts = Vec::new();
        for file in fs_err::read_dir(self.sandbox.dir())? {
            let file = file?;
            if file.file_name().as_encoded_bytes().starts_with(b"plugin-") {
                texts.push(("a plugin's output", String::from_utf8_lossy(&fs_err::read(file.path())?).into_owned()));
            }
        }
        secrets.ensure_absent(&texts)
    }

    /// Sets the clock of each plugin that is started from now on ahead by `seconds`.
    pub async fn set_clock(&self, seconds: i64) -> Result<()> {
        *lock(&self.clock) = programs::wrong_clock(seconds).await?.into();
        Ok(())
    }

    /// The variables with which a program reaches this vault.
    pub(crate) fn variables(&self) -> &[(&'static str, OsString)] {
        &self.env
    }

    /// `kms-hsm`, set up to reach this vault.
    pub async fn command(&self, profile: Profile) -> Result<Command> {
        let mut command = self.sandbox.command(workspace::binary("kms-hsm", profile).await?);
        command.envs(self.env.iter().cloned()).envs(lock(&self.clock).clone());
        Ok(command)
    }

    /// Runs a command of `kms-hsm` to its end.
    pub async fn cli(&self, args: &[&str]) -> Result<String> {
        self.cli_of(Profile::Debug, args).await
    }

    /// The same, with this build.
    pub async fn cli_of(&self, profile: Profile, args: &[&str]) -> Result<String> {
        let mut command = self.command(profile).await?;
        command.args(args);
        handover_lab::output(command, "").await
    }
}

/// No test or scenario ends without a search of all that its plugins have logged and exported, killed ones included.
impl Drop for TestVault {
    fn drop(&mut self) {
        let searched = self.search();
        assert!(searched.is_ok() || std::thread::panicking(), "{searched:?}");
    }
}

fn cloud_of(host: &str) -> Result<Cloud> {
    CLOUDS.into_iter().find(|cloud| host.ends_with(cloud.domain)).with_context(|| format!("{host} is in no cloud"))
}
