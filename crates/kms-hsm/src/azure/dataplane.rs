//! The file that `aadMSIDataPlaneIdentityPath` names: a managed identity's certificate, which Azure issues to a
//! service such as ARO and that service keeps current. Signing in with it needs no metadata address.

use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use handover_runtime::text;
use jiff::Timestamp;
use reqwest::Url;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use zeroize::Zeroizing;

#[derive(Deserialize)]
struct Fields {
    client_id: Option<String>,
    tenant_id: Option<String>,
    client_secret: Option<SecretString>,
    authentication_endpoint: Option<String>,
    not_before: Option<String>,
}

pub(super) struct DataPlaneIdentity {
    pub tenant: String,
    pub client: String,
    /// Where it signs in, as `https://HOST`. The file says so, not the cloud.
    pub authority: String,
    /// PEM, or PKCS#12 with no password.
    pub certificate: Zeroizing<Vec<u8>>,
    pub not_before: Option<Timestamp>,
}

impl DataPlaneIdentity {
    pub(super) fn load(path: &Path) -> anyhow::Result<Self> {
        let file = Zeroizing::new(fs_err::read(path).context("in aadMSIDataPlaneIdentityPath")?);
        Self::parse(&file).with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(file: &[u8]) -> anyhow::Result<Self> {
        // The parser's own message may quote the key.
        let fields: Fields = serde_json::from_str(&text::decode(file)?).map_err(|error| {
            anyhow!("bad syntax or a value of the wrong type at line {}, column {}", error.line(), error.column())
        })?;
        let endpoint = fields.authentication_endpoint.context("authentication_endpoint is missing")?;
        let endpoint = Url::parse(&endpoint).context("in authentication_endpoint")?;
        ensure!(endpoint.scheme() == "https", "authentication_endpoint must begin with https://");
        let secret = fields.client_secret.context("client_secret is missing")?;
        let secret = BASE64_STANDARD.decode(secret.expose_secret().replace(['\r', '\n'], "")).ok();
        Ok(Self {
            tenant: fields.tenant_id.context("tenant_id is missing")?,
            client: fields.client_id.context("client_id is missing")?,
            authority: endpoint.origin().ascii_serialization(),
            certificate: secret.context("client_secret is not base64")?.into(),
            not_before: fields.not_before.and_then(|time| time.parse().ok()),
        })
    }
}
