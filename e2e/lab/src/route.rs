//! How a controller reaches what it calls: directly, or through the fault proxy.

use std::{net::SocketAddr, time::Duration};

use anyhow::Result;
use futures::future::BoxFuture;

use crate::TestEnv;

/// A server that a controller is about to be pointed at.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Upstream {
    /// The test's apiserver, which speaks TLS under the cluster's authority.
    ApiServer(SocketAddr),
    /// A server that speaks plain HTTP.
    Http(SocketAddr),
}

/// Gives a controller the address to use for a server. The scenario's own calls never pass through it.
pub trait Route: Send + Sync {
    /// The address at which the controller reaches `upstream`.
    fn to<'a>(&'a self, env: &'a TestEnv, upstream: Upstream) -> BoxFuture<'a, Result<SocketAddr>>;

    /// Whether calls may fail on the way, and the controller may be killed.
    fn has_faults(&self) -> bool {
        false
    }

    /// The duration of the Lease, if controllers are to elect a leader.
    fn lease(&self) -> Option<Duration> {
        None
    }

    /// Suspends fault injection, or resumes it.
    fn suspend_faults(&self, _suspended: bool) {}
}

/// The route without a proxy.
pub struct Direct;

impl Route for Direct {
    fn to<'a>(&'a self, _: &'a TestEnv, upstream: Upstream) -> BoxFuture<'a, Result<SocketAddr>> {
        let (Upstream::ApiServer(address) | Upstream::Http(address)) = upstream;
        Box::pin(std::future::ready(Ok(address)))
    }
}
