//! `kms-hsm check-revert`: whether the program that we replaced could read all that is stored, and what to run it with.

mod checks;
mod facts;
mod hypershift;
mod obstacle;
mod resources;
mod settings;
#[cfg(test)]
mod tests;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use handover_common::{duration, one_line};
use handover_runtime::output::{Format, OutputArgs, causes, print};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde::Serialize;
use tokio::time::Instant;

use self::{
    checks::Access,
    facts::Facts,
    obstacle::{Obstacle, ObstacleKind, rotate},
    resources::StoredResources,
    settings::PeerSettings,
};
use super::{
    plugin::PluginArgs,
    source::SourceArgs,
    subject::{PluginParser, Subject, SubjectArgs},
};
use crate::{
    encoding::Encoding,
    encryption_config::{providers::Provider, readers::Readers},
    envelope::Algorithm,
    files,
    inventory::{Inventory, Place, Row, Value},
    key::Key,
    keyring::Keyring,
    peer::{Login, Peer},
    store::KeyStore,
};

/// The arguments of `check-revert`.
#[derive(Debug, clap::Args)]
pub struct RevertArgs {
    #[command(flatten)]
    subject: SubjectArgs,
    #[command(flatten)]
    peer: Peer,
    /// The EncryptionConfiguration that the apiservers run with. If it holds local keys, it is never printed.
    #[arg(long, value_name = "FILE")]
    encryption_config: PathBuf,
    /// The plugin's keyring file. If it does not exist, the plugin has only KEY_URL.
    #[arg(long, value_name = "FILE", conflicts_with = "plugin")]
    keyring: Option<PathBuf>,
    #[command(flatten)]
    source: SourceArgs,
    /// How long to wait for the vault.
    #[arg(long, default_value = "20s", value_name = "DURATION", value_parser = duration::parse)]
    timeout: Duration,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct RevertOutput<'a> {
    open: bool,
    revision: i64,
    key: &'a Key,
    /// How many live values are encrypted.
    values: u64,
    obstacles: Vec<Obstacle>,
    /// Withheld while there is an obstacle, so that no script can go on with them.
    #[serde(flatten)]
    settings: Option<PeerSettings>,
}

pub(super) async fn run(args: &RevertArgs, parser: PluginParser) -> anyhow::Result<()> {
    let peer = &args.peer;
    peer.check()?;
    let (readers, subject) = (files::load_readers(&args.encryption_config)?, args.subject.load(parser)?);
    let (flagged, plugin, azure) = (subject.key.as_ref(), subject.plugin.as_deref(), &subject.azure);
    let on_node = match plugin {
        Some(PluginArgs { keyring: None, .. }) => flagged.map(|key| Keyring::new(0, key.clone())),
        Some(PluginArgs { keyring: Some(path), .. }) => Some(node_keyring(path, flagged)?),
        None => args.keyring.as_deref().map(|path| node_keyring(path, flagged)).transpose()?,
    };

    let (mut inventory, mut stored) =
        (Inventory::new(&args.source.prefix, None).by_wrapping(), StoredResources::default());
    let folder = inventory.folder().to_owned();
    let see = |value: &Value| stored.add(&folder, value).and_then(|()| inventory.add(value));
    // All of etcd, as another apiserver may share the plugin.
    let revision = args.source.scan("/", see).await?.revision;
    let mut rows = inventory.rows()?;
    rows.retain(|row| row.place == Some(Place::Live));

    let published = stored.resource.as_ref().and_then(|resource| resource.status.as_ref()?.keyring.clone());
    let knows_flags = flagged.is_some() || published.is_some();
    let keyrings: Vec<Keyring> = published.into_iter().chain(on_node).collect();
    // A plugin's flags lag behind a rotation.
    let is_former = |key: &&Key| plugin.is_some() && keyrings.iter().any(|keyring| keyring.superseded.contains(key));
    let key = flagged.filter(|key| !is_former(key)).or(keyrings.first().map(|keyring| &keyring.write));
    let key =
        key.context("no EtcdEncryption has a keyring; pass the plugin's --keyring, or the KEY_URL of its flags")?;
    name_keys(&mut rows, keyrings.iter().flat_map(Keyring::keys).chain([key]).collect());
    let file = args.encryption_config.display().to_string();
    let provider = plugins_provider(&readers, &stored, &rows, key).with_context(|| format!("in {file}"))?;
    let facts = Facts {
        peer,
        key,
        keyrings: &keyrings,
        knows_flags,
        // Under a running apiserver a plugin meets no data, and so finds no encoding.
        flagged_encoding: plugin.map(|plugin| plugin.ciphertext_encoding.unwrap_or(Encoding::Azure)),
        rows: &rows,
        stored: &stored,
        readers: &readers,
        file: &file,
        provider: &provider,
    };

    let login = &azure.login(peer.knows_workload_identity(), |name| std::env::var(name).ok());
    let is_pem = matches!(login, Login::Certificate { path, .. } if is_pem(path));
    let proxy = subject.route.proxy()?;
    let access = Access { cloud: azure.cloud_name(), login, is_pem, is_proxied: proxy.is_some() };
    let mut obstacles = checks::access(peer, key, access);
    if obstacles.is_empty() {
        for key in [key].into_iter().chain(facts.backup()) {
            obstacles.extend(try_key(args, &subject, key).await);
        }
    }
    obstacles.extend(checks::obstacles(&facts));
    obstacles.sort_by_key(|obstacle| obstacle.reason);

    let open = obstacles.is_empty();
    let values = rows.iter().filter(|row| !row.storage.is_plaintext()).map(|row| row.count).sum();
    let settings = open.then(|| PeerSettings::of(&facts, &subject.config_file_path, proxy.as_ref()));
    let output = RevertOutput { open, revision, key, values, obstacles, settings };
    print(&match args.output.output {
        Format::Json => serde_json::to_string_pretty(&output)? + "\n",
        Format::Table => output.lines(peer).iter().map(|line| one_line(line) + "\n").collect(),
    })?;
    ensure!(open, "do not switch to {peer} yet; remove each obstacle, the first one first, and check again");
    Ok(())
}

fn is_pem(path: &Path) -> bool {
    fs_err::read(path).is_ok_and(|bytes| CertificateDer::from_pem_slice(&files::decode_pem(&bytes)).is_ok())
}

/// What the plugin makes of its `--keyring` and its flags.
fn node_keyring(path: &Path, flagged: Option<&Key>) -> anyhow::Result<Keyring> {
    if let Some(keyring) = files::load_keyring(path)? {
        return Ok(keyring);
    }
    // A mistyped path must not pass for a plugin that has only ever had one key.
    let has_folder = std::path::absolute(path)?.parent().is_some_and(Path::is_dir);
    ensure!(has_folder, "the folder of {} does not exist", path.display());
    let key = flagged.with_context(|| format!("{} does not exist; pass the KEY_URL of the flags", path.display()))?;
    Ok(Keyring::new(0, key.clone()))
}

/// Names the keys of values that carry only an id. The keyring is known only once etcd has been read.
fn name_keys(rows: &mut [Row], keys: Vec<&Key>) {
    for row in rows.iter_mut().filter(|row| row.key.is_none()) {
        let is_it = |key: &&&Key| key.every_id().any(|id| row.storage.key_id == Some(id));
        row.key = keys.iter().find(is_it).map(|key| (*key).clone());
    }
}

/// The provider whose socket the peer is to serve: the resource's, or one with values under the key, or the first.
fn plugins_provider(readers: &Readers, stored: &StoredResources, rows: &[Row], key: &Key) -> anyhow::Result<Provider> {
    let secrets = readers.of("secrets");
    let kms = || secrets.iter().chain(readers.all()).filter(|provider| provider.endpoint.is_some());
    let declared = stored.resource.as_ref().map(|resource| ("v2", resource.spec.provider_name.as_str()));
    let has_values = |provider: &&Provider| {
        rows.iter().any(|row| row.key.as_ref() == Some(key) && row.storage.provider == provider.name)
    };
    let found = kms().find(|provider| provider.kms_name() == declared).or(kms().find(has_values)).or(kms().next());
    found.cloned().context("there is no KMS provider")
}

/// Does what the peer does before an apiserver reads anything through it.
async fn try_key(args: &RevertArgs, subject: &Subject, key: &Key) -> Option<Obstacle> {
    let (peer, deadline) = (&args.peer, Instant::now() + args.timeout);
    let spelling = async {
        let store = subject.store(key)?;
        anyhow::Ok(match store.check(key, None, deadline).await? {
            Algorithm::AesKeyWrap => None,
            _ => Some(store.spelling(key, deadline).await?),
        })
    };
    match spelling.await {
        Err(error) => Some(ObstacleKind::KeyNotUsable.because(
            format!("{key} cannot be used with this azure.json: {}", causes(error.as_ref())),
            "run this where the peer will run, and fix what `kms-hsm check` names there",
        )),
        Ok(None) => Some(
            ObstacleKind::KeyNotRsa
                .because(format!("{key} is an AES key, which {peer} cannot use"), rotate("an RSA key")),
        ),
        Ok(Some(url)) if url == key.to_string() || peer.lower_case_key_id => None,
        Ok(Some(url)) => Some(ObstacleKind::KeySpelling.because(
            format!("the vault spells {key} as {url}, and {peer} encrypts nothing unless its flags do so too"),
            format!("if kms-hsm has written with this spelling, {}", rotate("a new version, in the vault's")),
        )),
    }
}

impl RevertOutput<'_> {
    fn lines(&self, peer: &Peer) -> Vec<String> {
        let Self { revision, values, .. } = self;
        if let Some(settings) = &self.settings {
            let summary =
                format!("Nothing stands in the way of {peer}: {values} encrypted values at revision {revision}.");
            return [summary].into_iter().chain(settings.lines()).collect();
        }
        let mut lines = Vec::new();
        for Obstacle { reason, problem, step, commands } in &self.obstacles {
            lines.extend([format!("{reason:?}: {problem}"), format!("  Step: {step}")]);
            lines.extend(commands.iter().map(|command| format!("    {command}")));
        }
        lines
    }
}
