//! The real program in `AZURE_KMS`, which is Azure's plugin or OpenShift's fork, and ours in its place.

use std::{env, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use handover_lab::{
    Process,
    workspace::{self, Profile},
};
use kms_hsm::{
    encoding::Encoding,
    key::Key,
    proto::{
        self,
        v2::{EncryptRequest, StatusRequest, key_management_service_client::KeyManagementServiceClient},
    },
};

use crate::{
    fixture::Fixture,
    legacy,
    netns::NetworkNamespace,
    plugin::{DATA_KEY, request},
};

pub(crate) const VARIABLE: &str = "AZURE_KMS";

/// The arguments that HyperShift gives a sidecar, with our paths.
pub(crate) fn arguments(fixture: &Fixture, key: &Key) -> Vec<String> {
    let usual = ["--healthz-port=8787", "--metrics-addr=8095", "--healthz-path=/healthz", "-v=1"];
    let named = [
        ("keyvault-name", key.azure().vault.name()),
        ("key-name", key.azure().name()),
        ("key-version", key.azure().version()),
    ];
    let named = named.map(|(flag, value)| format!("--{flag}={value}"));
    named.into_iter().chain(paths(fixture)).chain(usual.map(str::to_owned)).collect()
}

fn paths(fixture: &Fixture) -> [String; 2] {
    [
        format!("--listen-addr=unix://{}", fixture.nodes[0].socket.display()),
        format!("--config-file-path={}", fixture.vault.config.display()),
    ]
}

/// The real program, or our double of the fork from 4.19.
pub(crate) enum Peer {
    Real(Socket),
    Double(Option<legacy::Running>),
}

impl Peer {
    /// Starts it on the first node's socket, and returns the encoding that it writes.
    pub(crate) async fn serve(&mut self, fixture: &Fixture, arguments: &[String]) -> Result<Encoding> {
        fixture.nodes[0].plugin().iter().for_each(|plugin| plugin.process.kill());
        let running = match self {
            Self::Real(socket) => {
                socket.give_to_peer(arguments).await?;
                return socket.encoding().await;
            }
            Self::Double(running) => running,
        };
        ensure!(paths(fixture).iter().all(|path| arguments.contains(path)), "{arguments:?} name other paths");
        let flag = |name| arguments.iter().find_map(|it| it.strip_prefix(&format!("--{name}="))).unwrap_or_default();
        let [vault, name, version] = ["keyvault-name", "key-name", "key-version"].map(flag);
        let key = format!("https://{vault}.vault.azure.net/keys/{name}/{version}").parse()?;
        *running = Some(legacy::start_as(Encoding::Openshift, &fixture.vault, &key, &fixture.nodes[0].socket)?);
        Ok(Encoding::Openshift)
    }

    pub(crate) async fn leave(&mut self) -> Result<()> {
        match self {
            Self::Real(socket) => socket.vacate(),
            Self::Double(running) => running.take().context("it does not run")?.stop().await?,
        }
        Ok(())
    }
}

/// The first node's socket, and whichever program serves it.
pub(crate) struct Socket {
    fixture: Arc<Fixture>,
    serving: Option<Process>,
    netns: NetworkNamespace,
}

impl Socket {
    pub(crate) async fn new(fixture: &Arc<Fixture>) -> Result<Self> {
        Ok(Self { fixture: fixture.clone(), serving: None, netns: NetworkNamespace::new(&fixture.vault).await? })
    }

    pub(crate) async fn give_to_peer(&mut self, arguments: &[String]) -> Result<()> {
        // It deletes whatever is at its socket's path, and its defaults are paths of the machine.
        ensure!(paths(&self.fixture).iter().all(|path| arguments.contains(path)), "{arguments:?} leave the sandbox");
        self.give_to("peer", env::var_os(VARIABLE).context("AZURE_KMS is not set")?.into(), arguments).await
    }

    pub(crate) async fn give_to_ours(&mut self, arguments: &[String]) -> Result<()> {
        self.give_to("plugin-enclosed", workspace::binary("kms-hsm", Profile::Debug).await?, arguments).await
    }

    async fn give_to(&mut self, name: &str, program: PathBuf, arguments: &[String]) -> Result<()> {
        self.vacate();
        let process = self.netns.start(name, &program, arguments).await?;
        let client = KeyManagementServiceClient::new(proto::channel(&self.fixture.nodes[0].socket));
        process.ready(async || Ok(client.clone().status(request(StatusRequest {})).await.map(drop)?)).await?;
        self.serving = Some(process);
        Ok(())
    }

    pub(crate) fn vacate(&mut self) {
        self.serving = None;
    }

    /// What the serving program writes, by the length of its ciphertext under a 2048-bit key.
    pub(crate) async fn encoding(&self) -> Result<Encoding> {
        let mut client = KeyManagementServiceClient::new(proto::channel(&self.fixture.nodes[0].socket));
        let answer = client.encrypt(request(EncryptRequest { plaintext: DATA_KEY.into(), uid: "test".into() })).await?;
        match answer.into_inner().ciphertext.len() {
            342 => Ok(Encoding::Azure),
            256 => Ok(Encoding::Openshift),
            length => bail!("{length} bytes of ciphertext fit neither encoding"),
        }
    }
}
