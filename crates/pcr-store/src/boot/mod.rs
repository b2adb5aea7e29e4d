//! What a boot measures, worked out from its binaries and the machine's state. No I/O happens here.
//!
//! Only x86-64 and the SHA-256 bank are modelled. Whatever is not modelled is a [`Refusal`], never a guess.

pub mod authority;
pub mod chain;
pub mod combine;
pub mod efi;
pub mod event;
pub mod eventlog;
pub mod explain;
pub mod layout;
pub mod machine;
pub mod pe;
pub mod prediction;
pub mod quirks;
pub mod shim;
pub mod signature;

/// Why there is no prediction. Trying again with the same inputs changes nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

/// Returns a [`Refusal`] with a formatted message.
macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::boot::Refusal(format!($($message)*)).into()) };
}
pub(crate) use refuse;

/// Reads little-endian fields off the front of untrusted bytes.
struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }

    fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// A 32-bit size or offset.
    fn size(&mut self) -> Option<usize> {
        self.u32()?.try_into().ok()
    }
}

/// The text before the first NUL.
fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|byte| *byte == 0).next().unwrap_or_default()
}
