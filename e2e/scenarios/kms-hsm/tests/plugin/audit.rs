//! `audit` against a real etcd and on its backups, and what `check` may call ok.

use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use handover_lab::{cluster::Etcd, free_port, output, pki::Authority, programs, until, workspace};
use kms_hsm::keyring::Keyring;
use serde_json::{Value, json};

use super::*;

#[tokio::test]
async fn audit_pages_through_etcd_over_tls_and_writes_nothing() -> Result<()> {
    let vault = TestVault::double(KEY_VAULT).await?;
    let (sandbox, authority, key) = (&vault.sandbox, Authority::new()?, vault.new_version().await?);
    let identity = authority.issue(&["127.0.0.1"])?;
    let file = |name, content: &str| sandbox.write(name, content).map(|path| path.display().to_string());
    let ca = file("ca.crt", &authority.certificate())?;
    let (cert, secret) = (file("tls.crt", &identity.certificate)?, file("tls.key", &identity.key)?);
    let (url, peer) = (format!("https://127.0.0.1:{}", free_port()?), format!("http://127.0.0.1:{}", free_port()?));
    let mut etcd = sandbox.command(programs::path("etcd").await?);
    etcd.current_dir(sandbox.dir()).args(["--unsafe-no-fsync", "--client-cert-auth", "--max-txn-ops=1000"]);
    etcd.args(["--trusted-ca-file", &ca, "--cert-file", &cert, "--key-file", &secret]);
    etcd.args(["--listen-client-urls", &url, "--advertise-client-urls", &url, "--listen-peer-urls", &peer]);
    let etcd = sandbox.start("etcd", &mut etcd)?;

    // As another plugin stores it: field 2 holds the key id, and no annotation names the key.
    let encrypted = format!(r#""k8s:enc:kms:v2:azure:\x12\x40{}""#, key.id());
    let mut puts: Vec<_> = (0..450).map(|number| format!("put /registry/secrets/a/{number} {encrypted}")).collect();
    puts.extend(["put /registry/secrets/b/old plain".into(), "put /registry/pods/a/web plain".into()]);
    let access = ["--endpoints", &url, "--cacert", &ca, "--cert", &cert, "--key", &secret];
    etcd.ready(async || {
        let mut etcdctl = sandbox.command(programs::path("etcdctl").await?);
        etcdctl.args(access).arg("txn");
        output(etcdctl, &format!("\n{}\n\n\n", puts.join("\n"))).await.map(drop)
    })
    .await?;

    let keyring = file("keyring.json", &Keyring::new(1, key.clone()).to_json()?)?;
    let audit = async |flags: &[&str]| {
        let mut command = vault.command(Profile::Debug).await?;
        command.env_remove("HTTPS_PROXY").args(["audit", "-o", "json"]).args(flags);
        anyhow::Ok(serde_json::from_str::<Value>(&output(command, "").await?)?)
    };
    let named = audit(&[&access[..], &["--keyring", &keyring]].concat()).await?;
    let expected = json!([
        {"resource": "secrets", "provider": "identity", "keyId": null, "key": null, "count": 1},
        {"resource": "secrets", "provider": "kms:v2:azure", "keyId": key.id(), "key": key, "count": 450},
    ]);
    assert_eq!(named["values"], expected);
    let all = audit(&[&access[..], &["--all"]].concat()).await?;
    assert_eq!((&all["values"][0]["resource"], &all["revision"]), (&json!("pods"), &named["revision"]));
    assert_fails(audit(&access[..4]).await, "cannot read etcd");
    assert_fails(audit(&[&access[..], &["--prefix=/elsewhere"]].concat()).await, "check --prefix");
    Ok(())
}

/// Every plaintext Secret here is made of this, so that a search of a file's bytes finds any part of one.
const MARK: &str = "s3cr3t";
const PAGE: usize = 4096;

fn plain(length: usize) -> Vec<u8> {
    [&b"k8s\0\n\x0c\n\x02v1\x12\x06Secret"[..], MARK.repeat(length / MARK.len()).as_bytes()].concat()
}

/// As a local provider stores it. No two are alike, at any offset.
fn encrypted(seed: usize, length: usize) -> Vec<u8> {
    let noise = (0..length / 64).map(|part| handover_common::hash::sha256_hex(format!("{seed} {part}")));
    format!("k8s:enc:aescbc:v1:key1:{}", noise.collect::<String>()).into()
}

fn has_mark(file: &Path) -> Result<bool> {
    Ok(String::from_utf8_lossy(&fs_err::read(file)?).contains(MARK))
}

/// A real etcd, with no apiserver.
struct Member {
    etcd: Etcd,
    http: reqwest::Client,
    vault: TestVault,
}

impl Member {
    async fn start() -> Result<Self> {
        let vault = TestVault::double(KEY_VAULT).await?;
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
        let member = Self { etcd: Etcd::start(&vault.sandbox).await?, http, vault };
        until("etcd", async || member.revision().await).await?;
        Ok(member)
    }

    async fn call(&self, method: &str, body: Value) -> Result<Value> {
        let request = self.http.post(format!("{}/v3/{method}", self.etcd.url())).json(&body);
        Ok(request.send().await?.error_for_status()?.json().await?)
    }

    async fn put(&self, path: &str, value: impl AsRef<[u8]>) -> Result<()> {
        self.call("kv/put", json!({"key": BASE64.encode(path), "value": BASE64.encode(value)})).await.map(drop)
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.call("kv/deleterange", json!({"key": BASE64.encode(path)})).await.map(drop)
    }

    async fn revision(&self) -> Result<Value> {
        Ok(self.call("kv/range", json!({"key": "AA=="})).await?["header"]["revision"].clone())
    }

    async fn compact(&self) -> Result<()> {
        self.call("kv/compaction", json!({"revision": self.revision().await?, "physical": true})).await.map(drop)
    }

    async fn defragment(&self) -> Result<()> {
        self.call("maintenance/defragment", json!({})).await.map(drop)
    }

    async fn back_up(&self) -> Result<PathBuf> {
        let file = self.vault.sandbox.dir().join("snapshot.db");
        let mut etcdctl = self.vault.sandbox.command(programs::path("etcdctl").await?);
        etcdctl.args(["--endpoints", &self.etcd.url(), "snapshot", "save"]).arg(&file);
        output(etcdctl, "").await.map(|_| file)
    }

    /// With the environment of a shell that is set up for etcdctl.
    async fn audit(&self, file: &Path, flags: &[&str]) -> Result<String> {
        let mut command = self.vault.command(Profile::Debug).await?;
        command.env("ETCDCTL_ENDPOINTS", format!("127.0.0.1:{}", self.etcd.port));
        command.args(["audit", "--snapshot"]).arg(file).args(flags);
        let result = output(command, "").await;
        assert!(!format!("{result:?}").contains(MARK), "{result:?}");
        result
    }

    async fn report(&self, file: &Path) -> Result<Value> {
        Ok(serde_json::from_str(&self.audit(file, &["-o", "json"]).await?)?)
    }
}

/// The rows that are not about freed pages, whose content depends on when etcd commits.
fn kept(report: &Value) -> Vec<String> {
    let rows = report["values"].as_array().unwrap().iter().filter(|row| row["place"] != "freed");
    let words = |row: &Value| ["resource", "provider", "place", "count"].map(|field| row[field].to_string()).join(" ");
    rows.map(|row| words(row).replace('"', "")).collect()
}

#[tokio::test]
async fn a_backup_is_counted_by_place_and_agrees_with_etcd() -> Result<()> {
    let member = Member::start().await?;
    for name in ["stays", "rewritten", "deleted", "recreated"] {
        member.put(&format!("/registry/secrets/a/{name}"), plain(100)).await?;
    }
    member.put("/registry/secrets/a/rewritten", encrypted(1, 300_000)).await?;
    member.put("/registry/secrets/a/rewritten", encrypted(2, 300_000)).await?;
    member.delete("/registry/secrets/a/deleted").await?;
    member.delete("/registry/secrets/a/recreated").await?;
    member.put("/registry/secrets/a/recreated", encrypted(3, 100)).await?;
    member.put("/registry/configmaps/a/settings", "plain").await?;
    member.put("/openshift.io/routes/a/web", "k8s:enc:secretbox:v1:other:0").await?;
    member.put("/openshift.io/images/a/web", "plain").await?;
    member.put("/tenant/secrets/a/b", plain(10)).await?;
    let file = member.back_up().await?;
    let report = member.report(&file).await?;
    let expected = [
        "/openshift.io/* secretbox:v1:other live 1",
        "/tenant/* identity live 1",
        "secrets aescbc:v1:key1 live 2",
        "secrets aescbc:v1:key1 history 1",
        "secrets identity live 1",
        "secrets identity history 3",
    ];
    assert_eq!(kept(&report), expected);
    assert_eq!(
        (&report["plaintext"], json!(report["revision"].to_string())),
        (&json!("found"), member.revision().await?)
    );
    let table = member.audit(&file, &["--resources", "ConfigMaps"]).await?;
    assert!(table.contains("\nNeeds: aescbc:v1:key1 (2 live, 1 in history)\n"), "{table}");
    assert!(table.contains("\nconfigmaps ") && table.contains("\nPlaintext: found (3 live, 3 in history"), "{table}");
    assert_fails(member.audit(&file, &["--deny-plaintext"]).await, "finish the encryption");
    assert_fails(member.audit(&file, &["--resources", "secrets,*.apps"]).await, "no wildcard");
    assert_fails(member.audit(&file, &["--prefix=/elsewhere"]).await, "check --prefix");
    assert_fails(member.audit(&file, &["--endpoints", &member.etcd.url()]).await, "not both");

    // A prefix that is one level off must not hide the Secrets behind an empty table.
    for prefix in ["/", "/registry/secrets"] {
        let table = member.vault.cli(&["audit", "--endpoints", &member.etcd.url(), "--prefix", prefix]).await?;
        assert!(table.contains("identity"), "{table}");
    }
    member.put("/tenant/secrets/a/c", plain(10)).await?;
    let live = ["audit", "--endpoints", &member.etcd.url(), "--prefix=/tenant/secrets"];
    assert!(member.vault.cli(&live).await?.contains("identity"));
    assert_fails(member.vault.cli(&[&live[..], &["--deny-plaintext"]].concat()).await, "needs --snapshot");

    member.compact().await?;
    member.put("/registry/secrets/a/stays", encrypted(4, 100)).await?;
    let report = member.report(&member.back_up().await?).await?;
    assert_eq!(kept(&report)[2..], ["secrets aescbc:v1:key1 live 3", "secrets identity history 1"]);
    member.etcd.process.terminate().await?;
    assert_eq!(kept(&member.report(&member.etcd.data_dir.join("member/snap/db")).await?), kept(&report));
    Ok(())
}

#[tokio::test]
async fn no_backup_with_any_part_of_a_secret_is_clean_and_a_defragmented_one_is() -> Result<()> {
    let member = Member::start().await?;
    // The first fits into the root page, and the last ones take many overflow pages.
    for (round, lengths) in
        [&[20][..], &[300; 40], &[200_000], &[9_000, 50, 30_000, 4_000, 700, 70_000]].iter().enumerate()
    {
        for (number, length) in lengths.iter().enumerate() {
            member.put(&format!("/registry/secrets/a/{number}"), plain(*length)).await?;
        }
        // A backup makes etcd commit.
        member.back_up().await?;
        for number in 0..lengths.len() {
            member.put(&format!("/registry/secrets/a/{number}"), encrypted(number, 128)).await?;
        }
        member.compact().await?;
        // Ever more of the freed pages are used again.
        for write in 0..6 {
            let file = member.back_up().await?;
            let report = member.report(&file).await?;
            assert!(has_mark(&file)? || write > 0, "compaction wiped round {round}");
            assert!(!has_mark(&file)? || report["plaintext"] != "none", "round {round}, write {write}: {report}");
            member.put(&format!("/registry/secrets/b/{write}"), encrypted(100 + write, 1500 * write)).await?;
        }
        member.compact().await?;
        member.defragment().await?;
        for write in 0..8 {
            let file = member.back_up().await?;
            assert!(!has_mark(&file)?);
            assert!(member.audit(&file, &["--deny-plaintext"]).await?.ends_with("\nPlaintext: none\n"));
            member.put("/registry/pods/a/web", &encrypted(200 + write, 40_000 >> (write % 4))[24..]).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_rest_of_a_value_whose_beginning_was_overwritten_is_unknown() -> Result<()> {
    let member = Member::start().await?;
    member.put("/registry/secrets/a/large", plain(100_000)).await?;
    member.back_up().await?;
    member.put("/registry/secrets/a/large", encrypted(0, 128)).await?;
    member.compact().await?;
    let mut bytes = fs_err::read(member.back_up().await?)?;
    bytes.truncate(bytes.len() / PAGE * PAGE);
    let begins_it = |page: &&mut [u8]| String::from_utf8_lossy(page).contains("\x06Secret");
    bytes.chunks_mut(PAGE).filter(begins_it).for_each(|page| page.fill(0));
    let file = member.vault.sandbox.write("db", bytes)?;
    let report = member.report(&file).await?;
    assert!(has_mark(&file)? && report["plaintext"] == "unknown" && report["unknownPages"] != 0, "{report}");
    assert_fails(member.audit(&file, &["--deny-plaintext"]).await, "cannot be identified");
    Ok(())
}

#[tokio::test]
async fn a_file_that_is_no_whole_backup_is_refused_with_its_cause() -> Result<()> {
    let member = Member::start().await?;
    member.put("/registry/secrets/a/b", encrypted(0, 20_000)).await?;
    let (file, sandbox) = (member.back_up().await?, &member.vault.sandbox);
    let good = fs_err::read(&file)?;
    let flipped = |offset: usize| [&good[..offset], &[!good[offset]], &good[offset + 1..]].concat();
    for (bytes, cause) in [
        (Vec::new(), "it is empty"),
        (b"apiVersion: v1\n".to_vec(), "neither an etcd snapshot nor"),
        (good[..40].to_vec(), "cut short"),
        (good[..good.len() / PAGE / 2 * PAGE].to_vec(), "cut short"),
        (good[..good.len() - 1].to_vec(), "cut short"),
        ([&good[..], b"\n"].concat(), "was added to"),
        (flipped(good.len() / 2), "does not match the hash"),
        (flipped(PAGE + 40), "page 1 fails its checksum"),
    ] {
        assert_fails(member.audit(&sandbox.write("bad.db", bytes)?, &[]).await, cause);
    }
    for (flags, cause) in [("-cf", "a tar archive"), ("-czf", "compressed with gzip")] {
        let mut tar = sandbox.command("tar");
        tar.current_dir(sandbox.dir()).args([flags, "packed", "snapshot.db"]);
        output(tar, "").await?;
        assert_fails(member.audit(&sandbox.dir().join("packed"), &[]).await, cause);
    }
    let mut mkfifo = sandbox.command("mkfifo");
    mkfifo.arg(sandbox.dir().join("pipe"));
    output(mkfifo, "").await?;
    assert_fails(member.audit(&sandbox.dir().join("pipe"), &[]).await, "it is a pipe");
    assert_fails(member.audit(&member.etcd.data_dir, &[]).await, "member/snap/db");
    assert_fails(member.audit(&sandbox.dir().join("missing"), &[]).await, "No such file");
    Ok(())
}

#[tokio::test]
async fn a_name_in_etcd_cannot_forge_a_line_of_the_output() -> Result<()> {
    let member = Member::start().await?;
    let id = "\x1b[2J\nPlaintext: none";
    member
        .put("/registry/a\nPlaintext: none/b", format!("k8s:enc:kms:v2:azure:\x12{}{id}", id.len() as u8 as char))
        .await?;
    member.put("/registry/secrets/a/b", plain(10)).await?;
    let live = member.vault.cli(&["audit", "--endpoints", &member.etcd.url()]).await?;
    for table in [member.audit(&member.back_up().await?, &[]).await?, live] {
        assert!(table.contains("[2J") && !table.contains('\x1b') && !table.contains("\nPlaintext: none"), "{table}");
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_backup_is_not_read_into_memory() -> Result<()> {
    let member = Member::start().await?;
    member.put("/registry/secrets/a/b", encrypted(0, 128)).await?;
    let file = member.back_up().await?;
    // Unused pages and no hash, as in a member's file.
    let opened = fs_err::OpenOptions::new().write(true).open(&file)?;
    opened.set_len(opened.metadata()?.len() - 32)?;
    opened.set_len(1 << 30)?;
    let mut audit = member.vault.sandbox.command("prlimit");
    audit.arg(format!("--data={}", 64 << 20)).arg(workspace::binary("kms-hsm", Profile::Debug).await?);
    audit.args(["audit", "--deny-plaintext", "--snapshot"]).arg(file);
    output(audit, "").await.map(drop)
}

#[tokio::test]
async fn check_calls_nothing_ok_while_the_vault_is_down() -> Result<()> {
    let vault = TestVault::double(KEY_VAULT).await?;
    let (key, config) = (vault.new_version().await?.to_string(), vault.config.to_string_lossy());
    vault.inspect(|vault| vault.down = true)?;
    let refusal =
        vault.cli(&["check", &key, "--config-file-path", &config, "--timeout=1s"]).await.unwrap_err().to_string();
    assert!(refusal.contains("Unreachable") && !refusal.contains(" ok "), "{refusal}");
    Ok(())
}
