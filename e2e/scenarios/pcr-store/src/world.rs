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
    api::{ApprovedImage, AttestationKey, FINALIZER, IMPORTED},
    prediction::Prediction,
    trustee::values::{ACCESS, KEYS},
};
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{fixtures::image::Distribution, tpm::Node, verifier::Verifier};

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
    has_machines: AtomicBool,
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
            has_machines: AtomicBool::default(),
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

/// Waits until the controller has looked at Trustee a few more times.
pub async fn some_checks_pass(controller: &Controller) -> Result<()> {
    controller.counts("handover_reconciles_total", &[("controller", "trustee")], 3).await
}

/// A new public key in PEM, and the same as Trustee's claim.
pub fn attestation_key() -> Result<(String, String)> {
    let pem = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256)?.public_key_pem();
    let claim = pem.lines().filter(|line| !line.starts_with("-----")).collect();
    Ok((pem, claim))
}

/// Stored values replay and are held by the finalizer. An image is Ready only while the verifier holds its value, and
/// is gone only once the verifier does not. A key is Ready only while the verifier holds it, and reserves its paths.
pub async fn rule(stage: &Stage) -> Result<()> {
    let ledger = stage.state::<Ledger>();
    let Some(verifier) = ledger.verifier.get() else { return Ok(()) };
    if !ledger.excused.load(Ordering::SeqCst) {
        keys_are_as_they_say(stage, verifier).await?;
    }
    let images = stage.objects(&format!("{GROUP}/approvedimages"));
    let (before, held, after) = (images.list().await?, verifier.list("tpm_pcr4").await, images.list().await?);
    let held = held.ok().filter(|_| lock(&verifier.running).is_some());
    let mut seen = lock(&ledger.seen);
    for value in &after {
        let image: ApprovedImage = serde_json::from_value(value.clone())?;
        ensure!(image.predictions().all(Prediction::is_sound), "stored events do not replay: {value}");
        if image.predictions().next().is_some() {
            ensure!(finalizer::has(&image.metadata, FINALIZER), "values are stored without the finalizer: {value}");
            seen.insert(image.metadata.uid.unwrap_or_default(), pcr(value, 4));
        }
    }
    // Only a reading between two equal lists can be judged, and only from a verifier that runs and holds something.
    let (Some(held), true) = (held, before == after && !ledger.excused.load(Ordering::SeqCst)) else { return Ok(()) };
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

async fn keys_are_as_they_say(stage: &Stage, verifier: &Verifier) -> Result<()> {
    let keys = stage.objects(&format!("{GROUP}/attestationkeys"));
    let before = keys.list().await?;
    // Only a verifier that holds all of it can be judged: one that has restarted is being filled again.
    let (Ok(held), Ok(Some(access))) = (verifier.list(KEYS).await, verifier.storage.value(ACCESS)) else {
        return Ok(());
    };
    for value in keys.list().await?.into_iter().filter(|key| before.contains(key)) {
        // An imported key is withdrawn by a change to its original, which its own generation does not show.
        if value["metadata"]["annotations"][IMPORTED].is_string() {
            continue;
        }
        let (key, ready): (AttestationKey, _) = (serde_json::from_value(value.clone())?, condition(&value, "Ready"));
        let is_current = ready["observedGeneration"] == value["metadata"]["generation"];
        let Some(claim) = value["status"]["akPublic"].as_str().filter(|_| is_current && ready["status"] == "True")
        else {
            continue;
        };
        let has =
            |list: &Value| key.resources().iter().all(|it| list.as_array().is_some_and(|all| all.contains(&json!(it))));
        let is_held = held.iter().any(|it| it == claim) && has(&access["keys"][claim]) && has(&access["reserved"]);
        ensure!(is_held, "{} is Ready, but not in Trustee", value["metadata"]["name"]);
    }
    Ok(())
}
