//! BootPlatform.

use base64::{Engine, engine::general_purpose::STANDARD};
use handover_runtime::text;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::boot::{
    Refusal,
    machine::{Addition, Machine, Phase, Variables, tidy_sbat_level},
};

/// The firmware variables and state of a kind of machine. pcr-store platform prints one.
#[derive(Debug, Clone, PartialEq, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(group = "attestation.handover.dev", version = "v1alpha1", kind = "BootPlatform", namespaced)]
#[kube(category = "handover", doc = "The firmware variables and state of a kind of machine.")]
#[kube(printcolumn = r#"{"name":"Secure Boot","type":"boolean","jsonPath":".spec.secureBoot"}"#)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
pub struct BootPlatformSpec {
    /// Whether Secure Boot is on.
    pub secure_boot: bool,
    /// The firmware's keys. Without them, PCR 7 is left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variables: Option<FirmwareVariables>,
    /// The enrolled machine owner keys, without those built into shim: signature lists in base64.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub mok_list: String,
    /// The enrolled revocations, likewise.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub mok_list_x: String,
    /// The SbatLevel that is stored. Shim measures it in place of its own, unless its own is newer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sbat_level: Option<String>,
    /// How many boot options fail before the one that works, such as an empty CD drive.
    #[serde(default)]
    #[schemars(range(max = 32))]
    pub failed_boot_options: u8,
    /// What systemd has measured when a node attests. If absent, the image's units decide; an empty list means nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub phases: Option<Vec<Phase>>,
    /// What these machines add to a UKI, in the order of PCR 12. A boot with any other addition is refused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub uki_additions: Vec<Addition>,
}

/// Each is in base64, without the four attribute bytes of efivarfs. One that is absent is empty.
#[derive(Debug, Clone, Default, PartialEq, JsonSchema, Serialize, Deserialize)]
pub struct FirmwareVariables {
    /// The platform key.
    #[serde(default)]
    pub pk: String,
    /// The key exchange keys.
    #[serde(default)]
    pub kek: String,
    /// What may run.
    #[serde(default)]
    pub db: String,
    /// What may not.
    #[serde(default)]
    pub dbx: String,
}

impl BootPlatformSpec {
    /// The machine that it describes.
    pub fn machine(&self) -> Result<Machine, Refusal> {
        let decode = |field: &str, text: &str| {
            let compact: String = text.split_whitespace().collect();
            STANDARD.decode(compact).map_err(|error| Refusal(format!("{field} is not base64: {error}")))
        };
        let variables = self.variables.as_ref().map(|FirmwareVariables { pk, kek, db, dbx }| {
            Ok(Variables {
                pk: decode("variables.pk", pk)?,
                kek: decode("variables.kek", kek)?,
                db: decode("variables.db", db)?,
                dbx: decode("variables.dbx", dbx)?,
            })
        });
        // A byte order mark may have been pasted with it.
        let sbat_level = self.sbat_level.as_ref().and_then(|level| text::decode(level.as_bytes()).ok());
        let machine = Machine {
            secure_boot: self.secure_boot,
            variables: variables.transpose()?,
            mok_list: decode("mokList", &self.mok_list)?,
            mok_list_x: decode("mokListX", &self.mok_list_x)?,
            sbat_level: sbat_level.as_deref().map(tidy_sbat_level),
            failed_boot_options: self.failed_boot_options,
            phases: self.phases.clone(),
            uki_additions: self.uki_additions.clone(),
        };
        machine.check()?;
        Ok(machine)
    }
}

impl From<&Machine> for BootPlatformSpec {
    fn from(machine: &Machine) -> Self {
        Self {
            secure_boot: machine.secure_boot,
            variables: machine.variables.as_ref().map(|Variables { pk, kek, db, dbx }| FirmwareVariables {
                pk: STANDARD.encode(pk),
                kek: STANDARD.encode(kek),
                db: STANDARD.encode(db),
                dbx: STANDARD.encode(dbx),
            }),
            mok_list: STANDARD.encode(&machine.mok_list),
            mok_list_x: STANDARD.encode(&machine.mok_list_x),
            sbat_level: machine.sbat_level.clone(),
            failed_boot_options: machine.failed_boot_options,
            phases: machine.phases.clone(),
            uki_additions: machine.uki_additions.clone(),
        }
    }
}
