//! The credential that is being made: where its secret waits, and how it is given up.

use handover_common::hash::sha256_hex;
use handover_runtime::{calls::written_by, clock, output::causes, whole_second};
use k8s_openapi::{ByteString, api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::Time};
use kube::{
    Resource,
    api::{DeleteParams, ObjectMeta},
};
use secrecy::{ExposeSecret, SecretString};

use super::{
    error::{Cause, Error, Result},
    keystone::Issued,
    login::Login,
    owner::Title,
    pass::Pass,
    plan::Revocation,
    render::SECRET_KEY,
    target::{self, Stamp},
    usage::Usage,
};
use crate::{
    NAME,
    api::{Credential, Intent, STAGING_PREFIX},
    cluster::{SecretInfo, Snapshot, live},
};

pub(super) const NOT_OURS: &str = "it is not this resource's";

impl Pass<'_> {
    /// Whether another process, such as the next leader, has published this credential or given it up.
    pub(super) async fn is_overtaken(&self, intent: &Intent) -> Result<bool> {
        let stamp = self.secrets.get_opt(&intent.secret_name).await?.as_ref().and_then(Stamp::of);
        let stored = self.stored_pending().await?;
        Ok(stamp.is_some_and(|stamp| stamp.name == intent.name) || stored.as_ref() != Some(intent))
    }

    async fn stored_pending(&self) -> Result<Option<Intent>> {
        Ok(self.api.get_opt(&self.key.name).await?.and_then(|resource| resource.status?.pending))
    }

    /// Gives up the pending credential, and deletes it if Keystone got as far as making it.
    pub(super) async fn abandon_pending(&mut self) -> Result<()> {
        let Some(intent) = self.status.pending.clone() else { return Ok(()) };
        let session = self.session_for(&intent).await?;
        if let Some(issued) = session.find(&intent.user_id, &intent.name).await? {
            let Title::Own(owned) = self.owner.title(&intent, &issued) else {
                return self.forget_pending(NOT_OURS).await;
            };
            if self.keep_if_in_doubt(&intent, &issued).await? {
                return Ok(());
            }
            self.delete_in_keystone(&session, &intent, &owned).await?;
            self.count(Revocation::Abandoned);
        }
        self.drop_pending(&intent).await
    }

    /// An earlier attempt may have published its credential, in a Secret that has since been deleted or replaced. If
    /// something may have read it there, it joins the old credentials and waits as they do. Returns whether it has.
    pub(super) async fn keep_if_in_doubt(&mut self, intent: &Intent, issued: &Issued) -> Result<bool> {
        if self.is_overtaken(intent).await? {
            return Err(Error::Overtaken);
        }
        let secret = self.secrets.get_opt(&intent.secret_name).await?;
        let offered = secret.as_ref().and_then(Stamp::of).map(|stamp| stamp.id);
        if self.status.current.as_ref().is_some_and(|current| Some(&current.id) == offered.as_ref()) {
            return Ok(false);
        }
        let credential = Credential {
            id: issued.id.clone(),
            origin: intent.clone(),
            issued_at: Time(whole_second(clock::now())),
            expires_at: Time(issued.expires_at),
            replaced_content: None,
            overwritten: None,
            gave_way: false,
            blocked_by: None,
        };
        let secret = secret.map(|secret| SecretInfo::new(&secret.metadata));
        let users = live::users(&self.client, &self.key.namespace).await?;
        if Usage::of(&credential, secret.as_ref(), &users).describe().is_none() {
            return Ok(false);
        }
        self.status.previous.push(credential);
        self.drop_pending(intent).await.map(|()| true)
    }

    async fn drop_pending(&mut self, intent: &Intent) -> Result<()> {
        self.unstage(intent).await?;
        self.status.pending = None;
        self.save().await
    }

    /// Makes way for another credential. An earlier login that is of no use must not stop one that works.
    pub(super) async fn supersede_pending(&mut self, login: &Login) -> Result<()> {
        let has_moved = self.status.pending.as_ref().is_some_and(|pending| pending.auth_url != login.cloud.auth_url);
        match self.abandon_pending().await {
            Err(error) if error.cause().condemns_login() || (has_moved && !error.cause().is_local()) => {
                self.session(login).await?;
                self.forget_pending(&causes(&error)).await
            }
            abandoned => abandoned,
        }
    }

    /// Gives up looking for the pending credential. Its secret was never published and goes here, so none can use it.
    pub(super) async fn forget_pending(&mut self, why: &str) -> Result<()> {
        let Some(intent) = self.status.pending.clone() else { return Ok(()) };
        self.drop_pending(&intent).await?;
        let note = format!("Keystone may have the unpublished credential {} until it expires: {why}", intent.name);
        self.warn("LeftInKeystone", &note).await;
        Ok(())
    }

    /// The secret of the pending credential, which is chosen and stored here so that no reply can be lost with it.
    pub(super) async fn stage(&self, intent: &Intent) -> Result<SecretString> {
        let name = staging_name(intent);
        if let Some(stored) = self.secrets.get_opt(&name).await?.as_ref().and_then(secret_in) {
            return Ok(stored);
        }
        // Keystone ignores all but the first 72 bytes.
        let secret = SecretString::from(hex::encode(random::<32>()?));
        let owner_references = Some(self.resource.owner_ref(&()).into_iter().collect());
        let staging = Secret {
            metadata: ObjectMeta { name: Some(name), owner_references, ..ObjectMeta::default() },
            data: Some([(SECRET_KEY.to_owned(), ByteString(secret.expose_secret().into()))].into()),
            immutable: Some(true),
            ..Secret::default()
        };
        self.secrets.create(&written_by(NAME), &staging).await?;
        Ok(secret)
    }

    pub(super) async fn unstage(&self, intent: &Intent) -> Result<()> {
        self.delete_staging(&staging_name(intent)).await
    }

    /// A leader that froze can still stage a secret after its successor has finished with that credential.
    pub(super) async fn unstage_strays(&self, cached: &Snapshot) -> Result<()> {
        for staging in cached.secrets.iter().filter(|secret| secret.staged_for.as_deref() == Some(&*self.key.name)) {
            // An intent is stored before its secret, so this read cannot be too early to show it.
            let pending = self.stored_pending().await?;
            if pending.is_none_or(|intent| staging_name(&intent) != *staging.name) {
                self.delete_staging(&staging.name).await?;
            }
        }
        Ok(())
    }

    async fn delete_staging(&self, name: &str) -> Result<()> {
        match self.secrets.delete(name, &DeleteParams::default()).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            deleted => Ok(deleted.map(drop)?),
        }
    }
}

fn staging_name(intent: &Intent) -> String {
    format!("{STAGING_PREFIX}{}", &sha256_hex(&intent.name)[..16])
}

pub(super) fn secret_in(secret: &Secret) -> Option<SecretString> {
    Some(str::from_utf8(target::value(secret, SECRET_KEY)?).ok()?.into())
}

pub(super) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| Cause::InternalError.because("the system gave no random bytes"))?;
    Ok(bytes)
}
