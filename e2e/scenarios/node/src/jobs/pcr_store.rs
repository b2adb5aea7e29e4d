//! One bootable image takes another's place in a Trustee, which is the double.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use handover_lab::{Objects, registry::Registry, until};
use pcr_store_scenarios::generated::image::Distribution;
use serde_json::{Value, json};
use trustee_double::{Config, Double, Kind, Storage, admin::Admin};

use super::{Job, Scope, object, secret};
use crate::{
    chart::Installed,
    fixture::{Fixture, expect, gone, is_ready, items},
    relay::Relay,
    release::Release,
};

const API: &str = "attestation.handover.dev/v1alpha1";

pub struct Measurements<'a> {
    fixture: &'a Fixture,
    scope: Scope,
    distribution: Distribution,
    registry: Registry,
    relay: Relay,
    admin: Admin,
    trustee: Double,
    storage: Storage,
}

async fn empty_trustee(host: Ipv4Addr, admin: &Admin, storage: &Storage) -> Result<Double> {
    Double::start(Config::plain((host, 0).into(), &admin.public, storage)?).await
}

impl<'a> Measurements<'a> {
    pub async fn new(fixture: &'a Fixture) -> Result<Self> {
        let (registry, admin) = (Registry::start(&fixture.sandbox).await?, Admin::generate()?);
        let relay = Relay::start(fixture.host, registry.address).await?;
        let storage = Storage::new(Kind::Memory)?;
        let trustee = empty_trustee(fixture.host, &admin, &storage).await?;
        Ok(Self {
            fixture,
            scope: Scope::default(),
            distribution: Distribution::new()?,
            registry,
            relay,
            admin,
            trustee,
            storage,
        })
    }

    fn objects(&self, plural: &str) -> Objects {
        self.fixture.objects(&self.scope.namespace, &format!("{API}/{plural}"))
    }

    fn images(&self) -> Objects {
        self.objects("approvedimages")
    }

    fn image_name(&self) -> String {
        format!("os-{}", self.scope.round)
    }

    /// Pushes and approves this round's image, and keeps a copy to predict from.
    async fn approve(&self) -> Result<()> {
        let image = self.distribution.image(1, self.scope.round)?;
        image.push(&self.registry).await?;
        image.write(&self.fixture.sandbox.dir().join(self.image_name()))?;
        let spec =
            json!({"image": format!("{}/{}", self.relay.address, image.name()), "platformRefs": [{"name": "lab"}]});
        self.images().create(&object(API, "ApprovedImage", &self.image_name(), spec)).await.map(drop)
    }

    /// Gives the Trustee a Service, so that the controller has to resolve a name from its bare image. Returns its URL.
    async fn expose_trustee(&self) -> Result<String> {
        let (namespace, address) = (&self.scope.namespace, self.trustee.address);
        let service = object("v1", "Service", "trustee", json!({"ports": [{"port": 8080}]}));
        self.fixture.objects(namespace, "v1/services").create(&service).await?;
        let endpoints = json!({
            "metadata": {"name": "trustee", "labels": {"kubernetes.io/service-name": "trustee"}}, "addressType": "IPv4",
            "endpoints": [{"addresses": [address.ip()]}], "ports": [{"name": "", "port": address.port()}],
        });
        self.fixture.objects(namespace, "discovery.k8s.io/v1/endpointslices").create(&endpoints).await?;
        Ok(format!("http://trustee.{namespace}:8080"))
    }

    async fn reference_value(&self, name: &str) -> Result<Value> {
        until(name, async || self.storage.value(name)?.context("the Trustee has no such value")).await
    }

    /// Checks that the Trustee holds the PCR 4 that `pcr-store predict` gives this round's image, and no other.
    async fn trusts_only_the_latest(&self) -> Result<()> {
        let predicted = self.scope.cli_json(self.fixture, &["predict", &format!("oci:{}", self.image_name())]).await?;
        let pcr = items(&predicted["pcrs"]).iter().find(|pcr| pcr["id"] == 4).context("no PCR 4 is predicted")?;
        let held = self.reference_value("tpm_pcr4").await?;
        ensure!(held == json!([pcr["value"]]), "the Trustee holds {held}, not {}", pcr["value"]);
        Ok(())
    }
}

#[async_trait(?Send)]
impl Job for Measurements<'_> {
    fn name(&self) -> &'static str {
        "pcr-store"
    }

    fn values(&self) -> Value {
        json!({"insecureRegistries": [self.relay.address]})
    }

    async fn prepare(&mut self, namespace: &str, release: &Release) -> Result<()> {
        self.scope = Scope::new(namespace, release, self.name());
        self.trustee = empty_trustee(self.fixture.host, &self.admin, &self.storage).await?;
        let key = secret("trustee-auth", json!({"private.key": self.admin.private}));
        self.fixture.objects(namespace, "v1/secrets").create(&key).await.map(drop)
    }

    async fn begin(&mut self) -> Result<()> {
        let url = self.expose_trustee().await?;
        let spec = json!({"external": {"url": url, "adminKeySecretRef": {"name": "trustee-auth"}, "takeOver": true}});
        self.objects("trustees").create(&object(API, "Trustee", "main", spec)).await?;
        self.objects("bootplatforms").create(&object(API, "BootPlatform", "lab", json!({"secureBoot": true}))).await?;
        self.approve().await?;
        expect(&self.images(), &self.image_name(), "ready", is_ready).await?;
        self.trusts_only_the_latest().await
    }

    async fn hand_over(&mut self, disrupted: Option<&Installed<'_>>) -> Result<()> {
        let old = self.image_name();
        self.scope.round += 1;
        let new = self.image_name();
        if let Some(disrupted) = disrupted {
            let kill = async {
                ensure!(self.images().get(&new).await?["status"]["pcrs"].is_null(), "{new} has its values already");
                disrupted.kill_leader().await
            };
            disrupted.wait_for_failover(&self.relay.withhold("GET /v2/os/blobs/", self.approve(), kill).await?).await?;
            self.fixture.say("pcr-store: killed the leader in the middle of a pull.");
        } else {
            self.approve().await?;
        }
        let image = expect(&self.images(), &new, "ready", is_ready).await?;
        self.images().delete(&old).await?;
        gone(&self.images(), &old).await?;
        self.trusts_only_the_latest().await?;
        let committed = items(&image["status"]["conditions"]).iter().find(|it| it["type"] == "Committed");
        let reason = committed.and_then(|it| it["reason"].as_str()).context("it is ready and not committed")?;
        self.fixture.expect_events(&self.scope.namespace, &new, reason, 1).await?;
        self.fixture.say("pcr-store: the new image was committed once, and the Trustee double holds its value alone.");
        Ok(())
    }

    async fn state(&self) -> Result<Value> {
        let image = self.images().get(&self.image_name()).await?;
        let (finalizers, pcrs) = (&image["metadata"]["finalizers"], &image["status"]["pcrs"]);
        let mut state = json!({"ready": is_ready(&image), "finalizers": finalizers, "pcrs": pcrs});
        for pcr in items(pcrs) {
            let name = format!("tpm_pcr{}", pcr["id"]);
            state[&name] = self.reference_value(&name).await?;
        }
        Ok(state)
    }

    async fn before_uninstall(&mut self) -> Result<()> {
        self.fixture.delete_all("trustees.attestation.handover.dev").await?;
        self.fixture
            .delete_all("approvedimages.attestation.handover.dev,attestationkeys.attestation.handover.dev")
            .await
    }

    async fn check_after_uninstall(&self) -> Result<()> {
        let held = self.reference_value("tpm_pcr4").await?;
        ensure!(items(&held).len() == 1, "uninstalling left the Trustee with {held}");
        Ok(())
    }
}
