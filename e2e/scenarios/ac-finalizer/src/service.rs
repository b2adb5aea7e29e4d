//! A double of heat-operator. As there, no pod mounts the credential: a changed hash rolls a Deployment.

use anyhow::{Context, Result};
use handover_lab::{Controller, Objects, TestEnv, chart, until};
use serde_json::{Value, json};

use crate::{
    NAME,
    fixture::{API, Fixture, workload},
};

pub const HEATS: &str = "heat.openstack.org/v1beta1/heats";

/// A small definition of the same shape as the operators': namespaced, with a status subresource.
pub fn crd(group: &str, version: &str, kind: &str, plural: &str) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version =
        json!({"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    let names = json!({"kind": kind, "plural": plural});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [version]},
    })
}

pub fn heat_crd() -> Value {
    crd("heat.openstack.org", "v1beta1", "Heat", "heats")
}

pub fn owners_crd() -> Value {
    crd("keystone.openstack.org", "v1beta1", "KeystoneApplicationCredential", "keystoneapplicationcredentials")
}

pub fn profiles(env: &TestEnv) -> Objects {
    env.cluster().objects(&format!("{API}/consumerprofiles"))
}

/// Applies one of the chart's profiles, and returns it.
pub async fn ship_profile(env: &TestEnv, name: &str) -> Result<Value> {
    let shipped: Value = serde_saphyr::from_str(&fs_err::read_to_string(chart::dir(NAME).join("profiles.yaml"))?)?;
    let spec = &shipped.get(name).context("no such profile is shipped")?["spec"];
    let profile = json!({"apiVersion": API, "kind": "ConsumerProfile", "metadata": {"name": name}, "spec": spec});
    profiles(env).apply(&profile).await?;
    Ok(profile)
}

/// Reports a consumer as its operator would, at its current generation.
pub async fn report(objects: &Objects, name: &str, ready: bool) -> Result<()> {
    let generation = objects.get(name).await?["metadata"]["generation"].take();
    let status = if ready { "True" } else { "False" };
    let condition = json!({"type": "Ready", "status": status, "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let patch = json!({"status": {"observedGeneration": generation, "conditions": [condition]}});
    objects.patch(&format!("{name}/status"), &patch).await.map(drop)
}

pub struct Heat {
    fixture: Fixture,
    pub objects: Objects,
    pub name: &'static str,
}

impl Heat {
    pub async fn install(env: &TestEnv) -> Result<()> {
        env.cluster().install_crd(&heat_crd()).await?;
        ship_profile(env, "heat").await.map(drop)
    }

    /// The usual beginning: a controller, a guard, Secrets a, b and c, and a Heat that is proven on a.
    pub async fn on_a(fixture: &Fixture) -> Result<(Controller, Self)> {
        let controller = fixture.launch().start().await?;
        Self::install(&fixture.env).await?;
        Ok((controller, Self::guarded(fixture).await?))
    }

    /// [`Heat::on_a`], where the controller and the kind are already there.
    pub async fn guarded(fixture: &Fixture) -> Result<Self> {
        fixture.issue(&["a", "b", "c"]).await?;
        fixture.guard(json!({"profiles": ["heat"]})).await?;
        let heat = Self::create(fixture, "heat", "a").await?;
        heat.deploy().await?;
        fixture.held("a", &["Heat/heat"]).await?;
        fixture.proven("heat", "a").await?;
        Ok(heat)
    }

    pub async fn create(fixture: &Fixture, name: &'static str, secret: &str) -> Result<Self> {
        let objects = fixture.objects(HEATS);
        let part = json!({"containerImage": "none"});
        let spec = json!({
            "auth": {"applicationCredentialSecret": secret},
            "databaseInstance": "db", "memcachedInstance": "cache", "secret": "passwords",
            "heatAPI": part, "heatCfnAPI": part, "heatEngine": part,
        });
        let heat = json!({
            "apiVersion": "heat.openstack.org/v1beta1",
            "kind": "Heat",
            "metadata": {"name": name},
            "spec": spec,
        });
        until("the kind to be served", async || objects.create(&heat).await).await?;
        Ok(Self { fixture: fixture.clone(), objects, name })
    }

    /// What openstack-operator does at a rotation. `null` clears the field.
    pub async fn names(&self, secret: impl Into<Value>) -> Result<()> {
        self.patch(&json!({"spec": {"auth": {"applicationCredentialSecret": secret.into()}}})).await
    }

    pub async fn patch(&self, patch: &Value) -> Result<()> {
        self.objects.patch(self.name, patch).await.map(drop)
    }

    /// Rolls the pods onto the current spec.
    pub async fn roll(&self) -> Result<()> {
        let heat = self.objects.get(self.name).await?;
        let mut deployment = workload("Deployment", self.name, None);
        let owner = json!({
            "apiVersion": heat["apiVersion"],
            "kind": "Heat",
            "name": self.name,
            "uid": heat["metadata"]["uid"],
            "controller": true,
        });
        deployment["metadata"]["ownerReferences"] = json!([owner]);
        let template = &mut deployment["spec"]["template"];
        template["metadata"]["labels"]["service"] = json!("heat");
        template["spec"]["containers"][0]["env"] =
            json!([{"name": "CONFIG_HASH", "value": heat["spec"]["auth"].to_string()}]);
        self.fixture.deployments().apply(&deployment).await?;
        self.fixture.rolled(self.name).await
    }

    pub async fn report(&self, ready: bool) -> Result<()> {
        report(&self.objects, self.name, ready).await
    }

    pub async fn deploy(&self) -> Result<()> {
        self.roll().await?;
        self.report(true).await
    }

    /// Adds or removes the finalizer by which an operator takes its time over a teardown.
    pub async fn tears_down_slowly(&self, slowly: bool) -> Result<()> {
        self.patch(&json!({"metadata": {"finalizers": slowly.then_some(["openstack.org/heat"])}})).await
    }
}
