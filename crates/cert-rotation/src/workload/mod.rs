//! The four kinds of workload and their pods, reduced to one shape.

mod id;
mod pod;
mod progress;
mod references;

pub use self::{
    id::{Kind, WorkloadId},
    pod::Pod,
    progress::{Progress, RolloutBlocker, progress},
    references::{Reference, references},
};
