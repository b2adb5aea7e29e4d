//! Registry logins, from pull secrets and from the files of docker and podman.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use handover_runtime::text;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

/// A user name and a password.
#[derive(Debug, Clone)]
pub struct Login {
    /// The user.
    pub user: String,
    /// The password or token.
    pub password: SecretString,
}

/// A file of logins that cannot be read. It never quotes the file.
#[derive(Debug, thiserror::Error)]
#[error("it is not a Docker configuration with logins under \"auths\"")]
pub struct InvalidConfig;

#[derive(Deserialize)]
struct AuthEntry {
    auth: Option<SecretString>,
    username: Option<String>,
    password: Option<SecretString>,
}

/// The logins in `config` that apply to `repository` of `registry`, the most specific first.
pub fn logins(config: &[u8], registry: &str, repository: &str) -> Result<Vec<Login>, InvalidConfig> {
    let config = text::decode(config).map_err(|_| InvalidConfig)?;
    let mut document: serde_json::Value = serde_json::from_str(&config).map_err(|_| InvalidConfig)?;
    // The older .dockercfg has the same entries at its top.
    let entries = document.get_mut("auths").map(serde_json::Value::take).unwrap_or(document);
    let entries: BTreeMap<String, serde_json::Value> = serde_json::from_value(entries).map_err(|_| InvalidConfig)?;
    let mut found = Vec::new();
    for (scope, entry) in entries.into_iter().filter(|(scope, _)| covers(scope, registry, repository)) {
        let login = match serde_json::from_value(entry).map_err(|_| InvalidConfig)? {
            AuthEntry { auth: Some(auth), .. } if !auth.expose_secret().is_empty() => {
                decode(&auth).ok_or(InvalidConfig)?
            }
            AuthEntry { username: Some(user), password: Some(password), .. } => Login { user, password },
            _ => continue,
        };
        found.push((std::cmp::Reverse(scope.len()), login));
    }
    found.sort_by_key(|(length, _)| *length);
    Ok(found.into_iter().map(|(_, login)| login).collect())
}

fn decode(auth: &SecretString) -> Option<Login> {
    let pair = String::from_utf8(STANDARD.decode(auth.expose_secret().trim()).ok()?).ok()?;
    let (user, password) = pair.split_once(':')?;
    Some(Login { user: user.to_owned(), password: password.into() })
}

/// As for the kubelet, a scope is a host, in which `*` stands for one label, and optionally a path.
fn covers(scope: &str, registry: &str, repository: &str) -> bool {
    let scope = scope.split_once("://").map_or(scope, |(_, rest)| rest).trim_end_matches('/');
    let (host, path) = scope.split_once('/').unwrap_or((scope, ""));
    let labels = |host: &str| -> Vec<String> {
        let host = if ["index.docker.io", "registry-1.docker.io"].contains(&host) { "docker.io" } else { host };
        host.split('.').map(str::to_ascii_lowercase).collect()
    };
    let (expected, actual) = (labels(host), labels(registry));
    expected.len() == actual.len()
        && expected.iter().zip(&actual).all(|(expected, actual)| expected == "*" || expected == actual)
        && (["", "v1", "v2"].contains(&path) || format!("{repository}/").starts_with(&format!("{path}/")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn users(config: &serde_json::Value, registry: &str, repository: &str) -> Vec<String> {
        let found = logins(config.to_string().as_bytes(), registry, repository).unwrap();
        found.into_iter().map(|login| login.user).collect()
    }

    #[test]
    fn a_login_goes_only_to_its_own_registry_and_the_most_specific_comes_first() {
        let entry = |user: &str| json!({"auth": STANDARD.encode(format!("{user}:p:w"))});
        let config = json!({"auths": {
            "r.example": entry("host"),
            "r.example/team": entry("team"),
            "*.mirror.example": entry("any"),
            "https://index.docker.io/v1/": {"username": "hub", "password": "p"},
        }});
        assert_eq!(users(&config, "r.example", "team/os"), ["team", "host"]);
        assert_eq!(users(&config, "r.example", "teamwork/os"), ["host"]);
        assert_eq!(users(&config, "eu.mirror.example", "os"), ["any"]);
        assert_eq!(users(&config, "docker.io", "library/os"), ["hub"]);
        assert_eq!(users(&config["auths"], "r.example", "os"), ["host"]);
        for stranger in ["r.example:5000", "r.example.org", "mirror.example"] {
            assert!(users(&config, stranger, "team/os").is_empty(), "{stranger}");
        }
    }

    #[test]
    fn an_error_does_not_quote_the_file() {
        let error = logins(br#"{"auths": {"r": "hunter2"}}"#, "r", "os").unwrap_err();
        assert!(!error.to_string().contains("hunter2"));
    }
}
