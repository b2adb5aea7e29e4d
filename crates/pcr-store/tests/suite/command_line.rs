//! The program itself, against a registry.

use std::process::Command;

use anyhow::Result;
use handover_lab::{
    Sandbox,
    registry::{Fault, Registry},
};
use pcr_store::boot::efi;
use pcr_store_scenarios::fixtures::image::{Distribution, Image, MANIFEST, Tar, descriptor};
use serde_json::{Value, json};

use crate::assert_fails;

/// Runs `pcr-store ARGS -o json`. An error is what it printed.
pub async fn run(args: &[&str]) -> Result<Value> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pcr-store"));
    command.args(args).args(["-o", "json"]).env("NO_PROXY", "*").env_remove("HOME").env_remove("XDG_RUNTIME_DIR");
    Ok(serde_json::from_str(&handover_lab::output(command, "").await?)?)
}

struct Setting {
    sandbox: Sandbox,
    registry: Registry,
    os: Distribution,
    image: Image,
    reference: String,
}

impl Setting {
    async fn new() -> Result<Self> {
        handover_runtime::process::install_tls_provider();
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

#[tokio::test]
async fn a_digest_a_tag_an_index_and_a_layout_give_the_same_values() -> Result<()> {
    let setting = Setting::new().await?;
    let expected = setting.predict(&setting.reference, &[]).await?;
    assert_eq!(expected["pcrs"][0]["events"][2]["id"], "Pcr4Shim");
    let other = setting.os.image(2, 2)?;
    setting.image.write(setting.path("layout").as_ref())?;
    let tagged = |tag: &str| format!("{}/os:{tag}", setting.registry.address);
    assert_eq!(setting.predict(&tagged("latest"), &[]).await?, expected);
    assert_eq!(setting.predict(&format!("oci:{}", setting.path("layout")), &[]).await?, expected);

    other.push(&setting.registry).await?;
    let entries = [(&other, "arm64"), (&setting.image, "amd64")].map(|(image, architecture)| {
        let mut entry = descriptor(MANIFEST, image.manifest().to_string().as_bytes());
        entry["platform"] = json!({"os": "linux", "architecture": architecture});
        entry
    });
    for (tag, entries) in [("both", &entries[..]), ("arm", &entries[..1])] {
        let index =
            json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": entries});
        setting.registry.push_manifest("os", tag, &index).await?;
    }
    assert_eq!(setting.predict(&tagged("both"), &[]).await?, expected);
    assert_fails(setting.predict(&tagged("arm"), &[]).await, "linux/amd64");
    assert_fails(run(&["predict", &setting.reference]).await, "--insecure-registry");
    Ok(())
}

#[tokio::test]
async fn nothing_is_used_or_cached_before_its_digest_holds() -> Result<()> {
    let setting = Setting::new().await?;
    let cache = setting.path("cache");
    for fault in [Fault::CorruptLayers, Fault::ShortLayers, Fault::CorruptManifests] {
        setting.registry.inject(Some(fault));
        assert_fails(setting.predict(&setting.reference, &["--cache-dir", &cache]).await, "does not match its digest");
    }
    assert!(!std::fs::exists(&cache)?);
    Ok(())
}

#[tokio::test]
async fn a_second_image_downloads_only_its_new_layers() -> Result<()> {
    let setting = Setting::new().await?;
    let (cache, second) = (setting.path("cache"), setting.os.image(1, 2)?);
    let second = Image([&setting.image.0[..2], &second.0[2..]].concat()).push(&setting.registry).await?;
    setting.predict(&setting.reference, &["--cache-dir", &cache]).await?;
    let cached = setting.predict(&second, &["--cache-dir", &cache]).await?;
    assert_eq!(setting.registry.pulled().len(), 4);
    assert_eq!(cached, setting.predict(&second, &[]).await?);
    Ok(())
}

#[tokio::test]
async fn a_login_is_exchanged_for_tokens_as_often_as_they_run_out() -> Result<()> {
    let setting = Setting::new().await?;
    let host = setting.registry.address.to_string();
    setting.registry.require_login("robot", "secret", &format!("http://{host}"));
    assert_fails(setting.predict(&setting.reference, &[]).await, "there is no login");
    let logins = json!({"auths": {format!("{host}/os"): {"username": "stale", "password": "x"}, host: {"username": "robot", "password": "secret"}}});
    setting.sandbox.write("auth.json", format!("\u{feff}{logins}"))?;
    setting.predict(&setting.reference, &["--authfile", &setting.path("auth.json")]).await.map(drop)
}

#[tokio::test]
async fn a_path_in_an_image_cannot_forge_a_line() -> Result<()> {
    let setting = Setting::new().await?;
    let mut image = setting.image.clone();
    image.0[2] = Tar::default().file("usr/lib/modules/6\nerror: forged\x1b[2J/vmlinuz", "junk").gzip()?;
    let error = setting.predict(&image.push(&setting.registry).await?, &[]).await.unwrap_err().to_string();
    assert!(error.contains(r"6\nerror: forged\u{1b}[2J/vmlinuz is not") && !error.contains('\x1b'), "{error}");
    Ok(())
}

#[tokio::test]
async fn a_platform_is_read_from_files_as_people_write_them() -> Result<()> {
    let setting = Setting::new().await?;
    let variable = |namespace, name, content: &[u8]| {
        setting.sandbox.write(&format!("vars/{}", efi::file_name(namespace, name)), [&[7, 0, 0, 0], content].concat())
    };
    variable(efi::GLOBAL, "PK", &setting.os.firmware.list())?;
    let (vars, level) = (setting.path("vars"), setting.path("level"));
    assert_fails(
        run(&["platform", "--efivars", &vars]).await,
        "has no SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c",
    );
    variable(efi::GLOBAL, "SecureBoot", &[1])?;
    setting.sandbox.write("level", "\u{feff}sbat,1,2030010100\r\nshim,4")?;
    let platform =
        run(&["platform", "lab", "--efivars", &vars, "--sbat-level", &level, "--phases", "Enter-Initrd"]).await?;
    assert_eq!(platform["spec"]["sbatLevel"], "sbat,1,2030010100\nshim,4\n");
    assert_eq!((&platform["metadata"]["name"], &platform["spec"]["phases"]), (&json!("lab"), &json!(["enter-initrd"])));

    let built_in = efi::list_of_one(efi::X509, efi::SHIM, &setting.os.vendor.authority);
    variable(efi::SHIM, "MokListRT", &[built_in, setting.os.firmware.list()].concat())?;
    variable(efi::SHIM, "MokListTrustedRT", &[1])?;
    assert_fails(run(&["platform", "--efivars", &vars]).await, "pass --shim");
    let shim = pcr_store_scenarios::fixtures::pe::Pe::shim("16.1", &setting.os.vendor.authority, &[]);
    setting.sandbox.write("shim.efi", shim.build())?;
    let platform = run(&["platform", "--efivars", &vars, "--shim", &setting.path("shim.efi")]).await?;
    assert_eq!(platform["spec"]["mokList"], platform["spec"]["variables"]["pk"]);
    variable(efi::SHIM, "MokSBStateRT", &[1])?;
    assert_fails(run(&["platform", "--efivars", &vars]).await, "not modelled");
    Ok(())
}
