//! An image's logins, from its pull secrets.

use handover_common::conditions::Because;
use handover_runtime::clock;
use jiff::SignedDuration;
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{Api, Client, ResourceExt};
use oci_spec::distribution::Reference;
use tokio::sync::OwnedMutexGuard;

use super::progress::Failure;
use crate::{
    api::{Reason, Ref, RejectedLogin},
    registry::{
        credentials::{self, Login},
        lockout::{LoginHistory, Rejections},
    },
};

/// Each may get an entry in the status.
const MAX_PER_SECRET: usize = 8;
/// Two processes know the apiserver's time only to within seconds. A note from further ahead is not one of ours.
const LEEWAY: SignedDuration = SignedDuration::from_mins(1);

/// The logins for one image, and where each is from.
pub struct Logins<'a> {
    namespace: &'a str,
    reference: &'a Reference,
    found: Vec<(Login, RejectedLogin)>,
}

impl<'a> Logins<'a> {
    pub async fn read(
        client: Client,
        namespace: &'a str,
        names: &[Ref],
        reference: &'a Reference,
    ) -> Result<Self, Failure> {
        let (secrets, mut found) = (Api::<Secret>::namespaced(client, namespace), Vec::new());
        for Ref { name } in names {
            let unusable = |why: &str| Reason::InvalidSecret.because(format!("pull secret {name}: {why}"));
            let unread = |error| Failure::unread(&format!("pull secret {name}"), &error);
            let secret = secrets.get_opt(name).await.map_err(unread)?.ok_or_else(|| unusable("it was not found"))?;
            let config = secret.data.as_ref().and_then(|data| data.get(".dockerconfigjson").or(data.get(".dockercfg")));
            let config = config.ok_or_else(|| unusable("it has no key .dockerconfigjson"))?;
            let logins = credentials::logins(&config.0, reference.registry(), reference.repository());
            let logins = logins.map_err(|error| unusable(&error.to_string()))?;
            let origin = |entry| RejectedLogin {
                secret: name.clone(),
                resource_version: secret.resource_version().unwrap_or_default(),
                entry,
                at: None,
            };
            found.extend(logins.into_iter().take(MAX_PER_SECRET).zip((0..).map(origin)));
        }
        Ok(Self { namespace, reference, found })
    }

    pub fn to_vec(&self) -> Vec<Login> {
        self.found.iter().map(|(login, _)| login.clone()).collect()
    }

    /// Takes in the rejections that an image has noted, maybe before a restart, unless their Secret has changed since.
    pub async fn recall(&self, noted: &[RejectedLogin], rejections: &Rejections) {
        for (login, origin) in &self.found {
            let mut history = self.history(login, origin, rejections).await;
            let note = noted.iter().find(|note| RejectedLogin { at: None, ..(*note).clone() } == *origin);
            if let Some(MicroTime(at)) =
                note.and_then(|note| note.at.as_ref()).filter(|at| at.0.duration_since(clock::now()) <= LEEWAY)
            {
                history.reject(self.reference.repository(), *at);
            }
        }
    }

    async fn history(&self, login: &Login, origin: &RejectedLogin, all: &Rejections) -> OwnedMutexGuard<LoginHistory> {
        let mut history = all.history(self.reference.resolve_registry(), login).await;
        history.see(&format!("{}/{}", self.namespace, origin.secret), &origin.resource_version);
        history
    }

    /// Those that may not be tried now.
    pub async fn rejected(&self, rejections: &Rejections) -> Vec<RejectedLogin> {
        let mut rejected = Vec::new();
        for (login, origin) in &self.found {
            let history = self.history(login, origin, rejections).await;
            let since = history.blocked_since(self.reference.repository(), clock::now());
            rejected.extend(since.map(|at| RejectedLogin { at: Some(MicroTime(at)), ..origin.clone() }));
        }
        rejected
    }
}
