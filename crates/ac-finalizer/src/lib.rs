//! Keeps an OpenStack application credential alive while something still uses it.
//!
//! There are three reconcilers. Each has its rules in its `plan.rs`.
//!
//! - `guard` puts a hold on each Secret that is in use, and releases it on proof that it no longer is.
//! - `issuer` makes, renews and revokes credentials in Keystone.
//! - `unserved` runs when the issuer is off, and reports the credentials that nobody renews.

mod adopt;
pub mod api;
pub mod cli;
mod clouds;
mod cluster;
mod events;
mod field_path;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod guard;
mod issuer;
mod keystone;
mod labels;
mod metrics;
mod name;
mod render;
mod unserved;
mod worker;

pub use self::metrics::ALL as METRICS;

use std::fmt::Display;

/// The name of the program, which is also that of its field manager.
const NAME: &str = "ac-finalizer";

/// The first few of some sentences, on one line.
fn summarize(sentences: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 5;
    let mut sentences = sentences.into_iter();
    let mut shown: Vec<String> = sentences.by_ref().take(SHOWN).map(|sentence| sentence.to_string()).collect();
    shown.extend(sentences.next().map(|_| "and more".to_owned()));
    shown.join("; ")
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
