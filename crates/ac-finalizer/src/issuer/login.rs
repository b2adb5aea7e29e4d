//! The Secret that the issuer logs in with. It is read anew each time, and held until the last revocation.

use handover_common::{
    conditions::{Because, Finding},
    hash::sha256_fields,
};
use handover_runtime::text;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;

use super::error::Result;
use crate::{
    api::{AuthSecretRef, IssuerReason, RefusedLogin, stamp},
    clouds::Cloud,
    cluster::SecretInfo,
    keystone::Endpoint,
    render::{CA_KEY, CLOUDS_KEY, SECURE_KEY},
    worker::off_thread,
};

pub struct Login {
    pub reference: AuthSecretRef,
    pub cloud: Cloud,
    pub endpoint: Endpoint,
    /// Of the Secret's data. It is never stored, since guesses of the password could be tested against it.
    pub digest: [u8; 32],
    /// The Secret's `resourceVersion`.
    pub version: String,
    pub secret: SecretInfo,
}

impl Login {
    pub async fn read(api: &Api<Secret>, reference: &AuthSecretRef) -> Result<Self> {
        let (secret, reference) = (api.get_opt(&reference.name).await?, reference.clone());
        Ok(off_thread(move || Self::parse(secret, reference)).await?)
    }

    pub fn parse(secret: Option<Secret>, reference: AuthSecretRef) -> Result<Self, Finding<IssuerReason>> {
        let name = &reference.name;
        let unusable = |why: &str| IssuerReason::AuthSecretUnusable.because(format!("Secret {name} {why}"));
        let secret = secret.ok_or_else(|| unusable("does not exist"))?;
        let key = |key: &str| stamp::value(&secret, key);
        let clouds = key(CLOUDS_KEY).or(key("clouds.yml")).ok_or_else(|| unusable("has no key clouds.yaml"))?;
        let cloud = Cloud::parse(clouds, key(SECURE_KEY), reference.cloud.as_deref())
            .map_err(|why| IssuerReason::InvalidCloudsYaml.because(format!("Secret {name}: {why}")))?;
        // PEM may have comments in any encoding, so what is not Unicode is taken as it is.
        let ca =
            key(CA_KEY).map(|pem| text::decode(pem).map_or_else(|_| pem.to_vec(), |text| text.as_bytes().to_vec()));
        // Charts for Cluster API leave the key there, and blank, when the CA is a public one.
        let endpoint = Endpoint { url: cloud.auth_url.clone(), ca: ca.filter(|pem| !pem.trim_ascii().is_empty()) };
        let digest = sha256_fields(secret.data.iter().flatten().flat_map(|(key, bytes)| [key.as_bytes(), &bytes.0]));
        let version = secret.metadata.resource_version.clone().unwrap_or_default();
        Ok(Self { reference, cloud, endpoint, digest, version, secret: SecretInfo::new(&secret.metadata) })
    }

    pub fn uid(&self) -> &str {
        &self.secret.uid
    }

    /// Whether this is the login that was refused, and unchanged.
    pub fn is_as_in(&self, refused: &RefusedLogin) -> bool {
        refused.auth_secret_ref == self.reference && refused.secret_version == self.version
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;

    use super::*;

    #[test]
    fn the_way_a_ca_was_saved_makes_no_difference() {
        let clouds = "clouds: {a: {auth: {auth_url: 'https://k.example', user_id: u, password: p, project_id: p}}}";
        let ca = |pem: &[u8]| {
            let data =
                [(CLOUDS_KEY, clouds.as_bytes()), (CA_KEY, pem)].map(|(key, it)| (key.into(), ByteString(it.into())));
            let secret = Secret { data: Some(data.into()), ..Secret::default() };
            Login::parse(Some(secret), AuthSecretRef { name: "login".into(), cloud: None }).unwrap().endpoint.ca
        };
        let utf16 = Vec::from_iter("\u{feff}PEM".encode_utf16().flat_map(u16::to_le_bytes));
        for saved in [b"PEM", "\u{feff}PEM".as_bytes(), &utf16] {
            assert_eq!(ca(saved).unwrap(), b"PEM");
        }
        assert_eq!((ca(b"caf\xe9").unwrap(), ca("\u{feff} \n".as_bytes())), (b"caf\xe9".to_vec(), None));
    }
}
