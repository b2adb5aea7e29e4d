//! Keeps an OpenStack application credential alive while something still uses it.
//!
//! - `cluster` reads Secrets, pods, workloads and consumers, from watches or live.
//! - `guard` puts a hold on each Secret that is in use, and lifts it on proof that it no longer is.
//! - `issuer` makes, renews and revokes credentials in Keystone.

mod announce;
pub mod api;
pub mod cli;
mod cluster;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod guard;
mod issuer;
mod metrics;
mod retry;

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
