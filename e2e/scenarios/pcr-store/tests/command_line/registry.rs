//! The program itself, against a registry.

use anyhow::Result;
use handover_lab::{
    Sandbox,
    pki::Authority,
    registry::{Fault, Registry},
};
use pcr_store_scenarios::generated::image::{Distribution, Image, MANIFEST, Tar, descriptor};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::{assert_fails, run};

struct PushedImage {
    sandbox: Sandbox,
    registry: Registry,
    os: Distribution,
    image: Image,
    reference: String,
}

impl PushedImage {
    async fn new() -> Result<Self> {
        let (sandbox, os) = (Sandbox::new()?, Distribution::new()?);
        let (registry, image) = (Registry::start(&sandbox).await?, os.image(1, 1)?);
        let reference = image.push(&registry).await?;
        Ok(Self { sandbox, registry, os, image, reference })
    }

    async fn predict(&self, source: &str, more: &[&str]) -> Result<Value> {
        run(&[&["predict", source, "--insecure-registry", &self.registry.address.to_string()], more].concat()).await
    }

    fn path(&self, name: &str) -> String {
        self.sandbox.dir().join(name).display().to_string()
    }
}

pub async fn a_digest_a_tag_an_index_and_a_layout_give_the_same_values() -> Result<()> {
    let pushed = PushedImage::new().await?;
    let expected = pushed.predict(&pushed.reference, &[]).await?;
    assert_eq!(expected["pcrs"][0]["events"][2]["id"], "Pcr4Shim");
    let other = pushed.os.image(2, 2)?;
    pushed.image.write(pushed.path("layout").as_ref())?;
    let tagged = |tag: &str| format!("{}/os:{tag}", pushed.registry.address);
    assert_eq!(pushed.predict(&tagged("latest"), &[]).await?, expected);
    assert_eq!(pushed.predict(&format!("oci:{}", pushed.path("layout")), &[]).await?, expected);

    other.push(&pushed.registry).await?;
    let entries = [(&other, "arm64"), (&pushed.image, "amd64")].map(|(image, architecture)| {
        let mut entry = descriptor(MANIFEST, image.manifest().to_string().as_bytes());
        entry["platform"] = json!({"os": "linux", "architecture": architecture});
        entry
    });
    for (tag, entries) in [("both", &entries[..]), ("arm", &entries[..1])] {
        let index =
            json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": entries});
        pushed.registry.push_manifest("os", tag, &index).await?;
    }
    assert_eq!(pushed.predict(&tagged("both"), &[]).await?, expected);
    assert_fails(pushed.predict(&tagged("arm"), &[]).await, "linux/amd64");
    assert_fails(run(&["predict", &pushed.reference]).await, "--insecure-registry");
    Ok(())
}

pub async fn nothing_is_used_or_cached_before_its_digest_holds() -> Result<()> {
    let pushed = PushedImage::new().await?;
    let cache = pushed.path("cache");
    for fault in [Fault::CorruptLayers, Fault::ShortLayers, Fault::CorruptManifests] {
        pushed.registry.inject(Some(fault));
        assert_fails(pushed.predict(&pushed.reference, &["--cache-dir", &cache]).await, "does not match its digest");
    }
    assert!(!std::fs::exists(&cache)?);
    Ok(())
}

pub async fn a_second_image_downloads_only_its_new_layers() -> Result<()> {
    let pushed = PushedImage::new().await?;
    let (cache, second) = (pushed.path("cache"), pushed.os.image(1, 2)?);
    let second = Image([&pushed.image.0[..2], &second.0[2..]].concat()).push(&pushed.registry).await?;
    pushed.predict(&pushed.reference, &["--cache-dir", &cache]).await?;
    let cached = pushed.predict(&second, &["--cache-dir", &cache]).await?;
    assert_eq!(pushed.registry.pulled().len(), 4);
    assert_eq!(cached, pushed.predict(&second, &[]).await?);
    Ok(())
}

pub async fn a_login_is_exchanged_for_tokens_as_often_as_they_run_out() -> Result<()> {
    let pushed = PushedImage::new().await?;
    let host = pushed.registry.address.to_string();
    pushed.registry.require_login("robot", "secret", &format!("http://{host}"));
    assert_fails(pushed.predict(&pushed.reference, &[]).await, "there is no login");
    let logins = json!({"auths": {format!("{host}/os"): {"username": "stale", "password": "x"}, host: {"username": "robot", "password": "secret"}}});
    pushed.sandbox.write("auth.json", format!("\u{feff}{logins}"))?;
    pushed.predict(&pushed.reference, &["--authfile", &pushed.path("auth.json")]).await.map(drop)
}

pub async fn a_path_in_an_image_cannot_forge_a_line() -> Result<()> {
    let pushed = PushedImage::new().await?;
    let mut image = pushed.image.clone();
    image.0[2] = Tar::default().file("usr/lib/modules/6\nerror: forged\x1b[2J/vmlinuz", "junk").gzip()?;
    let error = pushed.predict(&image.push(&pushed.registry).await?, &[]).await.unwrap_err().to_string();
    assert!(error.contains(r"6\nerror: forged\u{1b}[2J/vmlinuz is not") && !error.contains('\x1b'), "{error}");
    Ok(())
}

pub async fn an_unknown_authority_is_answered_with_its_flag() -> Result<()> {
    let (acceptor, listener) = (Authority::new()?.acceptor()?, TcpListener::bind("127.0.0.1:0").await?);
    let reference = format!("{}/os", listener.local_addr()?);
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let _refused = acceptor.accept(stream).await;
        }
    });
    assert_fails(run(&["predict", &reference]).await, "see --registry-ca");
    Ok(())
}
