//! The node's apiserver encrypts through the plugin's static pod, and the key is rotated. The vault is the double.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use fs_err as fs;
use handover_lab::{
    Objects,
    node::{self, Node},
    programs,
};
use kms_hsm::key::Key;
use kms_hsm_scenarios::vault::TestVault as Vault;
use serde_json::{Value, json};

use super::{Job, Scope, secret};
use crate::{
    chart::Installed,
    fixture::{Fixture, expect, is_ready, items, name, text},
    release::Release,
};

const NAME: &str = "kms-hsm";
/// The vault that deploy/kms-hsm/static-pod.yaml names.
const VAULT: &str = "example.vault.azure.net";
const ENCRYPTION: &str = "/etc/kubernetes/encryption/encryption-config.yaml";
const SECRETS: usize = 30;

pub async fn job(fixture: &Fixture) -> Result<Box<dyn Job + '_>> {
    let Some(node) = fixture.node() else { return Ok(Box::new(ControllerOnly(fixture))) };
    let vault = Vault::double(VAULT).await?;
    let key = new_version(&vault).await?;
    Ok(Box::new(Encryption { fixture, node, scope: Scope::default(), vault, key, is_encrypted: false }))
}

/// A version that expires, though not before 2100, so that there is an expiry to report.
async fn new_version(vault: &Vault) -> Result<Key> {
    let key = vault.new_version().await?;
    vault.update(&key, json!({"exp": 4_102_444_800_u64})).await?;
    Ok(key)
}

struct Encryption<'a> {
    fixture: &'a Fixture,
    node: &'a Node,
    scope: Scope,
    vault: Vault,
    key: Key,
    is_encrypted: bool,
}

impl Encryption<'_> {
    fn resources(&self) -> Objects {
        self.fixture.all("kms.handover.dev/v1alpha1/etcdencryptions")
    }

    async fn config(&self, file: &str) -> Result<String> {
        let args = ["config", &self.key.to_string(), "--api-servers=1", "--stage=write", "--only", file];
        self.fixture.run(&self.scope.binary, &args, "").await
    }

    /// Puts a release's static pod in place, and waits until it is ready. Only the variables that point it at the
    /// double are added.
    async fn run_plugin(&self, release: &Release) -> Result<()> {
        let manifest = match &release.deploy {
            Some(deploy) => fs::read_to_string(deploy.join("kms-hsm/static-pod.yaml"))?,
            None => self.config("static-pod.yaml").await?,
        };
        let (mut pod, azure): (Value, _) = (serde_saphyr::from_str(&manifest)?, self.vault.azure()?);
        let image = release.component(NAME).image();
        pod["spec"]["containers"][0]["image"] = image.as_str().into();
        pod["spec"]["containers"][0]["env"] = json!([
            {"name": "HTTPS_PROXY", "value": azure.proxy_url()},
            {"name": "SSL_CERT_FILE", "value": "/etc/kms-hsm/ca.pem"},
            {"name": "IDENTITY_ENDPOINT", "value": azure.identity_url()},
        ]);
        put("/etc/kms-hsm/ca.pem", azure.authority())?;
        put(&format!("{}/kms-hsm.yaml", node::MANIFESTS), &pod.to_string())?;
        let runs = |pod: &Value| is_ready(pod) && pod["status"]["containerStatuses"][0]["image"] == image;
        let pods = self.fixture.objects("kube-system", "v1/pods");
        expect(&pods, &format!("kms-hsm-{}", node::NAME), "ready", runs).await.map(drop)
    }

    async fn restart_apiserver(&self) -> Result<()> {
        self.node.restart_apiserver(&[format!("--encryption-provider-config={ENCRYPTION}")]).await
    }

    /// Each Secret as etcd has it: how often it was written, and its bytes.
    async fn stored(&self) -> Result<BTreeMap<String, (u64, String)>> {
        let args = ["--endpoints", &self.node.etcd.url(), "get", "--prefix", "/registry/secrets/", "--write-out=json"];
        let answer: Value =
            serde_json::from_str(&self.fixture.run(programs::path("etcdctl").await?, &args, "").await?)?;
        let decode = |field: &Value| anyhow::Ok(String::from_utf8_lossy(&BASE64.decode(text(field))?).into_owned());
        let entry =
            |it: &Value| Ok((decode(&it["key"])?, (it["version"].as_u64().unwrap_or(0), decode(&it["value"])?)));
        items(&answer["kvs"]).iter().map(entry).collect()
    }

    /// [`Self::stored`], for this job's Secrets alone.
    async fn ours(&self) -> Result<Vec<(u64, String)>> {
        let folder = format!("/registry/secrets/{}/", self.scope.namespace);
        let all = self.stored().await?.into_iter();
        let ours = Vec::from_iter(all.filter(|(path, _)| path.starts_with(&folder)).map(|(_, stored)| stored));
        ensure!(ours.len() == SECRETS, "etcd has {} of our Secrets", ours.len());
        Ok(ours)
    }

    /// Waits for `Completed`, and checks against etcd that every Secret is under the key. Returns the status.
    async fn completed(&self) -> Result<Value> {
        let is_completed = |resource: &Value| is_ready(resource) && resource["status"]["phase"] == "Completed";
        let mut resource = expect(&self.resources(), "cluster", "completed", is_completed).await?;
        for (path, (_, value)) in self.stored().await? {
            let is_under_key = value.starts_with("k8s:enc:kms:v2:") && value.contains(&self.key.id());
            ensure!(is_under_key, "{path} is not under {}", self.key);
        }
        self.are_readable().await?;
        Ok(resource["status"].take())
    }

    /// Checks that every Secret of the cluster can be read, and that ours have their content.
    async fn are_readable(&self) -> Result<()> {
        let all = self.fixture.all("v1/secrets").list().await?;
        let is_intact = |secret: &&Value| {
            secret["metadata"]["namespace"] == self.scope.namespace
                && secret["data"]["name"] == BASE64.encode(name(secret))
        };
        ensure!(all.iter().filter(is_intact).count() == SECRETS, "a Secret is lost or changed");
        Ok(())
    }

    async fn edit(&self, spec: Value) -> Result<()> {
        self.resources().patch("cluster", &json!({"spec": spec})).await.map(drop)
    }

    /// Kills the leader when some of our Secrets are rewritten and some are not.
    async fn interrupt(&self, disrupted: &Installed<'_>) -> Result<()> {
        let rewritten =
            async || anyhow::Ok(self.ours().await?.iter().filter(|(_, value)| value.contains(&self.key.id())).count());
        let is_migrating = |resource: &Value| resource["status"]["phase"] == "Migrating";
        expect(&self.resources(), "cluster", "migrating", is_migrating).await?;
        handover_lab::until("a rewrite", async || (rewritten().await? > 0).then_some(()).context("none yet")).await?;
        let former = disrupted.kill_leader().await?;
        let count = rewritten().await?;
        ensure!(count < SECRETS, "the rewrite was over before the leader was killed");
        self.fixture.say(format!("kms-hsm: killed the leader with {count} of {SECRETS} Secrets rewritten."));
        self.edit(json!({"rewritesPerSecond": 100})).await?;
        disrupted.wait_for_failover(&former).await
    }
}

/// Writes a file of the node.
fn put(path: &str, content: &str) -> Result<()> {
    fs::create_dir_all(path.rsplit_once('/').unwrap_or_default().0)?;
    Ok(fs::write(path, content)?)
}

#[async_trait(?Send)]
impl Job for Encryption<'_> {
    fn name(&self) -> &'static str {
        NAME
    }

    fn namespace(&self) -> &'static str {
        "kube-system"
    }

    fn values(&self) -> Value {
        json!({"writeDrain": "5s"})
    }

    async fn prepare(&mut self, namespace: &str, release: &Release) -> Result<()> {
        self.scope = Scope::new(namespace, release, NAME);
        for name in (0..SECRETS).map(|number| format!("secret-{number}")) {
            self.fixture.objects(namespace, "v1/secrets").create(&secret(&name, json!({"name": name}))).await?;
        }
        if !std::mem::replace(&mut self.is_encrypted, true) {
            put("/etc/kms-hsm/azure.json", &fs::read_to_string(&self.vault.config)?)?;
            put("/var/lib/kms-hsm/keyring.json", &self.config("keyring.json").await?)?;
            self.run_plugin(release).await?;
            put(ENCRYPTION, &self.config("encryption-config.yaml").await?)?;
            self.restart_apiserver().await?;
            self.fixture.say("kms-hsm: the plugin runs as a static pod, and the apiserver encrypts through it.");
        }
        Ok(())
    }

    async fn begin(&mut self) -> Result<()> {
        self.resources().apply(&serde_saphyr::from_str(&self.config("etcd-encryption.yaml").await?)?).await?;
        self.completed().await.map(drop)
    }

    async fn hand_over(&mut self, disrupted: Option<&Installed<'_>>) -> Result<()> {
        let before = self.ours().await?;
        self.key = new_version(&self.vault).await?;
        let rate = if disrupted.is_some() { 1 } else { 100 };
        self.edit(
            json!({"rewritesPerSecond": rate, "azure": {"activeKey": {"keyVersion": self.key.azure().version()}}}),
        )
        .await?;
        if let Some(disrupted) = disrupted {
            self.interrupt(disrupted).await?;
        }
        let status = self.completed().await?;
        let rotations = items(&status["history"]).iter().filter(|it| it["to"] == self.key.to_string()).count();
        ensure!(rotations == 1, "the history is {}", status["history"]);
        for ((was, _), (is, _)) in before.iter().zip(self.ours().await?) {
            ensure!(is == was + 1, "a Secret was written {} times", is - was);
        }
        // The chart's mount must lead the agent to the very file that the apiserver has loaded.
        let is_proven = |resource: &Value| {
            let is_held = |key: &Value| text(&key["heldBy"]).contains("EncryptionConfiguration");
            is_ready(resource) && !items(&resource["status"]["keys"]).iter().any(is_held)
        };
        expect(&self.resources(), "cluster", "sure of the configuration", is_proven).await?;
        self.fixture.say("kms-hsm: the rotation is Completed, and etcd has each Secret once more, under the new key.");
        Ok(())
    }

    async fn state(&self) -> Result<Value> {
        let status = self.completed().await?;
        let stored =
            Vec::from_iter(self.ours().await?.iter().map(|(_, value)| handover_common::hash::sha256_hex(value)));
        Ok(json!({"keyring": status["keyring"], "history": status["history"], "stored": stored}))
    }

    async fn upgrade_the_rest(&mut self, to: &Release) -> Result<()> {
        self.run_plugin(to).await?;
        self.restart_apiserver().await?;
        self.are_readable().await?;
        self.fixture.say("kms-hsm: with the new plugin and a restarted apiserver, every Secret is readable.");
        Ok(())
    }

    async fn check_after_uninstall(&self) -> Result<()> {
        self.fixture.objects(&self.scope.namespace, "v1/secrets").create(&secret("later", json!({"a": "b"}))).await?;
        self.fixture.objects(&self.scope.namespace, "v1/secrets").delete("later").await?;
        self.are_readable().await
    }
}

/// On an existing cluster we cannot touch the apiserver, so the chart's controller has nothing to do.
struct ControllerOnly<'a>(&'a Fixture);

#[async_trait(?Send)]
impl Job for ControllerOnly<'_> {
    fn name(&self) -> &'static str {
        NAME
    }

    fn values(&self) -> Value {
        json!({"agent": {"enabled": false}})
    }

    async fn prepare(&mut self, _: &str, _: &Release) -> Result<()> {
        Ok(())
    }

    async fn begin(&mut self) -> Result<()> {
        self.0.skip("kms-hsm's plugin and agent");
        Ok(())
    }

    async fn hand_over(&mut self, _: Option<&Installed<'_>>) -> Result<()> {
        self.0.skip("kms-hsm's rotation");
        Ok(())
    }

    async fn state(&self) -> Result<Value> {
        Ok(Value::Null)
    }

    async fn check_after_uninstall(&self) -> Result<()> {
        Ok(())
    }
}
