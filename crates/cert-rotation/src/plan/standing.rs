//! Where the pods stand when no roll is owed.

use std::time::Duration;

use super::{Case, Finding, Reason, after, census::Standing};
use crate::{annotation::PREFIX, material::Digest, workload::Pod};

const PROBE_INTERVAL: Duration = Duration::from_secs(30);

impl Case<'_> {
    pub(super) fn standing(&self) -> Finding {
        (self.nothing_followed())
            .or_else(|| self.unseen_pods())
            .or_else(|| self.unfinished_rollout())
            .or_else(|| self.unproven_pods())
            .or_else(|| self.on_the_wire())
            .unwrap_or_else(|| {
                let message = match self.snapshot.pods {
                    [] => "it has no pods; new ones will start with the present content",
                    _ => "every pod started with the present content",
                };
                Finding::new(Reason::StartedAfterChange, message)
            })
    }

    /// Whether the pod is anything less than proven to have the present content.
    pub(super) fn is_in_doubt(&self, pod: &Pod, standing: Standing) -> bool {
        standing != Standing::Fresh || self.serves_another(pod)
    }

    /// Whether the pod serves a certificate that none of the sources holds now.
    fn serves_another(&self, pod: &Pod) -> bool {
        let served = self.snapshot.served.and_then(|served| served.get(&pod.tag)?.as_ref().ok());
        served.is_some_and(|id| self.leaves().next().is_some() && self.leaves().all(|leaf| leaf != *id))
    }

    fn leaves(&self) -> impl Iterator<Item = Digest> {
        self.snapshot.sources.iter().filter_map(|source| Some(source.leaf()?.id))
    }

    fn nothing_followed(&self) -> Option<Finding> {
        let message = "it follows no Secret with certificate material, and no named source";
        self.census.with_content().next().is_none().then(|| Finding::new(Reason::NothingFollowed, message))
    }

    fn unseen_pods(&self) -> Option<Finding> {
        let replicas = self.snapshot.progress.replicas;
        // For a moment in any rollout that first deletes, the status still counts the pod that has just gone.
        let is_between_pods = self.roll().is_some_and(|roll| !roll.landed) && self.census.changed().next().is_some();
        (self.snapshot.pods.is_empty() && replicas > 0 && !is_between_pods).then(|| {
            let message =
                format!("it reports {replicas} pods, and we find none: is its ReplicaSet named after another?");
            Finding::new(Reason::PodsNotFound, message)
        })
    }

    fn unproven_pods(&self) -> Option<Finding> {
        let standings = || self.census.pods.iter().map(|(_, standing)| *standing);
        let worst = standings().max().filter(|standing| *standing != Standing::Fresh)?;
        let (count, total) = (standings().filter(|standing| *standing == worst).count(), self.census.pods.len());
        let mut sources = self.census.sources.iter();
        let id = sources.find(|tracked| tracked.pods.iter().any(|pod| tracked.standing(pod) == worst))?.id();
        let (reason, event) = match worst {
            Standing::Predates => (Reason::PredatesCertificate, "the certificate in"),
            _ => (Reason::StartedBeforeLastWrite, "the last write to"),
        };
        let message =
            format!("{count} of {total} pods are older than {event} {id}; to roll, set {PREFIX}roll to a new value");
        Some(self.probing_again(Finding::new(reason, message)))
    }

    fn on_the_wire(&self) -> Option<Finding> {
        let port = self.snapshot.policy.wire.as_ref()?.port;
        self.leaves().next().and(self.snapshot.pods.first())?;
        if self.census.staying().any(|(pod, _)| pod.has_refused_address()) {
            let message = "a pod has a link-local or metadata address, which is never called";
            return Some(Finding::new(Reason::AddressRefused, message));
        }
        let Some(served) = self.snapshot.served else {
            let recorded =
                self.record.finding.filter(|reason| [Reason::Served, Reason::WrongCertificate].contains(reason));
            return Some(match recorded {
                Some(reason) => Finding::new(reason, format!("as the controller last found on port {port}")),
                None => Finding::new(Reason::Unreachable, format!("the record has no certificate seen on port {port}")),
            });
        };
        let wrong = self.census.staying().filter(|(pod, _)| self.serves_another(pod)).count();
        let silent = self.census.staying().find_map(|(pod, _)| match served.get(&pod.tag) {
            Some(result) => result.as_ref().err().map(String::as_str),
            None => Some("it has not been asked yet"),
        });
        let (reason, message) = match (wrong, silent) {
            (0, None) => {
                return Some(Finding::new(
                    Reason::Served,
                    format!("every pod serves the present certificate on port {port}"),
                ));
            }
            (0, Some(why)) => (Reason::Unreachable, format!("a pod shows no certificate on port {port}: {why}")),
            _ => {
                let total = self.census.pods.len();
                (Reason::WrongCertificate, format!("{wrong} of {total} pods serve another certificate on port {port}"))
            }
        };
        Some(self.probing_again(Finding::new(reason, message)))
    }

    fn probing_again(&self, finding: Finding) -> Finding {
        finding.until(self.snapshot.policy.wire.as_ref().map(|_| after(self.now, PROBE_INTERVAL)))
    }
}
