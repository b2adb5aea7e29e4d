//! A machine with a software TPM, which attests as a node does. It shares no code with pcr-store's own test.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    digest::{SHA384, digest},
    encoding::AsDer,
    rsa::{KeySize, OAEP_SHA256_MGF1SHA256, OaepPrivateDecryptingKey, PrivateDecryptingKey},
};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use fs_err as fs;
use handover_lab::{Process, Sandbox, Scenario, TestEnv, need::Need, output};
use pcr_store::boot::{event::Digest, eventlog};
use reqwest::{
    Method,
    header::{COOKIE, SET_COOKIE},
};
use serde_json::{Value, json};

use crate::verifier::Verifier;

const KEY_HANDLE: &str = "0x81010002";

/// What a boot extends, in order.
pub type Measurements = Vec<(u32, Digest)>;

/// The scenario, which has nodes. Without their programs it is ignored, but for in CI, where it must fail.
pub fn needed_by(scenario: Scenario) -> Scenario {
    match std::env::var_os("CI") {
        Some(_) => scenario,
        None => scenario.needs(Need::Program("swtpm")).needs(Need::Program("tpm2_quote")),
    }
}

/// The measurements in a firmware's event log.
pub fn recorded(log: &Path) -> Result<Measurements> {
    Ok(eventlog::parse(&fs::read(log)?)?.iter().map(|entry| (entry.pcr, entry.digest)).collect())
}

/// The measurements in an ApprovedImage's status, for an image that was never booted.
pub fn predicted(image: &Value) -> Result<Measurements> {
    let pcrs: Vec<pcr_store::boot::event::Pcr> = serde_json::from_value(image["status"]["pcrs"].clone())?;
    Ok(pcrs.iter().flat_map(|pcr| &pcr.events).map(|event| (event.pcr.into(), event.hash)).collect())
}

/// One machine.
pub struct Node {
    /// Its attestation key, in PEM.
    pub public_key: String,
    name: String,
    directory: PathBuf,
    sandbox: Arc<Sandbox>,
    tpm: Option<Process>,
    decryption: PrivateDecryptingKey,
}

/// What Trustee remembers of one attestation.
pub struct Session(String);

impl Node {
    /// A new one, which has booted `measurements`.
    pub async fn new(env: &TestEnv, measurements: &Measurements) -> Result<Self> {
        let (name, sandbox) = (format!("tpm-{}", fastrand::u32(..)), env.cluster().sandbox.clone());
        let (directory, decryption) = (sandbox.dir().join(&name), PrivateDecryptingKey::generate(KeySize::Rsa2048)?);
        fs::create_dir_all(&directory)?;
        let mut node = Self { public_key: String::new(), name, directory, sandbox, tpm: None, decryption };
        node.boot(measurements).await?;
        for command in [
            "createek -c ek.ctx -G rsa",
            "flushcontext -t",
            "createak -C ek.ctx -c ak.ctx -G rsa -g sha256 -s rsassa -f pem -u ak.pem",
            "flushcontext -t",
            &format!("evictcontrol -c ak.ctx {KEY_HANDLE}"),
        ] {
            node.tool(command).await?;
        }
        node.public_key = fs::read_to_string(node.directory.join("ak.pem"))?;
        Ok(node)
    }

    /// Starts its TPM anew, and extends each measurement.
    pub async fn boot(&mut self, measurements: &Measurements) -> Result<()> {
        if self.tpm.is_some() {
            // Or the TPM would count a failed login for each boot.
            self.tool("shutdown -c").await?;
        }
        self.tpm = None;
        let mut swtpm = self.sandbox.command("swtpm");
        swtpm.current_dir(&self.directory).args(["socket", "--tpm2", "--flags", "not-need-init,startup-clear"]);
        swtpm.args(["--tpmstate", "dir=.", "--server", "type=unixio,path=tpm", "--ctrl", "type=unixio,path=tpm.ctrl"]);
        let tpm = self.sandbox.start(&self.name, &mut swtpm)?;
        tpm.ready(async || self.tool("pcrread sha256:0").await).await?;
        self.tpm = Some(tpm);
        let extensions = measurements.iter().map(|(pcr, digest)| format!(" {pcr}:sha256={digest}"));
        self.tool(&format!("pcrextend{}", String::from_iter(extensions))).await
    }

    async fn tool(&self, line: &str) -> Result<()> {
        let mut command = self.sandbox.command("tpm2");
        command.current_dir(&self.directory).env("TPM2TOOLS_TCTI", "swtpm:path=tpm").args(line.split(' '));
        output(command, "").await.map(drop)
    }

    /// Presents a quote. Trustee answers any sound one.
    pub async fn attest(&self, verifier: &Verifier) -> Result<Session> {
        let hello = json!({"version": "0.4.0", "tee": "tpm", "extra-params": {}});
        let response = verifier.request(Method::POST, "/kbs/v0/auth")?.json(&hello).send().await?.error_for_status()?;
        let cookie = response.headers().get(SET_COOKIE).context("there is no session")?.to_str()?;
        let cookie = cookie.split(';').next().unwrap_or_default().to_owned();
        let nonce = response.json::<Value>().await?["nonce"].take();

        // The modulus of a 2048-bit key is followed only by its exponent.
        let public = self.decryption.public_key().as_der()?.as_ref().to_vec();
        let modulus = URL_SAFE_NO_PAD.encode(&public[public.len() - 261..public.len() - 5]);
        let key = json!({"alg": "RSA-OAEP-256", "e": "AQAB", "kty": "RSA", "n": modulus});
        let bound = json!({"additional-evidence": "", "nonce": nonce, "tee-pubkey": key});
        let qualifying = hex::encode(&digest(&SHA384, bound.to_string().as_bytes()).as_ref()[..32]);
        self.tool(&format!("quote -c {KEY_HANDLE} -l sha256:all -g sha256 -q {qualifying} -m message -s signature"))
            .await?;
        self.tool("pcrread sha256 -o pcrs").await?;

        let file = |name| fs::read(self.directory.join(name));
        let quote = json!({
            "message": STANDARD.encode(file("message")?),
            "signature": STANDARD.encode(file("signature")?),
            "pcrs": Vec::from_iter(file("pcrs")?.chunks(32).map(hex::encode)),
        });
        let claim: String = self.public_key.lines().filter(|line| !line.starts_with("-----")).collect();
        let evidence = json!({"additional_evidence": "", "primary_evidence": {"ak_public": claim, "tpm_quote": quote}});
        let body = json!({"runtime-data": {"nonce": nonce, "tee-pubkey": key}, "tee-evidence": evidence});
        let response =
            verifier.request(Method::POST, "/kbs/v0/attest")?.header(COOKIE, &cookie).json(&body).send().await?;
        ensure!(response.status().is_success(), "the quote is refused: {}", response.text().await?);
        Ok(Session(cookie))
    }

    /// A secret, or `None` if the policy denies it. Any other refusal is an error.
    pub async fn fetch(&self, verifier: &Verifier, session: &Session, path: &str) -> Result<Option<String>> {
        let request = verifier.request(Method::GET, &format!("/kbs/v0/resource/{path}"))?;
        let answer: Value = request.header(COOKIE, &session.0).send().await?.json().await?;
        match answer["type"].as_str() {
            Some(kind) if kind.ends_with("/PolicyDeny") => return Ok(None),
            Some(_) => bail!("Trustee answered {answer}"),
            None => {}
        }
        let field = |name: &str| anyhow::Ok(URL_SAFE_NO_PAD.decode(answer[name].as_str().context("this is no JWE")?)?);
        let (private, mut key) = (OaepPrivateDecryptingKey::new(self.decryption.clone())?, [0; 256]);
        let key = private.decrypt(&OAEP_SHA256_MGF1SHA256, &field("encrypted_key")?, &mut key, None)?;
        let (mut content, iv) = ([field("ciphertext")?, field("tag")?].concat(), field("iv")?);
        let (iv, header) = (Nonce::try_assume_unique_for_key(&iv)?, answer["protected"].as_str().unwrap_or_default());
        let plain =
            LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key)?).open_in_place(iv, Aad::from(header), &mut content)?;
        Ok(Some(String::from_utf8(plain.to_vec())?))
    }

    /// Attests, and checks that it gets the secret which [`store`] put at `path`.
    pub async fn gets(&self, verifier: &Verifier, path: &str) -> Result<()> {
        let found = self.fetch(verifier, &self.attest(verifier).await?, path).await?;
        ensure!(found == Some(secret(path)), "it is locked out of {path}: {found:?}");
        Ok(())
    }

    /// Attests, and checks that the policy denies it `path`.
    pub async fn is_denied(&self, verifier: &Verifier, path: &str) -> Result<()> {
        let found = self.fetch(verifier, &self.attest(verifier).await?, path).await?;
        ensure!(found.is_none(), "it got {path}");
        Ok(())
    }
}

/// What is stored at `path`.
pub fn secret(path: &str) -> String {
    format!("the secret at {path}")
}

/// Stores a secret at each path, as an administrator.
pub async fn store(verifier: &Verifier, paths: &[&str]) -> Result<()> {
    for path in paths {
        verifier.post(&format!("resource/{path}"), secret(path)).await?;
    }
    Ok(())
}
