//! What Trustee's configuration file decides.

use std::{net::SocketAddr, path::Path, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use fs_err as fs;
use regex_lite::Regex;
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::Value;

use crate::{Kind, Storage, admin};

/// The release that is played.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Version {
    V0_20,
    V0_21,
}

/// The settings of one Trustee.
#[derive(Clone)]
pub struct Config {
    pub(crate) version: Version,
    pub(crate) address: SocketAddr,
    pub(crate) tls: Option<Arc<ServerConfig>>,
    pub(crate) storage: Storage,
    pub(crate) admin_key: Vec<u8>,
    pub(crate) issuer: Option<String>,
    pub(crate) audience: Option<String>,
    /// Matched against the whole URI.
    pub(crate) allowed_endpoints: Option<Regex>,
    pub(crate) believes_verdicts: bool,
    pub(crate) has_one_worker: bool,
}

impl Config {
    /// A v0.20.0 on plain HTTP, which obeys the holder of the Ed25519 key whose public half is `admin_key`, in PEM.
    pub fn plain(address: SocketAddr, admin_key: &str, storage: &Storage) -> Result<Self> {
        Ok(Self {
            version: Version::V0_20,
            address,
            tls: None,
            storage: storage.clone(),
            admin_key: admin::public_key(admin_key)?,
            issuer: None,
            audience: None,
            allowed_endpoints: None,
            believes_verdicts: true,
            has_one_worker: false,
        })
    }

    /// Reads a `kbs-config.toml`. As in Trustee, the other version's admin schema is an error.
    pub fn read(file: &Path, version: Version) -> Result<Self> {
        let file: Value = toml::from_str(&fs::read_to_string(file)?)?;
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let content = |path: &Value| anyhow::Ok(fs::read_to_string(path.as_str().context("a path is missing")?)?);
        let (server, admin, backend) = (&file["http_server"], &file["admin"], &file["storage_backend"]);
        let provider = &admin["authentication"]["bearer_jwt"]["identity_providers"][0];
        let key = match version {
            Version::V0_20 if admin["type"].is_null() => bail!("missing configuration field \"admin.type\""),
            Version::V0_20 => &admin["personas"][0]["public_key_path"],
            Version::V0_21 if admin["authorization_mode"].is_null() => {
                bail!("missing configuration field \"admin.authorization_mode\"")
            }
            Version::V0_21 => &provider["public_key_uri"],
        };
        let (kind, directory) = match backend["storage_type"].as_str() {
            Some("LocalFs") => (Kind::LocalFs, &backend["backends"]["local_fs"]["dir_path"]),
            Some("LocalJson") => (Kind::LocalJson, &backend["backends"]["local_json"]["file_dir_path"]),
            other => bail!("the double reads no configuration for the storage {other:?}"),
        };
        let storage = Storage::at(kind, directory.as_str().context("the storage has no folder")?);
        let address = server["sockets"][0].as_str().context("there is no socket")?.parse()?;
        let mut config = Self { version, ..Self::plain(address, &content(key)?, &storage)? };
        (config.issuer, config.audience) = (text(&provider["issuer"]), text(&provider["audience"]));
        let allowed = admin["authorization"]["regex_acl"]["acls"][0]["allowed_endpoints"].as_str();
        config.allowed_endpoints = allowed.map(Regex::new).transpose()?;
        config.has_one_worker = server["worker_count"] == 1;

        let signer = &file["attestation_service"]["attestation_token_broker"]["signer"];
        config.believes_verdicts = !signer.is_null() && file["attestation_token"]["trusted_certs_paths"].is_array();
        if config.believes_verdicts && version == Version::V0_20 {
            let key = rcgen::KeyPair::from_pem(&content(&signer["key_path"])?)?;
            ensure!(key.public_key_raw().len() == 65, "the signer is no P-256 key");
            config.believes_verdicts = key.public_key_raw()[1] != 0 && key.public_key_raw()[33] != 0;
        }
        if server["insecure_http"] != true {
            let chain = content(&server["certificate"])?;
            let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<_, _>>()?;
            let key = PrivateKeyDer::from_pem_slice(content(&server["private_key"])?.as_bytes())?;
            let builder = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
            let mut tls =
                builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key)?;
            tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            config.tls = Some(Arc::new(tls));
        }
        Ok(config)
    }
}
