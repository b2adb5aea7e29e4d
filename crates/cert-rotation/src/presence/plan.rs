//! We answer only for a namespace that we serve and can watch. Silence lets the other release take over.

use handover_runtime::process::Next;

use super::snapshot::Snapshot;

#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    pub answer: bool,
    pub next: Next,
}

pub fn plan(snapshot: &Snapshot) -> Plan {
    Plan {
        answer: snapshot.is_asked && snapshot.workload.is_some() && snapshot.is_watched,
        // We come back until the watch shows that the question is gone.
        next: if snapshot.is_asked { Next::Waiting(snapshot.takeover_after / 2) } else { Next::OnChange },
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_a_release_that_serves_the_namespace_answers() {
        let again = Next::Waiting(Duration::from_secs(15));
        for (case, is_asked, has_workload, is_watched, answer, next) in [
            ("nobody asks", false, true, true, false, Next::OnChange),
            ("we serve it", true, true, true, true, again),
            ("we have no workload there", true, false, true, false, again),
            ("a watch is down", true, true, false, false, again),
        ] {
            let workload = has_workload.then(Default::default);
            let snapshot = Snapshot { is_asked, workload, is_watched, takeover_after: Duration::from_secs(30) };
            assert_eq!(plan(&snapshot), Plan { answer, next }, "{case}");
        }
    }
}
