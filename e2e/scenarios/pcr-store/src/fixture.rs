//! What every scenario has around it.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use handover_common::{conditions, duration};
use handover_lab::{Controller, Launch, Objects, TestEnv, registry::Registry, route::Upstream, until};
use handover_runtime::lock;
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{generated::image::Distribution, rule::Ledger, tpm::Node, verifier::Verifier};

pub const CHECK_INTERVAL: Duration = Duration::from_millis(500);
pub const GROUP: &str = "attestation.handover.dev/v1alpha1";

/// A registry, a verifier that does not run yet, and the test's collections.
pub struct Fixture {
    pub env: TestEnv,
    pub registry: Registry,
    pub distribution: Distribution,
    pub verifier: Arc<Verifier>,
    pub images: Objects,
    pub keys: Objects,
    pub platforms: Objects,
    pub trustees: Objects,
    has_machines: AtomicBool,
}

impl Fixture {
    pub async fn new(env: &TestEnv, storage: Kind) -> Result<Self> {
        let verifier = Arc::new(Verifier::new(env, storage)?);
        env.state::<Ledger>().verifier.get_or_init(|| verifier.clone());
        let objects = |plural| env.objects(&format!("{GROUP}/{plural}"));
        let mut registry = Registry::start(&env.cluster().sandbox).await?;
        registry.address = env.route(Upstream::Http(registry.address)).await?;
        Ok(Self {
            env: env.clone(),
            registry,
            distribution: Distribution::new()?,
            verifier,
            images: objects("approvedimages"),
            keys: objects("attestationkeys"),
            platforms: objects("bootplatforms"),
            trustees: objects("trustees"),
            has_machines: AtomicBool::default(),
        })
    }

    /// A running controller, and an external Trustee that is its alone.
    pub async fn standard(env: &TestEnv) -> Result<(Self, Controller)> {
        let fixture = Self::new(env, Kind::Memory).await?;
        let controller = fixture.launch().start().await?;
        fixture.connect(json!({"takeOver": true})).await?;
        Ok((fixture, controller))
    }

    pub fn launch(&self) -> Launch {
        let launch = self.env.controller("pcr-store").value("checkInterval", json!(duration::format(CHECK_INTERVAL)));
        if self.env.has_faults() {
            // These runs share one rendering of the chart, and each has a registry of its own.
            return launch.env("HANDOVER_INSECURE_REGISTRY", self.registry.address.to_string());
        }
        launch.value("insecureRegistries", json!([self.registry.address]))
    }

    /// The URL at which the controller reaches the verifier.
    pub async fn verifier_url(&self) -> Result<String> {
        Ok(format!("http://{}", self.env.route(Upstream::Http(self.verifier.address)).await?))
    }

    /// Starts the verifier, and creates the Trustee `main` for it with these further fields of `external`.
    pub async fn connect(&self, mut external: Value) -> Result<()> {
        self.verifier.restart().await?;
        self.share_admin_key().await?;
        self.describe_machines().await?;
        external["adminKeySecretRef"] = json!({"name": "trustee-auth"});
        if external.get("url").is_none() {
            external["url"] = self.verifier_url().await?.into();
        }
        self.trustees.create(&object("Trustee", "main", json!({"external": external}))).await.map(drop)
    }

    /// Creates the default platform, once. It has Secure Boot on, and leaves PCR 7 unchecked.
    pub async fn describe_machines(&self) -> Result<()> {
        if !self.has_machines.swap(true, Ordering::SeqCst) {
            self.platforms.create(&object("BootPlatform", "default", json!({"secureBoot": true}))).await?;
        }
        Ok(())
    }

    /// Trusts a node's key, and waits until that is Ready.
    pub async fn trust(&self, name: &str, node: &Node) -> Result<Value> {
        self.keys.create(&object("AttestationKey", name, json!({"publicKey": node.public_key}))).await?;
        ready(&self.keys, name).await
    }

    pub async fn share_admin_key(&self) -> Result<()> {
        let key = lock(&self.verifier.admin).private.clone();
        self.env.register_secret(key.lines().nth(1).context("the key has no body")?);
        self.put_secret("trustee-auth", "private.key", &key).await
    }

    pub async fn put_secret(&self, name: &str, key: &str, value: &str) -> Result<()> {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": {key: STANDARD.encode(value)}});
        self.env.objects("v1/secrets").apply(&secret).await.map(drop)
    }

    /// Pushes an image with this GRUB and this kernel, and returns its reference.
    pub async fn push(&self, grub: u32, kernel: u32) -> Result<String> {
        self.distribution.image(grub, kernel)?.push(&self.registry).await
    }

    pub async fn approve(&self, name: &str, reference: &str) -> Result<()> {
        self.describe_machines().await?;
        self.images.create(&object("ApprovedImage", name, json!({"image": reference}))).await.map(drop)
    }

    /// Pushes and approves an image, and waits until it is Ready.
    pub async fn publish(&self, name: &str, grub: u32, kernel: u32) -> Result<Value> {
        self.approve(name, &self.push(grub, kernel).await?).await?;
        ready(&self.images, name).await
    }

    /// Waits until a list in the verifier has this many entries.
    pub async fn published(&self, name: &str, count: usize) -> Result<Vec<String>> {
        until(&format!("{count} entries in {name}"), async || {
            let list = self.verifier.list(name).await?;
            ensure!(list.len() == count, "it has {list:?}");
            Ok(list)
        })
        .await
    }

    /// Lifts the part of the rule that is about the verifier, as the scenario goes behind the controller's back.
    pub fn excuse(&self) {
        self.env.state::<Ledger>().excused.store(true, Ordering::SeqCst);
    }
}

/// The verifier of the test's fixture, which outlives the script.
pub fn verifier(env: &TestEnv) -> Option<Arc<Verifier>> {
    env.state::<Ledger>().verifier.get().cloned()
}

pub fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": GROUP, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// A condition of an object, or null.
pub fn condition<'a>(object: &'a Value, type_: &str) -> &'a Value {
    let mut all = object["status"]["conditions"].as_array().into_iter().flatten();
    all.find(|condition| condition["type"] == type_).unwrap_or(&Value::Null)
}

pub fn message<'a>(object: &'a Value, type_: &str) -> &'a str {
    condition(object, type_)["message"].as_str().unwrap_or_default()
}

/// Waits until a condition of the object's present generation has `value` in `field`.
async fn settled(objects: &Objects, name: &str, type_: &str, field: &str, value: &str) -> Result<Value> {
    until(&format!("{name} to have {type_} with {field} {value}"), async || {
        let object = objects.get(name).await?;
        ensure!(condition(&object, type_)[field] == value, "it has {}", object["status"]["conditions"]);
        let list: Vec<conditions::Condition> = serde_json::from_value(object["status"]["conditions"].clone())?;
        conditions::check(&list, object["metadata"]["generation"].as_i64()).map_err(anyhow::Error::msg)?;
        Ok(object)
    })
    .await
}

pub async fn reaches(objects: &Objects, name: &str, type_: &str, reason: &str) -> Result<Value> {
    settled(objects, name, type_, "reason", reason).await
}

/// Waits until a condition's message has these words.
pub async fn says(objects: &Objects, name: &str, type_: &str, words: &str) -> Result<Value> {
    until(&format!("{type_} of {name} to say {words:?}"), async || {
        let object = objects.get(name).await?;
        ensure!(message(&object, type_).contains(words), "it has {}", object["status"]["conditions"]);
        Ok(object)
    })
    .await
}

pub async fn ready(objects: &Objects, name: &str) -> Result<Value> {
    settled(objects, name, "Ready", "status", "True").await
}

/// Deletes an object, and waits until it is gone.
pub async fn remove(objects: &Objects, name: &str) -> Result<()> {
    objects.delete(name).await?;
    gone(objects, name).await
}

pub async fn gone(objects: &Objects, name: &str) -> Result<()> {
    until(&format!("{name} to go"), async || {
        let found = objects.find(name).await?;
        found.map_or(Ok(()), |object| Err(anyhow::anyhow!("it has {}", object["status"]["conditions"])))
    })
    .await
}

/// The value of a PCR in an image's status, or nothing.
pub fn pcr(image: &Value, id: u8) -> String {
    let found = image["status"]["pcrs"].as_array().into_iter().flatten().find(|pcr| pcr["id"] == id);
    found.and_then(|pcr| pcr["value"].as_str()).unwrap_or_default().to_owned()
}

/// Waits until the controller has looked at Trustee a few more times.
pub async fn some_checks_pass(controller: &Controller) -> Result<()> {
    controller.counts("handover_reconciles_total", &[("controller", "trustee")], 3).await
}

/// Leaves only these verbs in the chosen rules of the controller's Role in a namespace. The rest are as in the chart.
pub async fn withhold(env: &TestEnv, namespace: &str, chosen: impl Fn(&Value) -> bool, verbs: &[&str]) -> Result<()> {
    env.expect_forbidden();
    let roles = env.cluster().objects_in(namespace, "rbac.authorization.k8s.io/v1/roles");
    let mut role = roles.list().await?.pop().context("the chart made no Role")?;
    let mut rules = lock(&env.state::<ChartRules>().0).get_or_insert(role["rules"].take()).clone();
    rules
        .as_array_mut()
        .into_iter()
        .flatten()
        .filter(|rule| chosen(rule))
        .for_each(|rule| rule["verbs"] = json!(verbs));
    roles.patch(role["metadata"]["name"].as_str().unwrap_or_default(), &json!({"rules": rules})).await.map(drop)
}

#[derive(Default)]
struct ChartRules(Mutex<Option<Value>>);

/// A new public key in PEM, and the same as Trustee's claim.
pub fn attestation_key() -> Result<(String, String)> {
    let pem = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256)?.public_key_pem();
    let claim = pem.lines().filter(|line| !line.starts_with("-----")).collect();
    Ok((pem, claim))
}
