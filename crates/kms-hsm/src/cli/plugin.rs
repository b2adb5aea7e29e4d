//! `kms-hsm plugin`. Its flags are those of Azure/kubernetes-kms, in Go's syntax, and our own.

use std::{
    convert::Infallible,
    ffi::OsString,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::{ArgAction, Args, builder::BoolishValueParser};
use handover_common::duration;
use handover_runtime::process::{
    logs::{self, LogArgs, LogFormat},
    termination,
};
use prometheus::Registry;
use rustix::process::{Resource, Rlimit, setrlimit};
use tracing::{level_filters::LevelFilter, warn};

use crate::{
    azure::{AzureConfig, AzureStore, RouteArgs},
    encoding::Encoding,
    files, go,
    key::{
        Key,
        azure::{Cloud, Vault, VaultType},
    },
    plugin::{self, Intervals, Options},
    proto::socket_path,
};

/// The flags that the existing plugins have too.
const THEIRS: [&str; 17] = [
    "listen-addr",
    "keyvault-name",
    "key-name",
    "key-version",
    "managed-hsm",
    "log-format-json",
    "v",
    "configFilePath",
    "config-file-path",
    "healthz-port",
    "healthz-path",
    "healthz-timeout",
    "metrics-backend",
    "metrics-addr",
    "proxy-mode",
    "proxy-address",
    "proxy-port",
];
const HEALTHZ_TIMEOUT: &str = "20s";

/// A name, without the spaces and double quotes that templates leave around it.
fn unquoted(text: &str) -> Result<String, Infallible> {
    Ok(text.trim().trim_matches('"').trim().to_owned())
}

fn port(text: &str) -> Result<u16, String> {
    go::integer(text)?.try_into().map_err(|_| "write a port, from 0 to 65535".to_owned())
}

fn url_path(text: &str) -> Result<String, Infallible> {
    Ok(format!("/{}", text.trim_start_matches('/')))
}

/// The existing plugins start with zero or less, which would leave us no time for any call.
fn healthz_timeout(text: &str) -> Result<Duration, duration::InvalidDuration> {
    let timeout = duration::parse(text.strip_prefix('-').unwrap_or(text))?;
    if timeout.is_zero() || text.starts_with('-') { duration::parse(HEALTHZ_TIMEOUT) } else { Ok(timeout) }
}

/// Go's boolean flag: bare, or with `=true` or `=false`.
fn go_bool(flag: clap::Arg) -> clap::Arg {
    if !["managed_hsm", "require_keyring", "log_format_json"].contains(&flag.get_id().as_str()) {
        return flag;
    }
    let flag = flag.action(ArgAction::Set).num_args(0..=1).require_equals(true).default_missing_value("true");
    flag.value_parser(BoolishValueParser::new()).value_name("BOOL").required(false)
}

/// The flags of `plugin`. Each takes one dash or two.
#[derive(Debug, Clone, Args)]
#[command(args_override_self = true, mut_args = go_bool)]
pub struct PluginArgs {
    /// The socket to serve KMS on. Only its owner can connect. An abstract socket, unix://@NAME, has no permissions, so
    /// every process in the network namespace could decrypt.
    #[arg(long, default_value = "unix:///opt/azurekms.socket", value_name = "unix://PATH", value_parser = socket_path)]
    pub listen_addr: PathBuf,
    /// The vault that the plugin may use.
    #[arg(long, value_name = "NAME", value_parser = unquoted)]
    keyvault_name: String,
    /// Further vaults of the same type that it may use, such as one that you are moving to.
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow_vault: Vec<String>,
    /// The vaults are Managed HSMs.
    #[arg(long)]
    managed_hsm: Option<bool>,
    /// The key to write with until the keyring file exists. It always decrypts.
    #[arg(long, value_name = "NAME", requires = "key_version", value_parser = unquoted)]
    key_name: Option<String>,
    /// The version of --key-name.
    #[arg(long, value_name = "VERSION", requires = "key_name", value_parser = unquoted)]
    key_version: Option<String>,
    /// The keyring file, which is read every second.
    #[arg(long, value_name = "FILE")]
    pub keyring: Option<PathBuf>,
    /// Without the keyring file, wait for it and do not fall back to --key-name.
    #[arg(long)]
    require_keyring: Option<bool>,
    /// The azure.json that names the cloud and the credential.
    #[arg(long, default_value = "/etc/kubernetes/azure.json", value_name = "FILE")]
    pub config_file_path: PathBuf,
    /// Which existing plugin can read what this one writes. Both encodings are always read [default: that of the
    /// stored data, or else azure].
    #[arg(long, value_enum, ignore_case = true)]
    pub ciphertext_encoding: Option<Encoding>,
    /// The key that decrypts a KMS v1 value which would otherwise fail with `AmbiguousKey`.
    #[arg(long, value_name = "KEY_URL")]
    pub v1_key: Option<Key>,
    /// How long to cache a successful test of a key.
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = duration::parse)]
    pub health_cache: Duration,
    /// How long to cache a key's expiry date and newest version.
    #[arg(long, default_value = "10m", value_name = "DURATION", value_parser = duration::parse)]
    pub attribute_cache: Duration,
    /// The address of the health and metrics ports. :: is every address of IPv6 and IPv4.
    #[arg(long, default_value = "::", value_name = "IP")]
    bind_address: IpAddr,
    /// The port of the liveness check and of /readyz.
    #[arg(long, default_value_t = 8787, value_name = "PORT", value_parser = port)]
    healthz_port: u16,
    /// The path of the liveness check, which never depends on the vault.
    #[arg(long, default_value = "/healthz", value_name = "PATH", value_parser = url_path)]
    pub healthz_path: String,
    /// How long a test of a key may take.
    #[arg(long, default_value = HEALTHZ_TIMEOUT, value_name = "DURATION", value_parser = healthz_timeout)]
    pub healthz_timeout: Duration,
    /// The port of /metrics. If it is empty, a free port is used.
    #[arg(long, default_value = "8095", value_name = "[IP:]PORT")]
    metrics_addr: String,
    /// Accepted for compatibility with Azure's plugin.
    #[arg(long, default_value = "prometheus", value_parser = ["prometheus"], ignore_case = true)]
    metrics_backend: String,
    /// The same as --log-format json.
    #[arg(long)]
    log_format_json: Option<bool>,
    /// From 4 up, the same as --log-level debug.
    #[arg(long = "v", short = 'v', default_value_t = 0, value_name = "LEVEL", value_parser = go::integer)]
    verbosity: i128,
    #[command(flatten)]
    pub(crate) route: RouteArgs,
    #[command(flatten)]
    logs: LogArgs,
    /// Ignored, as it is by Azure's plugin.
    #[arg(long = "configFilePath", hide = true)]
    deprecated_config_file_path: Option<String>,
    /// The words after the end of Go's flags.
    #[arg(long, hide = true)]
    ignored: Vec<String>,
}

pub(super) async fn run(args: &PluginArgs) -> anyhow::Result<()> {
    args.check()?;
    logs::init(&args.logs())?;
    args.warn();
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).context("cannot forbid core dumps")?;
    let terminated = termination()?;

    let registry = Registry::new();
    let (vaults, flagged) = args.keys(AzureConfig::load(&args.config_file_path)?.cloud()?)?;
    let store = Arc::new(AzureStore::new(vaults, &args.config_file_path, &args.route, &registry)?);
    let options = Options {
        socket: args.listen_addr.clone(),
        keyring: args.keyring.clone(),
        flagged,
        falls_back: !args.requires_keyring(),
        encoding: args.ciphertext_encoding,
        v1_key: args.v1_key.clone(),
        intervals: Intervals {
            check_cache: args.health_cache,
            check_deadline: args.healthz_timeout,
            attribute_cache: args.attribute_cache,
        },
        health_address: args.health_address(),
        liveness_path: args.healthz_path.clone(),
        metrics_address: args.metrics_address()?,
    };
    plugin::serve(&options, store, registry, terminated).await
}

impl PluginArgs {
    /// Refuses what we cannot honour.
    fn check(&self) -> anyhow::Result<()> {
        if self.requires_keyring() {
            ensure!(self.keyring.is_some(), "--require-keyring needs --keyring FILE");
        } else {
            ensure!(self.key_name.is_some(), "pass --key-name and --key-version, or --keyring and --require-keyring");
        }
        Ok(())
    }

    /// Refuses what would keep the plugin from serving, short of a port or a socket that is taken. Returns the key in
    /// the flags, or else the keyring's.
    pub(crate) fn preflight(&self, cloud: &'static Cloud) -> anyhow::Result<Key> {
        self.check()?;
        self.metrics_address()?;
        let (vaults, flagged) = self.keys(cloud)?;
        let write =
            self.keyring.as_deref().map(files::load_keyring).transpose()?.flatten().map(|keyring| keyring.write);
        ensure!(
            write.is_some() || !self.requires_keyring(),
            "--require-keyring would wait, as --keyring does not exist"
        );
        if let Some(write) = write.as_ref().filter(|write| !vaults.contains(&write.azure().vault)) {
            anyhow::bail!("--keyring writes with {write}, whose vault is in neither --keyvault-name nor --allow-vault");
        }
        flagged.or(write).context("there is no key")
    }

    /// Logs what may not be meant.
    fn warn(&self) {
        if !self.ignored.is_empty() {
            let words = self.ignored.join(" ");
            warn!(words, "ignoring what follows the first word that is not a flag, as Go does; write --flag=true");
        }
        if let Ok(Some(proxy)) = self.route.proxy() {
            warn!(%proxy, "proxy mode sends credentials and data keys to the proxy in the clear");
        }
    }

    fn requires_keyring(&self) -> bool {
        self.require_keyring == Some(true)
    }

    /// The allowed vaults, and the key in the flags.
    fn keys(&self, cloud: &'static Cloud) -> anyhow::Result<(Vec<Vault>, Option<Key>)> {
        let type_ = if self.managed_hsm == Some(true) { VaultType::ManagedHsm } else { VaultType::KeyVault };
        let own = Vault::new(cloud, type_, &self.keyvault_name).context("in --keyvault-name")?;
        let key = self.key_name.as_ref().zip(self.key_version.as_ref());
        let key = key.map(|(name, version)| own.key(name, version).map(Key::from)).transpose()?;
        let mut vaults = vec![own];
        for name in &self.allow_vault {
            vaults.push(Vault::new(cloud, type_, name).context("in --allow-vault")?);
        }
        Ok((vaults, key))
    }

    fn health_address(&self) -> SocketAddr {
        (self.bind_address, self.healthz_port).into()
    }

    fn metrics_address(&self) -> anyhow::Result<SocketAddr> {
        if self.metrics_addr.is_empty() {
            return Ok((self.bind_address, 0).into());
        }
        match self.metrics_addr.trim_start_matches(':').parse::<u16>() {
            Ok(port) => Ok((self.bind_address, port).into()),
            Err(_) => self.metrics_addr.parse().context("--metrics-addr takes a port, or IP:PORT"),
        }
    }

    fn logs(&self) -> LogArgs {
        let mut logs = self.logs.clone();
        if self.log_format_json == Some(true) {
            logs.log_format = LogFormat::Json;
        }
        if self.verbosity >= 4 {
            logs.log_level = logs.log_level.max(LevelFilter::DEBUG);
        }
        logs
    }
}

/// Rewrites a command line that was meant for the Go plugin: its flags keep their meaning, and with no command
/// before them go to `plugin`, so that swapping the image is enough.
pub fn from_go_syntax(mut words: Vec<OsString>) -> Vec<OsString> {
    match words.get(1).and_then(|word| word.to_str()) {
        Some("plugin") => {}
        Some("-h" | "--help" | "-V" | "--version") | None => return words,
        Some(first) if first.starts_with('-') => words.insert(1, "plugin".into()),
        Some(_) => return words,
    }
    let (command, flags) = (PluginArgs::augment_args(clap::Command::new("plugin")), words.split_off(2));
    words.extend(go::flags(&command, &THEIRS, flags));
    words
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    enum OnlyPlugin {
        Plugin(PluginArgs),
    }

    fn parse(flags: &str) -> anyhow::Result<PluginArgs> {
        let line = format!("kms-hsm -keyvault-name Prod --key-name=etcd -key-version=1 {flags}");
        let OnlyPlugin::Plugin(args) =
            OnlyPlugin::try_parse_from(from_go_syntax(line.split_whitespace().map(Into::into).collect()))?;
        args.check().map(|()| args)
    }

    #[test]
    fn the_go_plugins_command_line_works_unchanged() {
        let args = parse("-managed-hsm -v=5 --log-format-json=true -configFilePath x -proxy-mode=false -proxy-port 1")
            .unwrap();
        let (_, key) = args.keys(Cloud::named("").unwrap()).unwrap();
        assert_eq!(key.unwrap().to_string(), "https://Prod.managedhsm.azure.net/keys/etcd/1");
        assert_eq!((args.logs().log_format, args.logs().log_level), (LogFormat::Json, LevelFilter::DEBUG));
        assert_eq!((args.health_address().port(), args.metrics_address().unwrap().port()), (8787, 8095));
        assert_eq!(args.listen_addr, PathBuf::from("/opt/azurekms.socket"));
        assert_eq!(parse("-managed-hsm --managed-hsm=false -v 1").unwrap().managed_hsm, Some(false));
    }

    #[test]
    fn gos_flags_end_at_the_first_other_word_and_ours_do_not() {
        for end in ["-log-format-json false", "-log-format-json --", "-log-format-json -"] {
            let args = parse(&format!("{end} -managed-hsm -key-version 2 -nonsense --keyring /k -version")).unwrap();
            assert_eq!((args.log_format_json, args.managed_hsm), (Some(true), None), "{end}");
            assert_eq!((args.key_version.as_deref(), args.keyring), (Some("1"), Some("/k".into())), "{end}");
        }
    }

    #[test]
    fn a_value_is_the_next_word_whatever_it_is_and_the_last_one_wins() {
        let args = parse("-configFilePath -managed-hsm -listen-addr=x -listen-addr unix://y -version=false").unwrap();
        assert_eq!((args.managed_hsm, args.listen_addr), (None, "y".into()));
        assert_eq!(parse("-allow-vault abc -allow-vault=def,ghi").unwrap().allow_vault, ["abc", "def", "ghi"]);
    }

    #[test]
    fn what_we_do_not_support_is_refused_by_name() {
        for flag in ["-healthz-port=65536", "-logtostderr", "--metrics-backend=statsd"] {
            let name = flag.split('=').next().unwrap();
            let error = parse(flag).unwrap_err().to_string();
            assert!(error.contains(name), "{error}");
        }
    }
}
