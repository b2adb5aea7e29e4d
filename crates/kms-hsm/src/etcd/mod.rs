//! Reads the raw values of etcd, or of a backup of it. Nothing here can write.

pub(crate) mod backup;
pub(crate) mod client;
