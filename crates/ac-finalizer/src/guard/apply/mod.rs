//! Places and releases the holds of a plan.

mod place;
mod release;
mod write;

pub use self::{
    place::{queue_placements, write_placement},
    release::{plan_live, release},
    write::WRITES_AT_ONCE,
};
