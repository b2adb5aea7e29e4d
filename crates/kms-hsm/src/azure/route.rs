//! How calls reach a vault: the API version, and the existing plugins' proxy mode.

use anyhow::Context;
use clap::{ArgAction, Args, builder::BoolishValueParser};
use reqwest::Url;

use crate::key::azure::VaultType;

/// The flags that `plugin`, `check` and `check-revert` share.
#[derive(Debug, Clone, Default, Args)]
pub struct RouteArgs {
    /// The vault's API version. The default is the oldest that works: 2016-10-01, or 7.2 on a Managed HSM.
    #[arg(long, value_name = "VERSION", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    vault_api_version: Option<String>,
    /// Send credentials and data keys unencrypted to --proxy-address, which routes them by the header
    /// x-azure-proxy-target. A managed identity is still asked directly.
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    proxy_mode: Option<bool>,
    /// The host of the proxy for --proxy-mode. The default is this machine.
    #[arg(long, value_name = "HOST")]
    proxy_address: Option<String>,
    /// The port of the proxy for --proxy-mode. The default is 7788.
    #[arg(long, value_name = "PORT", value_parser = crate::go::integer)]
    proxy_port: Option<i128>,
}

impl RouteArgs {
    pub(super) fn api_version(&self, type_: VaultType) -> &str {
        self.vault_api_version.as_deref().unwrap_or(match type_ {
            VaultType::KeyVault => "2016-10-01",
            // The first with AES keys.
            VaultType::ManagedHsm => "7.2",
        })
    }

    /// The proxy's URL. Without proxy mode its flags mean nothing, and are not checked.
    pub fn proxy(&self) -> anyhow::Result<Option<Url>> {
        if self.proxy_mode != Some(true) {
            return Ok(None);
        }
        let host = self.proxy_address.as_deref().filter(|host| !host.is_empty()).unwrap_or("localhost");
        let url = Url::parse(&format!("http://{host}:{}/", self.proxy_port.unwrap_or(7788)));
        url.map(Some).context("in --proxy-address or --proxy-port")
    }
}
