//! Deletes credentials in Keystone, and only those that Keystone shows to be this resource's.

use handover_runtime::{clock, output::causes};
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::Time};
use tracing::warn;

use super::{
    error::{Cause, Result},
    keystone::Session,
    login::Login,
    owner::{Owned, Title},
    pass::Pass,
    plan::{self, Revocation},
    target::{self, Stamp},
};
use crate::api::{Credential, Intent};

/// What Keystone has for an entry of the ledger.
enum Found {
    Nothing,
    Own(Owned),
    /// It is not to be deleted, and the ledger has been corrected.
    Other,
}

impl Pass<'_> {
    /// Revokes a credential that live reads have shown to be free. `secret` is its Secret as they saw it.
    pub(super) async fn carry_out(
        &mut self,
        revocation: Revocation,
        credential: &Credential,
        secret: Option<Secret>,
    ) -> Result<()> {
        let deleted = async {
            let session = self.session_for(&credential.origin).await?;
            let found = self.look_up(&session, credential, revocation == Revocation::Expired).await?;
            if matches!(found, Found::Other) {
                return Ok(false);
            }
            // The Secret goes first, and only as it was seen, so that a hold placed meanwhile stops the revocation.
            self.withdraw(credential, secret).await?;
            match found {
                Found::Own(owned) => self.delete_in_keystone(&session, &credential.origin, &owned).await?,
                _ => self.issuer.inbox.revoked.note(self.key, &credential.origin, &credential.id),
            }
            Result::Ok(true)
        };
        match deleted.await {
            Ok(false) => return Ok(()),
            Ok(true) if credential.gave_way => {}
            Ok(true) => self.tell(revocation, &credential.id).await,
            // What has expired is harmless, and no reason to keep a resource or its login for ever.
            Err(error) if self.may_give_up(credential, error.cause()) => {
                warn!(id = credential.id, error = causes(&error), "leaving an expired credential in Keystone");
                self.withdraw(credential, self.secrets.get_opt(&credential.origin.secret_name).await?).await?;
            }
            Err(error) => return Err(error),
        }
        self.strike_off(&credential.id).await
    }

    /// With `if_expired`, one that is still valid is not to be deleted. Our clock may be ahead, or the ledger wrong.
    async fn look_up(&mut self, session: &Session, credential: &Credential, if_expired: bool) -> Result<Found> {
        let Credential { id, origin, .. } = credential;
        let Some(found) = session.get(&origin.user_id, id).await? else { return Ok(Found::Nothing) };
        match (self.owner.title(origin, &found), self.entry(id)) {
            (Title::Own(owned), _) if !if_expired || found.expires_at <= session.time => return Ok(Found::Own(owned)),
            (Title::Own(_), Some(entry)) => entry.expires_at = Time(found.expires_at),
            (Title::Inherited(owner), Some(entry)) => entry.origin.owner = Some(owner),
            (Title::Foreign, _) => {
                self.strike_off(id).await?;
                let note = format!("Credential {id} is not the one that the status described, and was not revoked");
                self.warn("LeftInKeystone", &note).await;
            }
            (_, None) => {}
        }
        self.save().await.map(|()| Found::Other)
    }

    async fn strike_off(&mut self, id: &str) -> Result<()> {
        self.status.previous.retain(|entry| entry.id != id);
        self.status.current.take_if(|entry| entry.id == id);
        self.save().await
    }

    pub(super) async fn delete_in_keystone(&self, session: &Session, origin: &Intent, owned: &Owned) -> Result<()> {
        session.delete(&origin.user_id, owned).await?;
        self.issuer.inbox.revoked.note(self.key, origin, owned.id());
        Ok(())
    }

    /// Deletes the oldest expired credential, whatever may still have it. Returns whether that made room.
    pub(super) async fn make_room(&mut self, session: &Session) -> Result<bool> {
        for credential in self.spent(&session.user_id, session.time) {
            let found = self.look_up(session, &credential, true).await?;
            if let Found::Own(owned) = &found {
                self.delete_in_keystone(session, &credential.origin, owned).await?;
                self.tell(Revocation::GaveWay, &credential.id).await;
            }
            if let Some(entry) = self.entry(&credential.id).filter(|_| !matches!(found, Found::Other)) {
                entry.gave_way = true;
                self.save().await?;
            }
            if matches!(found, Found::Own(_)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Does so for another resource of the same user, if one has asked.
    pub(super) async fn make_room_for_others(&mut self) -> Result<()> {
        let user_id = self.issuer.inbox.remember(self.key, |memory| memory.crowded_user.take());
        let spent = user_id.filter(|_| !self.resource.spec.suspend).map(|user| self.spent(&user, clock::now()));
        let Some(oldest) = spent.iter().flatten().next() else { return Ok(()) };
        let session = self.session_for(&oldest.origin).await?;
        self.make_room(&session).await.map(drop)
    }

    fn spent(&self, user_id: &str, now: Timestamp) -> Vec<Credential> {
        let own = self.status.published().filter(|credential| !self.owner.has_inherited(&credential.origin));
        own.filter(|credential| plan::can_give_way(credential, user_id, now)).cloned().collect()
    }

    fn may_give_up(&self, credential: &Credential, cause: Cause) -> bool {
        use Cause::{AddressRefused, InvalidCloudsYaml, LoginRefused, MultiFactorRequired, NoProject};
        // The present login has to be mended anyway, and what is left in Keystone takes up a place for good.
        let will_be_mended = credential.origin.auth_secret_ref == self.resource.spec.auth_secret_ref
            && matches!(cause, LoginRefused | MultiFactorRequired | NoProject | InvalidCloudsYaml | AddressRefused);
        let is_hopeless = self.is_deleting() || (!cause.is_transient() && !will_be_mended);
        credential.expires_at.0 <= clock::now() && !cause.is_local() && is_hopeless
    }

    async fn withdraw(&self, credential: &Credential, secret: Option<Secret>) -> Result<()> {
        let has_it = |stamp: Stamp| stamp.id == credential.id && *stamp.owner == *self.key.name;
        match secret.filter(|secret| Stamp::of(secret).is_some_and(has_it)) {
            Some(secret) => target::withdraw(&self.secrets, secret).await,
            None => Ok(()),
        }
    }

    async fn tell(&self, revocation: Revocation, id: &str) {
        self.count(revocation);
        self.announce("Revoked", &format!("Revoked credential {id} ({revocation:?})")).await;
    }

    pub(super) fn count(&self, revocation: Revocation) {
        self.issuer.metrics.revoked.with_label_values(&[format!("{revocation:?}")]).inc();
    }

    /// A session in the Keystone that has this credential. Another would answer that it is gone.
    pub(super) async fn session_for(&mut self, origin: &Intent) -> Result<Session> {
        let session = self.session(&Login::read(&self.secrets, &origin.auth_secret_ref).await?).await?;
        if session.url() != origin.auth_url && session.user_id != origin.user_id {
            let Intent { auth_secret_ref, auth_url, name, .. } = origin;
            let why = format!("Secret {} no longer logs in to {auth_url}, which has {name}", auth_secret_ref.name);
            return Err(Cause::AuthSecretUnusable.because(why));
        }
        Ok(session)
    }
}
