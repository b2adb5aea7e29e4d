//! A pass's dealings with the namespace's Trustee, and the checks that follow it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
    time::Instant,
};

use handover_runtime::{clock, lock};
use kube::ResourceExt;

use super::{Publisher, operator};
use crate::{
    api::Trustee,
    pace::Backoff,
    status::{Reason, Verdict},
    trustee::{
        client::Kbs,
        connection::{self, Secrets, Versions},
        delivery::{Delivered, Delivery, Last},
        managed::{self, rollout::Rollout},
        record::Owner,
        report,
        selftest::{self, Expectation},
        wanted::{self, Approved, Inherited},
    },
    upstream,
};

const UPSTREAM_KIND: &str = "AttestationKey";

/// How the last pass left a Trustee. A check that finds the same needs no lists and no reads.
pub struct Link {
    pub trustee: Trustee,
    /// What it trusts, for a message.
    pub holdings: String,
    /// Whether it has our policies, and an operator that replaces them.
    pub is_contested: bool,
    /// How upstream's operator would decide otherwise, for a message.
    pub differences: Option<Verdict>,
    kbs: Option<Kbs>,
    last: Option<Last>,
    standing: Standing,
    /// After passes that a test called for, and that Trustee then did not answer.
    false_hope: Backoff,
    secrets: Versions,
    read_secrets_at: Instant,
    /// While upstream's kind is not installed.
    look_for_upstream_at: Option<Instant>,
    good_until: Instant,
}

impl Link {
    pub fn follows_upstream(&self) -> bool {
        !self.trustee.spec.ignore_upstream_keys && self.look_for_upstream_at.is_none()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    /// Something else is in the way, and Trustee was not asked.
    NotAsked,
    Silent(Reason),
    /// It was silent, and has just answered a test.
    Back,
    Answered,
}

/// What a pass has found out about its Trustee.
pub struct Visit {
    pub delivered: Delivered,
    pub rollout: Option<Rollout>,
}

impl Visit {
    /// Whether something is in the way that may end without any change that a watch or a check would show.
    pub fn may_pass(&self) -> bool {
        let Delivered { wanted, pcrs, unrecorded, .. } = &self.delivered;
        let shortfall = self.rollout.as_ref().and_then(|rollout| rollout.shortfall.as_ref());
        let doubts = [shortfall, pcrs.as_ref().err(), wanted.keep_pcrs.as_ref(), wanted.keep_keys.as_ref()];
        shortfall
            .is_some_and(|why| matches!(why.reason, Reason::DeploymentFailed | Reason::NotOurs | Reason::LeaseLost))
            || unrecorded.is_some()
            || doubts.into_iter().flatten().any(|why| why.reason.is_unknown())
    }
}

/// By URL. Two namespaces may name one Trustee, and a test of one must not meet a read of the other.
#[derive(Default)]
pub struct Turns(Mutex<BTreeMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl Turns {
    async fn take(&self, kbs: &Kbs) -> tokio::sync::OwnedMutexGuard<()> {
        let turn = {
            let mut turns = lock(&self.0);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let slot = turns.entry(kbs.url("")).or_default();
            let turn = slot.upgrade().unwrap_or_default();
            *slot = Arc::downgrade(&turn);
            turn
        };
        turn.lock_owned().await
    }
}

impl Publisher {
    pub(super) async fn is_as_left(&self, link: &mut Link) -> bool {
        let (now, client) = (Instant::now(), self.manager.client());
        if now >= link.good_until {
            return false;
        }
        if link.look_for_upstream_at.is_some_and(|at| now >= at) {
            link.look_for_upstream_at = Some(now + self.pace.discovery());
            if matches!(upstream::served_as(&client, UPSTREAM_KIND).await, Ok(Some(_))) {
                return false;
            }
        }
        // A read that has failed is left to the retries, which back off.
        if now >= link.read_secrets_at
            && !link.secrets.iter().any(|read| read.as_ref().is_err_and(|why| why.is_unknown()))
        {
            link.read_secrets_at = now + self.pace.secrets();
            if Secrets::read(client, &link.trustee).await.versions() != link.secrets {
                return false;
            }
        }
        let Some(kbs) = &link.kbs else { return true };
        let _turn = self.turns.take(kbs).await;
        match (link.standing, &mut link.last) {
            (Standing::NotAsked, _) => true,
            (Standing::Silent(_), _) if link.false_hope.is_waiting(now) => true,
            (Standing::Silent(before), _) => match selftest::run(kbs, &Expectation::blank()).await {
                Err(why) => why.reason == before,
                Ok(_) => {
                    link.standing = Standing::Back;
                    false
                }
            },
            (Standing::Answered, Some(last)) => last.still_stands(kbs).await,
            _ => false,
        }
    }

    /// Deploys `trustee` if it is managed, and delivers `approved`.
    pub(super) async fn visit(
        &self,
        trustee: &Trustee,
        owner: &Result<Owner, Verdict>,
        approved: &Approved,
        lacks_upstream: bool,
        earlier: Option<Link>,
    ) -> (Link, Visit) {
        let began = Instant::now();
        // The end of the wait for a restore comes with no event.
        let good_for = wanted::restore_time_left(trustee, clock::now()).unwrap_or(self.pace.resync());
        let rollout = match &trustee.spec.managed {
            Some(_) if self.settings.external_only => Some(
                Reason::NotOurs
                    .because("pcr-store runs with --external-only (the chart's managedTrustees.enabled is false)")
                    .into(),
            ),
            Some(spec) => Some(managed::converge(&self.manager, trustee, spec, self.settings.managed_image()).await),
            None => None,
        };

        let url = connection::url(trustee);
        let earlier = earlier.filter(|it| it.trustee.uid() == trustee.uid() && connection::url(&it.trustee) == url);
        let (kbs, mut last, standing, mut false_hope) = match earlier {
            Some(earlier) => (earlier.kbs, earlier.last, earlier.standing, earlier.false_hope),
            None => (None, None, Standing::NotAsked, Backoff::default()),
        };
        let secrets = Secrets::read(self.manager.client(), trustee).await;
        let kbs = match rollout.as_ref().and_then(|rollout| rollout.shortfall.as_ref()) {
            // One that an earlier revision deployed goes on serving nodes, so withdrawals must still reach it.
            Some(why) if self.settings.external_only => {
                self.connect(trustee, &secrets, kbs).await.map_err(|_| why.clone())
            }
            Some(why) if why.reason == Reason::NotOurs => Err(why.clone()),
            // Without an image its Secret was never made, which is not the Secret's fault.
            Some(why) if why.reason == Reason::UnusableImage && secrets.is_missing() => Err(why.clone()),
            _ => match operator::lacks_admin_api(&approved.operator, trustee).filter(|_| secrets.is_missing()) {
                Some(why) => Err(why),
                None => self.connect(trustee, &secrets, kbs).await,
            },
        };
        // What someone else has left in Trustee is not replaced on the strength of half a namespace.
        // Without the keys' CRD there is no key that we do not see, and those that Trustee has stay.
        let unseen_keys = approved.keys_unknown.as_ref().filter(|why| why.reason != Reason::CrdMissing);
        let unknown = approved.images_unknown.as_ref().or(unseen_keys);
        let now = clock::now();
        let (mut delivered, now_standing) = match (unknown.filter(|_| !trustee.has_published()), &kbs, owner) {
            (None, Ok(kbs), Ok(owner)) => {
                let _turn = self.turns.take(kbs).await;
                let (delivered, silence) = Delivery { kbs, trustee, owner, approved, now }.run(&mut last).await;
                (delivered, silence.map_or(Standing::Answered, Standing::Silent))
            }
            (Some(why), ..) | (_, Err(why), _) | (.., Err(why)) => {
                let wanted = wanted::wanted(approved, trustee, &Inherited::default(), now);
                (Delivered::nothing(wanted, why.clone()), Standing::NotAsked)
            }
        };
        delivered.unrecorded = self.record_images(trustee, approved).await.err();
        if standing == Standing::Back || now_standing == Standing::Answered {
            false_hope.note(now_standing != Standing::Answered, began, self.pace);
        }
        let link = Link {
            trustee: trustee.clone(),
            holdings: report::holdings(&delivered),
            is_contested: approved.operator.is_present() && trustee.has_taken_over(),
            differences: None,
            kbs: kbs.ok(),
            last,
            standing: now_standing,
            false_hope,
            secrets: secrets.versions(),
            read_secrets_at: began + self.pace.secrets(),
            look_for_upstream_at: lacks_upstream.then(|| began + self.pace.discovery()),
            good_until: began + good_for.min(self.pace.resync()),
        };
        (link, Visit { delivered, rollout })
    }

    /// Keeps the `old` connection if the credentials are the same.
    async fn connect(&self, trustee: &Trustee, secrets: &Secrets, old: Option<Kbs>) -> Result<Kbs, Verdict> {
        let egress = &self.settings.egress;
        let endpoint =
            secrets.endpoint(trustee, connection::exempt_address(self.manager.client(), trustee, egress).await?)?;
        match old.filter(|old| *old.endpoint() == endpoint) {
            Some(old) => Ok(old),
            None => Ok(Kbs::new(endpoint, egress)?.of_replica(self.manager.clone())),
        }
    }
}
