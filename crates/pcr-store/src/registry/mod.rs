//! Finds the boot files of an image without unpacking it.
//!
//! Each layer is streamed once and reduced to a [`layer::Layer`], which is used only if the layer's digest
//! matches. A [`tree::Tree`] stacks those, and [`discover`] looks in it for a boot chain.

pub mod cache;
pub mod client;
pub mod credentials;
pub mod discover;
mod download;
pub mod layer;
pub mod lockout;
mod manifest;
pub mod source;
pub mod tree;

use std::time::Duration;

use handover_runtime::egress::Refused;

use crate::boot::Refusal;

/// The memory that reading one image may take.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The largest zstd window, as a power of two.
    pub window_log: u32,
    /// For the summary of one layer.
    pub layer_weight: usize,
    /// For the summaries of all its layers.
    pub image_weight: usize,
    /// How many layers are read at once. The image is sure of one, and all images share the rest.
    pub layers_at_once: usize,
}

impl Limits {
    /// Enough for zstd up to level 19, and for half a million files.
    pub const USUAL: Self = Self { window_log: 23, layer_weight: 8 << 20, image_weight: 16 << 20, layers_at_once: 4 };
    /// Enough for two million files. An image that needs more is refused.
    pub const LARGEST: Self = Self { window_log: 27, layer_weight: 64 << 20, image_weight: 64 << 20, ..Self::USUAL };

    fn is_largest(self) -> bool {
        self.image_weight == Self::LARGEST.image_weight
    }
}

/// Why an image could not be read, sorted by what may help.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The network or the registry failed. Trying again may be enough.
    #[error("{0}")]
    Transient(String),
    /// The registry takes no more requests for this long.
    #[error("{0}")]
    RateLimited(String, Duration),
    /// No login opens it, and one at least is wrong.
    #[error("{0}")]
    LoginRejected(String),
    /// Something is missing or forbidden, until someone pushes the image or corrects a credential.
    #[error("{0}")]
    Unavailable(String),
    /// The registry, its token service or a redirect is at an address that may not be called.
    #[error("the image is not fetched: {:.400}", .0.to_string())]
    AddressRefused(Refused),
    /// Nothing is known of the image until it is read with [`Limits::LARGEST`].
    #[error("the image needs more memory than most")]
    Large,
    /// The image itself will never do.
    #[error(transparent)]
    Refused(#[from] Refusal),
}
