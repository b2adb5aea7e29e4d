//! A Keystone user and an `ApplicationCredential` of that user's, and the issuer's safety rule.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use futures::FutureExt;
use handover_lab::{
    Controller, Objects, TestEnv,
    keystone::{Keystone, User},
    kubelet::Running,
    route::Upstream,
    until,
};
use handover_runtime::lock;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::fixture::{
    API, Fixture, expect, expect_condition, expect_gone, items, key, nothing_in_use_is_exposed, text,
};

/// The name of the resource, of its target, and of its login Secret.
pub const RESOURCE: &str = "cloud";
pub const TARGET: &str = "cloud-config";
pub const LOGIN: &str = "keystone-login";
pub const ISSUED: &str = "credentials.handover.dev/issued";
/// Keystone answers one request at a time, for all scenarios.
const RULE_INTERVAL: Duration = Duration::from_secs(2);

/// So pods log in one at a time: Keystone is never idle, and other callers still wait for one login at most.
static LOGIN_TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// What the pods of a test have read, in any of its namespaces, and how their logins went.
#[derive(Default)]
pub struct Consumers {
    /// By the namespace and name of each running pod, the credential that it read when it started, and its expiry.
    credentials: BTreeMap<String, (String, Timestamp)>,
    namespaces: BTreeSet<String>,
    /// The credentials that the script itself has revoked.
    revoked: BTreeSet<String>,
    /// The credentials that no resource of the test owns.
    pub bystanders: BTreeSet<String>,
    pub logins: usize,
    pub failures: usize,
    /// The user whose credentials the safety rule watches.
    pub watched: Option<User>,
    checked: Option<Instant>,
}

/// Keystone still has every unexpired credential that a running pod of any namespace has read, that is a resource's
/// current one, or that is nobody's to revoke.
pub async fn nothing_in_use_is_revoked(env: &TestEnv) -> Result<()> {
    nothing_in_use_is_exposed(env).await?;
    let user = {
        let consumers = env.state::<Mutex<Consumers>>();
        let mut consumers = lock(&consumers);
        let is_due = env.has_faults() || consumers.checked.is_none_or(|at| at.elapsed() > RULE_INTERVAL);
        let Some(user) = consumers.watched.clone().filter(|_| is_due) else { return Ok(()) };
        consumers.checked = Some(Instant::now());
        user
    };
    let mut missing = needed(env, &user).await;
    if !missing.is_empty() {
        let existing = ids(&Keystone::shared().await?.credentials(&user).await?);
        missing.retain(|(id, _)| !existing.contains(id));
    }
    // It may have ceased to be needed while Keystone was asked.
    if !missing.is_empty()
        && let Some((id, by)) = missing.intersection(&needed(env, &user).await).next()
    {
        bail!("credential {id} was revoked under {by}");
    }
    Ok(())
}

/// The credentials that must be in Keystone, each with what needs it.
async fn needed(env: &TestEnv, user: &User) -> BTreeSet<(String, String)> {
    let consumers = env.state::<Mutex<Consumers>>();
    let (namespaces, mut all) = (lock(&consumers).namespaces.clone(), Vec::new());
    for namespace in namespaces {
        // The definition is installed only when the controller starts.
        let listed = env.cluster().objects_in(&namespace, &format!("{API}/applicationcredentials")).list().await;
        for resource in listed.iter().flatten().filter(|it| it["metadata"]["deletionTimestamp"].is_null()) {
            let (current, name) = (&resource["status"]["current"], text(&resource["metadata"]["name"]));
            if current["userId"] == user.id {
                all.push((text(&current["id"]).to_owned(), expiry(current), format!("resource {namespace}/{name}")));
            }
        }
    }
    let consumers = lock(&consumers);
    all.extend(consumers.credentials.iter().map(|(pod, (id, end))| (id.clone(), *end, format!("pod {pod}"))));
    all.extend(consumers.bystanders.iter().map(|id| (id.clone(), Timestamp::MAX, "its owner".to_owned())));
    all.retain(|(id, end, _)| *end > Timestamp::now() && !consumers.revoked.contains(id));
    all.into_iter().map(|(id, _, by)| (id, by)).collect()
}

fn expiry(credential: &Value) -> Timestamp {
    text(&credential["expiresAt"]).parse().unwrap_or(Timestamp::MAX)
}

/// A namespace's Secrets and its resource, as a backup has them.
pub struct Backup {
    pub secrets: Vec<Value>,
    pub resource: Value,
}

/// An object as it is created somewhere else.
pub fn transplanted(object: &Value) -> Value {
    let mut copy = object.clone();
    let kept = ["name", "labels", "annotations", "finalizers"];
    copy["metadata"] = kept.into_iter().map(|field| (field, object["metadata"][field].clone())).collect();
    copy
}

fn ids(credentials: &[Value]) -> BTreeSet<String> {
    credentials.iter().map(|credential| text(&credential["id"]).to_owned()).collect()
}

/// Strikes a pod off when it ends.
struct Presence(Arc<Mutex<Consumers>>, String);

impl Drop for Presence {
    fn drop(&mut self) {
        lock(&self.0).credentials.remove(&self.1);
    }
}

pub struct Cloud {
    pub fixture: Fixture,
    pub keystone: &'static Keystone,
    pub user: User,
    pub resources: Objects,
    /// Where the controller is told that Keystone is.
    pub address: SocketAddr,
}

impl Cloud {
    /// The usual beginning: an issuer, a user and its login.
    pub async fn start(fixture: &Fixture) -> Result<(Controller, Self)> {
        let issuer = fixture.launch().value("issuer", json!({"enabled": true}));
        tokio::try_join!(issuer.start(), Self::new(fixture))
    }

    pub async fn new(fixture: &Fixture) -> Result<Self> {
        let keystone = Keystone::shared().await?;
        let user = keystone.create_user().await?;
        fixture.env.register_secret(&user.password);
        let address = fixture.env.route(Upstream::Http(keystone.address)).await?;
        let resources = fixture.objects(&format!("{API}/applicationcredentials"));
        let cloud = Self { fixture: fixture.clone(), keystone, user, resources, address };
        cloud.set_login(json!({"clouds.yaml": cloud.clouds_yaml(&format!("http://{address}"))})).await?;
        lock(&cloud.consumers()).watched = Some(cloud.user.clone());
        cloud.pods_log_in(false);
        Ok(cloud)
    }

    /// The usual beginning, with a second namespace that the issuer works in and that has no login yet.
    pub async fn start_with_neighbour(env: &TestEnv) -> Result<(Controller, Self, Self)> {
        let cloud = Self::new(&Fixture::of(env)).await?;
        let neighbour = cloud.neighbour().await?;
        let launch = cloud.fixture.launch().value("namespaces", json!([env.namespace(), neighbour.fixture.namespace]));
        Ok((launch.value("issuer", json!({"enabled": true})).start().await?, cloud, neighbour))
    }

    /// The same user in a second namespace, which the safety rule watches too.
    pub async fn neighbour(&self) -> Result<Self> {
        let fixture = Fixture::disposable(&self.fixture.env).await?;
        let resources = fixture.objects(&format!("{API}/applicationcredentials"));
        let neighbour = Self { fixture, resources, user: self.user.clone(), ..*self };
        neighbour.pods_log_in(false);
        Ok(neighbour)
    }

    pub async fn namespace_uid(&self) -> Result<String> {
        let namespace = self.fixture.env.cluster().objects("v1/namespaces").get(&self.fixture.namespace).await?;
        Ok(text(&namespace["metadata"]["uid"]).to_owned())
    }

    pub async fn back_up(&self) -> Result<Backup> {
        Ok(Backup { secrets: self.fixture.secrets().list().await?, resource: self.resources.get(RESOURCE).await? })
    }

    /// Restores a backup here, with its status. The controller is down meanwhile, so that it sees all of it at once.
    pub async fn restore(&self, backup: &Backup, controller: &Controller) -> Result<()> {
        let env = &self.fixture.env;
        env.without_faults(async {
            controller.process().kill();
            for secret in &backup.secrets {
                self.fixture.secrets().create(&transplanted(secret)).await?;
            }
            self.resources.create(&transplanted(&backup.resource)).await?;
            self.set_status(backup.resource["status"].clone()).await?;
            controller.restart(env).await
        })
        .await
    }

    pub async fn set_status(&self, status: Value) -> Result<()> {
        self.resources.patch(&format!("{RESOURCE}/status"), &json!({"status": status})).await.map(drop)
    }

    /// Revokes a credential by hand, which the safety rule excuses.
    pub async fn revoke(&self, id: &str) -> Result<()> {
        lock(&self.consumers()).revoked.insert(id.to_owned());
        self.keystone.revoke(&self.user, id).await
    }

    pub async fn delete(&self) -> Result<()> {
        self.resources.delete(RESOURCE).await?;
        expect_gone(&self.resources, RESOURCE).await
    }

    pub fn consumers(&self) -> Arc<Mutex<Consumers>> {
        self.fixture.env.state()
    }

    /// From now on each new pod reads its Secret once, as Cinder CSI does, and may log in with it without pause.
    pub fn pods_log_in(&self, ceaselessly: bool) {
        let (secrets, consumers, keystone) = (self.fixture.secrets(), self.consumers(), self.keystone);
        lock(&consumers).namespaces.insert(self.fixture.namespace.clone());
        self.fixture.env.cluster().kubelet.run(&self.fixture.namespace, move |pod: Pod, _| {
            let (secrets, consumers) = (secrets.clone(), consumers.clone());
            async move {
                let mut volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
                let Some(name) = volumes.find_map(|volume| volume.secret.as_ref()?.secret_name.clone()) else {
                    return Ok(async {}.boxed());
                };
                let secret = secrets.get(&name).await?;
                let stamp = serde_json::from_str(text(&secret["metadata"]["annotations"][ISSUED])).unwrap_or_default();
                let (id, secret) = (key(&secret, "AC_ID")?, key(&secret, "AC_SECRET")?);
                let name = format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
                lock(&consumers).credentials.insert(name.clone(), (id.clone(), expiry(&stamp)));
                let presence = Presence(consumers, name);
                let running: Running = Box::pin(async move {
                    if !ceaselessly {
                        std::future::pending::<()>().await;
                    }
                    loop {
                        let _turn = LOGIN_TURN.lock().await;
                        let accepted = keystone.accepts(&id, &secret).await.unwrap_or(false);
                        let mut consumers = lock(&presence.0);
                        consumers.logins += 1;
                        consumers.failures += usize::from(!accepted);
                    }
                });
                Ok(running)
            }
        });
    }

    pub fn clouds_yaml(&self, url: &str) -> String {
        let User { name, password, .. } = &self.user;
        let auth = format!(
            "      auth_url: {url}\n      username: {name}\n      \
             password: {password}\n      project_name: {name}\n"
        );
        format!("clouds:\n  openstack:\n    auth:\n{auth}    region_name: RegionOne\n")
    }

    pub async fn set_login(&self, keys: Value) -> Result<()> {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": LOGIN}, "stringData": keys});
        self.fixture.secrets().apply(&secret).await.map(drop)
    }

    /// Creates the resource, with `more` on top of a plain spec.
    pub async fn create(&self, more: Value) -> Result<()> {
        self.create_named(RESOURCE, more).await
    }

    /// Likewise for a further resource, whose target has its own name.
    pub async fn create_named(&self, name: &str, more: Value) -> Result<()> {
        let target = if name == RESOURCE { TARGET } else { name };
        let mut spec = json!({
            "authSecretRef": {"name": LOGIN}, "roles": ["member"], "revoke": "WhenUnused", "target": {"name": target},
        });
        more.as_object().into_iter().flatten().for_each(|(field, value)| spec[field] = value.clone());
        let resource =
            json!({"apiVersion": API, "kind": "ApplicationCredential", "metadata": {"name": name}, "spec": spec});
        self.resources.create(&resource).await.map(drop)
    }

    /// Creates the resource, and returns the ID of its first credential.
    pub async fn issue(&self, more: Value) -> Result<String> {
        self.create(more).await?;
        self.after("").await
    }

    pub async fn change(&self, spec: Value) -> Result<()> {
        self.resources.patch(RESOURCE, &json!({"spec": spec})).await.map(drop)
    }

    /// Asks for a successor to this credential.
    pub async fn request(&self, old: &str) -> Result<()> {
        let annotations = json!({"credentials.handover.dev/renew": old});
        self.resources.patch(RESOURCE, &json!({"metadata": {"annotations": annotations}})).await.map(drop)
    }

    pub async fn renew(&self, old: &str) -> Result<String> {
        self.request(old).await?;
        self.after(old).await
    }

    /// Waits for a current credential other than this one, and returns its ID.
    pub async fn after(&self, old: &str) -> Result<String> {
        let is_new = |status: &Value| status["current"]["id"].as_str().is_some_and(|id| id != old);
        Ok(text(&self.status("a new credential", is_new).await?["current"]["id"]).to_owned())
    }

    pub async fn status(&self, what: &str, check: impl Fn(&Value) -> bool) -> Result<Value> {
        Ok(expect(&self.resources, RESOURCE, what, |resource| check(&resource["status"])).await?["status"].take())
    }

    pub async fn condition(&self, type_: &str, reason: &str) -> Result<String> {
        expect_condition(&self.resources, RESOURCE, type_, reason).await
    }

    /// Waits until status gives this reason for keeping a superseded credential, and checks that it is kept.
    pub async fn kept(&self, id: &str, why: &str) -> Result<()> {
        let is_kept = |old: &Value| old["id"] == id && text(&old["blockedBy"]).contains(why);
        self.status(&format!("{id} kept for {why:?}"), |status| items(&status["previous"]).any(is_kept)).await?;
        self.described(id).await.map(drop)
    }

    /// Waits until the user has exactly these credentials.
    pub async fn keystone_has(&self, expected: &[&str]) -> Result<()> {
        until(&format!("Keystone to have just {expected:?}"), async || {
            let (found, resource) =
                (ids(&self.keystone.credentials(&self.user).await?), self.resources.find(RESOURCE).await?);
            let status = &resource.unwrap_or_default()["status"];
            ensure!(found == expected.iter().map(|&id| id.to_owned()).collect(), "it has {found:?}; status {status}");
            Ok(())
        })
        .await
    }

    /// A credential as Keystone has it.
    pub async fn described(&self, id: &str) -> Result<Value> {
        let credentials = self.keystone.credentials(&self.user).await?;
        credentials
            .into_iter()
            .find(|found| found["id"] == id)
            .with_context(|| format!("Keystone has no credential {id}"))
    }

    /// Checks that the Secret has this credential and that it logs in, and returns the Secret.
    pub async fn published(&self, name: &str, id: &str) -> Result<Value> {
        let secret = self.fixture.secrets().get(name).await?;
        ensure!(key(&secret, "AC_ID")? == id, "Secret {name} has another credential than {id}");
        self.fixture.env.register_secret(key(&secret, "AC_SECRET")?);
        ensure!(self.keystone.accepts(id, &key(&secret, "AC_SECRET")?).await?, "the published credential is refused");
        Ok(secret)
    }
}
