//! Plays the pods of a managed Trustee: their volumes, their command and their liveness probe.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use fs_err as fs;
use futures::FutureExt;
use handover_lab::{Objects, Sandbox, output};
use handover_runtime::lock;
use serde_json::{Value, json};
use trustee_double::{Version, admin::Admin};

use crate::{
    fixture::Fixture,
    verifier::{REAL, Server, Verifier},
};

/// An image with this in its name cannot be pulled.
pub const MISSING: &str = "missing";
/// One with this starts only where it has no claim.
pub const FUSSY: &str = "fussy";
const PROGRAM: &str = "/usr/local/bin/kbs";
/// The probe's own seconds pass in this time.
const SECOND: Duration = Duration::from_millis(300);

#[derive(Clone)]
struct Kubelet {
    verifier: Arc<Verifier>,
    sandbox: Arc<Sandbox>,
    secrets: Objects,
    maps: Objects,
}

/// Stops the Trustee when its pod goes.
struct Serving(Arc<Verifier>);

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// Makes the namespace's pod with a claim run the fixture's verifier, and any other pod one of its own.
pub fn run_pods(fixture: &Fixture) {
    let (env, verifier) = (&fixture.env, fixture.verifier.clone());
    let (secrets, maps) = (env.objects("v1/secrets"), env.objects("v1/configmaps"));
    let kubelet = Kubelet { verifier, sandbox: env.cluster().sandbox.clone(), secrets, maps };
    env.cluster().kubelet.run(env.namespace(), move |pod, address| {
        let (kubelet, pod) = (kubelet.clone(), json!(pod));
        async move {
            let server = kubelet.start(&pod, address).await?;
            if !has_claim(&pod) {
                return Ok(futures::future::pending().map(move |()| drop(server)).boxed());
            }
            *lock(&kubelet.verifier.running) = Some(server);
            let serving = Serving(kubelet.verifier.clone());
            Ok(async move { kubelet.keep_alive(&pod, address, serving).await }.boxed())
        }
    });
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn has_claim(pod: &Value) -> bool {
    items(&pod["spec"]["volumes"]).any(|volume| volume["persistentVolumeClaim"].is_object())
}

impl Kubelet {
    async fn start(&self, pod: &Value, ip: Ipv4Addr) -> Result<Server> {
        let (verifier, container) = (&self.verifier, &pod["spec"]["containers"][0]);
        let image = text(&container["image"]);
        ensure!(!(image.contains(MISSING) || (image.contains(FUSSY) && has_claim(pod))), "{image} does not start");
        let name = format!("pod-{}", text(&pod["metadata"]["uid"]));
        let address = if has_claim(pod) { verifier.address } else { SocketAddr::from((ip, verifier.address.port())) };

        let folder = |mount: &Value| match text(&mount["name"]) {
            "storage" if has_claim(pod) => verifier.storage.directory().to_owned(),
            volume => self.sandbox.dir().join(&name).join(volume),
        };
        let mut paths = vec![(PROGRAM, self.image_program(&name)?), ("0.0.0.0:8080", address.to_string().into())];
        paths.extend(items(&container["volumeMounts"]).map(|mount| (text(&mount["mountPath"]), folder(mount))));
        let outside =
            |text: &str| paths.iter().fold(text.to_owned(), |it, (from, to)| it.replace(from, &to.to_string_lossy()));
        for volume in items(&pod["spec"]["volumes"]) {
            fs::create_dir_all(folder(volume))?;
            for (file, content) in self.files(volume).await? {
                ensure!(!["private.key", "ca.key"].contains(&file.as_str()), "the pod has {file}");
                fs::write(folder(volume).join(file), outside(&content))?;
            }
        }
        let words = Vec::from_iter(items(&container["command"]).map(|word| outside(text(word))));
        let mut command = self.sandbox.command(words.first().context("there is no command")?);
        command.args(&words[1..]);
        let config = output(command, "").await?;
        if has_claim(pod) {
            self.learn_credentials(pod).await?;
        }
        verifier.serve(&name, config.trim().as_ref(), address).await
    }

    /// Stands for the image's `kbs` in the pod's command: it prints the path of the configuration that it is given.
    /// The real program's bytes follow, or for the double the one word that differs between the releases.
    fn image_program(&self, pod: &str) -> Result<PathBuf> {
        let bytes = match (&*REAL, self.verifier.version) {
            (Some((program, _)), _) => fs::read(program)?,
            (None, Version::V0_20) => b"Simple".to_vec(),
            (None, Version::V0_21) => b"AuthenticatedAuthorization".to_vec(),
        };
        let script = [b"#!/bin/sh\n[ \"$1\" = --config-file ] && echo \"$2\"\nexit\n".as_slice(), &bytes].concat();
        let path = self.sandbox.write(&format!("{pod}/kbs"), script)?;
        fs::set_permissions(&path, PermissionsExt::from_mode(0o755))?;
        Ok(path)
    }

    async fn files(&self, volume: &Value) -> Result<BTreeMap<String, String>> {
        if let Some(name) = volume["configMap"]["name"].as_str() {
            return Ok(serde_json::from_value(self.maps.get(name).await?["data"].take())?);
        }
        let Some(name) = volume["secret"]["secretName"].as_str() else { return Ok(BTreeMap::new()) };
        let mut files = self.secret(name).await?;
        if let Some(items) = volume["secret"]["items"].as_array() {
            files.retain(|key, _| items.iter().any(|item| item["key"] == **key));
            ensure!(files.len() == items.len(), "Secret {name} lacks a key");
        }
        Ok(files)
    }

    async fn secret(&self, name: &str) -> Result<BTreeMap<String, String>> {
        let data: BTreeMap<String, String> = serde_json::from_value(self.secrets.get(name).await?["data"].take())?;
        data.into_iter().map(|(key, value)| Ok((key, String::from_utf8(STANDARD.decode(value)?)?))).collect()
    }

    /// Lets the scenario call this pod as an administrator would, and trust it as a node would.
    async fn learn_credentials(&self, pod: &Value) -> Result<()> {
        let source = |name: &str| {
            let found = items(&pod["spec"]["volumes"]).find(|volume| volume["name"] == name);
            found.map(|volume| text(&volume["secret"]["secretName"]))
        };
        let Some(own) = source("keys") else { bail!("the pod has no keys") };
        let keys = self.secret(own).await?;
        *lock(&self.verifier.admin) =
            Admin { private: keys["private.key"].clone(), public: keys["public.pub"].clone() };
        let authority = match source("tls") {
            Some(name) if name == own => Some(text(&self.maps.get(own).await?["data"]["ca.crt"]).to_owned()),
            Some(name) => self.secret(name).await?.remove("ca.crt"),
            None => None,
        };
        *lock(&self.verifier.authority) = authority;
        Ok(())
    }

    /// Restarts the container whenever its liveness probe says so.
    async fn keep_alive(&self, pod: &Value, ip: Ipv4Addr, serving: Serving) {
        let probe = &pod["spec"]["containers"][0]["livenessProbe"];
        let number = |field: &str| probe[field].as_u64().and_then(|it| u32::try_from(it).ok());
        let (Some(period), Some(timeout), Some(threshold)) =
            (number("periodSeconds"), number("timeoutSeconds"), number("failureThreshold"))
        else {
            return futures::future::pending().await;
        };
        let answers = || async {
            let request = self.verifier.request(reqwest::Method::GET, text(&probe["httpGet"]["path"]))?;
            let scheme = if lock(&self.verifier.authority).is_some() { "HTTPS" } else { "HTTP" };
            ensure!(probe["httpGet"]["scheme"] == scheme, "the probe has the wrong scheme");
            Ok(request.timeout(SECOND * timeout).send().await?.error_for_status()?)
        };
        let mut failures = 0;
        loop {
            tokio::time::sleep(SECOND * period).await;
            failures = if answers().await.is_ok() { 0 } else { failures + 1 };
            if failures >= threshold {
                serving.0.stop();
                let server = self.start(pod, ip).await.ok();
                (*lock(&serving.0.running), failures) = (server, 0);
            }
        }
    }
}
