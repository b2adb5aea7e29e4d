//! The writes: to Trustee, and to the finalizers and annotations of objects.

pub mod delivery;
pub mod finalizers;
pub mod import_record;
