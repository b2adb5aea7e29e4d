//! A Secret is held until its consumer has left it, and a credential of a real Keystone is renewed under another.

use anyhow::{Result, ensure};
use async_trait::async_trait;
use handover_lab::{
    Objects,
    keystone::{Keystone, User},
    until,
};
use serde_json::{Value, json};

use super::{Job, Scope, object, secret, workload::Workload};
use crate::{
    chart::Installed,
    fixture::{Fixture, expect, gone, is_ready, items, text},
    relay::Relay,
    release::Release,
};

const API: &str = "credentials.handover.dev/v1alpha1";
/// The name of the guard, of the ApplicationCredential and of its Secret.
const CLOUD: &str = "cloud";

pub struct Credentials<'a> {
    fixture: &'a Fixture,
    scope: Scope,
    keystone: &'static Keystone,
    relay: Relay,
    user: User,
}

impl<'a> Credentials<'a> {
    pub async fn new(fixture: &'a Fixture) -> Result<Self> {
        let keystone = Keystone::shared().await?;
        let (relay, user) = (Relay::start(fixture.host, keystone.address).await?, keystone.create_user().await?);
        Ok(Self { fixture, scope: Scope::default(), keystone, relay, user })
    }

    fn objects(&self, plural: &str) -> Objects {
        self.fixture.objects(&self.scope.namespace, &format!("{API}/{plural}"))
    }

    fn resources(&self) -> Objects {
        self.objects("applicationcredentials")
    }

    fn secrets(&self) -> Objects {
        self.fixture.objects(&self.scope.namespace, "v1/secrets")
    }

    /// The consumer of a Secret such as keystone-operator makes, and that of the issuer's.
    fn consumers(&self) -> [Workload<'_>; 2] {
        ["guarded", "issued"].map(|name| Workload::new(self.fixture, &self.scope.namespace, "Deployment", name))
    }

    fn guarded_secret(&self) -> String {
        format!("credential-{}", self.scope.round)
    }

    /// Moves the guarded consumer to this round's Secret, and then deletes that. From then on only the hold keeps it,
    /// so a hold that lapses for an instant is lost for good.
    async fn move_guarded(&self) -> Result<()> {
        let (name, [consumer, _]) = (self.guarded_secret(), self.consumers());
        let mut secret = secret(&name, json!({"AC_ID": name}));
        secret["metadata"]["labels"] = json!({"application-credentials": "true"});
        self.secrets().create(&secret).await?;
        consumer.apply(&name, &["-nocert"], json!({})).await?;
        consumer.settled(self.scope.round + 1).await?;
        expect(&self.secrets(), &name, "held", |secret| secret["metadata"]["finalizers"].is_array()).await?;
        self.secrets().delete(&name).await?;
        self.secrets().get(&name).await.map(drop)
    }

    /// Checks that the issuer's consumer was restarted once in each round, that it has a credential that logs in, and
    /// that Keystone has no other. Returns its ID.
    async fn in_use(&self) -> Result<String> {
        let [_, consumer] = self.consumers();
        let pod = consumer.settled(self.scope.round + 1).await?.concat();
        let (id, secret) = (consumer.read(&pod, "AC_ID").await?, consumer.read(&pod, "AC_SECRET").await?);
        until("Keystone to have one credential", async || {
            let found = self.keystone.credentials(&self.user).await?;
            ensure!(found.len() == 1 && found[0]["id"] == id, "{pod} has {id}, and Keystone {}", json!(found));
            Ok(())
        })
        .await?;
        ensure!(self.keystone.accepts(&id, &secret).await?, "Keystone refuses the credential of {pod}");
        Ok(id)
    }

    async fn renew(&self, old: &str) -> Result<()> {
        let request = json!({"metadata": {"annotations": {"credentials.handover.dev/renew": old}}});
        self.resources().patch(CLOUD, &request).await.map(drop)
    }

    async fn is_settled(&self) -> Result<()> {
        let is_settled = |resource: &Value| is_ready(resource) && resource["status"]["previous"].is_null();
        expect(&self.resources(), CLOUD, "ready, with no former credential", is_settled).await.map(drop)
    }
}

#[async_trait(?Send)]
impl Job for Credentials<'_> {
    fn name(&self) -> &'static str {
        "ac-finalizer"
    }

    fn values(&self) -> Value {
        json!({"issuer": {"enabled": true}})
    }

    async fn prepare(&mut self, namespace: &str, release: &Release) -> Result<()> {
        (self.scope, self.user) = (Scope::new(namespace, release, self.name()), self.keystone.create_user().await?);
        let (url, User { name, password, .. }) = (format!("http://{}", self.relay.address), &self.user);
        let auth = json!({"auth_url": url, "username": name, "password": password, "project_name": name});
        let clouds = json!({"clouds": {"openstack": {"auth": auth}}}).to_string();
        self.secrets().create(&secret("login", json!({"clouds.yaml": clouds}))).await.map(drop)
    }

    async fn begin(&mut self) -> Result<()> {
        let guard = json!({"pods": {"secretSelector": {"matchLabels": {"application-credentials": "true"}}}});
        self.objects("credentialguards").create(&object(API, "CredentialGuard", CLOUD, guard)).await?;
        let spec = json!({
            "authSecretRef": {"name": "login"}, "roles": ["member"], "target": {"name": CLOUD},
            "restartConsumers": true, "revoke": "WhenUnused",
        });
        self.resources().create(&object(API, "ApplicationCredential", CLOUD, spec)).await?;
        self.is_settled().await?;
        self.consumers()[1].apply(CLOUD, &["-nocert"], json!({})).await?;
        tokio::try_join!(self.move_guarded(), self.in_use()).map(drop)
    }

    async fn hand_over(&mut self, disrupted: Option<&Installed<'_>>) -> Result<()> {
        let (old_secret, old) = (self.guarded_secret(), self.in_use().await?);
        self.secrets().get(&old_secret).await?;
        if let Some(disrupted) = disrupted {
            let kill = async {
                let made = self.keystone.credentials(&self.user).await?.len();
                let status = self.resources().get(CLOUD).await?["status"].take();
                ensure!(made == 2 && status["current"]["id"] == old, "{made} credentials, and the status {status}");
                disrupted.kill_leader().await
            };
            disrupted.wait_for_failover(&self.relay.withhold("POST /v3/users/", self.renew(&old), kill).await?).await?;
            self.fixture
                .say("ac-finalizer: killed the leader after Keystone made a credential, and before its answer.");
        } else {
            self.renew(&old).await?;
        }
        self.scope.round += 1;
        let ((), new) = tokio::try_join!(self.move_guarded(), self.in_use())?;
        ensure!(new != old, "the credential is still {old}");
        gone(&self.secrets(), &old_secret).await?;
        self.is_settled().await?;
        self.fixture
            .say("ac-finalizer: consumers rolled once; the old Secret is released, the old credential revoked.");
        Ok(())
    }

    async fn state(&self) -> Result<Value> {
        let mut state = json!({"keystone": self.keystone.credentials(&self.user).await?});
        for name in [CLOUD, &self.guarded_secret()] {
            let secret = self.secrets().get(name).await?;
            state[name] = json!([secret["metadata"]["uid"], secret["metadata"]["finalizers"], secret["data"]]);
        }
        let holds = self.scope.cli_json(self.fixture, &["holds", "-n", &self.scope.namespace]).await?;
        ensure!(!items(&holds).is_empty(), "nothing is held");
        state["holds"] = items(&holds).iter().map(|hold| json!([hold["secret"], hold["holder"]])).collect();
        state["consumers"] = json!([self.consumers()[0].state().await?, self.consumers()[1].state().await?]);
        Ok(state)
    }

    async fn before_uninstall(&mut self) -> Result<()> {
        let (namespace, orphan) = (&self.scope.namespace, r#"--patch={"spec":{"deletionPolicy":"Orphan"}}"#);
        let resources = "applicationcredentials.credentials.handover.dev";
        self.fixture.kubectl(namespace, &["patch", resources, CLOUD, "--type=merge", orphan]).await?;
        self.fixture.delete_all(&format!("credentialguards.credentials.handover.dev,{resources}")).await?;
        until("`ac-finalizer holds` to list nothing", async || {
            let holds = self.scope.cli_json(self.fixture, &["holds"]).await?;
            ensure!(holds == json!([]), "it lists {holds}");
            Ok(())
        })
        .await
    }

    async fn check_after_uninstall(&self) -> Result<()> {
        let held = self.secrets().list().await?.into_iter().find(|secret| secret["metadata"]["finalizers"].is_array());
        ensure!(held.is_none(), "{} is still held", text(&held.unwrap_or_default()["metadata"]["name"]));
        self.secrets().get(CLOUD).await?;
        self.in_use().await.map(drop)
    }
}
