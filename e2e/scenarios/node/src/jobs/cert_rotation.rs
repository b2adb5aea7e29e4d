//! A TLS server in a DaemonSet comes to serve a renewed certificate.

use anyhow::{Result, ensure};
use async_trait::async_trait;
use handover_lab::{pki::Authority, until};
use serde_json::{Value, json};

use super::{Job, Site, secret, workload::Workload};
use crate::{
    chart::Installed,
    release::Release,
    venue::{Venue, expect, text},
};

const SERVER: &str = "server";
const RECORD: &str = "cert-rotation.handover.dev/record";
const DELAY: &str = "cert-rotation.handover.dev/delay";

pub struct Certificates<'a> {
    venue: &'a Venue,
    site: Site,
    authority: Authority,
    /// The latest certificate, as PEM.
    certificate: String,
}

impl<'a> Certificates<'a> {
    pub fn new(venue: &'a Venue) -> Result<Self> {
        Ok(Self { venue, site: Site::default(), authority: Authority::new()?, certificate: String::new() })
    }

    fn server(&self) -> Workload<'_> {
        Workload::new(self.venue, &self.site.namespace, "DaemonSet", SERVER)
    }

    async fn issue(&mut self) -> Result<()> {
        let identity = self.authority.issue(&["server.example"])?;
        let mut secret = secret("tls", json!({"tls.crt": identity.certificate, "tls.key": identity.key}));
        secret["type"] = "kubernetes.io/tls".into();
        self.certificate = identity.certificate;
        self.venue.objects(&self.site.namespace, "v1/secrets").apply(&secret).await.map(drop)
    }

    /// Checks that the server has rolled once in each round, and shows the latest certificate in a handshake.
    async fn serves_the_latest(&self) -> Result<()> {
        for pod in self.server().settled(self.site.round + 1).await? {
            let handshake = self.server().openssl(&pod, &["s_client", "-connect", "127.0.0.1:8443"]).await?;
            ensure!(handshake.contains(&self.certificate), "{pod} serves another certificate: {handshake}");
        }
        Ok(())
    }

    async fn is_current(&self) -> Result<()> {
        self.serves_the_latest().await?;
        until("`cert-rotation status` to say current", async || {
            let rows = self.site.ask(self.venue, &["status", "--namespace", &self.site.namespace]).await?;
            ensure!(rows[0]["state"] == "current", "it says {rows}");
            Ok(())
        })
        .await
    }

    async fn delay(&self, by: &str) -> Result<()> {
        self.server().objects.patch(SERVER, &json!({"metadata": {"annotations": {DELAY: by}}})).await.map(drop)
    }
}

#[async_trait(?Send)]
impl Job for Certificates<'_> {
    fn name(&self) -> &'static str {
        "cert-rotation"
    }

    async fn prepare(&mut self, site: &str, release: &Release) -> Result<()> {
        self.site = Site::new(site, release, self.name());
        self.issue().await
    }

    async fn begin(&mut self) -> Result<()> {
        let opt_in = json!({"cert-rotation.handover.dev/auto": "true", "cert-rotation.handover.dev/tls-port": "8443"});
        self.server().apply("tls", &["-cert", "/secret/tls.crt", "-key", "/secret/tls.key"], opt_in).await?;
        self.is_current().await
    }

    async fn hand_over(&mut self, victim: Option<&Installed<'_>>) -> Result<()> {
        if let Some(victim) = victim {
            // The roll stays owed until the leader is dead, however slow the machine.
            self.delay("1h").await?;
            let before = self.server().state().await?;
            self.issue().await?;
            let is_owed = |server: &Value| text(&server["metadata"]["annotations"][RECORD]).contains("\"pending\"");
            expect(&self.server().objects, SERVER, "owed a roll", is_owed).await?;
            victim.succeeded(&victim.kill_leader().await?).await?;
            ensure!(self.server().state().await? == before, "the server rolled before the leader was killed");
            self.venue.say("cert-rotation: killed the leader between recording a change and rolling for it.");
            self.delay("1s").await?;
        } else {
            self.issue().await?;
        }
        self.site.round += 1;
        self.is_current().await?;
        self.venue.told(&self.site.namespace, SERVER, "CertRotated", self.site.round).await?;
        self.venue.say("cert-rotation: the DaemonSet rolled once, and its TLS server shows the new certificate.");
        Ok(())
    }

    async fn state(&self) -> Result<Value> {
        self.server().state().await
    }

    async fn outlives(&self) -> Result<()> {
        self.serves_the_latest().await
    }
}
