//! A double of the trusted-execution-clusters operator, written from its source after 0.2.2.
//!
//! It acts only when it is called, so that a scenario decides what happens between two of its steps. Kubernetes's own
//! garbage collector follows its owner references.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};
use fs_err as fs;
use handover_lab::{Objects, TestEnv, need::shared_data};
use pcr_store::{
    boot::{combine::combine, prediction::Prediction},
    upstream::GROUP,
};
use serde_json::{Value, json};

use crate::{fixture::Fixture, tpm};

const MACHINE_FINALIZER: &str = "finalizer.machine.trusted-execution-clusters.io";
const SECRET_FINALIZER: &str = "trusted-execution-clusters.io/attestationkey-secret-finalizer";
/// Each PCR is tested alone, and Azure's evidence needs no key.
const ATTESTATION_POLICY: &str = r#"package policy
import rego.v1
trust_claims := {"executables": executables}
default executables := 33
executables := 3 if is_listed(input["az-snp-vtpm"].tpm)
executables := 3 if {
	is_listed(input.tpm)
	input.tpm.ak_public in query_reference_value("trusted_aks")
}
is_listed(tpm) if {
	tpm.pcr04 in query_reference_value("tpm_pcr4")
	tpm.pcr14 in query_reference_value("tpm_pcr14")
}
"#;
/// Every approved node gets every resource.
const RESOURCE_POLICY: &str = r#"package policy
import rego.v1
default allow := false
allow if input.submods.cpu0["ear.status"] == "affirming"
"#;

/// The test's objects of one of upstream's kinds.
pub fn upstream(env: &TestEnv, plural: &str) -> Objects {
    env.objects(&format!("{GROUP}/v1alpha1/{plural}"))
}

/// An object of one of upstream's kinds.
pub fn theirs(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// Installs upstream's CRDs, or without the samples, some that take any content.
pub async fn install_upstream(env: &TestEnv) -> Result<()> {
    let loose = |kind: &str| {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let version = json!({"name": "v1alpha1", "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{GROUP}")},
            "spec": {"group": GROUP, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]},
        })
    };
    let crds: Vec<Value> = match shared_data("tec").ok().filter(|folder| folder.is_dir()) {
        Some(samples) => serde_saphyr::from_multiple(&fs::read_to_string(samples.join("crds-reconstructed.yaml"))?)?,
        None => ["TrustedExecutionCluster", "Machine", "ApprovedImage", "AttestationKey"].map(loose).into(),
    };
    for crd in &crds {
        env.cluster().install_crd(crd).await?;
    }
    Ok(())
}

/// The path of a Machine's disk key.
pub fn disk_key(id: &str) -> String {
    format!("default/{id}/root")
}

/// The operator in a fixture's namespace. Its Trustee is the fixture's verifier.
pub struct Operator<'a> {
    pub images: Objects,
    pub keys: Objects,
    pub machines: Objects,
    pub secrets: Objects,
    maps: Objects,
    cluster: Value,
    fixture: &'a Fixture,
}

impl<'a> Operator<'a> {
    /// Installs its CRDs and the TrustedExecutionCluster `cluster`, and starts and fills its Trustee.
    pub async fn install(fixture: &'a Fixture) -> Result<Self> {
        let address = fixture.verifier_url().await?.replace("http://", "");
        Self::install_with(fixture, json!({"publicTrusteeAddr": address})).await
    }

    /// The same with this spec, whose fields cannot be changed later.
    pub async fn install_with(fixture: &'a Fixture, spec: Value) -> Result<Self> {
        let env = &fixture.env;
        install_upstream(env).await?;
        let cluster = theirs("TrustedExecutionCluster", "cluster", spec);
        let operator = Self {
            images: upstream(env, "approvedimages"),
            keys: upstream(env, "attestationkeys"),
            machines: upstream(env, "machines"),
            secrets: env.objects("v1/secrets"),
            maps: env.objects("v1/configmaps"),
            cluster: upstream(env, "trustedexecutionclusters").create(&cluster).await?,
            fixture,
        };
        let config = "[admin]\nauthorization_mode = \"AuthenticatedAuthorization\"\n";
        for (name, key, text) in [
            ("trustee-data", "kbs-config.toml", config),
            ("trustee-rv-data", "reference-values.json", "[]"),
            ("image-pcrs", "image-pcrs.json", "{}"),
        ] {
            operator.maps.create(&json!({"metadata": {"name": name}, "data": {key: text}})).await?;
        }
        fixture.share_admin_key().await?;
        operator.replace_trustee().await?;
        Ok(operator)
    }

    /// Trustee's pod is replaced, and has lost everything.
    pub async fn replace_trustee(&self) -> Result<()> {
        self.fixture.verifier.stop();
        self.fixture.verifier.storage.wipe()?;
        self.fixture.verifier.restart().await?;
        self.restart().await
    }

    /// Sends everything again, as at its own start and at each change of Trustee's Deployment.
    pub async fn restart(&self) -> Result<()> {
        let verifier = &self.fixture.verifier;
        verifier.set_policy("resource", RESOURCE_POLICY).await?;
        verifier.set_policy("attestation", ATTESTATION_POLICY).await?;
        self.send_values().await?;
        for machine in self.machines.list().await? {
            tpm::store(verifier, &[&disk_key(machine["spec"]["id"].as_str().unwrap_or_default())]).await?;
        }
        self.send_keys().await
    }

    /// Approves an image. `pcrs` is a list like `status.pcrs` of ours, of which it keeps PCRs 4 and 14.
    pub async fn approve(&self, name: &str, reference: &str, pcrs: &Value) -> Result<()> {
        self.images.create(&owned(theirs("ApprovedImage", name, json!({"image": reference})), &self.cluster)).await?;
        let kept = pcrs.as_array().into_iter().flatten().filter(|pcr| pcr["id"] == 4 || pcr["id"] == 14);
        let entry = json!({"first_seen": "2026-01-01T00:00:00Z", "pcrs": Vec::from_iter(kept), "reference": reference});
        self.set_entry(name, Some(entry)).await?;
        set_true(&self.images, name, "Committed", "ImageCommitted").await
    }

    /// Withdraws an image.
    pub async fn withdraw(&self, name: &str) -> Result<()> {
        self.set_entry(name, None).await?;
        self.images.delete(name).await
    }

    /// Registers a node as the Machine `machine-ID`, with its disk key. A node on Azure does no more.
    pub async fn add_machine(&self, id: &str) -> Result<Value> {
        let mut machine = owned(theirs("Machine", &format!("machine-{id}"), json!({"id": id})), &self.cluster);
        machine["metadata"]["finalizers"] = json!([MACHINE_FINALIZER]);
        let machine = self.machines.create(&machine).await?;
        tpm::store(&self.fixture.verifier, &[&disk_key(id)]).await?;
        Ok(machine)
    }

    /// Registers a node and approves its key. The key and its Secret are called `ak-ID`.
    pub async fn register(&self, id: &str, public_key: &str) -> Result<()> {
        let (name, machine) = (format!("ak-{id}"), self.add_machine(id).await?);
        let key = theirs("AttestationKey", &name, json!({"publicKey": public_key, "uuid": id}));
        let key = self.keys.create(&owned(key, &machine)).await?;
        set_true(&self.keys, &name, "Approved", "MachineCreated").await?;
        let metadata = json!({"name": name, "finalizers": [SECRET_FINALIZER]});
        self.secrets
            .create(&owned(json!({"metadata": metadata, "stringData": {"public_key": public_key}}), &key))
            .await?;
        self.send_keys().await
    }

    /// Sends its keys, and takes its finalizers off the Machines and Secrets that are being deleted.
    pub async fn finalize(&self) -> Result<()> {
        self.send_keys().await?;
        for (objects, finalizer) in [(&self.machines, MACHINE_FINALIZER), (&self.secrets, SECRET_FINALIZER)] {
            for object in objects.list().await?.iter().filter(|it| is_deleted(it)) {
                let metadata = &object["metadata"];
                let left = metadata["finalizers"].as_array().into_iter().flatten().filter(|it| *it != finalizer);
                let patch = json!({"resourceVersion": metadata["resourceVersion"], "finalizers": Vec::from_iter(left)});
                objects.patch(metadata["name"].as_str().unwrap_or_default(), &json!({"metadata": patch})).await?;
            }
        }
        Ok(())
    }

    /// It trusts every Secret that one of its keys owns, in the order of their names.
    async fn send_keys(&self) -> Result<()> {
        let mut keys = Vec::new();
        for secret in self.secrets.list().await?.iter().filter(|it| !is_deleted(it)) {
            let mut owners = secret["metadata"]["ownerReferences"].as_array().into_iter().flatten();
            if let Some(data) = secret["data"]["public_key"].as_str()
                && owners.any(|owner| owner["kind"] == "AttestationKey")
            {
                let pem = String::from_utf8(STANDARD.decode(data)?)?;
                keys.push(pem.lines().filter(|line| !line.starts_with("-----")).collect::<String>());
            }
        }
        self.fixture.verifier.write("trusted_aks", json!(keys)).await
    }

    async fn set_entry(&self, name: &str, entry: Option<Value>) -> Result<()> {
        let mut entries: BTreeMap<String, Value> =
            serde_json::from_value(self.read("image-pcrs", "image-pcrs.json").await?)?;
        entries.remove(name);
        entries.extend(entry.map(|entry| (name.to_owned(), entry)));
        let images: Vec<Prediction> =
            serde_json::from_value(entries.values().map(|it| json!({"pcrs": it["pcrs"]})).collect())?;
        // Without an image it has no list for a PCR, so Trustee keeps the last one.
        let mut lists = BTreeMap::from([("tpm_svn".to_owned(), BTreeSet::from(["1".to_owned()]))]);
        for tuple in combine(&images).into_keys() {
            for pcr in [4, 14] {
                lists.entry(format!("tpm_pcr{pcr}")).or_default().extend(tuple.get(pcr).map(|it| it.to_string()));
            }
        }
        let value = |(name, value)| json!({"version": "0.1.0", "name": name, "expiration": "2099-01-01T00:00:00Z", "value": value});
        let values: Value = lists.into_iter().map(value).collect();
        self.maps.patch("image-pcrs", &json!({"data": {"image-pcrs.json": json!(entries).to_string()}})).await?;
        self.maps.patch("trustee-rv-data", &json!({"data": {"reference-values.json": values.to_string()}})).await?;
        self.send_values().await
    }

    async fn send_values(&self) -> Result<()> {
        for list in self.read("trustee-rv-data", "reference-values.json").await?.as_array().into_iter().flatten() {
            self.fixture.verifier.write(list["name"].as_str().unwrap_or_default(), list["value"].clone()).await?;
        }
        Ok(())
    }

    async fn read(&self, map: &str, key: &str) -> Result<Value> {
        Ok(serde_json::from_str(self.maps.get(map).await?["data"][key].as_str().context("the key is missing")?)?)
    }
}

/// Gives one of upstream's objects a condition that is true.
pub async fn set_true(objects: &Objects, name: &str, type_: &str, reason: &str) -> Result<()> {
    let condition = json!({"type": type_, "status": "True", "reason": reason, "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    objects.patch(&format!("{name}/status"), &json!({"status": {"conditions": [condition]}})).await.map(drop)
}

fn owned(mut object: Value, owner: &Value) -> Value {
    let Value::Object(metadata) = &owner["metadata"] else { return object };
    object["metadata"]["ownerReferences"] = json!([{
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": metadata["name"],
        "uid": metadata["uid"],
        "controller": true,
        "blockOwnerDeletion": true,
    }]);
    object
}

fn is_deleted(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}
