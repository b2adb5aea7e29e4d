//! What Keystone tells us, as plain data.

use jiff::Timestamp;
use secrecy::SecretString;

/// Where a Keystone is.
#[derive(Debug, Clone, Default)]
pub struct Endpoint {
    /// Ends in `/v3`.
    pub url: String,
    /// If there is one, it alone is trusted, as OpenStack's own clients do.
    pub ca: Option<Vec<u8>>,
}

/// A login that is scoped to a project.
#[derive(Debug)]
pub struct Session {
    pub endpoint: Endpoint,
    pub token: SecretString,
    pub user_id: String,
    /// Keystone's own clock at the login.
    pub time: Timestamp,
}

/// A credential as Keystone describes it.
#[derive(Debug, Clone)]
pub struct Issued {
    pub id: String,
    pub name: String,
    pub description: String,
    pub expires_at: Timestamp,
}
