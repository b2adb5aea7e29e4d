//! The keys, tokens and kubeconfigs of one cluster.

use std::net::SocketAddr;

use anyhow::Result;
use base64::{Engine, engine::general_purpose::STANDARD};
use kube::{Client, Config, config::KubeConfigOptions};
use serde_json::{Value, json};

use crate::{Sandbox, pki::Authority};

/// What the apiservers of one cluster share. Their files are in the sandbox.
pub struct Credentials {
    /// Signs the apiservers' certificate.
    pub authority: Authority,
    /// The token of an administrator.
    pub admin_token: String,
}

impl Credentials {
    /// Makes them and writes their files.
    pub fn new(sandbox: &Sandbox) -> Result<Self> {
        let authority = Authority::new()?;
        let server = authority.issue(&["127.0.0.1", "localhost"])?;
        let signer = rcgen::KeyPair::generate()?;
        // Other users of the machine can reach the port, so the token is drawn from a key, not from a weak generator.
        let admin_token = handover_common::hash::sha256_hex(rcgen::KeyPair::generate()?.serialize_der());
        sandbox.write("server.crt", server.certificate)?;
        sandbox.write("server.key", server.key)?;
        sandbox.write("sa.key", signer.serialize_pem())?;
        sandbox.write("sa.pub", signer.public_key_pem())?;
        sandbox.write("tokens.csv", format!("{admin_token},admin,admin,system:masters\n"))?;
        Ok(Self { authority, admin_token })
    }

    /// A kubeconfig for the holder of `token`.
    pub fn kubeconfig(&self, server: SocketAddr, token: &str, namespace: &str) -> Value {
        let authority = STANDARD.encode(self.authority.certificate());
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {
                "server": format!("https://{server}"), "certificate-authority-data": authority,
            }}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab", "namespace": namespace}}],
        })
    }

    /// An administrator's client for one apiserver.
    pub async fn admin(&self, server: SocketAddr) -> Result<Client> {
        let kubeconfig = serde_json::from_value(self.kubeconfig(server, &self.admin_token, "default"))?;
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        config.proxy_url = None;
        Ok(Client::try_from(config)?)
    }
}
