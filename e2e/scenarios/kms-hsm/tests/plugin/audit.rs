//! `audit` against a real etcd that demands a client certificate.

use anyhow::Result;
use handover_lab::{free_port, output, pki::Authority, programs};
use kms_hsm::keyring::Keyring;
use serde_json::{Value, json};

use super::*;

#[tokio::test]
async fn audit_pages_through_etcd_over_tls_and_writes_nothing() -> Result<()> {
    let site = Site::double(KEY_VAULT).await?;
    let (sandbox, authority, key) = (&site.sandbox, Authority::new()?, site.new_version().await?);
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
        let mut command = site.command(Profile::Debug).await?;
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
