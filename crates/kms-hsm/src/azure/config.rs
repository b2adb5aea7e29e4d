//! `azure.json`: the cloud, and how to sign in.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use handover_runtime::text;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy};

use super::stack;
use crate::{key::azure::Cloud, peer::Login};

/// The fields of `azure.json` that we use. The others belong to the cloud provider and are ignored.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct AzureConfig {
    cloud: Option<String>,
    tenant_id: Option<String>,
    #[serde(rename = "tenantID", deserialize_with = "if_it_fits")]
    tenant_id_in_capitals: Option<String>,
    use_workload_identity_extension: Option<bool>,
    /// The cloud provider's name for it, which the existing plugins do not read.
    #[serde(deserialize_with = "if_it_fits")]
    use_federated_workload_identity_extension: Option<bool>,
    #[serde(deserialize_with = "if_it_fits")]
    aad_federated_token_file: Option<String>,
    use_managed_identity_extension: Option<bool>,
    #[serde(rename = "userAssignedIdentityID")]
    user_assigned_identity_id: Option<String>,
    aad_client_id: Option<String>,
    #[serde(rename = "aadClientID", deserialize_with = "if_it_fits")]
    aad_client_id_in_capitals: Option<String>,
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
    DataPlane(PathBuf),
    Application { tenant: String, client: String, authentication: Authentication },
}

/// How an application proves who it is.
#[derive(Debug)]
pub(super) enum Authentication {
    FederatedToken(PathBuf),
    Secret(SecretString),
    Certificate { path: PathBuf, password: SecretString },
}

impl AzureConfig {
    /// The cloud's name as the file spells it. The existing plugins differ in the aliases that they know.
    pub fn cloud_name(&self) -> &str {
        self.cloud.as_deref().unwrap_or_default()
    }

    /// How an existing plugin signs in with this file, where that is as we do. Otherwise our check of a key would say
    /// nothing of it.
    pub(crate) fn login(&self, knows_workload_identity: bool, env: impl Fn(&str) -> Option<String>) -> Login {
        if knows_workload_identity && self.use_workload_identity_extension == Some(true) {
            let variables = ["AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_FEDERATED_TOKEN_FILE"];
            return if variables.iter().all(|name| given(&env(name)).is_some()) {
                Login::WorkloadIdentity
            } else {
                Login::Foreign("useWorkloadIdentityExtension, where the webhook's variables are not set")
            };
        }
        match self.identity(env) {
            Err(_) => Login::Foreign("this azure.json, which has no complete credential"),
            Ok(Identity::Managed { id: Some(id) }) if id.starts_with('/') => {
                Login::Foreign("a resource ID in userAssignedIdentityID, which it takes for a client ID")
            }
            Ok(Identity::Managed { .. }) => Login::ManagedIdentity,
            Ok(Identity::DataPlane(_)) => Login::DataPlaneIdentity,
            Ok(Identity::Application { authentication, .. }) => match authentication {
                Authentication::FederatedToken(_) => Login::Foreign("the workload identity of this azure.json"),
                _ if given(&self.tenant_id).and(given(&self.aad_client_id)).is_none() => {
                    Login::Foreign("tenantID or aadClientID, as it reads only tenantId and aadClientId")
                }
                Authentication::Secret(_) => Login::ClientSecret,
                Authentication::Certificate { path, password } => {
                    Login::Certificate { path, has_password: !password.expose_secret().is_empty() }
                }
            },
        }
    }

    /// Reads the file.
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let file = fs_err::read(path).context("name azure.json with --config-file-path")?;
        Self::parse(&file).with_context(|| format!("cannot parse {}", path.display()))
    }

    /// Parses JSON, or the first document of YAML, in UTF-8 or UTF-16. An error gives only a position, because the
    /// parsers' own messages quote the text.
    fn parse(file: &[u8]) -> anyhow::Result<Self> {
        let text = text::decode(file)?;
        // What the fields of others hold is no concern of ours.
        let options = serde_saphyr::options! {
            duplicate_keys: DuplicateKeyPolicy::LastWins,
            non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        };
        let yaml = |_| {
            serde_saphyr::read_with_options(&mut text.as_bytes(), options).next().unwrap_or_else(|| Ok(Self::default()))
        };
        serde_json::from_str(&text).or_else(yaml).map_err(|error| {
            let place = error.location().map(|at| format!(" at line {}, column {}", at.line(), at.column()));
            anyhow!("bad syntax or a value of the wrong type{}", place.unwrap_or_default())
        })
    }

    /// The cloud that it names.
    pub fn cloud(&self) -> anyhow::Result<&'static Cloud> {
        let name = self.cloud.as_deref().unwrap_or_default();
        if name.eq_ignore_ascii_case(stack::NAME) { stack::load() } else { Ok(Cloud::named(name)?) }
    }

    /// Picks the identity that the existing plugins would, and only then one that they cannot use. There is no
    /// default, so no metadata call by surprise.
    pub(super) fn identity(&self, env: impl Fn(&str) -> Option<String>) -> anyhow::Result<Identity> {
        let tenant = given(&self.tenant_id).or(given(&self.tenant_id_in_capitals));
        let client = given(&self.aad_client_id).or(given(&self.aad_client_id_in_capitals));
        let application = |authentication, tenant: Option<String>, client: Option<String>| {
            let (tenant, client) = (tenant.context("tenantId is missing")?, client.context("aadClientId is missing")?);
            Ok(Identity::Application { tenant, client, authentication })
        };
        // The workload identity webhook sets the variables, and their values win over the file's.
        let workload = || {
            let file = given(&env("AZURE_FEDERATED_TOKEN_FILE")).or(given(&self.aad_federated_token_file));
            let file = file.context("set aadFederatedTokenFile or AZURE_FEDERATED_TOKEN_FILE")?;
            let (tenant, client) =
                (given(&env("AZURE_TENANT_ID")).or(tenant.clone()), given(&env("AZURE_CLIENT_ID")).or(client.clone()));
            application(Authentication::FederatedToken(file.into()), tenant, client)
        };
        let filled = |secret: &Option<SecretString>| secret.clone().filter(|secret| !secret.expose_secret().is_empty());
        let (secret, password) = (filled(&self.aad_client_secret), filled(&self.aad_client_cert_password));
        let certificate = given(&self.aad_client_cert_path).map(|path| Authentication::Certificate {
            path: path.into(),
            password: password.clone().unwrap_or_default(),
        });
        let wants_workload = self.use_workload_identity_extension == Some(true);

        // Only the newest of OpenShift's knows this field. The others ignore it, so half a set-up is no error.
        if wants_workload && let Ok(identity) = workload() {
            return Ok(identity);
        }
        if self.use_managed_identity_extension == Some(true) {
            return Ok(Identity::Managed { id: given(&self.user_assigned_identity_id) });
        }
        match (secret, certificate, given(&self.aad_msi_data_plane_identity_path)) {
            (Some(secret), ..) if given(&self.aad_client_id).is_some() => {
                application(Authentication::Secret(secret), tenant, client)
            }
            (_, Some(certificate), _) if password.is_some() => application(certificate, tenant, client),
            (.., Some(file)) => Ok(Identity::DataPlane(file.into())),
            _ if wants_workload || self.use_federated_workload_identity_extension == Some(true) => workload(),
            (Some(secret), ..) => application(Authentication::Secret(secret), tenant, client),
            (_, Some(certificate), _) => application(certificate, tenant, client),
            _ => bail!(
                "no credential is configured: set useWorkloadIdentityExtension, useManagedIdentityExtension, \
                 aadClientSecret, aadClientCertPath or aadMSIDataPlaneIdentityPath"
            ),
        }
    }
}

/// For a field that the existing plugins do not read, so that no value of it stops us where they start.
fn if_it_fits<'de, D: Deserializer<'de>, T: DeserializeOwned>(field: D) -> Result<Option<T>, D::Error> {
    Ok(serde_json::from_value(Deserialize::deserialize(field)?).ok())
}

/// Generated files spell "unset" as an empty string.
fn given(field: &Option<String>) -> Option<String> {
    field.as_deref().map(str::trim).filter(|text| !text.is_empty()).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity(text: &str) -> anyhow::Result<Identity> {
        AzureConfig::parse(text.as_bytes())?
            .identity(|name| (name == "AZURE_FEDERATED_TOKEN_FILE").then(|| "/token".to_owned()))
    }

    #[test]
    fn identities_are_chosen_in_the_existing_plugins_order() {
        let mut text = "tenantId: t\naadClientId: c\nlocation: westeurope\n".to_owned();
        for (line, expected) in [
            ("aadClientCertPath: /c.pfx", "Certificate"),
            ("useFederatedWorkloadIdentityExtension: true", "FederatedToken"),
            ("aadMSIDataPlaneIdentityPath: /x", "DataPlane"),
            ("aadClientCertPassword: p", "Certificate"),
            ("aadClientSecret: 0123", "authentication: Secret"),
            ("useManagedIdentityExtension: true", "Managed"),
            ("useWorkloadIdentityExtension: true", "FederatedToken"),
        ] {
            text += &format!("{line}\n");
            assert!(format!("{:?}", identity(&text).unwrap()).contains(expected), "{line}");
        }
    }

    #[test]
    fn an_existing_plugins_login_is_from_the_fields_that_it_reads() {
        let secret = "tenantId: t, aadClientId: c, aadClientSecret: s";
        let (both, capitals) = (format!("{secret}, useWorkloadIdentityExtension: true"), secret.replace("tId", "tID"));
        for (fields, knows_workload, has_variables, expected) in [
            (secret, true, true, "ClientSecret"),
            (&both, false, false, "ClientSecret"),
            (&both, false, true, "Foreign"),
            (&both, true, false, "Foreign"),
            (&both, true, true, "WorkloadIdentity"),
            (&capitals, false, false, "Foreign"),
            (&secret.replace("tenantId", "tenantID"), false, false, "Foreign"),
            ("useFederatedWorkloadIdentityExtension: true", true, true, "Foreign"),
            ("aadClientCertPath: /c, aadMSIDataPlaneIdentityPath: /x", false, false, "DataPlaneIdentity"),
            ("useManagedIdentityExtension: true, userAssignedIdentityID: c", false, false, "ManagedIdentity"),
            ("useManagedIdentityExtension: true, userAssignedIdentityID: /subscriptions/s", false, false, "Foreign"),
            ("", false, false, "Foreign"),
        ] {
            let config = AzureConfig::parse(format!("{{{fields}}}").as_bytes()).unwrap();
            let login = config.login(knows_workload, |_| has_variables.then(|| "x".to_owned()));
            assert!(format!("{login:?}").starts_with(expected), "{fields} {knows_workload} {has_variables}: {login:?}");
        }
    }

    #[test]
    fn managed_identity_is_never_a_default() {
        let error = identity(r#"{"tenantId": "t", "aadClientSecret": "", "userAssignedIdentityID": "x"}"#).unwrap_err();
        assert!(error.to_string().starts_with("no credential"), "{error}");
    }

    #[test]
    fn a_bom_tabs_and_crlf_are_fine() {
        let config = AzureConfig::parse("\u{feff}{\r\n\t\"cloud\": \"AZURECHINACLOUD\"\r\n}\r\n".as_bytes()).unwrap();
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
