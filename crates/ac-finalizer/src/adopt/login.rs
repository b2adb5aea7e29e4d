//! Which settings of a file make up a login, whatever its format.

use std::collections::BTreeSet;

use handover_common::hash::sha256_fields;

use super::lines::{contains, narrow, widen};

/// Clients prefer a password or a token to a credential, and Keystone refuses a credential with a scope.
const OF_OTHER_LOGINS: [&str; 21] = [
    "username",
    "user_name",
    "user_id",
    "password",
    "token",
    "tenant_id",
    "tenant_name",
    "project_id",
    "project_name",
    "domain_id",
    "domain_name",
    "user_domain_id",
    "user_domain_name",
    "tenant_domain_id",
    "tenant_domain_name",
    "project_domain_id",
    "project_domain_name",
    "trust_id",
    "trustee_id",
    "trustee_password",
    "application_credential_name",
];

/// A credential works only with these as they were tested.
const OF_OUR_LOGIN: [&str; 5] =
    ["auth", "auth_url", "auth_type", "application_credential_id", "application_credential_secret"];

/// A credential's ID and secret.
#[derive(Clone, Copy)]
pub struct Pair<'a>(pub &'a str, pub &'a str);

impl Pair<'_> {
    pub fn is_in(self, bytes: &[u8]) -> bool {
        self.parts_in(bytes).contains(&true)
    }

    pub fn parts_in(self, bytes: &[u8]) -> [bool; 2] {
        [self.0, self.1].map(|part| contains(bytes, part))
    }

    /// Puts `new` wherever this one stands. Short text is no ID or secret of Keystone's, and could match anything.
    pub fn replace_in(self, bytes: &[u8], new: Pair) -> Vec<u8> {
        let changes = [(self.0, new.0), (self.1, new.1)].into_iter().filter(|(old, _)| old.len() >= 32);
        narrow(&changes.fold(widen(bytes), |text, (old, new)| text.replace(old, new)))
    }
}

/// `auth-url`, `Auth_URL` and `export OS_AUTH_URL` are one setting.
pub fn canonical(name: &str) -> String {
    let name = name.trim_ascii().to_ascii_lowercase().replace('-', "_");
    let name = name.strip_prefix("export ").unwrap_or(&name).trim_ascii();
    name.strip_prefix("os_").unwrap_or(name).to_owned()
}

pub fn is_of_another_login(name: &str) -> bool {
    OF_OTHER_LOGINS.contains(&&*canonical(name))
}

pub fn is_of_our_login(name: &str) -> bool {
    OF_OUR_LOGIN.contains(&&*canonical(name))
}

/// A short digest of a setting that we added, by its section, name and value.
pub fn mark(setting: [&str; 3]) -> String {
    hex::encode(&sha256_fields(setting)[..4])
}

/// A file after a merge.
pub struct Merged {
    pub bytes: Vec<u8>,
    pub marks: BTreeSet<String>,
    /// Whether a setting of the user's was replaced or taken out.
    pub displaces: bool,
}
