//! An apiserver's EncryptionConfiguration: what may be reported of it, what it can read, and how to add our provider.

pub(crate) mod merge;
mod outline;
pub(crate) mod providers;
pub(crate) mod readers;

pub(crate) use self::outline::resource_name;
pub use self::outline::{EncryptionConfig, OutlineEntry, check_resource};
