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
    /// The PCR values for the first platform, and the events that produce them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pcrs: Vec<Pcr>,
    /// The BootPlatform that these values are for. Without one, they assume Secure Boot and no enrolled keys.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<String>,
    /// The systemd phases that these values include. With none, they are the values when the kernel starts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub phases: Vec<Phase>,
    /// The data needed to combine this image's loader and kernel with those of other images.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub handoff: Option<Handoff>,
    /// Whether the values came from pcr-store import instead of a prediction.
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
