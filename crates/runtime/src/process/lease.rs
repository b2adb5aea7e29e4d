//! Leader election on a Lease.
//!
//! Every write is a compare-and-swap, and every deadline is on this process's monotonic clock, so clock skew plays
//! no part. A Lease does not fence: a write already on the wire may still land, so writes keep their preconditions.

use std::{
    error::Error,
    time::{Duration, Instant},
};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{Component, RunArgs};
use crate::{
    calls::{is_lost_race, throttled_for},
    clock,
    output::{causes, chain},
};

#[derive(Debug, Clone, Copy)]
enum Term {
    /// There is no election.
    Unlimited,
    None,
    Until(Instant),
}

/// Whether this replica leads. It lapses by itself, even while the process is frozen.
#[derive(Clone)]
pub(super) struct Leadership(watch::Sender<Term>);

impl Leadership {
    pub(super) fn new(elected: bool) -> Self {
        Self(watch::Sender::new(if elected { Term::None } else { Term::Unlimited }))
    }

    pub(super) fn is_certain(&self) -> bool {
        match *self.0.borrow() {
            Term::Unlimited => true,
            Term::None => false,
            Term::Until(end) => Instant::now() < end,
        }
    }

    pub(super) async fn acquired(&self) {
        // The sender lives in `self`, so the channel cannot close.
        let _ = self.0.subscribe().wait_for(|term| !matches!(term, Term::None)).await;
    }
}

/// The end of a term that this replica did not choose.
#[derive(Debug, thiserror::Error)]
#[error("lost the Lease {0}; stopping, so that the next start reads the cluster again")]
pub(super) struct Lost(String);

/// A write that was not sent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("not writing: this replica does not hold the Lease")]
pub struct NotLeading;

/// Whether `error` is, or was caused by, [`NotLeading`].
pub fn lost_lease(error: &(dyn Error + 'static)) -> bool {
    chain(error).any(|cause| cause.is::<NotLeading>())
}

/// A version of the Lease, and when this replica first saw it.
type Observed = Option<(Option<String>, Instant)>;

pub(super) struct Elector {
    api: Api<Lease>,
    name: String,
    identity: String,
    duration: Duration,
    leadership: Leadership,
}

impl Elector {
    pub(super) fn new(client: &Client, of: Component, args: &RunArgs, identity: &str, leadership: &Leadership) -> Self {
        let namespace = args.lease_namespace.as_deref().unwrap_or(client.default_namespace());
        Self {
            api: Api::namespaced(client.clone(), namespace),
            name: args.lease_name.clone().unwrap_or_else(|| of.name.to_owned()),
            identity: identity.to_owned(),
            duration: args.lease_duration,
            leadership: leadership.clone(),
        }
    }

    /// Once `eligible`, takes the Lease and renews it. Returns only when it is lost.
    pub(super) async fn lead(&self, eligible: impl Future<Output = ()>) -> Lost {
        eligible.await;
        let mut observed = None;
        let mut leading = false;
        loop {
            // The term counts from before the write, as the others' wait counts from after it.
            let began = Instant::now();
            let outcome = timeout(self.duration / 3, self.claim(&mut observed)).await;
            let taken = matches!(outcome, Ok(Ok(Claim::Taken)));
            if leading && (taken || !self.leadership.is_certain()) {
                self.leadership.0.send_replace(Term::None);
                return Lost(self.name.clone());
            }
            let pause = outcome.as_ref().ok().and_then(|answer| throttled_for(answer.as_ref().err()?));
            match outcome {
                Ok(Ok(Claim::Ours)) => {
                    self.leadership.0.send_replace(Term::Until(began + self.duration * 2 / 3));
                    if !std::mem::replace(&mut leading, true) {
                        info!(lease = self.name, identity = self.identity, "leading");
                    }
                }
                Ok(Ok(Claim::Taken | Claim::Raced)) => {}
                Ok(Err(error)) => warn!(lease = self.name, error = causes(&error), "cannot claim the Lease"),
                Err(_) => warn!(lease = self.name, "no answer about the Lease"),
            }
            // A leader that sat out a long pause would have to stop, and list everything again at its next start.
            let pause = pause.filter(|_| !leading).unwrap_or_default();
            sleep((self.duration / 8).mul_f64(0.8 + 0.4 * fastrand::f64()).max(pause)).await;
        }
    }

    async fn claim(&self, observed: &mut Observed) -> kube::Result<Claim> {
        let params = PostParams::default();
        let found = self.api.get_opt(&self.name).await?;
        let version = found.as_ref().and_then(|lease| lease.metadata.resource_version.clone());
        let vanished = found.is_none() && observed.is_some();
        if found.is_some() || vanished {
            observed.take_if(|(seen, _)| *seen != version);
            observed.get_or_insert((version, Instant::now()));
        }
        let silent_for = observed.as_ref().map_or(Duration::ZERO, |(_, since)| since.elapsed());
        let written = match found {
            Some(mut lease) => {
                let spec = lease.spec.take().unwrap_or_default();
                if !may_claim(&spec, &self.identity, silent_for, self.duration) {
                    return Ok(Claim::Taken);
                }
                lease.spec = Some(self.renewed(spec));
                self.api.replace(&self.name, &params, &lease).await
            }
            // Someone deleted the Lease under its holder, who may not have noticed yet.
            None if vanished && !self.leadership.is_certain() && silent_for < self.duration => return Ok(Claim::Taken),
            None => {
                let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
                self.api.create(&params, &Lease { metadata, spec: Some(self.renewed(LeaseSpec::default())) }).await
            }
        };
        match written {
            Ok(_) => Ok(Claim::Ours),
            Err(error) if is_lost_race(&error) => Ok(Claim::Raced),
            Err(error) => Err(error),
        }
    }

    fn renewed(&self, mut spec: LeaseSpec) -> LeaseSpec {
        let now = Some(MicroTime(clock::now()));
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        LeaseSpec { renew_time: now, lease_duration_seconds: self.duration.as_secs().try_into().ok(), ..spec }
    }

    /// Gives the Lease up, so that the next replica need not wait for it to lapse.
    pub(super) async fn release(&self) {
        if matches!(self.leadership.0.send_replace(Term::None), Term::None) {
            return;
        }
        let release = async {
            let mut lease = self.api.get(&self.name).await?;
            if let Some(spec) = lease.spec.as_mut().filter(|spec| spec.holder_identity.as_ref() == Some(&self.identity))
            {
                spec.holder_identity = None;
                self.api.replace(&self.name, &PostParams::default(), &lease).await?;
            }
            Ok::<_, kube::Error>(())
        };
        if !matches!(timeout(Duration::from_secs(5), release).await, Ok(Ok(()))) {
            warn!(lease = self.name, "cannot release the Lease; it will expire");
        }
    }
}

enum Claim {
    Ours,
    /// Another replica holds it.
    Taken,
    /// It changed between our read and our write.
    Raced,
}

/// A Lease may be claimed if it is ours, vacant, or has not changed for as long as its holder asked.
fn may_claim(spec: &LeaseSpec, identity: &str, silent_for: Duration, own_duration: Duration) -> bool {
    let asked = spec.lease_duration_seconds.and_then(|seconds| seconds.try_into().ok()).map(Duration::from_secs);
    spec.holder_identity.as_deref().is_none_or(|holder| holder.is_empty() || holder == identity)
        || silent_for >= asked.unwrap_or(own_duration)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_holder_gets_the_time_that_it_asked_for() {
        for (holder, silent_for, wanted) in
            [(None, 0, true), (Some("me"), 0, true), (Some("other"), 59, false), (Some("other"), 60, true)]
        {
            let holder_identity = holder.map(str::to_owned);
            let spec = LeaseSpec { holder_identity, lease_duration_seconds: Some(60), ..LeaseSpec::default() };
            let claimed = may_claim(&spec, "me", Duration::from_secs(silent_for), Duration::from_secs(15));
            assert_eq!(claimed, wanted, "{holder:?} after {silent_for} s");
        }
    }

    #[test]
    fn a_term_lapses_without_anyone_ending_it() {
        let leadership = Leadership::new(true);
        leadership.0.send_replace(Term::Until(Instant::now() + Duration::from_secs(3600)));
        assert!(leadership.is_certain());
        leadership.0.send_replace(Term::Until(Instant::now()));
        assert!(!leadership.is_certain());
    }
}
