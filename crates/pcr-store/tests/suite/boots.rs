//! Whole boots of generated binaries, through the program's `predict`, `explain` and `platform`.
//!
//! Each test plays the firmware, shim and the stub, from their specifications: it writes the event log and extends the
//! PCRs without the code under test. The events are those that the recorded boots have.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use pcr_store::boot::efi;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::{
    assert_fails,
    generated::{
        image::{Distribution, GRUB, Image, KERNEL, SHIM, Tar},
        pe::{LEVEL, Pe, words},
        signer::{OWNER, Signer, sign},
    },
};

/// A GUID as it is written, and as it is stored.
type Guid = (&'static str, &'static [u8; 16]);

const GLOBAL: Guid =
    ("8be4df61-93ca-11d2-aa0d-00e098032b8c", b"\x61\xdf\xe4\x8b\xca\x93\xd2\x11\xaa\x0d\x00\xe0\x98\x03\x2b\x8c");
const DATABASE: Guid =
    ("d719b2cb-3d3a-4596-a3bc-dad00e67656f", b"\xcb\xb2\x19\xd7\x3a\x3d\x96\x45\xa3\xbc\xda\xd0\x0e\x67\x65\x6f");
const SHIM_LOCK: Guid =
    ("605dab50-e046-4300-abb6-3dd810dd8b23", b"\x50\xab\x5d\x60\x46\xe0\x00\x43\xab\xb6\x3d\xd8\x10\xdd\x8b\x23");
const X509: &[u8] = b"\xa1\x59\xc0\xa5\xe4\x94\xa7\x4a\x87\xb5\xab\x15\x5c\x2b\xf0\x72";
const SHA256: &[u8] = b"\x26\x16\xc4\xc1\x4c\x50\x92\x40\xac\xa9\x41\xf9\x36\x93\x43\x28";

const SEPARATOR: usize = 4;
const IPL: usize = 0xd;
const CONFIG: usize = 0x8000_0001;
const APPLICATION: usize = 0x8000_0003;
const ACTION: usize = 0x8000_0007;
const AUTHORITY: usize = 0x8000_00e0;
const CALLING: &[u8] = b"Calling EFI Application from Boot Option";

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// An EFI_SIGNATURE_LIST of one entry.
fn list(kind: &[u8], owner: &[u8], content: &[u8]) -> Vec<u8> {
    [kind, &words([44 + content.len(), 0, 16 + content.len()]), owner, content].concat()
}

/// Runs `pcr-store ARGS -o json`. An error is what it printed.
fn run(args: &[&str]) -> Result<Value> {
    let output = Command::new(env!("CARGO_BIN_EXE_pcr-store")).args(args).args(["-o", "json"]).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap())?;
        Ok(fs::write(path, content)?)
    }
}

/// A machine in the middle of a boot.
struct Model {
    folder: Folder,
    pcrs: [[u8; 32]; 16],
    log: Vec<u8>,
    /// What `platform` should say of it.
    platform: Value,
}

impl Model {
    /// One that has `authority` in db, up to the start of the boot option that works.
    fn power_on(secure_boot: bool, authority: &[u8], failed_options: usize) -> Self {
        // A SHA-1 bank comes first, as in real logs.
        let spec = [&b"Spec ID Event03\0"[..], &[0; 8], &words([2]), &[4, 0, 20, 0, 11, 0, 32, 0, 0]].concat();
        let log = [&words([0, 3])[..], &[0; 20], &words([spec.len()]), &spec].concat();
        let [pk, kek, db] = [b"platform", b"exchange", authority].map(|key| list(X509, &OWNER, key));
        let dbx = list(SHA256, &OWNER, &[9; 32]);
        let [a, b, c, d] = [&pk, &kek, &db, &dbx].map(|lists| STANDARD.encode(lists));
        let variables = json!({"pk": a, "kek": b, "db": c, "dbx": d});
        let platform = json!({"secureBoot": secure_boot, "variables": variables, "failedBootOptions": failed_options});
        let mut model = Self { folder: Folder::new(), pcrs: Default::default(), log, platform };
        model.measure(0, 8, b"the firmware's version, which is not predicted");
        let state = vec![u8::from(secure_boot)];
        for (guid, name, content) in [
            (GLOBAL, "SecureBoot", state),
            (GLOBAL, "PK", pk),
            (GLOBAL, "KEK", kek),
            (DATABASE, "db", db),
            (DATABASE, "dbx", dbx),
        ] {
            model.variable(CONFIG, guid, name, &content);
            model.folder.write(&format!("efivars/{name}-{}", guid.0), [vec![7, 0, 0, 0], content].concat()).unwrap();
        }
        model.measure(7, SEPARATOR, &[0; 4]);
        model.measure(4, ACTION, CALLING);
        model.measure(4, SEPARATOR, &[0; 4]);
        for _ in 0..failed_options {
            model.measure(4, ACTION, b"Returning from EFI Application from Boot Option");
            model.measure(4, ACTION, CALLING);
        }
        model
    }

    fn extend(&mut self, pcr: usize, kind: usize, digest: [u8; 32], data: &[u8]) {
        self.pcrs[pcr] = Sha256::digest([self.pcrs[pcr], digest].concat()).into();
        self.log.extend(
            [&words([pcr, kind, 2])[..], &[4, 0], &[1; 20], &[11, 0], &digest, &words([data.len()]), data].concat(),
        );
    }

    fn measure(&mut self, pcr: usize, kind: usize, data: &[u8]) {
        self.extend(pcr, kind, Sha256::digest(data).into(), data);
    }

    /// A UEFI_VARIABLE_DATA, in PCR 7.
    fn variable(&mut self, kind: usize, guid: Guid, name: &str, content: &[u8]) {
        self.measure(
            7,
            kind,
            &[&guid.1[..], &words([name.len(), 0, content.len(), 0]), &utf16(name), content].concat(),
        );
    }

    fn load(&mut self, binary: &Pe) {
        self.extend(4, APPLICATION, binary.digest().0, &[0; 32]);
    }

    /// Checks that the program says the same of `image`, in exactly the PCRs `ids`. Returns the arguments of `explain`.
    fn check(&self, image: &Tar, flags: &[&str], ids: &[usize]) -> Result<Vec<String>> {
        let [layout, efivars, log] = ["image", "efivars", "log"].map(|name| self.folder.path(name));
        Image(vec![image.gzip()?]).write(layout.as_ref())?;
        // As an editor on Windows saves it.
        self.folder.write(
            "image/index.json",
            format!("\u{feff}{}", fs::read_to_string(self.folder.path("image/index.json"))?),
        )?;
        self.folder.write("log", &self.log)?;
        let source = format!("oci:{layout}");
        let machine = [&[&source, "--efivars", &efivars], flags].concat();

        let predicted = run(&[&["predict"], &machine[..]].concat())?;
        let found = predicted["pcrs"].as_array().unwrap().iter().map(|pcr| json!([pcr["id"], pcr["value"]]));
        assert_eq!(
            Vec::from_iter(found),
            Vec::from_iter(ids.iter().map(|id| json!([id, hex::encode(self.pcrs[*id])])))
        );
        let explain = [&["explain", "--event-log", &log], &machine[..]].concat();
        assert_eq!(run(&explain)?["matches"], true);
        assert_eq!(run(&["platform", "--event-log", &log])?["spec"], self.platform);
        assert_eq!(run(&["platform", "--efivars", &efivars])?["spec"]["variables"], self.platform["variables"]);
        Ok(explain.into_iter().map(str::to_owned).collect())
    }
}

#[test]
fn shim_and_grub_with_secure_boot_on_and_off() -> Result<()> {
    let (firmware, vendor) = (Signer::with_intermediate("firmware")?, Signer::with_intermediate("vendor")?);
    let revoked = list(SHA256, &OWNER, &[8; 32]);
    let (shim, grub, kernel) =
        (Pe::shim("15.8", &vendor.authority, &revoked), Pe::grub("debian", "2.06"), Pe::new("k"));
    let image = (Tar::default().file(SHIM, sign(&shim, &[&firmware])?))
        .file(GRUB, sign(&grub, &[&vendor])?)
        .file(KERNEL, sign(&kernel, &[&vendor])?);
    for is_on in [true, false] {
        let mut model = Model::power_on(is_on, &firmware.authority, 0);
        if is_on {
            model.variable(AUTHORITY, DATABASE, "db", &[&OWNER, &firmware.authority[..]].concat());
        }
        model.load(&shim);
        model.measure(14, IPL, &list(X509, SHIM_LOCK.1, &vendor.authority));
        model.measure(14, IPL, &revoked);
        model.variable(AUTHORITY, SHIM_LOCK, "SbatLevel", if is_on { LEVEL } else { "sbat,1,2021030218\n" }.as_bytes());
        model.measure(14, IPL, &[1]);
        model.load(&grub);
        model.measure(8, IPL, b"grub_cmd: linux, which is not predicted");
        if is_on {
            model.variable(AUTHORITY, SHIM_LOCK, "MokListRT", &[SHIM_LOCK.1, &vendor.authority[..]].concat());
            // This GRUB has shim verify the kernel twice.
            model.load(&kernel);
            model.load(&kernel);
        }
        let explain = model.check(&image, &[], &[4, 7, 11, 14])?;
        if is_on {
            let once = Vec::from_iter(explain.iter().map(String::as_str).chain(["--kernel-events", "1"]));
            assert_fails(run(&once), "PCR 4, event 6: predicted no more");
        }
    }
    Ok(())
}

#[test]
fn a_uki_without_secure_boot_as_it_is_and_after_a_failed_option_with_a_command_line() -> Result<()> {
    let (uki, kernel) = (Pe::uki(257, "k"), Pe::new("k"));
    let image = Tar::default().file("boot/EFI/Linux/6.12.efi", uki.build());
    for is_plain in [true, false] {
        let mut model = Model::power_on(false, b"unused", usize::from(!is_plain));
        model.load(&uki);
        for name in [".linux", ".osrel", ".cmdline", ".initrd", ".uname", ".sbat"] {
            model.measure(11, IPL, format!("{name}\0").as_bytes());
            model.measure(11, IPL, &uki.0.iter().find(|(section, _)| section == name).unwrap().1);
        }
        let mut flags = Vec::new();
        if !is_plain {
            model.measure(12, IPL, &utf16("console=ttyS0\0"));
            model.platform["ukiAdditions"] = json!([{"commandLine": "console=ttyS0"}]);
            flags = vec!["--failed-boot-options", "1", "--uki-addition", "console=ttyS0"];
        }
        model.load(&kernel);
        model.check(&image, &flags, &[4, 7, 11, 12, 14])?;
    }
    Ok(())
}

#[test]
fn a_platform_is_read_from_files_as_people_write_them() -> Result<()> {
    let (folder, os) = (Folder::new(), Distribution::new()?);
    let variable = |namespace, name, content: &[u8]| {
        folder.write(&format!("vars/{}", efi::file_name(namespace, name)), [&[7, 0, 0, 0], content].concat())
    };
    variable(efi::GLOBAL, "PK", &os.firmware.list())?;
    let (vars, level) = (folder.path("vars"), folder.path("level"));
    assert_fails(run(&["platform", "--efivars", &vars]), "has no SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c");
    variable(efi::GLOBAL, "SecureBoot", &[1])?;
    folder.write("level", "\u{feff}sbat,1,2030010100\r\nshim,4")?;
    let platform = run(&["platform", "lab", "--efivars", &vars, "--sbat-level", &level, "--phases", "Enter-Initrd"])?;
    assert_eq!(platform["spec"]["sbatLevel"], "sbat,1,2030010100\nshim,4\n");
    assert_eq!((&platform["metadata"]["name"], &platform["spec"]["phases"]), (&json!("lab"), &json!(["enter-initrd"])));

    folder.write("level", utf16("\u{feff}sbat,1,2030010100\r\nshim,4"))?;
    assert_eq!(
        run(&["platform", "--efivars", &vars, "--sbat-level", &level])?["spec"]["sbatLevel"],
        platform["spec"]["sbatLevel"]
    );

    let built_in = efi::list_of_one(efi::X509, efi::SHIM, &os.vendor.authority);
    variable(efi::SHIM, "MokListRT", &[built_in, os.firmware.list()].concat())?;
    variable(efi::SHIM, "MokListTrustedRT", &[1])?;
    assert_fails(run(&["platform", "--efivars", &vars]), "pass --shim");
    let shim = Pe::shim("16.1", &os.vendor.authority, &[]);
    folder.write("shim.efi", shim.build())?;
    let platform = run(&["platform", "--efivars", &vars, "--shim", &folder.path("shim.efi")])?;
    assert_eq!(platform["spec"]["mokList"], platform["spec"]["variables"]["pk"]);
    variable(efi::SHIM, "MokSBStateRT", &[1])?;
    assert_fails(run(&["platform", "--efivars", &vars]), "not modelled");
    Ok(())
}
