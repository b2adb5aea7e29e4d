//! Makes a credential: intent, secret, Keystone, a test login, the Secret, and last the ledger.

use std::{collections::BTreeSet, time::Duration};

use handover_common::{lock, truncate, whole_second};
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::Time};
use kube::ResourceExt;
use secrecy::SecretString;
use tokio::time::{Instant, sleep};

use super::{
    controller::Pass,
    error::{Cause, Error, Result},
    keystone::{Session, Standing},
    login::Login,
    pending::{random, secret_in},
    plan::{self, Facts, Renewal, Schedule},
    render::{Content, Data, ID_KEY, render},
    target::{self, Stamp},
};
use crate::{
    NAME,
    api::{Credential, Cutoff, Intent, RENEW_ANNOTATION},
    cluster::{FieldPath, live},
};

/// A pod's creation time is in whole seconds.
const POD_TIME_STEP: Duration = Duration::from_secs(1);

impl Pass<'_> {
    /// Brings the current credential in line with the spec and the time.
    pub(super) async fn issue(&mut self, schedule: Schedule) -> Result<()> {
        let login = Login::read(&self.secrets, &self.resource.spec.auth_secret_ref).await?;
        let spec_hash = plan::spec_hash(&self.resource.spec, schedule, &login.cloud.identity(), login.ca.as_deref());
        if self.status.pending.as_ref().is_some_and(|pending| pending.spec_hash != spec_hash) {
            self.supersede_pending(&login).await?;
        }
        if let Some(intent) = self.status.pending.clone() {
            login.hold(&self.client, self.key).await?;
            return self.fulfil(&intent, &login, &login.session().await?, schedule).await;
        }
        let Some(renewal) = self.renewal(&login, schedule, &spec_hash).await? else {
            return login.hold(&self.client, self.key).await;
        };

        // Whatever can be known to fail does so before Keystone is asked for anything.
        plan::check_backlog(&self.status, renewal)?;
        // They are as long as a real ID and secret, since the size counts.
        self.render(&login, &"a".repeat(32), &"a".repeat(64).into())?;
        let target = &self.resource.spec.target;
        if let Some(existing) = self.secrets.get_opt(&target.name).await?.filter(|_| !target.immutable) {
            target::check_writable(&existing, &self.key.name, target)?;
        }
        if live::is_terminating(&self.client, &self.key.namespace).await? {
            return Ok(());
        }
        let session = login.session().await?;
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
        let facts = Facts { status: &self.status, schedule, spec_hash, request, intact: secret.is_some() };
        let renewal = plan::renewal(&facts, Timestamp::now());
        let tested = lock(&self.issuer.tested).get(self.key).copied();
        match secret.as_ref().and_then(secret_in) {
            Some(secret) if renewal.is_none() && tested.is_none_or(|at| at.elapsed() >= self.issuer.test_interval) => {
                if login.keystone()?.test(&current.id, &secret).await? != Standing::Works {
                    return Ok(Some(Renewal::Refused));
                }
                lock(&self.issuer.tested).insert(self.key.clone(), Instant::now());
                Ok(None)
            }
            _ => Ok(renewal),
        }
    }

    fn intend(&self, renewal: Renewal, spec_hash: String, session: &Session) -> Result<Intent> {
        let (spec, unique) = (&self.resource.spec, hex::encode(random::<5>()?));
        Ok(Intent {
            name: format!("handover.{}.{}.{unique}", self.key.namespace, truncate(&self.key.name, 128)),
            reason: format!("{renewal:?}"),
            secret_name: if spec.target.immutable {
                format!("{}-{unique}", spec.target.name)
            } else {
                spec.target.name.clone()
            },
            auth_secret_ref: spec.auth_secret_ref.clone(),
            auth_url: session.url().to_owned(),
            user_id: session.user_id.clone(),
            spec_hash,
            renew: self.resource.annotations().get(RENEW_ANNOTATION).map(|request| plan::noted(request)),
        })
    }

    fn render(&self, login: &Login, id: &str, secret: &SecretString) -> Result<Data> {
        render(&self.resource.spec.target, &Content { cloud: &login.cloud, ca: login.ca.as_deref(), id, secret })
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
            None => {
                self.ensure_in_charge()?;
                let expires_at = Timestamp::now().saturating_add(schedule.lifetime).unwrap_or(Timestamp::MAX);
                let description = format!("Managed by {NAME} for ApplicationCredential {}", self.key);
                session.create(&intent.name, &description, &secret, &self.resource.spec, expires_at).await?
            }
        };
        if session.keystone().test(&issued.id, &secret).await? != Standing::Works {
            if !is_new && self.keep_if_in_doubt(intent, &issued).await? {
                return Err(Error::Overtaken);
            }
            self.delete_in_keystone(session, intent, &issued.id).await?;
            return Err(Cause::NewCredentialRefused.because("a new credential could not log in, and was not published"));
        }
        let data = self.render(login, &issued.id, &secret)?;
        let published =
            target::publish(&self.secrets, &self.key.name, &self.resource.spec.target, intent, &issued, data).await?;
        lock(&self.issuer.tested).insert(self.key.clone(), Instant::now());
        self.record(&published).await
    }

    /// A Secret that is put back to an earlier content, as by a restore, offers that credential to new pods again.
    pub(super) async fn notice_restores(&mut self) -> Result<()> {
        let overwritten = self.status.previous.iter().filter(|old| old.overwritten.is_some());
        for name in overwritten.map(|old| old.origin.secret_name.clone()).collect::<BTreeSet<_>>() {
            let Some(secret) = self.secrets.get_opt(&name).await? else { continue };
            let offered = target::value(&secret, ID_KEY);
            if let Some(old) = self.status.previous.iter_mut().find(|old| offered == Some(old.id.as_bytes())) {
                old.overwritten = None;
                self.save().await?;
            }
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
        let managers = secret.metadata.managed_fields.as_deref().unwrap_or_default();
        let written = FieldPath::parse("data.AC_ID").ok().and_then(|path| path.written_at(managers));
        let shares_secret = |old: &Credential| old.origin.secret_name == intent.secret_name;
        let replaces = stamp.replaced || self.status.previous.iter().chain(&self.status.current).any(shares_secret);
        let cutoff = if replaces { Some(self.cutoff(written).await) } else { None };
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
            issued_at: Time(whole_second(Timestamp::now())),
            expires_at: Time(stamp.expires_at),
            replaced_content: cutoff,
            overwritten: None,
            blocked_by: None,
        });
        self.save().await?;
        issued.inc();
        self.announce("Issued", &note).await;
        Ok(())
    }

    /// Divides the pods that can have read the Secret before it was `written` from those that cannot.
    async fn cutoff(&self, written: Option<Timestamp>) -> Cutoff {
        let now = Timestamp::now();
        match live::pods(&self.client, &self.key.namespace).await {
            Ok(pods) => Cutoff::new(written, now, &pods),
            // With no list to break the tie, every pod of that second counts as earlier. So that second must be over
            // before we restart anything, or the new pods would keep the old credential for as long as they run.
            Err(_) => {
                sleep(POD_TIME_STEP).await;
                Cutoff::new(written.unwrap_or(now).checked_add(POD_TIME_STEP).ok(), now, [])
            }
        }
    }
}
