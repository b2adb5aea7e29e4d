//! Finds out which old credentials nothing can have any more, and winds a deleted resource up.

use handover_common::finalizer::Edit;
use handover_runtime::{clock, output::causes};

use super::{
    copies::Copy,
    error::{Error, Result},
    login,
    pass::Pass,
    plan::{self, Revocation},
    target::{self, Stamp},
    usage::Usage,
};
use crate::{
    api::{ApplicationCredential, Credential, DeletionPolicy, ISSUER_FINALIZER},
    cluster::{SecretInfo, Snapshot, live},
    summarize,
};

/// The credentials that may yet be revoked in this pass, with the doubts that have come up so far.
type Due = Vec<(Credential, Usage)>;

impl Pass<'_> {
    /// Notes what each old credential waits for, and revokes those that live reads also show to be free.
    pub(super) async fn retire(&mut self) -> Result<()> {
        self.refresh_places().await;
        let mut due = Due::new();
        for credential in self.retiring() {
            let usage = self.caches.usage(&credential, self.places.get(&credential.id));
            let seems_free = self.judge(&credential, &usage).is_some() && !self.resource.spec.suspend;
            // Some doubts fall away in a namespace that is being deleted, and only a live read tells that it is.
            let may_be_free = !usage.has_users() && !self.owner.has_inherited(&credential.origin);
            if seems_free || (self.is_deleting() && may_be_free) {
                self.places.remove(&credential.id);
                due.push((credential, Usage::default()));
            }
        }
        let ids: Vec<String> = due.iter().map(|(credential, _)| credential.id.clone()).collect();
        let outcome = if due.is_empty() { Ok(()) } else { self.confirm_and_revoke(due).await };
        self.unconfirmed = self.status.published().any(|entry| ids.contains(&entry.id));
        outcome
    }

    /// The cheapest reads come first, and each is made only while some credential may still go.
    async fn confirm_and_revoke(&mut self, mut due: Due) -> Result<()> {
        let unseen = self.unseen_namespaces().await;
        if !self.sift(&mut due, |_, _| unseen.clone()) {
            return Ok(());
        }
        let (fresh, cached) = (live::users(&self.client, &self.key.namespace).await?, self.caches.home());
        let secret = |credential: &Credential| cached.secret(&credential.origin.secret_name).map(AsRef::as_ref);
        if !self.sift(&mut due, |_, credential| Usage::of(credential, secret(credential), &fresh)) {
            return Ok(());
        }
        let (copies, unread) = self.survey().await?;
        self.sift(&mut due, |_, _| unread.clone());
        for copies in copies.chunk_by(|a, b| a.key().namespace == b.key().namespace) {
            self.sift_by_copies(&mut due, copies, &fresh).await?;
        }
        let mut outcome = Ok(());
        for (credential, usage) in due {
            if !outcome.as_ref().is_err_and(|error: &Error| error.cause().is_transient()) {
                outcome = outcome.and(self.revoke(&credential, usage, &fresh).await);
            }
        }
        outcome
    }

    /// `copies` are of one namespace, and `home` is a live read of this resource's.
    async fn sift_by_copies(&mut self, due: &mut Due, copies: &[Copy], home: &Snapshot) -> Result<()> {
        let Some(namespace) = copies.first().map(|copy| &copy.key().namespace).filter(|_| !due.is_empty()) else {
            return Ok(());
        };
        let read;
        let there = if *namespace == self.key.namespace {
            home
        } else {
            read = live::users(&self.client, namespace).await?;
            &read
        };
        let cached = self.caches.of(namespace);
        for copy in copies {
            self.sift(due, |pass, credential| {
                let Some(place) = copy.place(credential, &pass.status) else { return Usage::default() };
                let usage = place.usage(cached.secret(&place.secret.name).map(AsRef::as_ref), there);
                if usage.describe().is_some() {
                    pass.places.insert(credential.id.clone(), place);
                }
                usage
            });
        }
        Ok(())
    }

    /// Adds what is known of each credential, and keeps those that may still go. Returns whether any may.
    fn sift(&mut self, due: &mut Due, mut more: impl FnMut(&mut Self, &Credential) -> Usage) -> bool {
        due.retain_mut(|(credential, usage)| {
            usage.add(more(self, credential));
            self.judge(credential, usage).is_some()
        });
        !due.is_empty()
    }

    async fn revoke(&mut self, credential: &Credential, mut usage: Usage, fresh: &Snapshot) -> Result<()> {
        let secret = self.secrets.get_opt(&credential.origin.secret_name).await?;
        // It was restored during this pass. The next one notes that.
        if credential.overwritten.is_some() && secret.as_ref().is_some_and(|it| target::offers(it, &credential.id)) {
            return Ok(());
        }
        let info = secret.as_ref().map(|secret| SecretInfo::new(&secret.metadata));
        usage.add(Usage::of(credential, info.as_ref(), fresh));
        match self.judge(credential, &usage) {
            Some(revocation) => self.carry_out(revocation, credential, secret).await,
            None => Ok(()),
        }
    }

    pub(super) fn retiring(&self) -> Vec<Credential> {
        plan::retiring(&self.status, self.is_deleting()).cloned().collect()
    }

    fn judge(&mut self, credential: &Credential, usage: &Usage) -> Option<Revocation> {
        let (policy, deleting) = (self.resource.spec.revoke, self.is_deleting());
        let terms = plan::Terms { owner: &self.owner, status: &self.status, policy, deleting };
        let verdict = terms.judge(credential, usage, clock::now());
        self.users.insert(credential.id.clone(), usage.describe());
        self.entry(&credential.id)?.blocked_by = verdict.clone().err();
        verdict.ok()
    }

    pub(super) fn entry(&mut self, id: &str) -> Option<&mut Credential> {
        self.status.previous.iter_mut().chain(&mut self.status.current).find(|entry| entry.id == id)
    }

    /// Handles a deleted resource, creating nothing. Returns whether it has been let go.
    pub(super) async fn finalize(&mut self) -> Result<bool> {
        let wants_revocation = self.resource.spec.deletion_policy == DeletionPolicy::Revoke;
        // Deleting the CRD removes the product, and says nothing of who still needs a credential.
        let is_uninstall = wants_revocation && live::is_being_removed::<ApplicationCredential>(&self.client).await?;
        let revokes = wants_revocation && !is_uninstall;
        let abandoned = self.abandon_pending().await;
        if revokes {
            self.retire().await?;
            if self.status.published().any(|credential| !self.owner.has_inherited(&credential.origin)) {
                return abandoned.map(|()| false);
            }
        }
        match abandoned {
            Err(error) if !revokes || error.cause().condemns_login() => self.forget_pending(&causes(&error)).await?,
            abandoned => abandoned?,
        }
        if is_uninstall && self.status.published().next().is_some() {
            let ids = summarize(self.status.published().map(|credential| &credential.id));
            let note =
                format!("The CRD is being deleted, so these credentials stay until they expire, unrenewed: {ids}");
            self.warn("LeftInKeystone", &note).await;
        }
        // A Secret with an inherited credential keeps its marks, by which the owner knows it for a copy.
        let is_ours = |id: &str| self.status.published().all(|it| it.id != id || !self.owner.has_inherited(&it.origin));
        for credential in self.status.published().filter(|credential| is_ours(&credential.id)) {
            let secret = self.secrets.get_opt(&credential.origin.secret_name).await?;
            let is_issued_here = |stamp: Stamp| *stamp.owner == *self.key.name && is_ours(&stamp.id);
            if let Some(secret) = secret.filter(|secret| Stamp::of(secret).is_some_and(is_issued_here)) {
                target::disown(&self.secrets, secret).await?;
            }
        }
        login::release(&self.client, self.issuer.index, self.key, &[].into()).await?;
        self.edit_finalizers(Edit::default().without(ISSUER_FINALIZER)).await.map(|()| true)
    }
}
