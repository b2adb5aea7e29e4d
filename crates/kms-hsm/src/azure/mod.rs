//! Key Vault and Managed HSM as a [`crate::store::KeyStore`], through Azure's SDK.

mod certificate;
mod config;
mod credential;
mod dataplane;
mod error;
mod limiter;
mod route;
mod stack;
mod store;
mod transport;

pub use self::{config::AzureConfig, route::RouteArgs, store::AzureStore};
