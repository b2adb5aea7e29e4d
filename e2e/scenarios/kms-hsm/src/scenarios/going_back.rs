//! The way back after a rotation, as docs/kms-hsm/migrating.md has it. The peer is started with what `check-revert`
//! printed, and each obstacle is removed with the commands that it printed.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use handover_lab::{TestEnv, output, until, workspace::Profile};
use kms_hsm::{encoding::Encoding, key::Key};
use serde_json::{Value, json};

use super::swap::all_forty_are_read;
use crate::{
    fixture::{Fixture, PROVIDER},
    handover::Handover,
    manual,
    peer::{self, Peer, Socket},
    plugin::key_flags,
    traffic,
};

const SERVED: [&str; 2] = ["secrets", "configmaps"];
const HYPERSHIFTS: [&str; 5] = [
    SERVED[0],
    SERVED[1],
    "routes.route.openshift.io",
    "oauthaccesstokens.oauth.openshift.io",
    "oauthauthorizetokens.oauth.openshift.io",
];

pub(super) async fn the_way_back_to_hypershift_leads_through_its_name_for_the_new_key(env: &TestEnv) -> Result<()> {
    Trip::begin(env, Peer::Double(None)).await?.back_to_hypershift().await
}

pub(super) async fn the_real_peer_reads_all_after_a_rotation_under_hypershifts_names(env: &TestEnv) -> Result<()> {
    Trip::with_real_peer(env).await?.back_to_hypershift().await
}

pub(super) async fn the_real_peer_reads_all_after_a_rotation_under_kms_v2(env: &TestEnv) -> Result<()> {
    Trip::with_real_peer(env).await?.back_to_the_plugin("v2").await
}

pub(super) async fn the_real_peer_reads_all_after_a_rotation_from_kms_v1(env: &TestEnv) -> Result<()> {
    Trip::with_real_peer(env).await?.back_to_the_plugin("v1").await
}

/// One cluster's way from the peer to us and back.
struct Trip<'a> {
    env: &'a TestEnv,
    fixture: Arc<Fixture>,
    peer: Peer,
    encoding: Encoding,
}

impl<'a> Trip<'a> {
    async fn with_real_peer(env: &'a TestEnv) -> Result<Self> {
        Self::begin(env, Peer::Real(Socket::new(&Fixture::of(env)?).await?)).await
    }

    async fn begin(env: &'a TestEnv, mut peer: Peer) -> Result<Self> {
        let fixture = Fixture::of(env)?;
        let encoding = peer.serve(&fixture, &peer::arguments(&fixture, &fixture.first_key)).await?;
        Ok(Self { env, fixture, peer, encoding })
    }

    async fn back_to_the_plugin(mut self, version: &str) -> Result<()> {
        let mut targets = ["--to=azure", "--to=openshift --release=4.19"];
        if self.encoding == Encoding::Openshift {
            targets.reverse();
        }
        let [to, other] = targets;
        let handover = self.adopt(to, version, "former", &SERVED).await?;
        self.refused(other, &["OtherEncoding"]).await?;
        self.rotate(&handover, to).await?;
        let result = self.open(to).await?;
        self.go_back(&handover, &result).await
    }

    async fn back_to_hypershift(mut self) -> Result<()> {
        // Its releases that have Azure's encoding know only KMS v1.
        let (release, version) = if self.encoding == Encoding::Azure { ("4.18", "v1") } else { ("4.22", "v2") };
        let to = &format!("--to=hypershift --release={release}");
        let handover = self.adopt(to, version, &self.fixture.first_key.azure().provider_name(), &HYPERSHIFTS).await?;
        let new = self.rotate(&handover, to).await?;

        self.env.say("It is Ready, and not one value is under the name that HyperShift would look for.");
        let prefix = format!("k8s:enc:kms:{version}:{}:", new.azure().provider_name());
        ensure!(self.fixture.raw("secrets").await?.values().all(|value| !value.starts_with(&prefix)));
        let obstacle = self.refused(to, &["ProviderName"]).await?;
        if version == "v1" {
            self.move_by_hand(&obstacle, to).await?;
        } else {
            for command in commands(&obstacle) {
                // No stage before the controller's rewrite opens the way.
                ensure!(command.starts_with("kubectl wait") || self.check(to).await?["open"] == false, "{command}");
                self.run(command).await?;
            }
        }
        let result = self.open(to).await?;
        ensure!(self.fixture.raw("secrets").await?.values().all(|value| value.starts_with(&prefix)));
        let spec = &result["hostedCluster"]["spec"]["secretEncryption"]["kms"]["azure"];
        ensure!(*spec == json!({"activeKey": crate::handover::reference(&new), "backupKey": null}), "{spec}");
        self.go_back(&handover, &result).await
    }

    /// The peer writes 20 Secrets under the provider `name`. Ours takes over, and writes 20 more.
    async fn adopt(&mut self, to: &str, version: &str, name: &str, resources: &[&str]) -> Result<Handover> {
        let (fixture, env) = (self.fixture.clone(), self.env);
        let (node, key) = (&fixture.nodes[0], &fixture.first_key);
        node.configure(resources, &[node.provider(version, name), json!({"identity": {}})])?;
        fixture.restart_apiserver(node).await?;
        traffic::seed(env, 0..20).await?;

        env.say("Before anything is swapped, the check tells the key and its spelling from others.");
        let before = |key: &str| format!("{key} --keyring={} {to}", node.keyring.display());
        self.open(&before(&key.to_string())).await?;
        let misspelled = self.check(&before(&key.to_string().replace("/etcd/", "/Etcd/"))).await?;
        ensure!(reasons(&misspelled).contains(&"KeySpelling"), "{misspelled}");
        if version == "v2" {
            let other = self.check(&before(&fixture.vault.new_version().await?.to_string())).await?;
            ensure!(reasons(&other).contains(&"OtherKey"), "{other}");
        }

        let (ours, encoding) =
            (peer::arguments(&fixture, key).join(" "), format!("--ciphertext-encoding={}", self.encoding));
        self.open(&format!("{to} -- {ours} {encoding}")).await?;
        if self.encoding == Encoding::Openshift {
            self.refused(&format!("{to} -- {ours}"), &["OtherEncoding"]).await?;
        }

        self.peer.leave().await?;
        fixture.restart_plugin_with(node, [key_flags(key), vec![encoding]].concat()).await?;
        let config = format!("kms-hsm config {key} --from {} --only encryption-config.yaml", node.encryption.display());
        if version == "v1" {
            self.run(&format!("{config} --provider-name {PROVIDER} --socket-of {name} --stage read --out-dir read"))
                .await?;
            self.run(&format!("{config} --provider-name {PROVIDER} --stage write --out-dir write")).await?;
        }
        let handover = Handover::install(env, &SERVED).await?;
        let creation = manual::steps(env, "kms-hsm/migrating.md#replace-hypershifts-sidecars", key)?;
        creation.with("PROVIDER", if version == "v1" { PROVIDER } else { name }).run().await?;
        handover.ready_says("Verified", key.azure().version()).await?;
        traffic::seed(env, 20..40).await?;
        Ok(handover)
    }

    /// Rotates, and stops the rotation at its last Secret to see the way closed meanwhile.
    async fn rotate(&self, handover: &Handover, to: &str) -> Result<Key> {
        let new = self.fixture.vault.new_version().await?;
        let webhooks = traffic::guard(self.env, "seed-000001").await?;
        handover.want(&new).await?;
        handover.ready_says("ObjectsRefused", "seed-000001").await?;
        let result = self.check(to).await?;
        ensure!(reasons(&result).starts_with(&["NotSettled", "OtherKey"]), "{result}");
        webhooks.delete("guard").await?;
        handover.ready_says("Verified", new.azure().version()).await?;
        Ok(new)
    }

    /// The controller rewrites nothing to KMS v1.
    async fn move_by_hand(&self, obstacle: &Value, to: &str) -> Result<()> {
        let node = &self.fixture.nodes[0];
        let entry = obstacle["step"].as_str().and_then(|step| step.split('`').nth(1)).context("it names no entry")?;
        let providers = [serde_saphyr::from_str(entry)?, node.provider("v2", PROVIDER), json!({"identity": {}})];
        node.configure(&HYPERSHIFTS, &providers)?;
        self.fixture.restart_apiserver(node).await?;
        ensure!(reasons(&self.check(to).await?).contains(&"ProviderName"), "the way is open before the rewrite");
        for resource in SERVED {
            self.run(&commands(obstacle).next().context("it names no command")?.replace("RESOURCE", resource)).await?;
        }
        Ok(())
    }

    /// Only the paths differ from what was printed. The first key is disabled, so that nothing can lean on it.
    async fn go_back(&mut self, handover: &Handover, result: &Value) -> Result<()> {
        let (fixture, node) = (&self.fixture, &self.fixture.nodes[0]);
        let here = |text: &Value| {
            let text = text.as_str().unwrap_or_default();
            let text = text.replace("/opt/azurekmsactive.socket", &node.socket.to_string_lossy());
            text.replace("/etc/kubernetes/azure.json", &fixture.vault.config.to_string_lossy())
        };
        handover.stop();
        fixture.vault.update(&fixture.first_key, json!({"enabled": false})).await?;
        fs_err::write(&node.encryption, here(&result["encryptionConfig"]))?;
        let arguments: Vec<String> = result["arguments"].as_array().into_iter().flatten().map(here).collect();
        self.peer.serve(fixture, &arguments).await?;
        all_forty_are_read(self.env).await
    }

    /// Runs a printed command. A file that `config` writes is rolled out.
    async fn run(&self, command: &str) -> Result<()> {
        let (node, mut piped) = (&self.fixture.nodes[0], String::new());
        for part in command.split(" | ") {
            match &part.split(' ').map(|word| word.trim_matches('\'')).collect::<Vec<_>>()[..] {
                ["kubectl", words @ ..] => piped = self.env.kubectl(words, &piped).await?,
                ["kms-hsm", words @ ..] => {
                    let (mut command, here) =
                        (self.fixture.vault.command(Profile::Debug).await?, self.fixture.vault.sandbox.dir());
                    command.current_dir(here).args(words);
                    output(command, "").await?;
                    let folder =
                        words.iter().skip_while(|word| **word != "--out-dir").nth(1).context("no --out-dir")?;
                    fs_err::copy(here.join(folder).join("encryption-config.yaml"), &node.encryption)?;
                    self.fixture.restart_apiserver(node).await?;
                }
                _ => bail!("cannot run {part}"),
            }
        }
        Ok(())
    }

    async fn check(&self, flags: &str) -> Result<Value> {
        self.check_in(&format!("--endpoints={}", self.fixture.etcd_url()), flags).await
    }

    async fn check_in(&self, source: &str, flags: &str) -> Result<Value> {
        let mut command = self.fixture.vault.command(Profile::Debug).await?;
        command.args(["check-revert", "-o", "json", source]);
        command.arg("--encryption-config").arg(&self.fixture.nodes[0].encryption).args(flags.split(' '));
        command.arg("--config-file-path").arg(&self.fixture.vault.config);
        let output = tokio::process::Command::from(command).output().await?;
        let result: Value =
            serde_json::from_slice(&output.stdout).context(String::from_utf8_lossy(&output.stderr).into_owned())?;
        let is_open = output.status.success();
        ensure!(result["open"] == is_open && result["arguments"].is_array() == is_open, "{output:?}");
        Ok(result)
    }

    /// Returns the first obstacle.
    async fn refused(&self, flags: &str, expected: &[&str]) -> Result<Value> {
        let result = self.check(flags).await?;
        ensure!(reasons(&result) == expected, "{result}");
        Ok(result["obstacles"][0].clone())
    }

    /// Waits until the way is open, as an agent takes a moment to report a new file. A backup must say the same.
    async fn open(&self, flags: &str) -> Result<Value> {
        let opened = async || {
            let result = self.check(flags).await?;
            ensure!(result["open"] == true, "{result}");
            self.fixture.back_up().await?;
            let snapshot = format!("--snapshot={}", self.fixture.vault.sandbox.dir().join("snapshot.db").display());
            let copy = self.check_in(&snapshot, flags).await?;
            ensure!(["arguments", "values"].iter().all(|field| copy[field] == result[field]), "{copy}");
            Ok(result)
        };
        until("the way back to open", opened).await
    }
}

fn reasons(result: &Value) -> Vec<&str> {
    result["obstacles"].as_array().into_iter().flatten().filter_map(|obstacle| obstacle["reason"].as_str()).collect()
}

fn commands(obstacle: &Value) -> impl Iterator<Item = &str> {
    obstacle["commands"].as_array().into_iter().flatten().filter_map(Value::as_str)
}
