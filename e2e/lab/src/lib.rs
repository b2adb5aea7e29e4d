//! A real Kubernetes control plane on loopback, and the harness that runs scenarios on it.
//!
//! A [`Scenario`] is a script and a safety rule. It runs in a [`TestEnv`]: a namespace of a [`Cluster`], in which it
//! starts the real binary as a [`Controller`] with only its chart's rights. [`harness`] runs scenarios as tests or as
//! the demo. Every child process belongs to a [`Sandbox`], which ends it however this process ends.

pub mod admission;
pub mod chain;
pub mod chart;
pub mod churn;
pub mod cluster;
mod controller;
mod env;
mod fault_scenario;
pub mod harness;
pub mod history;
pub mod http_stub;
pub mod image;
pub mod keystone;
pub mod kubelet;
pub mod leaks;
pub mod manual;
pub mod memory_limit;
pub mod need;
pub mod node;
mod objects;
pub mod pki;
pub mod programs;
pub mod registry;
pub mod route;
mod sandbox;
mod scenario;
pub mod throttle;
pub mod upgrade;
mod wait;
pub mod workspace;

pub use self::{
    cluster::Cluster,
    controller::{Controller, Launch},
    env::TestEnv,
    fault_scenario::FaultScenario,
    objects::Objects,
    sandbox::{Process, Sandbox, Usage, free_port, output},
    scenario::Scenario,
    wait::{ScriptPause, until, until_within},
};
