//! Trustee, the verifier.
//!
//! [`client`] speaks its API. [`values`], [`record`] and [`policy`] are what we store in it, and [`selftest`] attests
//! to it, to find out what it enforces.

pub mod client;
mod clock_skew;
pub mod policy;
pub mod record;
pub mod selftest;
pub mod values;
