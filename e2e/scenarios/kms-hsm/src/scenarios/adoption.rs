//! Clusters that were there before us.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use handover_lab::{TestEnv, until};
use kms_hsm::api::{KeyState, Phase};
use serde_json::{Value, json};

use crate::{
    fixture::{Fixture, PROVIDER},
    handover::{Handover, state_of},
    legacy, manual,
    plugin::key_flags,
    traffic::{self, Traffic},
};

const RESOURCES: [&str; 3] = ["secrets", "configmaps", "widgets.example.com"];

pub(super) async fn a_plaintext_cluster_is_encrypted_in_two_stages(env: &TestEnv) -> Result<()> {
    traffic::seed(env, 0..30).await?;
    env.cluster().install_crd(&widget_crd()).await?;
    let widgets = env.objects("example.com/v1/widgets");
    let widget =
        widgets.create(&json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "w"}})).await?;
    env.objects("v1/serviceaccounts").create(&json!({"metadata": {"name": "unlisted"}})).await?;
    let fixture = Fixture::of(env)?;
    let resources = RESOURCES.join(",");
    for node in &fixture.nodes {
        fixture.set_up(node, &["--stage=read", "--resources", &resources]).await?;
    }

    env.say("Stage one: each apiserver learns to read. Only node-a has restarted so far.");
    fixture.restart_apiserver(&fixture.nodes[0]).await?;
    let handover = Handover::install(env, &[&RESOURCES[..], &["serviceaccounts"]].concat()).await?;
    handover.resources.create(&handover.manifest().await?).await?;
    let status = handover.ready_says("ProviderNotConfigured", "node-b").await?;
    ensure!(status.phase == Phase::ReadOnlyDeploy, "the phase is {:?}", status.phase);
    fixture.restart_apiserver(&fixture.nodes[1]).await?;
    handover.ready_says("ResourceNotEncrypted", "writes secrets as identity").await?;
    ensure!(fixture.raw("secrets").await?.values().all(|value| !value.starts_with("k8s:enc:")), "stage one encrypted");
    handover.edit(json!({"resources": ["secrets", "serviceaccounts", "widgets.example.com"]})).await?;
    handover.ready_says("ResourceNotEncrypted", "lacks serviceaccounts").await?;
    handover.edit(json!({"resources": RESOURCES})).await?;
    handover.ready_says("ResourceNotEncrypted", "every apiserver has the provider").await?;
    handover.edit(json!({"resources": ["secrets"]})).await?;

    env.say("Stage two: each apiserver starts to write. Until both do, nothing is rewritten.");
    fixture.set_up(&fixture.nodes[0], &["--stage=write", "--resources", &resources]).await?;
    fixture.restart_apiserver(&fixture.nodes[0]).await?;
    let traffic = Traffic::start(env)?;
    let status = handover.ready_says("ResourceNotEncrypted", "node-b writes secrets as identity").await?;
    ensure!(status.progress.is_none(), "a pass began while node-b wrote plaintext");
    traffic.stop().await?;
    fixture.set_up(&fixture.nodes[1], &["--stage=write", "--resources", &resources]).await?;
    fixture.restart_apiserver(&fixture.nodes[1]).await?;

    let traffic = Traffic::start(env)?;
    env.objects("v1/configmaps").create(&json!({"metadata": {"name": "settings"}})).await?;
    handover.ready_says("UndeclaredResource", "configmaps").await?;
    handover.edit(json!({"resources": RESOURCES})).await?;
    handover.verified(&fixture.first_key).await?;
    for folder in ["configmaps", "example.com/widgets"] {
        fixture.all_under(folder, &fixture.first_key).await?;
    }
    let after = widgets.get("w").await?;
    ensure!(after["metadata"]["generation"] == widget["metadata"]["generation"], "the widget changed: {after}");
    ensure!(after["metadata"]["annotations"].is_null(), "the canary left a trace: {after}");
    traffic.stop().await?;
    traffic::verify(env).await.map(drop)
}

/// The steps of docs/kms-hsm/migrating.md, on a file with two entries and a wildcard, as Windows saves it.
pub(super) async fn a_local_key_is_kept_through_both_stages(env: &TestEnv) -> Result<()> {
    const MOVED: [&str; 2] = ["secrets", "configmaps"];
    let fixture = Fixture::of(env)?;
    let (node, url, keys) =
        (&fixture.nodes[0], fixture.first_key.to_string(), [1, 2, 3].map(|byte| BASE64.encode([byte; 32])));
    keys.iter().for_each(|key| env.register_secret(key));
    let [cbc, gcm, boxed] = &keys;
    let present = format!(
        "\u{feff}apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - resources: [secrets]
    providers:
      - aescbc:
          keys:
            - name: key1
              secret: {cbc}
      - identity: {{}}
  - resources: [configmaps]
    providers: [{{aesgcm: {{keys: [{{name: key2, secret: {gcm}}}]}}}}, {{identity: {{}}}}]
  - resources: ['*.']
    providers: [{{secretbox: {{keys: [{{name: key3, secret: {boxed}}}]}}}}, {{identity: {{}}}}]
"
    );
    fs_err::write(&node.encryption, present.replace('\n', "\r\n"))?;
    fixture.restart_apiserver(node).await?;
    traffic::seed(env, 0..10).await?;
    let others = ["v1/configmaps", "v1/serviceaccounts"].map(|resource| env.objects(resource));
    for objects in &others {
        objects.create(&json!({"metadata": {"name": "before"}})).await?;
    }
    let is_under = async |path: &str, prefix: &str| {
        let values = fixture.raw(&format!("{path}/{}", env.namespace())).await?;
        ensure!(!values.is_empty() && values.values().all(|value| value.starts_with(prefix)), "{path} is not {prefix}");
        Ok(())
    };
    let from = node.encryption.to_string_lossy();
    let config = async |flags: &[&str]| fixture.vault.cli(&[&["config", &url], flags].concat()).await;
    for (flags, cause) in [(&[][..], "needs --stage"), (&["--from", &from, "--stage", "write"], "--stage read first")] {
        let refusal = config(flags).await.err().with_context(|| format!("{flags:?} printed a file"))?.to_string();
        ensure!(refusal.contains(cause) && !refusal.contains(cbc), "{refusal}");
    }
    let roll_out = async |name: &str, place: &str, folder: &str| {
        manual::steps(env, place, &fixture.first_key)?.run().await?;
        let folder = env.folder().join(folder);
        let file = folder.join("encryption-config.yaml");
        ensure!(fs_err::metadata(&file)?.mode() & 0o077 == 0, "others can read the local keys");
        fixture.put(node, &fs_err::read_to_string(file)?).await?;
        let again = config(&["--from", &from, "--stage", name, "--only", "encryption-config.yaml"]).await?;
        ensure!(again == fs_err::read_to_string(&node.encryption)?, "a second run changed the file");
        fixture.restart_apiserver(node).await?;
        traffic::verify(env).await?;
        for objects in &others {
            objects.get("before").await?;
            objects.create(&json!({"metadata": {"name": name}})).await?;
        }
        is_under("serviceaccounts", "k8s:enc:secretbox:v1:key3:").await?;
        anyhow::Ok(folder)
    };

    env.say("Stage one: the apiserver learns to read with the key, and writes with its local keys as before.");
    let files = roll_out("read", "kms-hsm/migrating.md#move-from-a-local-key", "files").await?;
    let resource = fs_err::read_to_string(files.join("etcd-encryption.yaml"))?;
    let handover = Handover::install(env, &MOVED).await?;
    env.kubectl(&["apply", "-f-"], &resource).await?;
    handover.ready_says("ResourceNotEncrypted", "every apiserver has the provider").await?;
    is_under("secrets", "k8s:enc:aescbc:v1:key1:").await?;
    is_under("configmaps", "k8s:enc:aesgcm:v1:key2:").await?;

    env.say("Stage two: it writes with the key, and the controller moves the data.");
    roll_out("write", "kms-hsm/guide.md#turn-encryption-on/1", "write").await?;
    handover.edit(json!({"rewritesPerSecond": 99})).await?;
    handover.verified(&fixture.first_key).await?;
    fixture.all_under("configmaps", &fixture.first_key).await?;
    traffic::verify(env).await.map(drop)
}

/// What `audit --snapshot` says of a new backup, and how often a search of its bytes finds a Secret's or a widget's.
struct Backup {
    audit: Value,
    secrets: usize,
    widgets: usize,
}

impl Backup {
    const WIDGET: &str = "w1dg3t";

    async fn take(fixture: &Fixture) -> Result<Self> {
        fixture.back_up().await?;
        let bytes = fs_err::read(fixture.vault.sandbox.dir().join("snapshot.db"))?;
        let text = String::from_utf8_lossy(&bytes);
        let output = Self::check(fixture, &["-o", "json", "--resources=widgets.example.com"]).await?;
        let table = Self::check(fixture, &["--all"]).await?;
        ensure!(![&output, &table].iter().any(|text| text.contains("s3cr3t") || text.contains(Self::WIDGET)));
        let (secrets, widgets) = (text.matches("s3cr3t-").count(), text.matches(Self::WIDGET).count());
        Ok(Self { audit: serde_json::from_str(&output)?, secrets, widgets })
    }

    async fn check(fixture: &Fixture, flags: &[&str]) -> Result<String> {
        let file = fixture.vault.sandbox.dir().join("snapshot.db");
        fixture.vault.cli(&[&["audit", "--snapshot", &file.to_string_lossy()], flags].concat()).await
    }

    /// The plaintext values of `resource` that are live, in history and in freed pages.
    fn plaintext(&self, resource: &str) -> [u64; 3] {
        ["live", "history", "freed"].map(|place| {
            let rows = self.audit["values"].as_array().into_iter().flatten();
            let mut rows = rows.filter(|row| row["resource"] == resource && row["provider"] == "identity");
            rows.find(|row| row["place"] == place).and_then(|row| row["count"].as_u64()).unwrap_or_default()
        })
    }

    /// Each key or provider that it needs, and whether live values do.
    fn needs(&self) -> Value {
        let name = |need: &Value| need["key"].as_str().or(need["provider"].as_str()).unwrap_or_default().to_owned();
        self.audit["needs"].as_array().into_iter().flatten().map(|need| (name(need), need["live"] != 0)).collect()
    }

    async fn compact(&self, fixture: &Fixture) -> Result<()> {
        fixture.etcdctl(&["compact", "--physical", &self.audit["revision"].to_string()]).await
    }
}

pub(super) async fn a_backup_holds_plaintext_until_compaction_and_defrag(env: &TestEnv) -> Result<()> {
    const ENCRYPTED: [&str; 2] = ["secrets", "widgets.example.com"];
    const LOCAL: &str = "aescbc:v1:local";
    let fixture = Fixture::of(env)?;
    let (node, first) = (&fixture.nodes[0], &fixture.first_key);
    traffic::seed(env, 0..60).await?;
    let large = BASE64.encode(format!("{}s3cr3t-large", "far from its first page ".repeat(20_000)));
    env.objects("v1/secrets").create(&json!({"metadata": {"name": "large"}, "data": {"value": large}})).await?;
    env.cluster().install_crd(&widget_crd()).await?;
    let metadata = json!({"name": "w", "annotations": {"note": Backup::WIDGET}});
    let widget = json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": metadata});
    env.objects("example.com/v1/widgets").create(&widget).await?;
    let backup = Backup::take(&fixture).await?;
    ensure!(backup.plaintext("secrets")[..2] == [61, 0] && backup.needs() == json!({}), "{}", backup.audit);
    ensure!(backup.plaintext(ENCRYPTED[1])[..2] == [1, 0], "{}", backup.audit);

    env.say("Some Secrets are written under a local key. Then everything is encrypted with ours.");
    let local = json!({"aescbc": {"keys": [{"name": "local", "secret": BASE64.encode([7; 32])}]}});
    let (ours, identity) = (node.provider("v2", PROVIDER), json!({"identity": {}}));
    fixture.set_up(node, &[]).await?;
    node.configure(&ENCRYPTED, &[local.clone(), ours.clone(), identity.clone()])?;
    fixture.restart_apiserver(node).await?;
    traffic::seed(env, 60..70).await?;
    let backup = Backup::take(&fixture).await?;
    ensure!(backup.needs() == json!({LOCAL: true}), "{}", backup.audit);
    node.configure(&ENCRYPTED, &[ours, local, identity])?;
    fixture.restart_apiserver(node).await?;
    let handover = Handover::install(env, &ENCRYPTED).await?;
    let mut resource = handover.manifest().await?;
    resource["spec"]["resources"] = json!(ENCRYPTED);
    handover.resources.create(&resource).await?;
    handover.verified(first).await?;
    let backup = Backup::take(&fixture).await?;
    env.say(format!("It is Ready, and a search of a backup finds {} Secrets' values.", backup.secrets));
    ensure!(backup.secrets >= 61 && backup.plaintext("secrets")[..2] == [0, 61], "{}", backup.audit);
    ensure!(backup.widgets >= 1 && backup.plaintext(ENCRYPTED[1])[..2] == [0, 1], "{}", backup.audit);
    ensure!(backup.needs() == json!({LOCAL: false, first.to_string(): true}), "{}", backup.audit);

    backup.compact(&fixture).await?;
    let backup = Backup::take(&fixture).await?;
    let [live, history, freed] = backup.plaintext("secrets");
    env.say(format!("After compaction the search finds {}, and `audit` {freed} in freed pages.", backup.secrets));
    ensure!(backup.secrets > 0 && live + history == 0 && freed > 0, "{}", backup.audit);
    ensure!(backup.needs() == json!({first.to_string(): true}), "{}", backup.audit);
    let refusal = Backup::check(&fixture, &["--deny-plaintext"]).await.err().context("the check passed")?;
    ensure!(refusal.to_string().contains("defragment each member"), "{refusal}");

    env.say("After defragmentation nothing is left, although the cluster goes on writing.");
    let traffic = Traffic::start(env)?;
    fixture.etcdctl(&["defrag", "--command-timeout=2m"]).await?;
    traffic::seed(env, 70..90).await?;
    let backup = Backup::take(&fixture).await?;
    traffic.stop().await?;
    ensure!(backup.secrets + backup.widgets == 0 && backup.audit["plaintext"] == "none", "{}", backup.audit);
    let table = Backup::check(&fixture, &["--deny-plaintext"]).await?;
    ensure!(!table.contains(LOCAL), "{table}");

    env.say("After a rotation, that backup needs the old key, and a new one needs it only for its history.");
    let second = fixture.vault.new_version().await?;
    let steps = |place| anyhow::Ok(manual::steps(env, place, &second)?.with("OLD_KEY_URL", first));
    steps("kms-hsm/guide.md#rotate-the-key")?.with("VERSION", second.azure().version()).run().await?;
    fixture.all_under("secrets", &second).await?;
    let states = steps("kms-hsm/guide.md#disable-the-old-key")?.run().await?;
    ensure!(states.lines().any(|row| row.contains(&second.to_string()) && row.contains("Active")), "{states}");
    let snapshot = fixture.vault.sandbox.dir().join("snapshot.db");
    steps("kms-hsm/guide.md#back-up-and-restore-etcd")?.replace("backup.db", snapshot.display()).run().await?;
    let both = manual::steps_with_vault(env, "kms-hsm/migrating.md#keep-a-second-key", &second)?;
    both.with("OLD_KEY_URL", first).run().await?;
    let table = Backup::check(&fixture, &[]).await?;
    ensure!(
        table.contains(&format!("Needs: kms:v2:{PROVIDER} {first} (")) && !table.contains(second.azure().version())
    );
    let backup = Backup::take(&fixture).await?;
    ensure!(backup.needs() == json!({first.to_string(): false, second.to_string(): true}), "{}", backup.audit);
    traffic::verify(env).await.map(drop)
}

pub(super) async fn an_apiserver_starts_on_a_socket_that_was_made_again(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env)?;
    let node = &fixture.nodes[0];
    fixture.set_up(node, &[]).await?;
    fixture.restart_apiserver(node).await?;
    traffic::seed(env, 0..10).await?;
    fs_err::remove_file(&node.socket)?;
    // The new apiserver has no connection and no cached key.
    fixture.restart_apiserver(node).await?;
    traffic::seed(env, 10..20).await?;
    fixture.all_under("secrets", &fixture.first_key).await?;
    traffic::verify(env).await.map(drop)
}

fn widget_crd() -> Value {
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "widgets.example.com"},
        "spec": {
            "group": "example.com", "scope": "Namespaced", "names": {"kind": "Widget", "plural": "widgets"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}],
        },
    })
}

pub(super) async fn a_cluster_is_taken_over_from_the_existing_plugins(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::of(env)?;
    let (node, old) = (&fixture.nodes[0], &fixture.first_key);
    let (ours, hypershifts) = (node.provider("v2", PROVIDER), node.provider("v2", &old.azure().provider_name()));
    let (v1, identity) = (node.provider("v1", "azurekmsv1"), json!({"identity": {}}));

    env.say("A double of Azure's plugin writes under HyperShift's provider name.");
    let azure = legacy::start(&fixture.vault, old, &node.socket)?;
    node.configure(&["secrets"], &[hypershifts.clone(), identity.clone()])?;
    fixture.restart_apiserver(node).await?;
    traffic::seed(env, 0..10).await?;
    manual::steps_with_vault(env, "kms-hsm/migrating.md#replace-azures-or-openshifts-plugin/1", old)?.run().await?;
    manual::steps(env, "kms-hsm/migrating.md#replace-azures-or-openshifts-plugin/2", old)?.run().await?;
    let handover = Handover::install(env, &["secrets"]).await?;
    let mut resource = handover.manifest().await?;
    resource["spec"]["providerName"] = old.azure().provider_name().into();
    handover.resources.create(&resource).await?;
    handover.ready_says("PluginTooOld", "node-a").await?;

    env.say("Ours takes its socket and its flags under the running apiserver.");
    let traffic = Traffic::start(env)?;
    azure.stop().await?;
    fixture.restart_plugin_with(node, key_flags(old)).await?;
    handover.ready_says("Verified", old.azure().version()).await?;
    let (plugin, apiserver) = (node.plugin()?, node.apiserver()?);
    until("the apiserver to poll our plugin", async || {
        apiserver.get("/readyz").await?;
        ensure!(plugin.metrics().await?.contains(r#"code="Ok",operation="status""#), "it has not yet");
        Ok(())
    })
    .await?;
    traffic.stop().await?;

    env.say("Data from the days of KMS v1 and of OpenShift's encoding joins that of Azure's plugin.");
    handover.stop();
    fixture
        .restart_plugin_with(node, [key_flags(old), vec!["--ciphertext-encoding=openshift".into()]].concat())
        .await?;
    node.configure(&["secrets"], &[v1, hypershifts, identity])?;
    fixture.restart_apiserver(node).await?;
    traffic::seed(env, 10..20).await?;
    ensure!(fixture.raw("secrets").await?.values().any(|value| value.starts_with("k8s:enc:kms:v1:")), "nothing is v1");

    env.say("All of it moves to one provider. The old plugin can still read the result.");
    fixture.restart_plugin_with(node, [key_flags(old), vec!["--ciphertext-encoding=azure".into()]].concat()).await?;
    let stages = manual::steps(env, "kms-hsm/migrating.md#move-from-kms-v1", old)?;
    stages.with("NEW_NAME", PROVIDER).with("OLD_NAME", "azurekmsv1").run().await?;
    manual::roll_out(env, "write").await?;
    handover.edit(json!({"providerName": PROVIDER})).await?;
    handover.resume().await?;
    handover.verified(old).await?;
    handover.stop();
    node.plugin()?.process.kill();
    let azure = legacy::start(&fixture.vault, old, &node.socket)?;
    node.configure(&["secrets"], &[ours])?;
    fixture.restart_apiserver(node).await?;
    traffic::verify(env).await?;
    azure.stop().await?;

    env.say("After a rotation, the key in the plugin's flags is kept until the plugin can no longer fall back to it.");
    fixture.restart_plugin_with(node, key_flags(old)).await?;
    handover.resume().await?;
    let new = fixture.vault.new_version().await?;
    handover.want(&new).await?;
    let status = handover.verified(&new).await?;
    ensure!(state_of(&status, old) == Some(KeyState::Unused), "a fallback key is retirable");
    ensure!(status.keys[0].held_by.as_ref().is_some_and(|why| why.contains("node-a")), "{:?}", status.keys);
    fixture.restart_plugin(node).await?;
    handover.until("the retirement", |status| state_of(status, old) == Some(KeyState::Retired)).await?;
    traffic::verify(env).await.map(drop)
}
