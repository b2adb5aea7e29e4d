//! What each of the programs that we replace can do, by its source.

use std::{fmt, path::PathBuf};

use anyhow::{Context, bail, ensure};

use crate::{encoding::Encoding, key::azure::VaultType};

type Release = (u32, u32);

/// The fork's first release.
const FIRST: Release = (4, 16);
/// The fork moves to another SDK, with another encoding and other names for clouds. HyperShift learns KMS v2.
const NEW_SDK: Release = (4, 19);
/// HyperShift runs rotations by itself and no longer reads with `backupKey`. It takes a Managed HSM.
const OWN_ROTATION: Release = (4, 22);
const WORKLOAD_IDENTITY: Release = (4, 23);

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Program {
    /// Azure/kubernetes-kms.
    Azure,
    /// openshift/azure-kubernetes-kms.
    Openshift,
    /// HyperShift's sidecars of that fork, and its EncryptionConfiguration.
    Hypershift,
}

/// A way to sign in, of which each existing plugin knows some.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Login {
    WorkloadIdentity,
    ManagedIdentity,
    ClientSecret,
    Certificate {
        path: PathBuf,
        has_password: bool,
    },
    DataPlaneIdentity,
    /// What the plugin cannot sign in with, in words.
    Foreign(&'static str),
}

/// Where the cluster goes back to.
#[derive(Debug, clap::Args)]
pub(crate) struct Peer {
    /// The program that is to replace kms-hsm.
    #[arg(long, value_enum, ignore_case = true)]
    to: Program,
    /// For openshift and hypershift: the release of the plugin and of the hosted cluster, such as 4.19.
    #[arg(long, value_name = "X.Y", value_parser = release)]
    release: Option<Release>,
    /// Your build of OpenShift's plugin puts the key's URL in lower case before it hashes it.
    #[arg(long)]
    pub lower_case_key_id: bool,
    /// Your build of OpenShift's plugin, from 4.19, supports a Managed HSM.
    #[arg(long)]
    reaches_managed_hsm: bool,
}

fn release(text: &str) -> anyhow::Result<Release> {
    let mut numbers = text.trim().trim_start_matches(['v', 'V']).split('.').map(|part| part.parse().ok());
    let release = numbers.next().flatten().zip(numbers.next().flatten()).context("write it as 4.19")?;
    ensure!(release >= FIRST, "the fork's first release is 4.16");
    Ok(release)
}

impl Peer {
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        match (self.to, self.release) {
            (Program::Azure, None) if !self.lower_case_key_id && !self.reaches_managed_hsm => Ok(()),
            (Program::Azure, _) => bail!("--to azure takes no --release, nor a flag that describes the fork"),
            (_, None) => bail!("pass --release, such as 4.19: the encoding and the logins depend on it"),
            _ => Ok(()),
        }
    }

    fn is_from(&self, first: Release) -> bool {
        self.release.is_some_and(|release| release >= first)
    }

    pub(crate) fn is_fork(&self) -> bool {
        self.to != Program::Azure
    }

    pub(crate) fn is_hypershift(&self) -> bool {
        self.to == Program::Hypershift
    }

    pub(crate) fn rotates_by_itself(&self) -> bool {
        self.is_hypershift() && self.is_from(OWN_ROTATION)
    }

    pub(crate) fn writes_only_kms_v1(&self) -> bool {
        self.is_hypershift() && !self.is_from(NEW_SDK)
    }

    pub(crate) fn knows_workload_identity(&self) -> bool {
        self.is_from(WORKLOAD_IDENTITY)
    }

    /// The fork's new SDK sends no token in the clear, and HyperShift passes no such flags.
    pub(crate) fn has_proxy_mode(&self) -> bool {
        !self.is_from(NEW_SDK) && !self.is_hypershift()
    }

    /// The one that it reads.
    pub(crate) fn encoding(&self) -> Encoding {
        if self.is_from(NEW_SDK) { Encoding::Openshift } else { Encoding::Azure }
    }

    /// The names in `azure.json` under which it reaches a vault of this type. The empty one is the public cloud's.
    pub(crate) fn clouds(&self, type_: VaultType) -> &'static [&'static str] {
        const PUBLIC: &[&str] = &["AzurePublicCloud", "AzureCloud", ""];
        match (type_, self.is_from(NEW_SDK)) {
            (VaultType::KeyVault, true) => {
                &["AzurePublicCloud", "AzureCloud", "", "AzureChinaCloud", "AzureGovernmentCloud"]
            }
            (VaultType::KeyVault, false) => &[
                "AzurePublicCloud",
                "AzureCloud",
                "",
                "AzureChinaCloud",
                "AzureUSGovernmentCloud",
                "AzureUSGovernment",
                "AzureGermanCloud",
                "AzureStackCloud",
            ],
            (VaultType::ManagedHsm, _) if self.is_hypershift() && !self.is_from(OWN_ROTATION) => &[],
            // Its release branches take a whole URL for the host's suffix.
            (VaultType::ManagedHsm, true) if !self.reaches_managed_hsm => &[],
            (VaultType::ManagedHsm, _) => PUBLIC,
        }
    }

    /// Why it cannot sign in so, if it cannot.
    pub(crate) fn refuses(&self, login: &Login, is_pem: bool) -> Option<&'static str> {
        match login {
            Login::Foreign(what) => Some(what),
            Login::DataPlaneIdentity if !self.is_from(NEW_SDK) => Some("aadMSIDataPlaneIdentityPath"),
            Login::Certificate { .. } if is_pem => Some("a certificate in PEM"),
            Login::Certificate { has_password: false, .. } => Some("a certificate without a password"),
            _ => None,
        }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.to {
            Program::Azure => "Azure's plugin",
            Program::Openshift => "OpenShift's plugin",
            Program::Hypershift => "HyperShift",
        })?;
        self.release.map_or(Ok(()), |(major, minor)| write!(f, " {major}.{minor}"))
    }
}
