//! Writes a credential into its Secret, unless that would take something from the user or from another resource.

use handover_common::truncate;
use handover_runtime::calls::written_by;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::ResourceExt;
use secrecy::{ExposeSecret, SecretString};

use super::{
    adopt::{Composed, Pair},
    error::{Cause, Result},
    keystone::Issued,
    login::Login,
    pass::Pass,
    render::{CLOUDS_KEY, Content, Data, SECURE_KEY, render},
    target::{self, Stamp},
    turns::off_thread,
};
use crate::{
    NAME,
    api::{ApplicationCredential, Intent},
    cluster::live,
};

impl Pass<'_> {
    /// Finds out, before Keystone is asked for anything, whether a credential could be published.
    pub(super) async fn check_target(&self, login: &Login) -> Result<()> {
        let target = &self.resource.spec.target;
        let existing = if target.immutable { None } else { self.secrets.get_opt(&target.name).await? };
        // They are as long as a real ID and secret, since the size counts.
        self.compose(existing, login, "1d".repeat(16), "5e".repeat(32).into()).await.map(drop)
    }

    /// Returns the Secret as stored.
    pub(super) async fn publish(
        &self,
        intent: &Intent,
        login: &Login,
        issued: &Issued,
        secret: SecretString,
    ) -> Result<Secret> {
        let existing = self.secrets.get_opt(&intent.secret_name).await?;
        let mut composed = self.compose(existing.clone(), login, issued.id.clone(), secret).await?;
        let originals = std::mem::take(&mut composed.originals);
        if let Some(existing) = existing.as_ref().filter(|_| !originals.is_empty()) {
            self.keep_originals(existing, originals).await?;
        }
        let (owner, immutable) = (&self.key.name, self.resource.spec.target.immutable);
        target::write(&self.secrets, existing, owner, immutable, (intent, issued), composed).await
    }

    async fn compose(
        &self,
        existing: Option<Secret>,
        login: &Login,
        id: String,
        secret: SecretString,
    ) -> Result<Composed> {
        let (target, cloud, ca) = (self.resource.spec.target.clone(), login.cloud.clone(), login.ca.clone());
        let (owner, seen) = (self.key.name.clone(), existing.as_ref().map(|it| (it.name_any(), Stamp::of(it))));
        let composed = off_thread(move || {
            let rendered = render(&target, &Content { cloud: &cloud, ca: ca.as_deref(), id: &id, secret: &secret })?;
            existing.iter().try_for_each(|secret| target::check_writable(secret, &owner, &target))?;
            target::compose(existing.as_ref(), target.adopt, rendered, Pair(&id, secret.expose_secret()))
        });
        let composed = composed.await?;
        // Another resource may log in with a credential that we keep there. It must never lose a login of its own.
        let takes_login = [CLOUDS_KEY, SECURE_KEY].iter().any(|key| composed.originals.contains_key(*key));
        if let Some((name, _)) = seen.filter(|(_, stamp)| stamp.is_none() || takes_login) {
            self.ensure_nobody_needs(&name).await?;
        }
        Ok(composed)
    }

    /// A list, since a resource that was created a moment ago holds nothing yet.
    async fn ensure_nobody_needs(&self, secret: &str) -> Result<()> {
        let need = |resource: ApplicationCredential| {
            let (name, status) = (resource.name_any(), resource.status.unwrap_or_default());
            let mut logins =
                status.ledger().map(|origin| &origin.auth_secret_ref).chain([&resource.spec.auth_secret_ref]);
            let publishes = status.current.as_ref().is_some_and(|current| current.origin.secret_name == secret);
            if logins.any(|login| login.name == secret) {
                Some(format!("has the login and the CA of ApplicationCredential {name}"))
            } else {
                (publishes && name != *self.key.name).then(|| format!("belongs to ApplicationCredential {name}"))
            }
        };
        match live::list(&self.api, need).await?.first() {
            Some(why) => Err(Cause::TargetConflict.because(format!("Secret {secret} {why}"))),
            None => Ok(()),
        }
    }

    /// Saves them in a Secret of the user's, unless one has them already. Its name, which an Event shows, is only
    /// numbered: guesses of the password could be tested against a digest.
    async fn keep_originals(&self, of: &Secret, originals: Data) -> Result<()> {
        let (source, keys) = (of.name_any(), crate::summarize(originals.keys()));
        let data = Some(originals.into_iter().map(|(key, bytes)| (key, ByteString(bytes))).collect());
        let mut backup = Secret { data, immutable: Some(true), ..Secret::default() };
        for number in 1_u64.. {
            let name = format!("{}-original-{number}", truncate(&source, 200).trim_end_matches(['-', '.']));
            backup.metadata.name = Some(name.clone());
            match self.secrets.get_opt(&name).await? {
                Some(other) if other.data != backup.data || other.metadata.deletion_timestamp.is_some() => continue,
                Some(_) => {}
                None => _ = self.secrets.create(&written_by(NAME), &backup).await?,
            }
            break;
        }
        // Also if it was there, since the attempt that made it may have ended before it could say so.
        let name = backup.name_any();
        let note = format!("The credential replaces a login in Secret {source}. Secret {name} keeps as it was: {keys}");
        self.announce("Adopted", &note).await;
        Ok(())
    }
}
