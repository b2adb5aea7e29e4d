//! kms-hsm against real apiservers and a vault: its scenarios, its demo act and its benchmark.

mod balancer;
pub mod bench;
pub mod churn;
mod fixture;
mod handover;
mod legacy;
mod manual;
pub mod netns;
mod peer;
pub mod plugin;
mod scenarios;
mod traffic;
mod upgrade;
pub mod vault;
mod widgets;

pub use self::scenarios::{all, demo, subjects, with_peer};
