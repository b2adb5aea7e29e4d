//! The scenarios, by subject.

pub mod admission;
pub mod basics;
pub mod chains;
pub mod clocks;
pub mod following;
pub mod limits;
pub mod manual;
pub mod material;
pub mod neighbours;
pub mod probes;
pub mod process;
pub mod releases;
pub mod storms;
pub mod switching;
pub mod tenants;
pub mod throttling;
