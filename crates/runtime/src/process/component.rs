//! The program's name and version.

/// Which program is running.
#[derive(Debug, Clone, Copy)]
pub struct Component {
    /// Its name, which is also the default name of its Lease.
    pub name: &'static str,
    /// Its version.
    pub version: &'static str,
}
