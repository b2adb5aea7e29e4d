//! Whether a key that no longer writes is safe to disable.

use std::time::Duration;

use jiff::Timestamp;

use super::hold::list;
use crate::api::{KeyState, OutsideUse};

/// All that bears on one such key.
#[derive(Debug, Clone)]
pub(super) struct Case<'a> {
    /// Whether every object of `spec.resources` is proven, as of now, to be under the write key.
    pub verified: bool,
    /// Since when the key has been known to be unused.
    pub unused_since: Option<Timestamp>,
    /// Absent if the spec makes no sense.
    pub retention: Option<Duration>,
    /// Whether a plugin has been asked for it since the last look.
    pub just_used: bool,
    pub outside_use: Option<&'a OutsideUse>,
    /// Why `spec.resources` is not proven to be all that the apiservers encrypt.
    pub configuration_gap: Option<&'a str>,
    /// The nodes whose plugin does not count uses.
    pub not_counting: Vec<&'a str>,
    /// The nodes whose plugin would write with it if it lost its keyring.
    pub falling_back: Vec<&'a str>,
    /// The field of the spec that names it.
    pub named_by: Option<&'a str>,
}

/// Where the key stands.
#[derive(Debug, PartialEq)]
pub(super) struct Standing {
    pub state: KeyState,
    pub unused_since: Option<Timestamp>,
    pub retires_at: Option<Timestamp>,
    pub held_by: Option<String>,
}

impl Case<'_> {
    /// The only place that calls a key `Retired`.
    pub(super) fn judge(&self, now: Timestamp) -> Standing {
        let needed = self.just_used || self.outside_use.is_some();
        let unused_since = self.unused_since.or((self.verified && !needed).then_some(now));
        let retires_at = unused_since.zip(self.retention).and_then(|(since, kept)| since.checked_add(kept).ok());
        let held_by = Some(self.holders().join(". Also, ")).filter(|holders| !holders.is_empty());
        let state = if needed || unused_since.is_none() {
            KeyState::ReadOnly
        } else if !self.verified {
            KeyState::Unverified
        } else if held_by.is_none() && retires_at.is_some_and(|end| end <= now) {
            KeyState::Retired
        } else {
            KeyState::Unused
        };
        Standing { state, unused_since, retires_at, held_by }
    }

    fn holders(&self) -> Vec<String> {
        let on = |nodes: &[&str]| (!nodes.is_empty()).then(|| list(nodes));
        let holders = [
            self.outside_use.map(|OutsideUse { node, at }| {
                format!(
                    "at {at:.0} the plugin on {node} was asked to decrypt with it, and no kube-apiserver counts that; \
                     rewrite the data of whatever shares the plugin, then set spec.outsideDataRewrittenAt"
                )
            }),
            self.configuration_gap.map(str::to_owned),
            on(&self.not_counting).map(|nodes| format!("the plugin on {nodes} does not count uses; upgrade it")),
            on(&self.falling_back).map(|nodes| {
                format!("without its keyring file the plugin on {nodes} would write with it; pass --require-keyring")
            }),
            self.named_by.map(|field| format!("{field} names it")),
        ];
        holders.into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use KeyState::*;

    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);
    const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

    #[test]
    fn a_key_is_safe_to_disable_only_if_nothing_speaks_against_it() {
        let clear = || Case {
            verified: true,
            unused_since: Some(NOW - DAY),
            retention: Some(DAY),
            just_used: false,
            outside_use: None,
            configuration_gap: None,
            not_counting: Vec::new(),
            falling_back: Vec::new(),
            named_by: None,
        };
        let outside = OutsideUse { node: "a".to_owned(), at: NOW };
        for (case, state, held_by) in [
            (clear(), Retired, None),
            (Case { retention: Some(DAY * 2), ..clear() }, Unused, None),
            (Case { retention: Some(Duration::MAX), ..clear() }, Unused, None),
            (Case { retention: None, ..clear() }, Unused, None),
            (Case { unused_since: None, ..clear() }, Unused, None),
            (Case { verified: false, ..clear() }, Unverified, None),
            (Case { verified: false, unused_since: None, ..clear() }, ReadOnly, None),
            (Case { just_used: true, ..clear() }, ReadOnly, None),
            (Case { just_used: true, verified: false, ..clear() }, ReadOnly, None),
            (Case { outside_use: Some(&outside), ..clear() }, ReadOnly, Some("no kube-apiserver counts that")),
            (Case { configuration_gap: Some("restart it"), ..clear() }, Unused, Some("restart it")),
            (Case { not_counting: vec!["a"], ..clear() }, Unused, Some("on a does not count")),
            (Case { falling_back: vec!["a", "b"], ..clear() }, Unused, Some("on a, b would write")),
            (Case { named_by: Some("spec.x"), ..clear() }, Unused, Some("spec.x names it")),
            (Case { named_by: Some("x"), configuration_gap: Some("y"), ..clear() }, Unused, Some("y. Also, x")),
        ] {
            let standing = case.judge(NOW);
            assert_eq!((standing.state, standing.held_by.is_some()), (state, held_by.is_some()), "{case:?}");
            assert!(standing.held_by.unwrap_or_default().contains(held_by.unwrap_or_default()), "{case:?}");
        }
        let in_use = Case { just_used: true, unused_since: None, ..clear() };
        assert_eq!(in_use.judge(NOW).unused_since, None, "the retention began while the key was in use");
    }
}
