//! Moves consumers off old credentials, revokes those, and winds a deleted resource up.

use std::collections::BTreeMap;

use handover_common::{calls::patched_by, finalizer::Edit, hash::sha256_hex, output::causes};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api,
    api::{DynamicObject, ListParams, Patch},
};
use serde_json::json;
use tracing::warn;

use super::{
    controller::Pass,
    error::{Cause, Error, Result},
    keystone::Session,
    login::{self, Login},
    plan::{self, Revocation},
    render::ID_KEY,
    target::{self, Stamp},
    usage::{self, Usage},
};
use crate::{
    NAME,
    api::{Credential, DeletionPolicy, ISSUER_FINALIZER, Intent, RESTART_PREFIX},
    cluster::{Holder, SecretInfo, Snapshot, WorkloadKind, live},
};

impl Pass<'_> {
    /// Restarts, once for each credential, the workloads whose pods are from before it.
    pub(super) async fn restart_consumers(&self, cached: &Snapshot) -> Result<()> {
        let (Some(current), Ok(runtime)) = (&self.status.current, &cached.runtime) else { return Ok(()) };
        let (Some(cutoff), secret) = (&current.replaced_content, &current.origin.secret_name) else { return Ok(()) };
        let makers = usage::stragglers(secret, cutoff, runtime).filter_map(|pod| runtime.maker(pod));
        let due: BTreeMap<_, _> = makers
            .filter(|maker| maker.kind.rolls() && !maker.terminating)
            .filter(|maker| maker.secrets.iter().any(|name| **name == *secret))
            .filter(|maker| maker.restarted_for.iter().all(|id| **id != current.id))
            .map(|maker| (&maker.id, maker.kind))
            .collect();
        let mut outcome = Ok(());
        for (workload, kind) in due {
            outcome = outcome.and(self.restart(workload, kind, &current.id).await);
        }
        outcome
    }

    /// The patch names a version, so that one which arrives late cannot put an older credential's ID back.
    async fn restart(&self, workload: &Holder, kind: WorkloadKind, id: &str) -> Result<()> {
        let api = Api::<DynamicObject>::namespaced_with(self.client.clone(), &self.key.namespace, &kind.resource());
        // A list, because we have no right to get workloads.
        let named = ListParams::default().fields(&format!("metadata.name={}", workload.name));
        let Some(seen) = api.list_metadata(&named).await?.items.pop() else { return Ok(()) };
        self.ensure_in_charge()?;
        let annotation = format!("{RESTART_PREFIX}{}", &sha256_hex(&*self.key.name)[..8]);
        let patch = json!({
            "metadata": {"resourceVersion": seen.metadata.resource_version},
            "spec": {"template": {"metadata": {"annotations": {annotation: id}}}},
        });
        api.patch(&workload.name, &patched_by(NAME), &Patch::Merge(&patch)).await?;
        self.issuer.metrics.restarts.inc();
        self.announce("Restarted", &format!("Restarted {workload} for credential {id}")).await;
        Ok(())
    }

    /// Notes what each old credential waits for, and revokes those that live reads also show to be free.
    pub(super) async fn retire(&mut self, cached: &Snapshot) -> Result<()> {
        let mut fresh = None;
        let mut outcome = Ok(());
        for credential in self.retiring() {
            let secret = cached.secret(&credential.origin.secret_name).map(AsRef::as_ref);
            let seems_free = self.judge(&credential, secret, cached).is_some() && !self.resource.spec.suspend;
            let is_down = outcome.as_ref().is_err_and(|error: &Error| error.cause().is_transient());
            if is_down || !(seems_free || self.is_deleting()) {
                continue;
            }
            let fresh = match &fresh {
                Some(fresh) => fresh,
                None => fresh.insert(live::users(&self.client, &self.key.namespace).await?),
            };
            outcome = outcome.and(self.revoke(&credential, fresh).await);
            self.unconfirmed |= self.status.previous.iter().any(|entry| entry.id == credential.id);
        }
        outcome
    }

    fn retiring(&self) -> Vec<Credential> {
        self.status.previous.iter().chain(self.status.current.iter().filter(|_| self.is_deleting())).cloned().collect()
    }

    fn judge(
        &mut self,
        credential: &Credential,
        secret: Option<&SecretInfo>,
        snapshot: &Snapshot,
    ) -> Option<Revocation> {
        let usage = Usage::of(credential, secret, snapshot);
        let now = Timestamp::now();
        let verdict = if plan::is_surplus(&self.status, credential, now) {
            Ok(Revocation::Expired)
        } else {
            plan::revocation(credential, &usage, self.resource.spec.revoke, self.is_deleting(), now)
        };
        self.users.insert(credential.id.clone(), usage.describe());
        let mut ledger = self.status.previous.iter_mut().chain(&mut self.status.current);
        ledger.find(|entry| entry.id == credential.id)?.blocked_by = verdict.clone().err();
        verdict.ok()
    }

    async fn revoke(&mut self, credential: &Credential, fresh: &Snapshot) -> Result<()> {
        let secret = self.secrets.get_opt(&credential.origin.secret_name).await?;
        // It was restored during this pass. The next one notes that.
        let offered = secret.as_ref().and_then(|secret| target::value(secret, ID_KEY));
        if credential.overwritten.is_some() && offered == Some(credential.id.as_bytes()) {
            return Ok(());
        }
        let info = secret.as_ref().map(|secret| SecretInfo::new(&secret.metadata));
        let Some(revocation) = self.judge(credential, info.as_ref(), fresh) else { return Ok(()) };
        let session = self.session_for(&credential.origin).await;
        // Our clock may be ahead, and Keystone's is the one that ends a credential.
        if revocation == Revocation::Expired && session.as_ref().is_ok_and(|s| s.time < credential.expires_at.0) {
            return Ok(());
        }
        let deleted = async {
            let session = session?;
            // The Secret goes first, and only as it was seen, so that a hold placed meanwhile stops the revocation.
            self.withdraw(credential, secret.clone()).await?;
            self.delete_in_keystone(&session, &credential.origin, &credential.id).await
        };
        match deleted.await {
            Ok(()) => {
                self.count(revocation);
                self.announce("Revoked", &format!("Revoked credential {} ({revocation:?})", credential.id)).await;
            }
            // What has expired is harmless, and no reason to keep a resource or its login for ever.
            Err(error) if self.may_give_up(credential, error.cause()) => {
                warn!(id = credential.id, error = causes(&error), "leaving an expired credential in Keystone");
                self.withdraw(credential, self.secrets.get_opt(&credential.origin.secret_name).await?).await?;
            }
            Err(error) => return Err(error),
        }
        self.status.previous.retain(|entry| entry.id != credential.id);
        self.status.current.take_if(|entry| entry.id == credential.id);
        self.save().await
    }

    pub(super) async fn delete_in_keystone(&self, session: &Session, origin: &Intent, id: &str) -> Result<()> {
        self.ensure_in_charge()?;
        session.delete(&origin.user_id, id).await?;
        self.revoked.note(self.key, origin, id);
        Ok(())
    }

    fn may_give_up(&self, credential: &Credential, cause: Cause) -> bool {
        let is_hopeless = !cause.is_transient() || self.is_deleting();
        credential.expires_at.0 <= Timestamp::now() && cause != Cause::ApiserverError && is_hopeless
    }

    async fn withdraw(&self, credential: &Credential, secret: Option<Secret>) -> Result<()> {
        match secret.filter(|secret| Stamp::of(secret).is_some_and(|stamp| stamp.id == credential.id)) {
            Some(secret) => target::withdraw(&self.secrets, secret).await,
            None => Ok(()),
        }
    }

    pub(super) fn count(&self, revocation: Revocation) {
        self.issuer.metrics.revoked.with_label_values(&[format!("{revocation:?}")]).inc();
    }

    /// A session in the Keystone that has this credential. Another would answer that it is gone.
    pub(super) async fn session_for(&self, origin: &Intent) -> Result<Session> {
        let session = Login::read(&self.secrets, &origin.auth_secret_ref).await?.session().await?;
        if session.url() != origin.auth_url && session.user_id != origin.user_id {
            let Intent { auth_secret_ref, auth_url, name, .. } = origin;
            let why = format!("Secret {} no longer logs in to {auth_url}, which has {name}", auth_secret_ref.name);
            return Err(Cause::AuthSecretUnusable.because(why));
        }
        Ok(session)
    }

    /// Handles a deleted resource, creating nothing. Returns whether it has been let go.
    pub(super) async fn finalize(&mut self, cached: &Snapshot) -> Result<bool> {
        let abandoned = self.abandon_pending().await;
        let revokes = self.resource.spec.deletion_policy == DeletionPolicy::Revoke;
        if revokes {
            self.retire(cached).await?;
            if !self.retiring().is_empty() {
                return abandoned.map(|()| false);
            }
        }
        match abandoned {
            Err(error) if !revokes || !error.cause().is_transient() => self.forget_pending(&error).await?,
            abandoned => abandoned?,
        }
        for credential in self.retiring() {
            let secret = self.secrets.get_opt(&credential.origin.secret_name).await?;
            if let Some(secret) = secret.filter(|s| Stamp::of(s).is_some_and(|stamp| *stamp.owner == *self.key.name)) {
                target::disown(&self.secrets, secret).await?;
            }
        }
        login::release(&self.client, self.issuer.index, self.key, &[].into()).await?;
        Edit::default().without(ISSUER_FINALIZER).apply(&self.api, &self.resource.metadata, NAME).await?;
        Ok(true)
    }
}
