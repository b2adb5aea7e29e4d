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

/// The firmware variables and state of a kind of machine. `pcr-store platform` prints one.
#[derive(Debug, Clone, PartialEq, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(group = "attestation.handover.dev", version = "v1alpha1", kind = "BootPlatform", namespaced)]
#[kube(category = "handover", doc = "The firmware variables and state of a kind of machine.")]
#[kube(printcolumn = r#"{"name":"Secure Boot","type":"boolean","jsonPath":".spec.secureBoot"}"#)]
#[kube(printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
pub struct BootPlatformSpec {
    /// Whether Secure Boot is on.
    pub secure_boot: bool,
    /// The firmware's Secure Boot keys, each in base64 and without the four attribute bytes of efivarfs. Without them
    /// PCR 7 is not checked, so a trusted node can turn Secure Boot off, boot anything and fake an approved PCR 4.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variables: Option<FirmwareVariables>,
    /// The enrolled machine owner keys (MOK), as signature lists in base64. Leave out those built into shim.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub mok_list: String,
    /// The enrolled MOK revocations, in the same format.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub mok_list_x: String,
    /// The SbatLevel that the machine has stored. Shim measures it unless its own level is newer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sbat_level: Option<String>,
    /// How many boot options fail before the one that works, such as an empty CD drive.
    #[serde(default)]
    #[schemars(range(max = 32))]
    pub failed_boot_options: u8,
    /// The phases that systemd has measured when a node attests: os-separator, enter-initrd, leave-initrd, sysinit or
    /// ready. If unset, the image's units decide. Set it to approve one stage only, or if a unit exists only in the
    /// initrd.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub phases: Option<Vec<Phase>>,
    /// What these machines add to a UKI, in the order in which PCR 12 measures it. A boot with any other addition is
    /// refused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub uki_additions: Vec<Addition>,
}

/// The Secure Boot variables, each in base64 and without the four attribute bytes of efivarfs.
#[derive(Debug, Clone, Default, PartialEq, JsonSchema, Serialize, Deserialize)]
pub struct FirmwareVariables {
    /// The platform key.
    #[serde(default)]
    pub pk: String,
    /// The key exchange keys.
    #[serde(default)]
    pub kek: String,
    /// The signatures that are allowed.
    #[serde(default)]
    pub db: String,
    /// The signatures that are revoked.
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
