//! The writes of an import.

pub mod images;
pub mod keys;
pub mod record;
