//! A chain for every field. A cluster has one resource, so its fields are edited in two groups.

use anyhow::{Result, ensure};
use handover_lab::{
    Objects, TestEnv,
    chain::{self, Chain, Driver, Field, conditions_of},
};
use serde_json::{Value, json};

use crate::{
    fixture::PROVIDER,
    handover::{Handover, reference},
    traffic,
};

/// Only the agents write reports, and only the controller its canary.
const OURS: [&str; 2] = ["KeyringReport", "kms.handover.dev/canary"];

pub(super) async fn every_field_ends_as_on_a_fresh_start(env: &TestEnv) -> Result<()> {
    traffic::seed(env, 0..5).await?;
    let handover = &Handover::install(env, &["secrets"]).await?;
    let (vault, mut base) = (&handover.fixture.vault, handover.manifest().await?);
    let version = async || anyhow::Ok(reference(&vault.new_version().await?));
    let [backup, other_backup, second, third] =
        [version().await?, version().await?, version().await?, version().await?];
    let mistyped = |field: &str| {
        let mut key = third.clone();
        key[field] = "mistyped".into();
        key
    };
    let keys = [
        Field::spec("azure.activeKey", second, third.clone())
            .required()
            .broken(mistyped("keyVaultName"), "same vault")
            .broken(mistyped("keyVersion"), "KeyNotFound"),
        Field::spec("azure.backupKey", backup, other_backup).broken(mistyped("keyName"), "keys/mistyped"),
        Field::spec("azure.ciphertextEncoding", "openshift", "azure").broken("base64", "Unsupported value"),
    ];
    let keys = Chain::new(&base, keys).one_way();
    handover.resources.apply(&base).await?;
    base["spec"]["azure"]["activeKey"] = third;
    let settings = Chain::new(&base, settings());
    chain::ensure_complete("kms-hsm", &[keys.clone(), settings.clone()], &[], &OURS)?;
    for chain in [keys, settings] {
        chain::run_singleton(handover, &chain, "cluster").await?;
    }

    env.say("A report that cannot be read may be of a node with an old key.");
    let reports = env.cluster().objects("kms.handover.dev/v1alpha1/keyringreports");
    let (version, spec) = ("kms.handover.dev/v1alpha1", json!({"reportedAt": "yesterday"}));
    let unreadable =
        json!({"apiVersion": version, "kind": "KeyringReport", "metadata": {"name": "unreadable"}, "spec": spec});
    reports.create(&unreadable).await?;
    handover.ready_says("EvidenceUnavailable", "KeyringReport unreadable").await?;
    reports.delete("unreadable").await?;
    handover.ready_says("Verified", "").await?;
    traffic::verify(env).await.map(drop)
}

fn settings() -> [Field; 11] {
    [
        Field::spec("providerName", PROVIDER, PROVIDER).required().broken("other", "ProviderNotConfigured"),
        Field::spec("apiServers", 1, 1).required().broken(0, "apiServers").broken(3, "MembersDisagree"),
        Field::spec("resources", json!(["secrets", "secrets"]), json!(["secrets"]))
            .broken(json!(["leases.coordination.k8s.io"]), "must stay readable")
            .broken(json!(["secrets", "widgets.example.com"]), "widgets.example.com"),
        Field::spec("backupRetention", "48h", "0").broken("a month", "should match"),
        Field::spec("outsideDataRewrittenAt", "2020-01-01T00:00:00Z", "2020-01-02T01:00:00+01:00")
            .broken("yesterday", "spec.outsideDataRewrittenAt"),
        Field::spec("expiryWarning", "1h", "2d").broken("9".repeat(30) + "d", "spec.expiryWarning"),
        Field::spec("rewritesPerSecond", 50, 0).broken(-1, "rewritesPerSecond").broken(1_i64 << 40, "2147483647"),
        Field::spec("suspend", false, false).broken(true, "Suspended"),
        Field::spec("azure.cloud", "AzurePublicCloud", "AzurePublicCloud").broken("Atlantis", "InvalidSpec"),
        Field::spec("azure.keyVaultType", "KeyVault", "KeyVault").broken("ManagedHSM", "immutable"),
        Field::switch("azure.followVersions"),
    ]
}

impl Driver for Handover {
    fn collection(&self, _: &str, _: &str) -> Objects {
        self.resources.clone()
    }

    async fn create(&self, _: &str, object: &Value) -> Result<()> {
        self.resources.apply(object).await.map(drop)
    }

    async fn observe(&self, _: &str, name: &str) -> Result<Value> {
        let resource = self.resources.get(name).await?;
        let (status, conditions) = (&resource["status"], conditions_of(&resource)?);
        ensure!(conditions[0].starts_with("Ready=True"), "{conditions:?}");
        self.fixture.all_under("secrets", &serde_json::from_value(status["keyring"]["write"].clone())?).await?;
        let keys = status["keys"].as_array().into_iter().flatten();
        let keys = Value::from_iter(keys.map(|key| (key["url"].to_string(), json!([key["state"], key["heldBy"]]))));
        Ok(json!([conditions, status["phase"], keys, status["undeclaredResources"]]))
    }
}
