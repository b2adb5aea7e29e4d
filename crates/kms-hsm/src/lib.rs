//! Encrypts etcd with Azure Key Vault or Managed HSM, and rotates the key without restarting an apiserver.
//!
//! One binary has three roles, so that the plugin never needs the apiserver that needs it:
//!
//! - `plugin` serves KMS from a [`keyring`] file, through a key [`store`]. It knows nothing of Kubernetes.
//! - [`agent`] copies the keyring from the cluster to that file, and publishes the plugin's [`report`].
//! - [`rotation`] decides which keyring comes next, rewrites the data, and says when a key is safe to disable.

pub mod agent;
pub mod api;
pub mod apiserver;
mod azure;
pub mod cause;
pub mod cli;
mod cluster;
pub mod encoding;
pub mod encryption_config;
pub mod envelope;
mod etcd;
pub mod files;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod go;
pub mod heartbeat;
mod inventory;
pub mod key;
pub mod keyring;
mod metrics;
mod peer;
mod plugin;
pub mod proto;
pub mod report;
pub mod rotation;
pub mod store;

pub use self::metrics::ALL as METRICS;

/// The version of this program.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The API group of our resources.
pub const GROUP: &str = "kms.handover.dev";
