//! The Secret that the issuer logs in with. It is read anew each time, and held until the last revocation.

use std::{collections::BTreeSet, sync::Arc};

use handover_common::hash::sha256_fields;
use handover_runtime::{cache::Key, clock, whole_second};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};

use super::{
    clouds::Cloud,
    error::{Cause, Error, Result},
    keystone::Keystone,
    render::{CA_KEY, CLOUDS_KEY, SECURE_KEY},
    target::value,
    turns::{Turn, off_thread},
};
use crate::{
    api::{AuthSecretRef, DEFAULT_FINALIZER, RefusedLogin},
    cluster::{Holder, Index, SecretInfo},
    guard::holds::{self, Basis, Hold},
};

pub struct Login {
    pub reference: AuthSecretRef,
    pub cloud: Cloud,
    pub ca: Option<Vec<u8>>,
    /// Of the Secret's data. It is never stored, since guesses of the password could be tested against it.
    pub digest: [u8; 32],
    /// The Secret's `resourceVersion`.
    pub version: String,
    secret: SecretInfo,
}

impl Login {
    pub async fn read(api: &Api<Secret>, reference: &AuthSecretRef) -> Result<Self> {
        let (secret, reference) = (api.get_opt(&reference.name).await?, reference.clone());
        off_thread(move || Self::parse(secret, reference)).await
    }

    fn parse(secret: Option<Secret>, reference: AuthSecretRef) -> Result<Self> {
        let name = &reference.name;
        let unusable = |why: &str| Cause::AuthSecretUnusable.because(format!("Secret {name} {why}"));
        let secret = secret.ok_or_else(|| unusable("does not exist"))?;
        let key = |key: &str| value(&secret, key);
        let clouds = key(CLOUDS_KEY).or(key("clouds.yml")).ok_or_else(|| unusable("has no key clouds.yaml"))?;
        let cloud = Cloud::parse(clouds, key(SECURE_KEY), reference.cloud.as_deref())
            .map_err(|why| Cause::InvalidCloudsYaml.because(format!("Secret {name}: {why}")))?;
        // Charts for Cluster API leave the key there, and blank, when the CA is a public one.
        let ca = key(CA_KEY).map(|pem| pem.strip_prefix(b"\xef\xbb\xbf").unwrap_or(pem));
        let ca = ca.filter(|pem| !pem.trim_ascii().is_empty()).map(<[u8]>::to_vec);
        let digest = sha256_fields(secret.data.iter().flatten().flat_map(|(key, bytes)| [key.as_bytes(), &bytes.0]));
        let version = secret.metadata.resource_version.clone().unwrap_or_default();
        Ok(Self { reference, cloud, ca, digest, version, secret: SecretInfo::new(&secret.metadata) })
    }

    pub fn uid(&self) -> &str {
        &self.secret.uid
    }

    /// Whether this is the login that was refused, and unchanged.
    pub fn is_as_in(&self, refused: &RefusedLogin) -> bool {
        refused.auth_secret_ref == self.reference && refused.secret_version == self.version
    }

    pub async fn keystone(&self, turn: &Arc<Turn>) -> Result<Keystone> {
        Keystone::new(&self.cloud.auth_url, self.ca.clone(), turn).await
    }

    /// Holds the Secret for this resource. Without that, what we issue might never be revoked.
    pub async fn hold(&self, client: &Client, resource: &Key) -> Result<()> {
        let secret = &self.secret;
        let unusable =
            |why: &str| Cause::AuthSecretUnusable.because(format!("cannot hold Secret {}: {why}", secret.name));
        let is_recorded = secret.holds().iter().any(|hold| is_hold_of(hold, resource));
        if is_recorded && secret.has_finalizer(DEFAULT_FINALIZER) {
            return Ok(());
        }
        if let Some(why) = secret.unreadable() {
            return Err(unusable(why));
        }
        if !holds::can_carry(secret, DEFAULT_FINALIZER) {
            return Err(unusable("it is being deleted"));
        }
        let hold = Hold {
            holder: Holder::new("ApplicationCredential", &resource.name),
            guard: None,
            finalizer: DEFAULT_FINALIZER.to_owned(),
            since: whole_second(clock::now()),
            basis: Basis::Login,
        };
        let all: Vec<&Hold> = secret.holds().iter().chain((!is_recorded).then_some(&hold)).collect();
        write(client, resource, secret, &all).await
    }
}

/// Lets go of each login Secret of this resource that is not `needed`.
pub async fn release(client: &Client, index: &Index, resource: &Key, needed: &BTreeSet<&str>) -> Result<()> {
    for secret in index.secrets(&resource.namespace) {
        let others: Vec<&Hold> = secret.holds().iter().filter(|hold| !is_hold_of(hold, resource)).collect();
        if others.len() < secret.holds().len() && !needed.contains(&*secret.name) {
            write(client, resource, &secret, &others).await?;
        }
    }
    Ok(())
}

async fn write(client: &Client, resource: &Key, secret: &SecretInfo, all: &[&Hold]) -> Result<()> {
    let written = holds::write(client, &resource.namespace, secret, all).await;
    written.map_err(|error| Error::of_finalizer(&format!("Secret {}", secret.name), error))
}

fn is_hold_of(hold: &Hold, resource: &Key) -> bool {
    hold.basis == Basis::Login && *hold.holder.name == *resource.name
}
