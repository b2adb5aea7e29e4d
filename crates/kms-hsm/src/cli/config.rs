//! `kms-hsm config`: the files that set a cluster up, all derived from the key's URL.

use std::{collections::BTreeSet, io::Write, path::PathBuf};

use anyhow::{Context, ensure};
use fs_err::os::unix::fs::OpenOptionsExt;
use handover_common::one_line;
use handover_runtime::output::print;
use serde_json::json;

use crate::{
    VERSION,
    encryption_config::{
        check_resource,
        merge::{ExistingConfig, Stage},
        providers::{Provider, USUAL_NAME},
        resource_name,
    },
    files::read_encryption_config,
    key::{Key, azure::VaultType},
    keyring::Keyring,
};

const ENCRYPTION_CONFIG: &str = "encryption-config.yaml";
const FILES: [&str; 6] = [
    ENCRYPTION_CONFIG,
    "keyring.json",
    "static-pod.yaml",
    "kube-apiserver+json.yaml",
    "etcd-encryption.yaml",
    "chart-values.yaml",
];
/// The files that take the plugin's socket to be that of our static pod.
const FOR_OUR_SOCKET: [&str; 3] = [FILES[2], FILES[3], FILES[5]];

/// The arguments of `config`.
#[derive(Debug, clap::Parser)]
pub struct ConfigArgs {
    /// The key, as https://VAULT.SUFFIX/keys/NAME/VERSION. It gives the cloud and the type of vault.
    #[arg(value_name = "KEY_URL")]
    key: Key,
    /// Needed for encryption-config.yaml. In a running cluster, roll out `read` to every apiserver, and only then
    /// `write`.
    #[arg(long, value_enum, ignore_case = true)]
    stage: Option<Stage>,
    /// The EncryptionConfiguration that the apiservers run with, if they have one. All its providers and keys are kept.
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// The provider's name. It is part of the stored data: a cluster that is already encrypted must keep its own
    /// [default: the one that --from has at the static pod's socket, or at that of Azure's plugin or HyperShift's
    /// active sidecar, or else azurekmsprovider].
    #[arg(long, value_name = "NAME")]
    provider_name: Option<String>,
    /// To move the data to a new --provider-name: the KMS provider in --from whose socket and resources it takes over.
    #[arg(long, value_name = "NAME", requires_all = ["from", "provider_name"])]
    socket_of: Option<String>,
    /// The number of apiservers.
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=100))]
    api_servers: u8,
    /// The resources to encrypt, beside those that have the provider in --from [default: those, or else secrets and all
    /// that --from encrypts by name].
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    resources: Vec<String>,
    /// An earlier key that the keyring must also decrypt with. Repeat it for several.
    #[arg(long, value_name = "KEY_URL")]
    old_key: Vec<Key>,
    /// The plugin's image.
    #[arg(long, default_value_t = format!("localhost/handover/kms-hsm:{VERSION}"))]
    image: String,
    /// Print only this file.
    #[arg(long, value_name = "FILE", value_parser = FILES)]
    only: Option<String>,
    /// Write the files into this folder. Existing files are never overwritten.
    #[arg(long, value_name = "DIR", conflicts_with = "output")]
    out_dir: Option<PathBuf>,
    /// Print YAML documents, or one JSON object of file names and contents.
    #[arg(short, long, ignore_case = true, value_parser = ["yaml", "json"])]
    output: Option<String>,
}

pub(super) fn run(args: &ConfigArgs) -> anyhow::Result<()> {
    let files = files(args)?;
    if let Some(folder) = &args.out_dir {
        if let Some((name, _)) = files.iter().find(|(name, _)| folder.join(name).exists()) {
            anyhow::bail!("{} exists; choose another --out-dir", folder.join(name).display());
        }
        fs_err::create_dir_all(folder)?;
        for (name, text) in &files {
            let may_hold_keys = *name == ENCRYPTION_CONFIG && args.from.is_some();
            let mut options = fs_err::OpenOptions::new();
            options.write(true).create_new(true).mode(if may_hold_keys { 0o600 } else { 0o666 });
            options.open(folder.join(name))?.write_all(text.as_bytes())?;
        }
        return Ok(());
    }
    let text = match &files[..] {
        _ if args.output.as_ref().is_some_and(|format| format.eq_ignore_ascii_case("json")) => {
            serde_json::to_string_pretty(&serde_json::Value::from_iter(files))? + "\n"
        }
        [(_, text)] => text.clone(),
        _ => files.iter().map(|(name, text)| format!("---\n# Source: {name}\n{}\n", text.trim_end())).collect(),
    };
    Ok(print(&text)?)
}

fn resources(args: &ConfigArgs, present: Option<&ExistingConfig>) -> anyhow::Result<Vec<String>> {
    let wanted: Vec<String> = args.resources.iter().map(|name| name.trim().to_ascii_lowercase()).collect();
    for name in &wanted {
        check_resource(name).map_err(anyhow::Error::msg).context("in --resources")?;
    }
    let wanted: Vec<String> = wanted.iter().map(|name| resource_name(name)).collect();
    let mut resources = match present {
        Some(present) => present.resources(wanted)?,
        None if wanted.is_empty() => vec!["secrets".to_owned()],
        None => wanted,
    };
    let mut seen = BTreeSet::new();
    resources.retain(|name| seen.insert(name.clone()));
    Ok(resources)
}

/// The files that were asked for.
fn files(args: &ConfigArgs) -> anyhow::Result<Vec<(&'static str, String)>> {
    let (key, named) = (&args.key, args.provider_name.as_deref());
    let load = |path: &PathBuf| {
        ExistingConfig::parse(read_encryption_config(path)?, named, args.socket_of.as_deref())
            .with_context(|| format!("cannot merge with {}", path.display()))
    };
    let (azure, present) = (key.azure(), args.from.as_ref().map(load).transpose()?);
    let provider_name = present.as_ref().map_or(named.unwrap_or(USUAL_NAME), |present| &present.provider_name);
    ensure!(!provider_name.is_empty() && !provider_name.contains(':'), "--provider-name must be a name with no colon");
    let is_wanted = |name: &str| args.only.as_ref().is_none_or(|only| only == name);
    ensure!(
        present.as_ref().is_none_or(ExistingConfig::uses_our_socket) || !FOR_OUR_SOCKET.into_iter().any(is_wanted),
        "--from has the provider {provider_name} at another socket than that of kms-hsm's static pod, which no \
         apiserver would call; replace that plugin as docs/kms-hsm/migrating.md describes, and use --only for \
         {ENCRYPTION_CONFIG}, keyring.json or etcd-encryption.yaml"
    );
    if let Some(other) = present.as_ref().and_then(ExistingConfig::other_plugin) {
        eprintln!(
            "warning: the provider {provider_name} is new, and calls kms-hsm's static pod; if its plugin has the \
             socket of {0}, pass --provider-name {0}, or --socket-of {0} to change the name",
            one_line(other)
        );
    }
    let resources = resources(args, present.as_ref())?;
    let mut keyring = Keyring::new(1, key.clone());
    let mut other_vaults = BTreeSet::new();
    for old in &args.old_key {
        ensure!(old.can_rotate_to(key), "--old-key {old} is in another cloud or type of vault than {key}");
        other_vaults.extend((old.azure().vault != azure.vault).then(|| old.azure().vault.name()));
        keyring.supersede(old);
    }
    let allowed = other_vaults.iter().map(|name| format!("\n        - --allow-vault={name}"));
    let (kms, identity) = (Provider::ours(provider_name).text, Provider::identity().text);
    let (first, second) = if args.stage == Some(Stage::Write) { (kms, identity) } else { (identity, kms) };
    // What the user typed goes in as JSON, which YAML reads as the same text whatever it holds.
    let values = [
        ("FIRST_PROVIDER", first),
        ("SECOND_PROVIDER", second),
        ("RESOURCES", json!(resources).to_string()),
        ("PROVIDER_NAME", json!(provider_name).to_string()),
        ("IMAGE", json!(args.image).to_string()),
        ("API_SERVERS", args.api_servers.to_string()),
        ("CLOUD", azure.vault.cloud.name.to_owned()),
        ("VAULT_TYPE", azure.vault.type_.to_string()),
        ("IS_HSM", (azure.vault.type_ == VaultType::ManagedHsm).to_string()),
        ("VAULT", azure.vault.name().to_owned()),
        ("OTHER_VAULTS", allowed.collect()),
        ("KEY_NAME", azure.name().to_owned()),
        ("KEY_VERSION", azure.version().to_owned()),
    ];
    let fill = |template: &'static str| -> String {
        let value = |part| values.iter().find(|(name, _)| *name == part).map_or(part, |(_, value)| value.as_str());
        template.split('@').map(value).collect::<Vec<&str>>().concat()
    };
    let encryption_config = match (args.stage, &present) {
        _ if !is_wanted(ENCRYPTION_CONFIG) => String::new(),
        (None, _) => anyhow::bail!(
            "{ENCRYPTION_CONFIG} needs --stage: read and then write for a running cluster, or write for a new one. \
             If the cluster has an EncryptionConfiguration, pass it as --from FILE, or its keys would be lost"
        ),
        (Some(stage), Some(present)) => present.merged(stage, &resources)?,
        (Some(_), None) => fill(include_str!("templates/encryption-config.yaml")),
    };
    let texts = [
        encryption_config,
        keyring.to_json()?,
        fill(include_str!("templates/static-pod.yaml")),
        fill(include_str!("templates/kube-apiserver+json.yaml")),
        fill(include_str!("templates/etcd-encryption.yaml")),
        fill(include_str!("templates/chart-values.yaml")),
    ];
    Ok(FILES.into_iter().zip(texts).filter(|(name, _)| is_wanted(name)).collect())
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::Value;

    use super::*;
    use crate::api::EtcdEncryption;

    fn generate(line: &str) -> anyhow::Result<Vec<String>> {
        let args = ConfigArgs::try_parse_from(["config"].into_iter().chain(line.split(' ')))?;
        let args = ConfigArgs { stage: args.stage.or(Some(Stage::Write)), ..args };
        Ok(files(&args)?.into_iter().map(|(_, text)| text).collect())
    }

    #[test]
    fn the_cloud_and_the_type_come_from_the_url() {
        let url = "https://prod.managedhsm.usgovcloudapi.net/keys/123/0123";
        let files = generate(url).unwrap();
        let azure = serde_saphyr::from_str::<EtcdEncryption>(&files[4]).unwrap().spec.azure;
        assert_eq!(azure.key(&azure.active_key).unwrap().to_string(), url);
        assert_eq!(Keyring::parse(&files[1]).unwrap().write.to_string(), url);
        assert!(files[2].contains("--managed-hsm=true") && files[2].contains("--require-keyring"));
    }

    #[test]
    fn a_keyring_can_be_rebuilt_after_a_move_to_another_vault() {
        let (new, old) = ("https://prod.vault.azure.net/keys/k/2", "https://former.vault.azure.net/keys/k/1");
        let files = generate(&format!("{new} --old-key {old}")).unwrap();
        assert_eq!(Keyring::parse(&files[1]).unwrap().superseded, [old.parse().unwrap()]);
        let pod: Value = serde_saphyr::from_str(&files[2]).unwrap();
        assert!(pod["spec"]["containers"][0]["args"].as_array().unwrap().contains(&"--allow-vault=former".into()));
        assert!(generate(&format!("{new} --old-key https://prod.managedhsm.azure.net/keys/k/1")).is_err());
    }

    #[test]
    fn the_agent_is_given_the_file_that_the_apiserver_is() {
        let files = generate("https://prod.vault.azure.net/keys/k/1 --resources secrets,a.example.com").unwrap();
        let [patch, values] = [&files[3], &files[5]].map(|text| serde_saphyr::from_str::<Value>(text).unwrap());
        let path = values["agent"]["encryptionConfig"].as_str().unwrap();
        assert_eq!(patch[0]["value"], format!("--encryption-provider-config={path}"));
        assert_eq!(values["encryptedResources"], json!(["secrets", "a.example.com"]));
    }

    #[test]
    fn the_stage_decides_which_provider_writes() {
        for (stage, first) in [("read", "identity"), ("write", "kms")] {
            let files = generate(&format!("https://prod.vault.azure.net/keys/k/1 --stage {stage}")).unwrap();
            let config: Value = serde_saphyr::from_str(&files[0]).unwrap();
            let providers = config["resources"][0]["providers"].as_array().unwrap();
            assert!(providers.len() == 2 && providers[0].get(first).is_some(), "{config}");
        }
    }

    #[test]
    fn the_present_file_gives_the_providers_name_and_no_file_names_another_socket() {
        let (url, file) = ("https://prod.vault.azure.net/keys/k/1", tempfile::NamedTempFile::new().unwrap());
        let from = format!("{url} --from {} --stage read --resources configmaps", file.path().display());
        let present = generate(&format!("{url} --provider-name prod")).unwrap().remove(0);
        fs_err::write(file.path(), &present).unwrap();
        let files = generate(&from).unwrap();
        assert_eq!(files[0].matches("plugin.sock").count(), 1, "{}", files[0]);
        let spec = serde_saphyr::from_str::<EtcdEncryption>(&files[4]).unwrap().spec;
        assert_eq!(json!([spec.provider_name, spec.resources]), json!(["prod", ["secrets", "configmaps"]]));

        fs_err::write(file.path(), present.replace("/run/kms-hsm/plugin.sock", "/opt/azurekms.socket")).unwrap();
        let adopted = format!("{from} --provider-name prod");
        assert!(generate(&adopted).unwrap_err().to_string().contains("another socket"));
        let merged = generate(&format!("{adopted} --only {ENCRYPTION_CONFIG}")).unwrap().remove(0);
        assert!(merged.contains("/opt/azurekms.socket") && !merged.contains("plugin.sock"), "{merged}");
    }

    #[test]
    fn a_configuration_that_would_lock_the_cluster_out_is_refused() {
        for resources in ["*.*", "keyringreports.kms.handover.dev", "leases.coordination.k8s.io"] {
            assert!(generate(&format!("https://prod.vault.azure.net/keys/k/1 --resources {resources}")).is_err());
        }
    }
}
