//! The chains of `ApprovedImage`, `AttestationKey` and `BootPlatform`, which all feed one Trustee.

use anyhow::{Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use handover_lab::{
    Controller, Objects, TestEnv,
    chain::{Chain, Driver, Field, conditions_of},
    until,
};
use pcr_store::{
    api::{BootPlatformSpec, IMPORTED},
    boot::efi,
    trustee::values::NAMES,
};
use serde_json::{Value, json};

use crate::{
    fixture::{Fixture, attestation_key, object, pcr},
    generated::{
        image::{Image, Tar},
        pe::Pe,
    },
};

pub struct Approvals {
    fixture: Fixture,
    controller: Controller,
    /// The image that each platform is tried with.
    image: String,
}

impl Approvals {
    pub async fn start(env: &TestEnv) -> Result<(Self, Vec<Chain>)> {
        let (fixture, controller) = Fixture::standard(env).await?;
        let machine = json!(BootPlatformSpec::from(&fixture.distribution.machine()));
        fixture.platforms.create(&object("BootPlatform", "keyed", machine.clone())).await?;
        fixture.platforms.create(&object("BootPlatform", "open", json!({"secureBoot": false}))).await?;
        for name in ["first", "second"] {
            fixture.put_secret(name, ".dockerconfigjson", r#"{"auths": {}}"#).await?;
        }
        let uki = Tar::default().file("boot/EFI/Linux/6.12.efi", Pe::uki(257, "kernel").build());
        let (image, uki) = (fixture.push(1, 1).await?, Image(vec![uki.gzip()?]).push(&fixture.registry).await?);
        let chains = [images(&image, &uki), keys()?, platforms(&fixture, &machine)].concat();
        Ok((Self { fixture, controller, image }, chains))
    }

    /// What Trustee holds after all those edits is what a new process gives an empty one.
    pub async fn ensure_nothing_lingers(&self) -> Result<()> {
        let values = async || {
            let mut values = Vec::new();
            for name in NAMES {
                values.push(self.fixture.verifier.read(name).await?);
            }
            anyhow::Ok(values)
        };
        let before = values().await?;
        self.fixture.excuse();
        self.controller.process().kill();
        self.fixture.verifier.restart().await?;
        self.controller.restart(&self.fixture.env).await?;
        until("the same values", async || {
            let now = values().await?;
            ensure!(now == before, "Trustee held {before:?}, and holds {now:?}");
            Ok(())
        })
        .await
    }
}

fn refs(name: &str) -> Value {
    json!([{"name": name}])
}

fn images(image: &str, uki: &str) -> Vec<Chain> {
    let of = |image: &str, field| Chain::new(&object("ApprovedImage", "$", json!({"image": image})), [field]);
    let chain = |field| of(image, field);
    let platforms = Field::spec("platformRefs", refs("keyed"), json!([{"name": "open"}, {"name": "keyed"}]));
    let secrets = Field::spec("imagePullSecrets", refs("first"), refs("second"));
    vec![
        chain(Field::spec("image", image, image).required().broken(uki, "immutable")).unseen(),
        chain(secrets.broken(refs("No Name"), "should match").odd(refs("absent"))).unseen(),
        chain(platforms.broken(refs("absent"), "PlatformNotFound")),
        chain(Field::spec("chain", "shim-grub", "auto").broken("lilo", "lilo").broken("uki", "Stalled")).unseen(),
        chain(Field::spec("overrides.kernelEvents", 2, 0).broken(3, "less than or equal to 2")),
        chain(Field::spec("overrides.shimVersion", "15.8", "16.1").broken("1.0", "is not modelled")).unseen(),
        of(uki, Field::spec("overrides.systemdVersion", 256, 258).broken(70_000, "65535").broken(1, "not modelled"))
            .unseen(),
        chain(Field::annotation(IMPORTED, "true", "").odd("?")).unseen(),
    ]
}

fn keys() -> Result<Vec<Chain>> {
    let pem = || anyhow::Ok(attestation_key()?.0);
    let base = object("AttestationKey", "$", json!({"publicKey": pem()?}));
    let key = Field::spec("publicKey", pem()?, pem()?).required().broken("x".repeat(9000), "8192");
    let resources = Field::spec("resources", json!(["disks/$/*"]), json!([]));
    Ok(vec![
        Chain::new(&base, [key.broken("not a key", "InvalidKey")]),
        Chain::new(
            &base,
            [resources.broken(json!(["default/node"]), "should match").broken(json!(["a/b*/c"]), "should match")],
        ),
        Chain::new(&base, [Field::annotation(IMPORTED, "a", "b").odd("?")]).unseen(),
    ])
}

fn platforms(fixture: &Fixture, machine: &Value) -> Vec<Chain> {
    let chain = |field| Chain::new(&object("BootPlatform", "$", machine.clone()), [field]);
    let list = |before: &[u8], mark| {
        STANDARD.encode([before, &efi::list_of_one(efi::SHA256, efi::SHIM, &[mark; 32])].concat())
    };
    let lists = |path, before: &[u8]| {
        chain(Field::spec(path, list(before, 1), list(before, 2)).broken("?", "not base64").broken("AAAA", "Invalid"))
    };
    let (keys, level) = (fixture.distribution.firmware.list(), |year| format!("sbat,1,{year}010100\ngrub,1\n"));
    let phases = Field::spec("phases", json!(["os-separator"]), json!([]))
        .broken(json!(["ready", "sysinit"]), "once each")
        .broken(vec!["os-separator"; 20_000], "at most 16 phases");
    let additions = Field::spec("ukiAdditions", json!([{"commandLine": "quiet"}]), json!([{"digest": "0".repeat(64)}]));
    vec![
        chain(Field::spec("secureBoot", false, true).required()),
        lists("variables.pk", &keys),
        lists("variables.kek", &keys),
        lists("variables.db", &keys),
        lists("variables.dbx", &[]),
        lists("mokList", &[]),
        lists("mokListX", &[]),
        chain(Field::spec("sbatLevel", level(2098), level(2099)).broken("level", "does not begin")),
        chain(Field::spec("failedBootOptions", 1, 2).broken(33, "32").broken(-1, "failedBootOptions")),
        chain(phases),
        // The image that a platform is tried with has no UKI.
        chain(additions.broken(json!([{}]), "exactly one of").broken(json!([{"digest": "0"}]), "should match"))
            .unseen(),
    ]
}

impl Driver for Approvals {
    fn collection(&self, kind: &str, _: &str) -> Objects {
        match kind {
            "AttestationKey" => self.fixture.keys.clone(),
            "BootPlatform" => self.fixture.platforms.clone(),
            _ => self.fixture.images.clone(),
        }
    }

    async fn create(&self, name: &str, manifest: &Value) -> Result<()> {
        self.collection(manifest["kind"].as_str().unwrap_or_default(), name).apply(manifest).await?;
        if manifest["kind"] == "BootPlatform" {
            let spec = json!({"image": self.image, "platformRefs": refs(name)});
            self.fixture.images.create(&object("ApprovedImage", name, spec)).await?;
        }
        Ok(())
    }

    async fn observe(&self, kind: &str, name: &str) -> Result<Value> {
        let mut object = self.reporter(kind).get(name).await?;
        let conditions = conditions_of(&object)?;
        ensure!(conditions[0].starts_with("Ready=True"), "{conditions:?}");
        let (list, value) = match object["status"]["akPublic"].as_str() {
            Some(key) => ("trusted_aks", key.to_owned()),
            None => ("tpm_pcr4", pcr(&object, 4)),
        };
        ensure!(self.fixture.verifier.list(list).await?.contains(&value), "it is Ready, and not in {list}");
        let mut status = object["status"].take();
        // The digest of the inputs covers the names of the platforms.
        (status["conditions"], status["observedGeneration"], status["inputs"]) =
            (json!(conditions), json!(0), json!(0));
        Ok(status)
    }

    async fn reported_errors(&self, kind: &str, name: &str) -> Result<String> {
        Ok(conditions_of(&self.reporter(kind).get(name).await?)?.join("\n"))
    }
}

impl Approvals {
    /// A platform has no status, so its image speaks for it.
    fn reporter(&self, kind: &str) -> &Objects {
        if kind == "AttestationKey" { &self.fixture.keys } else { &self.fixture.images }
    }
}
