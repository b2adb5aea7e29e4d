//! The names of Azure's clouds, vaults and keys, and the identifiers that HyperShift derives from them.

use std::{fmt, ops::RangeInclusive, str::FromStr, sync::OnceLock};

use handover_common::{hash::sha256_hex, truncate};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A name or URL that Azure would not accept.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidName(String);

/// One of Azure's clouds.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Cloud {
    /// Its name in `azure.json` and in the resource.
    pub name: &'static str,
    /// The host that signs clients in.
    pub authority: &'static str,
    aliases: &'static [&'static str],
    domain: &'static str,
}

/// Every cloud that we know.
pub static CLOUDS: [Cloud; 5] = [
    Cloud {
        name: "AzurePublicCloud",
        aliases: &["AzureCloud", ""],
        domain: "azure.net",
        authority: "login.microsoftonline.com",
    },
    Cloud {
        name: "AzureUSGovernmentCloud",
        aliases: &["AzureUSGovernment", "AzureGovernmentCloud"],
        domain: "usgovcloudapi.net",
        authority: "login.microsoftonline.us",
    },
    Cloud { name: "AzureChinaCloud", aliases: &[], domain: "azure.cn", authority: "login.chinacloudapi.cn" },
    Cloud {
        name: "AzureGermanCloud",
        aliases: &[],
        domain: "microsoftazure.de",
        authority: "login.microsoftonline.de",
    },
    Cloud { name: "AzureBleuCloud", aliases: &[], domain: "sovcloud-api.fr", authority: "login.sovcloud-identity.fr" },
];

/// The cloud that a file describes, once `azure.json` has named it.
static DESCRIBED: OnceLock<Cloud> = OnceLock::new();

impl Cloud {
    /// Adds the one further cloud whose keys this process may name. Later descriptions are ignored.
    pub(crate) fn describe(name: &'static str, authority: &str, domain: &str) -> &'static Self {
        let keep = |text: &str| &*text.to_owned().leak();
        DESCRIBED.get_or_init(|| Self { name, authority: keep(authority), aliases: &[], domain: keep(domain) })
    }

    /// The cloud of this name or alias, in any letter case. No name means the public cloud.
    pub fn named(name: &str) -> Result<&'static Self, InvalidName> {
        let matches = |known: &&str| known.eq_ignore_ascii_case(name.trim());
        CLOUDS.iter().find(|cloud| matches(&cloud.name) || cloud.aliases.iter().any(matches)).ok_or_else(|| {
            let known: Vec<_> = CLOUDS.iter().map(|cloud| cloud.name).collect();
            InvalidName(format!("unknown cloud {:?}: use one of {}", truncate(name, 64), known.join(", ")))
        })
    }

    /// The DNS suffix of vaults of this type.
    pub fn suffix(&self, type_: VaultType) -> String {
        match type_ {
            VaultType::KeyVault => format!("vault.{}", self.domain),
            VaultType::ManagedHsm => format!("managedhsm.{}", self.domain),
        }
    }
}

/// Which of Azure's two services holds the keys.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[allow(missing_docs, reason = "doc comments would turn the schema's plain enum into a oneOf")]
pub enum VaultType {
    #[default]
    KeyVault,
    #[serde(rename = "ManagedHSM")]
    ManagedHsm,
}

impl fmt::Display for VaultType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::KeyVault { "KeyVault" } else { "ManagedHSM" })
    }
}

/// A Key Vault or a Managed HSM.
#[derive(Debug, Clone)]
pub struct Vault {
    /// Its cloud.
    pub cloud: &'static Cloud,
    /// Its service.
    pub type_: VaultType,
    name: String,
}

impl Vault {
    /// Checks the name.
    pub fn new(cloud: &'static Cloud, type_: VaultType, name: &str) -> Result<Self, InvalidName> {
        Ok(Self { cloud, type_, name: checked("vault name", name, 3..=24)? })
    }

    /// Its name, as it was written.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its host name.
    pub fn host(&self) -> String {
        format!("{}.{}", self.name, self.cloud.suffix(self.type_))
    }

    /// One version of one of its keys.
    pub fn key(&self, name: &str, version: &str) -> Result<AzureKey, InvalidName> {
        let (name, version) = (checked("key name", name, 1..=127)?, checked("key version", version, 1..=255)?);
        Ok(AzureKey { vault: self.clone(), name, version })
    }
}

impl PartialEq for Vault {
    fn eq(&self, other: &Self) -> bool {
        self.cloud == other.cloud && self.type_ == other.type_ && self.name.eq_ignore_ascii_case(&other.name)
    }
}

impl Eq for Vault {}

fn checked(what: &str, text: &str, length: RangeInclusive<usize>) -> Result<String, InvalidName> {
    let text = text.trim();
    if length.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return Ok(text.to_owned());
    }
    let (shown, least, most) = (truncate(text, 130), length.start(), length.end());
    Err(InvalidName(format!("the {what} {shown:?} must have {least} to {most} letters, digits and dashes")))
}

/// One version of a key in a vault.
///
/// Azure ignores letter case, so `==` does too: were two spellings two keys, we could call the one in use retired.
/// The spelling is kept, because the identifiers in etcd are hashes of it.
#[derive(Debug, Clone)]
pub struct AzureKey {
    /// Where it is kept.
    pub vault: Vault,
    name: String,
    version: String,
}

impl AzureKey {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its version.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// Whether both are versions of one key.
    pub fn is_sibling(&self, other: &Self) -> bool {
        self.vault == other.vault && self.name.eq_ignore_ascii_case(&other.name)
    }

    /// Fails unless `backup` may be the backup key beside this one.
    pub fn check_backup(&self, backup: &Self) -> Result<(), InvalidName> {
        let elsewhere = || InvalidName("activeKey and backupKey must be in the same vault".to_owned());
        (self.vault == backup.vault).then_some(()).ok_or_else(elsewhere)
    }

    /// HyperShift's fingerprint.
    pub fn fingerprint(&self) -> String {
        let suffix = if self.vault.type_ == VaultType::ManagedHsm { "/ManagedHSM" } else { "" };
        sha256_hex(format!("{}/{}/{}{suffix}", self.vault.name, self.name, self.version))
    }

    /// The provider name that HyperShift gives this key: 32-bit FNV-1a over its JSON.
    pub fn provider_name(&self) -> String {
        let Self { vault, name, version } = self;
        let type_ = if vault.type_ == VaultType::ManagedHsm { r#","keyVaultType":"ManagedHSM""# } else { "" };
        let json = format!(r#"{{"keyVaultName":"{}","keyName":"{name}","keyVersion":"{version}"{type_}}}"#, vault.name);
        let hash = json.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        format!("azure-{hash:08x}")
    }
}

impl PartialEq for AzureKey {
    fn eq(&self, other: &Self) -> bool {
        self.is_sibling(other) && self.version.eq_ignore_ascii_case(&other.version)
    }
}

impl Eq for AzureKey {}

impl fmt::Display for AzureKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "https://{}/keys/{}/{}", self.vault.host(), self.name, self.version)
    }
}

impl FromStr for AzureKey {
    type Err = InvalidName;

    fn from_str(url: &str) -> Result<Self, InvalidName> {
        let invalid = |why: &str| InvalidName(format!("{:?} is not a key URL: {why}", truncate(url, 200)));
        let (_, rest) = (url.trim().split_once("://"))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("https"))
            .ok_or_else(|| invalid("it must begin with https://"))?;
        let (host, name, version) = match rest.trim_end_matches('/').split('/').collect::<Vec<_>>()[..] {
            [host, keys, name, version] if keys.eq_ignore_ascii_case("keys") => (host, name, version),
            _ => return Err(invalid("write https://VAULT.SUFFIX/keys/NAME/VERSION, with the version")),
        };
        let (vault, suffix) = host.strip_suffix(":443").unwrap_or(host).split_once('.').unwrap_or_default();
        let (cloud, type_) = (DESCRIBED.get().into_iter().chain(&CLOUDS))
            .flat_map(|cloud| [(cloud, VaultType::KeyVault), (cloud, VaultType::ManagedHsm)])
            .find(|(cloud, type_)| cloud.suffix(*type_).eq_ignore_ascii_case(suffix))
            .ok_or_else(|| invalid("its host is not a Key Vault or Managed HSM in any of Azure's clouds"))?;
        Vault::new(cloud, type_, vault)?.key(name, version)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::key::{Key, example};

    fn key(url: &str) -> Key {
        url.parse().unwrap()
    }

    #[test]
    fn fingerprints_and_provider_names_equal_hypershifts() {
        assert_eq!(key("https://vault.vault.azure.net/keys/key/1").azure().provider_name(), "azure-be23a676");
        assert_eq!(key("https://vault.managedhsm.azure.net/keys/key/1").azure().provider_name(), "azure-46685c54");
        assert_eq!(
            key("https://vault.vault.azure.net/keys/key/v1").fingerprint(),
            "d5962eb588f841eaa664c407524cfeff2eb31432751370611c35737a8b81da35"
        );
        assert_eq!(
            key("https://vault.managedhsm.azure.net/keys/key/v1").fingerprint(),
            "e33581812a57aba1a9442a7d04ca766aa6a209e49c0f33432bf6591992aa5e22"
        );
    }

    #[test]
    fn key_ids_equal_those_of_both_existing_plugins() {
        assert_eq!(
            key("https://example.vault.azure.net/keys/mykey/ABCD/").ids(),
            [
                "567d783db3043fe298fe0d9eeedb0029a3815cdd4fe4b059d018c91e6acffe3b",
                "ec3e6befa79c7dc9a37cac2a8a67cbf0e7fcacdcfc5cf56b463fc80ffdb783f3"
            ]
        );
    }

    #[test]
    fn two_spellings_are_one_key() {
        let shouted = key(" HTTPS://PROD.VAULT.AZURE.NET:443/KEYS/ETCD/AB\r\n");
        assert_eq!(shouted, example("ab"));
        assert_eq!(shouted.to_string(), "https://PROD.vault.azure.net/keys/ETCD/AB");
        assert_ne!(key("https://prod.managedhsm.azure.net/keys/etcd/ab"), example("ab"));
    }

    #[test]
    fn clouds_go_by_their_aliases_in_any_case() {
        for (alias, name) in [("", "AzurePublicCloud"), ("azureusgovernment", "AzureUSGovernmentCloud")] {
            assert_eq!(Cloud::named(alias).unwrap().name, name);
        }
        assert!(Cloud::named("AzureStack").unwrap_err().to_string().contains("AzureBleuCloud"));
    }

    #[test]
    fn a_url_that_could_lead_elsewhere_is_refused() {
        for url in [
            "http://prod.vault.azure.net/keys/etcd/1",
            "https://prod.vault.azure.net/keys/etcd",
            "https://prod.vault.azure.net/secrets/etcd/1",
            "https://prod.vault.azure.net.example.com/keys/etcd/1",
            "https://me@prod.vault.azure.net/keys/etcd/1",
            "https://prod.vault.azure.net:8443/keys/etcd/1",
            "https://prod.vault.azure.net/keys/../1",
            "https://prod.vault.azure.net/keys/etcd/1?x=y",
        ] {
            assert!(url.parse::<Key>().is_err(), "{url}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn whatever_parses_keeps_its_id_when_stored(url in "https://[a-zA-Z.-]{2,6}\\.vault\\.azure\\.cn/keys/[a-cé/]{1,4}/[0-9A-F]{0,4}") {
            if let Ok(parsed) = url.parse::<Key>() {
                prop_assert_eq!(key(&parsed.to_string()).id(), parsed.id());
            }
        }
    }
}
