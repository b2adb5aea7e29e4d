//! Makes a credential: intent, secret, Keystone, a test login, the Secret, and last the ledger.

use std::{collections::BTreeSet, time::Duration};

use handover_runtime::{clock, whole_second};
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::Time};
use kube::ResourceExt;
use secrecy::SecretString;
use tokio::time::{Instant, sleep};

use super::{
    error::{Cause, Error, Result},
    keystone::{Issued, Session, Standing},
    login::Login,
    owner::Title,
    pass::Pass,
    pending::{NOT_OURS, random, secret_in},
    plan::{self, Facts, Renewal, Schedule},
    target::{self, Stamp},
};
use crate::{
    api::{Credential, Cutoff, Intent, RENEW_ANNOTATION},
    cluster::live,
};

/// A pod's creation time is in whole seconds.
const POD_TIME_STEP: Duration = Duration::from_secs(1);
/// Each entry of the ledger has up to two cutoffs, and the status must stay small however many pods start at once.
const MOST_TIED_PODS: usize = 20;

impl Pass<'_> {
    /// Brings the current credential in line with the spec and the time.
    pub(super) async fn issue(&mut self, schedule: Schedule) -> Result<()> {
        let login = Login::read(&self.secrets, &self.resource.spec.auth_secret_ref).await?;
        self.refresh_refusal(&login).await?;
        let spec_hash = plan::spec_hash(&self.resource.spec, schedule, &login.cloud.identity(), login.ca.as_deref());
        if self.status.pending.as_ref().is_some_and(|pending| pending.spec_hash != spec_hash) {
            self.supersede_pending(&login).await?;
        }
        if let Some(intent) = self.status.pending.clone() {
            login.hold(&self.client, self.key).await?;
            let session = self.session(&login).await?;
            return self.fulfil(&intent, &login, &session, schedule).await;
        }
        let Some(renewal) = self.renewal(&login, schedule, &spec_hash).await? else {
            return login.hold(&self.client, self.key).await;
        };

        // Whatever can be known to fail does so before Keystone is asked for anything.
        plan::check_backlog(&self.status, renewal)?;
        self.check_target(&login).await?;
        if live::is_terminating(&self.client, &self.key.namespace).await? {
            return Ok(());
        }
        let session = self.session(&login).await?;
        login.hold(&self.client, self.key).await?;
        let intent = self.intend(renewal, spec_hash, &session)?;
        self.status.pending = Some(intent.clone());
        self.save().await?;
        self.fulfil(&intent, &login, &session, schedule).await
    }

    async fn renewal(&self, login: &Login, schedule: Schedule, spec_hash: &str) -> Result<Option<Renewal>> {
        let Some(current) = &self.status.current else { return Ok(Some(Renewal::First)) };
        let secret = self.secrets.get_opt(&current.origin.secret_name).await?;
        let secret = secret.filter(|secret| {
            // A Secret with a stable name goes on serving while it is held. An immutable one has to be replaced.
            let is_leaving = secret.metadata.deletion_timestamp.is_some() && secret.immutable == Some(true);
            !is_leaving && Stamp::of(secret).is_some_and(|stamp| stamp.id == current.id && stamp.is_intact(secret))
        });
        let request = self.resource.annotations().get(RENEW_ANNOTATION);
        let (intact, inherited) = (secret.is_some(), self.owner.knows_rival(&current.origin));
        let facts = Facts { status: &self.status, schedule, spec_hash, request, intact, inherited };
        let renewal = plan::renewal(&facts, clock::now());
        let tested = self.issuer.inbox.remember(self.key, |memory| memory.tested);
        match secret.as_ref().and_then(secret_in) {
            Some(secret) if renewal.is_none() && tested.is_none_or(|at| at.elapsed() >= self.issuer.test_interval) => {
                if login.keystone(&self.turn).await?.test(&current.id, &secret).await? != Standing::Works {
                    return Ok(Some(Renewal::Refused));
                }
                self.note_test();
                Ok(None)
            }
            _ => Ok(renewal),
        }
    }

    fn intend(&self, renewal: Renewal, spec_hash: String, session: &Session) -> Result<Intent> {
        let (spec, unique) = (&self.resource.spec, hex::encode(random::<5>()?));
        Ok(Intent {
            name: self.owner.name(&unique),
            reason: format!("{renewal:?}"),
            secret_name: if spec.target.immutable {
                format!("{}-{unique}", spec.target.name)
            } else {
                spec.target.name.clone()
            },
            auth_secret_ref: spec.auth_secret_ref.clone(),
            auth_url: session.url().to_owned(),
            user_id: session.user_id.clone(),
            owner: Some(self.owner.id.clone()),
            spec_hash,
            renew: self.resource.annotations().get(RENEW_ANNOTATION).map(|request| plan::noted(request)),
        })
    }

    /// Every step finds what an earlier attempt left, so this is safe to repeat.
    async fn fulfil(&mut self, intent: &Intent, login: &Login, session: &Session, schedule: Schedule) -> Result<()> {
        if session.user_id != intent.user_id {
            self.supersede_pending(login).await?;
            return Err(Cause::KeystoneError.because("the login has become another user's; starting again"));
        }
        let secret = self.stage(intent).await?;
        // If it was published meanwhile, this secret is not the one that it has, and the test would condemn it.
        if self.is_overtaken(intent).await? {
            self.unstage(intent).await?;
            return Err(Error::Overtaken);
        }
        let found = session.find(&intent.user_id, &intent.name).await?;
        let is_new = found.is_none();
        let issued = match found {
            Some(issued) => issued,
            None => self.create(intent, session, &secret, schedule).await?,
        };
        let Title::Own(owned) = self.owner.title(intent, &issued) else {
            self.forget_pending(NOT_OURS).await?;
            return Err(Cause::KeystoneError.because("a credential of that name is not ours; starting again"));
        };
        if session.keystone().test(&issued.id, &secret).await? != Standing::Works {
            if !is_new && self.keep_if_in_doubt(intent, &issued).await? {
                return Err(Error::Overtaken);
            }
            self.delete_in_keystone(session, intent, &owned).await?;
            return Err(Cause::NewCredentialRefused.because("a new credential could not log in, and was not published"));
        }
        let published = self.publish(intent, login, &issued, secret).await?;
        self.note_test();
        self.record(&published).await
    }

    async fn create(
        &mut self,
        intent: &Intent,
        session: &Session,
        secret: &SecretString,
        schedule: Schedule,
    ) -> Result<Issued> {
        loop {
            let expires_at = clock::now().saturating_add(schedule.lifetime).unwrap_or(Timestamp::MAX);
            let description = self.owner.description();
            match session.create(&intent.name, &description, secret, &self.resource.spec, expires_at).await {
                // Only its words tell the limit from any other 403, and what has expired is no loss either way.
                Err(error) if matches!(error.cause(), Cause::LimitReached | Cause::Forbidden) => {
                    if !self.make_room(session).await? {
                        self.issuer.inbox.ask_for_room(self.key, &session.user_id);
                        return Err(error);
                    }
                }
                created => return created,
            }
        }
    }

    fn note_test(&self) {
        self.issuer.inbox.remember(self.key, |memory| memory.tested = Some(Instant::now()));
    }

    /// A Secret that is put back to an earlier content, as by a restore, offers that credential to new pods again.
    pub(super) async fn notice_restores(&mut self) -> Result<()> {
        let overwritten = self.status.previous.iter().filter(|old| old.overwritten.is_some());
        for name in overwritten.map(|old| old.origin.secret_name.clone()).collect::<BTreeSet<_>>() {
            let Some(secret) = self.secrets.get_opt(&name).await? else { continue };
            for old in self.status.previous.iter_mut().filter(|old| old.origin.secret_name == name) {
                old.overwritten.take_if(|_| target::offers(&secret, &old.id));
            }
            self.save().await?;
        }
        Ok(())
    }

    /// Catches the ledger up with a credential that was published just before an attempt was cut short.
    pub(super) async fn recover(&mut self) -> Result<()> {
        let Some(pending) = &self.status.pending else { return Ok(()) };
        match self.secrets.get_opt(&pending.secret_name).await? {
            Some(secret) => self.record(&secret).await,
            None => Ok(()),
        }
    }

    /// Makes the pending credential the current one, if this Secret has it.
    async fn record(&mut self, secret: &Secret) -> Result<()> {
        let pending = self.status.pending.clone().zip(Stamp::of(secret));
        let Some((intent, stamp)) = pending.filter(|(intent, stamp)| intent.name == stamp.name) else { return Ok(()) };
        let shares_secret = |old: &Credential| old.origin.secret_name == intent.secret_name;
        let replaces = stamp.replaced || self.status.previous.iter().chain(&self.status.current).any(shares_secret);
        let cutoff = if replaces { Some(self.cutoff(target::written_at(secret)).await) } else { None };
        self.unstage(&intent).await?;

        let status = &mut self.status;
        status.previous.extend(status.current.take());
        for old in status.previous.iter_mut().filter(|old| shares_secret(old) && old.overwritten.is_none()) {
            old.overwritten.clone_from(&cutoff);
        }
        let note = format!("Published credential {} in Secret {} ({})", stamp.id, intent.secret_name, intent.reason);
        let issued = self.issuer.metrics.issued.with_label_values(&[&intent.reason]);
        status.pending = None;
        status.last_handled_renew = intent.renew.clone().or(status.last_handled_renew.take());
        status.secret_name = Some(intent.secret_name.clone());
        status.current = Some(Credential {
            id: stamp.id,
            origin: intent,
            issued_at: Time(whole_second(clock::now())),
            expires_at: Time(stamp.expires_at),
            replaced_content: cutoff,
            overwritten: None,
            gave_way: false,
            blocked_by: None,
        });
        self.save().await?;
        issued.inc();
        self.announce("Issued", &note).await;
        Ok(())
    }

    /// Divides the pods that can have read the Secret before it was `written` from those that cannot.
    async fn cutoff(&self, written: Option<Timestamp>) -> Cutoff {
        let now = clock::now();
        let listed = live::pods(&self.client, &self.key.namespace).await;
        match listed.as_ref().map(|pods| Cutoff::new(written, now, pods)) {
            Ok(exact) if exact.tied_pods.len() <= MOST_TIED_PODS => exact,
            // With no list to break the tie, every pod of that second counts as earlier. So that second must be over
            // before we restart anything, or the new pods would keep the old credential for as long as they run.
            _ => {
                sleep(POD_TIME_STEP).await;
                let newest = listed.iter().flatten().map(|pod| pod.created).fold(now, Timestamp::max);
                Cutoff::new(written.unwrap_or(newest).checked_add(POD_TIME_STEP).ok(), now, [])
            }
        }
    }
}
