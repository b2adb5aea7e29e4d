//! What every scenario has around it, and the safety rule.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use handover_common::{conditions, finalizer, lock};
use handover_lab::{Controller, Launch, Objects, Stage, registry::Registry, route::Upstream, until};
use pcr_store::{
    api::{ApprovedImage, FINALIZER},
    prediction::Prediction,
};
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{fixtures::image::Distribution, verifier::Verifier};

pub const GROUP: &str = "attestation.handover.dev/v1alpha1";

/// A registry, a verifier that does not run yet, and the stage's collections.
pub struct World {
    pub stage: Stage,
    pub registry: Registry,
    pub distribution: Distribution,
    pub verifier: Arc<Verifier>,
    pub images: Objects,
    pub keys: Objects,
    pub platforms: Objects,
    pub trustees: Objects,
}

/// What the safety rule knows of a run.
#[derive(Default)]
struct Ledger {
    verifier: OnceLock<Arc<Verifier>>,
    /// The last PCR 4 that was seen of each image, by UID.
    seen: Mutex<BTreeMap<String, String>>,
    excused: AtomicBool,
}

impl World {
    pub async fn new(stage: &Stage, storage: Kind) -> Result<Self> {
        let verifier = Arc::new(Verifier::new(stage, storage)?);
        stage.state::<Ledger>().verifier.get_or_init(|| verifier.clone());
        let objects = |plural| stage.objects(&format!("{GROUP}/{plural}"));
        let mut registry = Registry::start(&stage.cluster().sandbox).await?;
        registry.address = stage.route(Upstream::Http(registry.address)).await?;
        Ok(Self {
            stage: stage.clone(),
            registry,
            distribution: Distribution::new()?,
            verifier,
            images: objects("approvedimages"),
            keys: objects("attestationkeys"),
            platforms: objects("bootplatforms"),
            trustees: objects("trustees"),
        })
    }

    /// A running controller, and an external Trustee that is its alone.
    pub async fn standard(stage: &Stage) -> Result<(Self, Controller)> {
        let world = Self::new(stage, Kind::Memory).await?;
        let controller = world.launch().start().await?;
        world.connect(json!({"takeOver": true})).await?;
        Ok((world, controller))
    }

    pub fn launch(&self) -> Launch {
        let launch = self.stage.controller("pcr-store").value("checkInterval", json!("500ms"));
        if self.stage.has_faults() {
            // These runs share one rendering of the chart, and each has a registry of its own.
            return launch.env("HANDOVER_INSECURE_REGISTRY", self.registry.address.to_string());
        }
        launch.value("insecureRegistries", json!([self.registry.address]))
    }

    /// The URL at which the controller reaches the verifier.
    pub async fn verifier_url(&self) -> Result<String> {
        Ok(format!("http://{}", self.stage.route(Upstream::Http(self.verifier.address)).await?))
    }

    /// Starts the verifier, and creates the Trustee `main` for it with these further fields of `external`.
    pub async fn connect(&self, mut external: Value) -> Result<()> {
        self.verifier.restart().await?;
        self.share_admin_key().await?;
        external["adminKeySecretRef"] = json!({"name": "trustee-auth"});
        if external.get("url").is_none() {
            external["url"] = self.verifier_url().await?.into();
        }
        self.trustees.create(&object("Trustee", "main", json!({"external": external}))).await.map(drop)
    }

    pub async fn share_admin_key(&self) -> Result<()> {
        let key = lock(&self.verifier.admin).private.clone();
        self.stage.conceal(key.lines().nth(1).context("the key has no body")?);
        self.put_secret("trustee-auth", "private.key", &key).await
    }

    pub async fn put_secret(&self, name: &str, key: &str, value: &str) -> Result<()> {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": {key: STANDARD.encode(value)}});
        self.stage.objects("v1/secrets").apply(&secret).await.map(drop)
    }

    /// Pushes an image with this GRUB and this kernel, and returns its reference.
    pub async fn push(&self, grub: u32, kernel: u32) -> Result<String> {
        self.distribution.image(grub, kernel)?.push(&self.registry).await
    }

    pub async fn approve(&self, name: &str, reference: &str) -> Result<()> {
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
        self.stage.state::<Ledger>().excused.store(true, Ordering::SeqCst);
    }
}

/// The verifier of the stage's world, which outlives the script.
pub fn verifier(stage: &Stage) -> Option<Arc<Verifier>> {
    stage.state::<Ledger>().verifier.get().cloned()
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

/// A new public key in PEM, and the same as Trustee's claim.
pub fn attestation_key() -> Result<(String, String)> {
    let pem = rcgen::KeyPair::generate()?.public_key_pem();
    let claim = pem.lines().filter(|line| !line.starts_with("-----")).collect();
    Ok((pem, claim))
}

/// Stored values replay and are held by the finalizer. An image is Ready only while the verifier holds its value, and
/// is gone only once the verifier does not.
pub async fn rule(stage: &Stage) -> Result<()> {
    let ledger = stage.state::<Ledger>();
    let Some(verifier) = ledger.verifier.get() else { return Ok(()) };
    let images = stage.objects(&format!("{GROUP}/approvedimages"));
    let (before, held, after) = (images.list().await?, verifier.list("tpm_pcr4").await, images.list().await?);
    let mut seen = lock(&ledger.seen);
    for value in &after {
        let image: ApprovedImage = serde_json::from_value(value.clone())?;
        ensure!(image.predictions().all(Prediction::is_sound), "stored events do not replay: {value}");
        if image.predictions().next().is_some() {
            ensure!(finalizer::has(&image.metadata, FINALIZER), "values are stored without the finalizer: {value}");
            seen.insert(image.metadata.uid.unwrap_or_default(), pcr(value, 4));
        }
    }
    // Only a reading between two equal lists can be judged, and only from a verifier that holds something.
    let (Ok(held), true) = (held, before == after && !ledger.excused.load(Ordering::SeqCst)) else { return Ok(()) };
    for image in after.iter().filter(|image| image["metadata"]["deletionTimestamp"].is_null()) {
        let is_ready = condition(image, "Ready")["status"] == "True";
        ensure!(
            !is_ready || held.contains(&pcr(image, 4)),
            "{} is Ready, but not in Trustee",
            image["metadata"]["name"]
        );
    }
    // A withdrawn image's value may rightly live on as a mixed state of two others, but not of fewer.
    for value in seen.values().filter(|_| after.len() < 2) {
        let approved = after.iter().any(|image| pcr(image, 4) == *value);
        ensure!(approved || !held.contains(value), "an image is gone, but Trustee still holds {value}");
    }
    Ok(())
}
