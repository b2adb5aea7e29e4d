//! Finds the boot files of an image without unpacking it.
//!
//! Each layer is streamed once and boiled down to a [`layer::Layer`], which is used only if the layer's digest
//! holds. A [`tree::Tree`] stacks those, and [`layout`] looks in it for a boot chain.

pub mod cache;
pub mod credentials;
mod download;
pub mod layer;
pub mod layout;
pub mod lockout;
mod manifest;
pub mod registry;
pub mod source;
pub mod tree;

use std::time::Duration;

use crate::boot::Refusal;

/// Why an image could not be read, sorted by what may help.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The network or the registry failed. Trying again may be enough.
    #[error("{0}")]
    Passing(String),
    /// The registry takes no more requests for this long.
    #[error("{0}")]
    RateLimited(String, Duration),
    /// No login opens it, and one at least is wrong.
    #[error("{0}")]
    LoginRejected(String),
    /// Something is missing or forbidden, until someone pushes the image or mends a credential.
    #[error("{0}")]
    Unavailable(String),
    /// The image itself will never do.
    #[error(transparent)]
    Refused(#[from] Refusal),
}
