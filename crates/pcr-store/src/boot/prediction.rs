//! A prediction as it is stored and printed.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Refusal,
    chain::{self, Handoff},
    event::Pcr,
    layout::Layout,
    machine::{Machine, Phase},
    quirks::Overrides,
};

/// The PCR values of one image, on one platform, at one stage of the boot.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Prediction {
    /// The values, and the events that replay to them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pcrs: Vec<Pcr>,
    /// The BootPlatform. Without one, Secure Boot is taken to be on and nothing to be enrolled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<String>,
    /// What systemd has measured at the stage that the values are for. With none, they are for the kernel's start.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub phases: Vec<Phase>,
    /// What the mixed states of an upgrade are worked out from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub handoff: Option<Handoff>,
    /// Whether the values were taken over by pcr-store import, and not predicted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub imported: bool,
}

impl Prediction {
    /// The predictions for an image on a machine: one, unless the stage of the quote is in doubt.
    pub fn all(
        layout: &Layout,
        platform: Option<&str>,
        machine: &Machine,
        overrides: &Overrides,
    ) -> Result<Vec<Self>, Refusal> {
        let stages = machine.phases.clone().map_or_else(|| layout.stages.clone(), |phases| vec![phases]);
        let predict = |phases: Vec<Phase>| {
            let boot = chain::predict(&layout.binaries, machine, &phases, overrides)?;
            let platform = platform.map(str::to_owned);
            Ok(Self { pcrs: boot.pcrs, platform, phases, handoff: Some(boot.handoff), imported: false })
        };
        stages.into_iter().map(predict).collect()
    }

    /// The PCR with this number.
    pub fn pcr(&self, id: u8) -> Option<&Pcr> {
        self.pcrs.iter().find(|pcr| pcr.id == id)
    }

    /// Whether it has a PCR 4, and every PCR replays to its value.
    pub fn is_sound(&self) -> bool {
        self.pcr(4).is_some_and(|pcr| !pcr.events.is_empty()) && self.pcrs.iter().all(Pcr::replays)
    }
}
