//! What `check` and `check-revert` examine: a key and the way to it, named one by one or by the plugin's arguments.

use std::{ffi::OsString, path::PathBuf};

use anyhow::{Context, bail, ensure};
use prometheus::Registry;

use super::plugin::{PluginArgs, from_go_syntax};
use crate::{
    azure::{AzureConfig, AzureStore, RouteArgs},
    key::Key,
};

const REFUSED: &str = "the plugin would not serve with these arguments";

/// The program's own parser. `None` is the command line of another command than `plugin`.
pub(super) type PluginParser = fn(Vec<OsString>) -> Result<Option<Box<PluginArgs>>, clap::Error>;

#[derive(Debug, clap::Args)]
pub(super) struct SubjectArgs {
    /// The key, as https://VAULT.SUFFIX/keys/NAME/VERSION, spelled as in the plugin's flags.
    #[arg(value_name = "KEY_URL")]
    key_url: Option<String>,
    /// The azure.json that names the cloud and the credential.
    #[arg(long, default_value = "/etc/kubernetes/azure.json", value_name = "FILE")]
    config_file_path: PathBuf,
    #[command(flatten)]
    route: RouteArgs,
    /// The plugin's arguments, after --, in place of KEY_URL. The command fails if the plugin would refuse them.
    #[arg(last = true, value_name = "PLUGIN_ARGUMENTS")]
    #[arg(conflicts_with_all = ["key_url", "config_file_path", "RouteArgs"])]
    plugin: Vec<OsString>,
}

pub(super) struct Subject {
    pub key: Option<Key>,
    pub config_file_path: PathBuf,
    pub azure: AzureConfig,
    pub route: RouteArgs,
    pub plugin: Option<Box<PluginArgs>>,
}

impl SubjectArgs {
    pub(super) fn load(&self, parser: PluginParser) -> anyhow::Result<Subject> {
        let plugin = (!self.plugin.is_empty()).then(|| parse(parser, &self.plugin).context(REFUSED)).transpose()?;
        let (path, route) =
            plugin.as_ref().map_or((&self.config_file_path, &self.route), |it| (&it.config_file_path, &it.route));
        // The file comes first, as it may describe the key's cloud.
        let azure = AzureConfig::load(path)?;
        let cloud = azure.cloud()?;
        let key = match &plugin {
            Some(plugin) => Some(plugin.preflight(cloud).context(REFUSED)?),
            None => self.key_url.as_deref().map(str::parse).transpose()?,
        };
        if let Some(other) = key.as_ref().map(|key| key.azure().vault.cloud.name) {
            ensure!(other == cloud.name, "the key is in {other}, but {} names {}", path.display(), cloud.name);
        }
        Ok(Subject { key, config_file_path: path.clone(), azure, route: route.clone(), plugin })
    }
}

impl Subject {
    /// A client for the store that has `key`.
    pub(super) fn store(&self, key: &Key) -> anyhow::Result<AzureStore> {
        AzureStore::new(vec![key.azure().vault.clone()], &self.config_file_path, &self.route, &Registry::new())
    }
}

/// Reads them as the plugin's process would.
fn parse(parser: PluginParser, words: &[OsString]) -> anyhow::Result<Box<PluginArgs>> {
    match parser(from_go_syntax([&["kms-hsm".into()], words].concat())) {
        Ok(Some(args)) => Ok(args),
        Ok(None) => bail!("they are those of another command"),
        Err(error) => {
            // The usage that follows the first paragraph is the plugin's, and would mislead here.
            let why = error.to_string();
            let why = why.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
            bail!(Vec::from_iter(why.split_whitespace()).join(" "))
        }
    }
}
