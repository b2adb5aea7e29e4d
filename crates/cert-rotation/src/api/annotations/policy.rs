//! The terms on which one workload rolls.

use std::time::Duration;

use crate::window::Windows;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Policy {
    /// Do not roll, whatever expires.
    pub paused: bool,
    /// Roll this long after the first change, in place of settling.
    pub delay: Option<Duration>,
    pub windows: Option<Windows>,
    pub probe: Option<Box<TlsProbe>>,
    /// Set a Rollout's `spec.restartAt`, in place of stamping its template.
    pub restart: bool,
    /// A value that differs from the last one handled asks for a roll of the pods that are not proven current.
    pub request: Option<Box<str>>,
}

/// Where the pods serve their certificate.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TlsProbe {
    pub port: u16,
    pub server_name: Option<String>,
    /// The pods reload by themselves: roll only those that have not within this time.
    pub reload_timeout: Option<Duration>,
}
