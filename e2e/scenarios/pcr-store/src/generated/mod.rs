//! Small generated binaries and images, which have the structure of real ones and none of their code.
//!
//! pcr-store's unit tests compile this folder too, so nothing in it may use the lab.

pub mod cross_check;
pub mod image;
pub mod pe;
pub mod signer;
