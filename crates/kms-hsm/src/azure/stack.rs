//! `AzureStackCloud`: a cloud that a file describes, as it does for Azure's plugin.

use std::sync::OnceLock;

use anyhow::{Context, ensure};
use handover_runtime::text;
use reqwest::Url;
use serde::Deserialize;

use crate::key::azure::Cloud;

pub(super) const NAME: &str = "AzureStackCloud";
const FILE_VARIABLE: &str = "AZURE_ENVIRONMENT_FILEPATH";

static SCOPE: OnceLock<String> = OnceLock::new();

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Environment {
    active_directory_endpoint: String,
    #[serde(rename = "keyVaultDNSSuffix")]
    key_vault_dns_suffix: String,
    #[serde(default)]
    resource_identifiers: Resources,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Resources {
    key_vault: String,
}

/// Reads the file, and makes its cloud known to this process.
pub(super) fn load() -> anyhow::Result<&'static Cloud> {
    let path = std::env::var(FILE_VARIABLE).with_context(|| format!("{NAME} needs {FILE_VARIABLE}"))?;
    let file = fs_err::read(&path).with_context(|| format!("in {FILE_VARIABLE}"))?;
    describe(&file).with_context(|| format!("cannot use {path}"))
}

fn describe(file: &[u8]) -> anyhow::Result<&'static Cloud> {
    let environment: Environment = serde_json::from_str(&text::decode(file)?)?;
    let authority = Url::parse(&environment.active_directory_endpoint).context("in activeDirectoryEndpoint")?;
    ensure!(
        authority.scheme() == "https" && authority.path() == "/",
        "activeDirectoryEndpoint must be https://HOST/ of Entra ID; AD FS is not supported"
    );
    let domain = environment.key_vault_dns_suffix.strip_prefix("vault.");
    let domain = domain.context("keyVaultDNSSuffix must begin with \"vault.\"")?;
    let resource = environment.resource_identifiers.key_vault.trim_end_matches('/');
    if !resource.is_empty() {
        SCOPE.get_or_init(|| format!("{resource}/.default"));
    }
    Ok(Cloud::describe(NAME, authority.authority(), domain))
}

/// The scope of its Key Vaults, if the file gives one. It need not be a parent of their host names, as a vault's
/// challenge must be in any other cloud.
pub(super) fn scope() -> Option<&'static str> {
    SCOPE.get().map(String::as_str)
}
