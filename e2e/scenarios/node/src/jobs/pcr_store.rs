//! One bootable image takes another's place in a Trustee, which is the double.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use handover_lab::{Objects, registry::Registry, until};
use pcr_store_scenarios::generated::image::Distribution;
use serde_json::{Value, json};
use trustee_double::{Config, Double, Kind, Storage, admin::Admin};

use super::{Job, Site, object, secret};
use crate::{
    chart::Installed,
    relay::Relay,
    release::Release,
    venue::{Venue, expect, gone, is_ready, items},
};

const API: &str = "attestation.handover.dev/v1alpha1";

pub struct Measurements<'a> {
    venue: &'a Venue,
    site: Site,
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
    pub async fn new(venue: &'a Venue) -> Result<Self> {
        let (registry, admin) = (Registry::start(&venue.sandbox).await?, Admin::generate()?);
        let relay = Relay::start(venue.host, registry.address).await?;
        let storage = Storage::new(Kind::Memory)?;
        let trustee = empty_trustee(venue.host, &admin, &storage).await?;
        Ok(Self {
            venue,
            site: Site::default(),
            distribution: Distribution::new()?,
            registry,
            relay,
            admin,
            trustee,
            storage,
        })
    }

    fn objects(&self, plural: &str) -> Objects {
        self.venue.objects(&self.site.namespace, &format!("{API}/{plural}"))
    }

    fn images(&self) -> Objects {
        self.objects("approvedimages")
    }

    fn image_name(&self) -> String {
        format!("os-{}", self.site.round)
    }

    /// Pushes and approves this round's image, and keeps a copy to predict from.
    async fn approve(&self) -> Result<()> {
        let image = self.distribution.image(1, self.site.round)?;
        image.push(&self.registry).await?;
        image.write(&self.venue.sandbox.dir().join(self.image_name()))?;
        let spec =
            json!({"image": format!("{}/{}", self.relay.address, image.name()), "platformRefs": [{"name": "lab"}]});
        self.images().create(&object(API, "ApprovedImage", &self.image_name(), spec)).await.map(drop)
    }

    /// Gives the Trustee a Service, so that the controller has to resolve a name from its bare image. Returns its URL.
    async fn expose_trustee(&self) -> Result<String> {
        let (namespace, address) = (&self.site.namespace, self.trustee.address);
        let service = object("v1", "Service", "trustee", json!({"ports": [{"port": 8080}]}));
        self.venue.objects(namespace, "v1/services").create(&service).await?;
        let endpoints = json!({
            "metadata": {"name": "trustee", "labels": {"kubernetes.io/service-name": "trustee"}}, "addressType": "IPv4",
            "endpoints": [{"addresses": [address.ip()]}], "ports": [{"name": "", "port": address.port()}],
        });
        self.venue.objects(namespace, "discovery.k8s.io/v1/endpointslices").create(&endpoints).await?;
        Ok(format!("http://trustee.{namespace}:8080"))
    }

    async fn reference_value(&self, name: &str) -> Result<Value> {
        until(name, async || self.storage.value(name)?.context("the Trustee has no such value")).await
    }

    /// Checks that the Trustee holds the PCR 4 that `pcr-store predict` gives this round's image, and no other.
    async fn trusts_only_the_latest(&self) -> Result<()> {
        let predicted = self.site.ask(self.venue, &["predict", &format!("oci:{}", self.image_name())]).await?;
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

    async fn prepare(&mut self, site: &str, release: &Release) -> Result<()> {
        self.site = Site::new(site, release, self.name());
        self.trustee = empty_trustee(self.venue.host, &self.admin, &self.storage).await?;
        let key = secret("trustee-auth", json!({"private.key": self.admin.private}));
        self.venue.objects(site, "v1/secrets").create(&key).await.map(drop)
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

    async fn hand_over(&mut self, victim: Option<&Installed<'_>>) -> Result<()> {
        let old = self.image_name();
        self.site.round += 1;
        let new = self.image_name();
        if let Some(victim) = victim {
            let kill = async {
                ensure!(self.images().get(&new).await?["status"]["pcrs"].is_null(), "{new} has its values already");
                victim.kill_leader().await
            };
            victim.succeeded(&self.relay.withhold("GET /v2/os/blobs/", self.approve(), kill).await?).await?;
            self.venue.say("pcr-store: killed the leader in the middle of a pull.");
        } else {
            self.approve().await?;
        }
        let image = expect(&self.images(), &new, "ready", is_ready).await?;
        self.images().delete(&old).await?;
        gone(&self.images(), &old).await?;
        self.trusts_only_the_latest().await?;
        let committed = items(&image["status"]["conditions"]).iter().find(|it| it["type"] == "Committed");
        let reason = committed.and_then(|it| it["reason"].as_str()).context("it is ready and not committed")?;
        self.venue.told(&self.site.namespace, &new, reason, 1).await?;
        self.venue.say("pcr-store: the new image was committed once, and the Trustee double holds its value alone.");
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

    async fn wind_down(&mut self) -> Result<()> {
        self.venue.delete_all("trustees.attestation.handover.dev").await?;
        self.venue.delete_all("approvedimages.attestation.handover.dev,attestationkeys.attestation.handover.dev").await
    }

    async fn outlives(&self) -> Result<()> {
        let held = self.reference_value("tpm_pcr4").await?;
        ensure!(items(&held).len() == 1, "uninstalling left the Trustee with {held}");
        Ok(())
    }
}
