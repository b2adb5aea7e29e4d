//! A TLS server in a DaemonSet comes to serve a renewed certificate.

use anyhow::{Result, ensure};
use async_trait::async_trait;
use handover_lab::{pki::Authority, until};
use serde_json::{Value, json};

use super::{Job, Scope, secret, workload::Workload};
use crate::{
    chart::Installed,
    fixture::{Fixture, expect, text},
    release::Release,
};

const SERVER: &str = "server";
const RECORD: &str = "cert-rotation.handover.dev/record";
const DELAY: &str = "cert-rotation.handover.dev/delay";

pub struct Certificates<'a> {
    fixture: &'a Fixture,
    scope: Scope,
    authority: Authority,
    /// The latest certificate, as PEM.
    certificate: String,
}

impl<'a> Certificates<'a> {
    pub fn new(fixture: &'a Fixture) -> Result<Self> {
        Ok(Self { fixture, scope: Scope::default(), authority: Authority::new()?, certificate: String::new() })
    }

    fn server(&self) -> Workload<'_> {
        Workload::new(self.fixture, &self.scope.namespace, "DaemonSet", SERVER)
    }

    async fn issue(&mut self) -> Result<()> {
        let identity = self.authority.issue(&["server.example"])?;
        let mut secret = secret("tls", json!({"tls.crt": identity.certificate, "tls.key": identity.key}));
        secret["type"] = "kubernetes.io/tls".into();
        self.certificate = identity.certificate;
        self.fixture.objects(&self.scope.namespace, "v1/secrets").apply(&secret).await.map(drop)
    }

    /// Checks that the server has rolled once in each round, and shows the latest certificate in a handshake.
    async fn serves_the_latest(&self) -> Result<()> {
        for pod in self.server().settled(self.scope.round + 1).await? {
            let handshake = self.server().openssl(&pod, &["s_client", "-connect", "127.0.0.1:8443"]).await?;
            ensure!(handshake.contains(&self.certificate), "{pod} serves another certificate: {handshake}");
        }
        Ok(())
    }

    async fn is_current(&self) -> Result<()> {
        self.serves_the_latest().await?;
        until("`cert-rotation status` to say current", async || {
            let rows = self.scope.cli_json(self.fixture, &["status", "--namespace", &self.scope.namespace]).await?;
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

    async fn prepare(&mut self, namespace: &str, release: &Release) -> Result<()> {
        self.scope = Scope::new(namespace, release, self.name());
        self.issue().await
    }

    async fn begin(&mut self) -> Result<()> {
        let opt_in = json!({"cert-rotation.handover.dev/auto": "true", "cert-rotation.handover.dev/tls-port": "8443"});
        self.server().apply("tls", &["-cert", "/secret/tls.crt", "-key", "/secret/tls.key"], opt_in).await?;
        self.is_current().await
    }

    async fn hand_over(&mut self, disrupted: Option<&Installed<'_>>) -> Result<()> {
        if let Some(disrupted) = disrupted {
            // The roll stays owed until the leader is dead, however slow the machine.
            self.delay("1h").await?;
            let before = self.server().state().await?;
            self.issue().await?;
            let is_owed = |server: &Value| text(&server["metadata"]["annotations"][RECORD]).contains("\"pending\"");
            expect(&self.server().objects, SERVER, "owed a roll", is_owed).await?;
            disrupted.wait_for_failover(&disrupted.kill_leader().await?).await?;
            ensure!(self.server().state().await? == before, "the server rolled before the leader was killed");
            self.fixture.say("cert-rotation: killed the leader between recording a change and rolling for it.");
            self.delay("1s").await?;
        } else {
            self.issue().await?;
        }
        self.scope.round += 1;
        self.is_current().await?;
        self.fixture.expect_events(&self.scope.namespace, SERVER, "CertRotated", self.scope.round).await?;
        self.fixture.say("cert-rotation: the DaemonSet rolled once, and its TLS server shows the new certificate.");
        Ok(())
    }

    async fn state(&self) -> Result<Value> {
        self.server().state().await
    }

    async fn check_after_uninstall(&self) -> Result<()> {
        self.serves_the_latest().await
    }
}
