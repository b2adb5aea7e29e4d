//! `azure.json`: the cloud, and how to sign in.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::key::Cloud;

/// The fields of `azure.json` that we use. The others belong to the cloud provider and are ignored.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AzureConfig {
    cloud: Option<String>,
    #[serde(alias = "tenantID")]
    tenant_id: Option<String>,
    #[serde(alias = "useFederatedWorkloadIdentityExtension")]
    use_workload_identity_extension: Option<bool>,
    aad_federated_token_file: Option<String>,
    use_managed_identity_extension: Option<bool>,
    #[serde(rename = "userAssignedIdentityID", alias = "userAssignedIdentityId")]
    user_assigned_identity_id: Option<String>,
    #[serde(alias = "aadClientID")]
    aad_client_id: Option<String>,
    aad_client_secret: Option<SecretString>,
    aad_client_cert_path: Option<String>,
    aad_client_cert_password: Option<SecretString>,
    #[serde(rename = "aadMSIDataPlaneIdentityPath")]
    aad_msi_data_plane_identity_path: Option<String>,
}

/// Who signs in.
#[derive(Debug)]
pub(super) enum Identity {
    Managed { id: Option<String> },
    Application { tenant: String, client: String, proof: Proof },
}

/// How an application proves who it is.
#[derive(Debug)]
pub(super) enum Proof {
    FederatedToken(PathBuf),
    Secret(SecretString),
    Certificate { path: PathBuf, password: SecretString },
}

impl AzureConfig {
    /// Reads the file.
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let text = fs_err::read_to_string(path).context("name azure.json with --config-file-path")?;
        Self::parse(&text).with_context(|| format!("cannot parse {}", path.display()))
    }

    /// Parses JSON or YAML. An error gives only a position, because the parsers' own messages quote the text.
    fn parse(text: &str) -> anyhow::Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        serde_json::from_str(text).or_else(|_| serde_saphyr::from_str(text)).map_err(|error| {
            let place = error.location().map(|at| format!(" at line {}, column {}", at.line(), at.column()));
            anyhow!("bad syntax or a value of the wrong type{}", place.unwrap_or_default())
        })
    }

    /// The cloud that it names.
    pub fn cloud(&self) -> anyhow::Result<&'static Cloud> {
        Ok(Cloud::named(self.cloud.as_deref().unwrap_or_default())?)
    }

    /// Picks the identity in the existing plugins' order. There is no default, so no metadata call by surprise.
    pub(super) fn identity(&self, env: impl Fn(&str) -> Option<String>) -> anyhow::Result<Identity> {
        let workload = self.use_workload_identity_extension == Some(true);
        // The workload identity webhook sets these, and its values win over the file's.
        let injected = |name| given(&env(name)).filter(|_| workload);
        let proof = if workload {
            let file = injected("AZURE_FEDERATED_TOKEN_FILE").or(given(&self.aad_federated_token_file));
            Proof::FederatedToken(file.context("set aadFederatedTokenFile or AZURE_FEDERATED_TOKEN_FILE")?.into())
        } else if self.use_managed_identity_extension == Some(true) {
            return Ok(Identity::Managed { id: given(&self.user_assigned_identity_id) });
        } else if let Some(secret) = self.aad_client_secret.clone().filter(|secret| !secret.expose_secret().is_empty())
        {
            Proof::Secret(secret)
        } else if let Some(path) = given(&self.aad_client_cert_path) {
            Proof::Certificate {
                path: path.into(),
                password: self.aad_client_cert_password.clone().unwrap_or_default(),
            }
        } else if given(&self.aad_msi_data_plane_identity_path).is_some() {
            bail!("aadMSIDataPlaneIdentityPath is not supported: use workload identity or a certificate");
        } else {
            bail!(
                "no credential is configured: set useWorkloadIdentityExtension, useManagedIdentityExtension, \
                 aadClientSecret or aadClientCertPath"
            );
        };
        Ok(Identity::Application {
            tenant: injected("AZURE_TENANT_ID").or(given(&self.tenant_id)).context("tenantId is missing")?,
            client: injected("AZURE_CLIENT_ID").or(given(&self.aad_client_id)).context("aadClientId is missing")?,
            proof,
        })
    }
}

/// Generated files spell "unset" as an empty string.
fn given(field: &Option<String>) -> Option<String> {
    field.as_deref().map(str::trim).filter(|text| !text.is_empty()).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity(text: &str) -> anyhow::Result<Identity> {
        AzureConfig::parse(text)?.identity(|name| (name == "AZURE_FEDERATED_TOKEN_FILE").then(|| "/token".to_owned()))
    }

    #[test]
    fn identities_are_chosen_in_the_existing_plugins_order() {
        let mut text = "tenantId: t\naadClientId: c\nlocation: westeurope\n".to_owned();
        for (line, expected) in [
            ("aadClientCertPath: /c.pfx", "Certificate"),
            ("aadClientSecret: 0123", "proof: Secret"),
            ("useManagedIdentityExtension: true", "Managed"),
            ("useWorkloadIdentityExtension: true", "FederatedToken"),
        ] {
            text += &format!("{line}\n");
            assert!(format!("{:?}", identity(&text).unwrap()).contains(expected), "{line}");
        }
    }

    #[test]
    fn managed_identity_is_never_a_default() {
        let error = identity(r#"{"tenantId": "t", "aadClientSecret": "", "userAssignedIdentityID": "x"}"#).unwrap_err();
        assert!(error.to_string().starts_with("no credential"), "{error}");
        let error = identity("aadMSIDataPlaneIdentityPath: /x").unwrap_err();
        assert!(error.to_string().contains("aadMSIDataPlaneIdentityPath is not supported"), "{error}");
    }

    #[test]
    fn a_bom_tabs_and_crlf_are_fine() {
        let config = AzureConfig::parse("\u{feff}{\r\n\t\"cloud\": \"AZURECHINACLOUD\"\r\n}\r\n").unwrap();
        assert_eq!(config.cloud().unwrap().name, "AzureChinaCloud");
    }

    #[test]
    fn neither_errors_nor_debug_show_the_secret() {
        let error =
            identity(r#"{"aadClientSecret": "hunter2", "useManagedIdentityExtension": "hunter2"}"#).unwrap_err();
        assert!(!format!("{error:?}").contains("hunter2") && error.to_string().contains("line 1"), "{error:?}");
        let good = identity("{tenantId: t, aadClientId: c, aadClientSecret: hunter2}").unwrap();
        assert!(!format!("{good:?}").contains("hunter2"));
    }
}
