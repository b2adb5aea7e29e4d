//! Reads `clouds.yaml` as people write it. Scalars are taken as text, and no error quotes the file.

use std::{collections::BTreeMap, fmt};

use handover_common::{hash::sha256_fields, one_line, truncate};
use handover_runtime::text;
use secrecy::{ExposeSecret, SecretString};
use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};
use serde_json::{Value, json};
use url::Url;

/// The settings that we use. Each may stand under the cloud or under its `auth`.
const SETTINGS: [&str; 21] = [
    "auth_type",
    "auth_url",
    "region_name",
    "interface",
    "username",
    "user_id",
    "password",
    "user_domain_id",
    "user_domain_name",
    "project_id",
    "project_name",
    "project_domain_id",
    "project_domain_name",
    "domain_id",
    "domain_name",
    "default_domain",
    "default_domain_id",
    "default_domain_name",
    "application_credential_id",
    "application_credential_name",
    "application_credential_secret",
];

/// A cloud's name and address are noted with each credential in the status.
const LONGEST_NAME: usize = 256;
const LONGEST_URL: usize = 1024;
const NAMES_SHOWN: usize = 10;

/// One cloud of the file.
#[derive(Debug, Clone)]
pub struct Cloud {
    pub name: String,
    /// Ends in `/v3`.
    pub auth_url: String,
    pub region: Option<String>,
    pub interface: Option<String>,
    /// The password, or the secret of an application credential.
    pub secret: SecretString,
    method: Method,
}

#[derive(Debug, Clone)]
enum Method {
    Password { user: Value, project: Value },
    ApplicationCredential { credential: Value },
}

#[derive(Deserialize)]
struct File {
    clouds: Option<BTreeMap<String, Option<Settings>>>,
}

#[derive(Default)]
struct Settings(BTreeMap<String, String>);

impl Cloud {
    /// Reads the `wanted` cloud, or the only one. What `secure.yaml` says of it wins.
    pub fn parse(clouds: &[u8], secure: Option<&[u8]>, wanted: Option<&str>) -> Result<Self, String> {
        let mut clouds = read("clouds.yaml", clouds)?;
        let names = clouds.keys().cloned().collect::<Vec<_>>();
        let shown = |name: &str| one_line(truncate(name, LONGEST_NAME));
        let more = (names.len() > NAMES_SHOWN).then(|| "and more".to_owned());
        let choice = Vec::from_iter(names.iter().take(NAMES_SHOWN).map(|name| shown(name)).chain(more)).join(", ");
        let name = match (wanted, names.as_slice()) {
            (_, []) => return Err("clouds.yaml has no entry under `clouds`".to_owned()),
            (None, [only]) => only.clone(),
            (None, _) => return Err(format!("set authSecretRef.cloud to one of: {choice}")),
            (Some(wanted), _) if clouds.contains_key(wanted) => wanted.to_owned(),
            (Some(wanted), _) => return Err(format!("there is no cloud \"{}\", only: {choice}", shown(wanted))),
        };
        if name.len() > LONGEST_NAME {
            return Err(format!("the name of the cloud has over {LONGEST_NAME} bytes"));
        }
        let mut settings = clouds.remove(&name).flatten().unwrap_or_default();
        if let Some(secure) = secure {
            settings.0.extend(read("secure.yaml", secure)?.remove(&name).flatten().unwrap_or_default().0);
        }
        Self::from_settings(&name, &settings).map_err(|why| format!("cloud \"{}\" {why}", shown(&name)))
    }

    fn from_settings(name: &str, settings: &Settings) -> Result<Self, String> {
        let require = |key: &str| settings.get(key).ok_or(format!("has no {key}"));
        let user = || settings.entity("user", "username").ok_or("has neither username nor user_id");
        let by_credential = match settings.get("auth_type").map(str::to_ascii_lowercase).as_deref() {
            None => settings.get("application_credential_secret").is_some(),
            Some("password" | "v3password") => false,
            Some("v3applicationcredential") => true,
            Some(_) => return Err("must have the auth_type password or v3applicationcredential".to_owned()),
        };
        let auth_url = versioned(require("auth_url")?)?;
        let (secret, method) = if by_credential {
            let credential =
                match (settings.get("application_credential_id"), settings.get("application_credential_name")) {
                    (Some(id), _) => json!({"id": id}),
                    (None, Some(name)) => json!({"name": name, "user": user()?}),
                    (None, None) => return Err("has no application_credential_id".to_owned()),
                };
            (require("application_credential_secret")?, Method::ApplicationCredential { credential })
        } else {
            let project = (settings.entity("project", "project_name"))
                .ok_or("has neither project_name nor project_id, and a credential belongs to a project")?;
            (require("password")?, Method::Password { user: user()?, project })
        };
        let region = settings.get("region_name").map(str::to_owned);
        let interface = settings.get("interface").map(|name| name.to_ascii_lowercase().replace("url", ""));
        Ok(Self { name: name.to_owned(), auth_url, region, interface, secret: secret.into(), method })
    }

    /// The body of a request for a token.
    pub fn token_request(&self) -> Value {
        match &self.method {
            Method::Password { user, project } => {
                let mut user = user.clone();
                user["password"] = self.secret.expose_secret().into();
                let identity = json!({"methods": ["password"], "password": {"user": user}});
                json!({"auth": {"identity": identity, "scope": {"project": project}}})
            }
            Method::ApplicationCredential { credential } => credential_request(credential.clone(), &self.secret),
        }
    }

    /// For a login by password: a digest of the Keystone, the user and the password.
    pub fn account(&self) -> Option<[u8; 32]> {
        let Method::Password { user, .. } = &self.method else { return None };
        Some(sha256_fields([&self.auth_url, &user.to_string().to_lowercase(), self.secret.expose_secret()]))
    }

    /// Who logs in and where, without the secret, so that a new password is no new identity.
    pub fn identity(&self) -> Value {
        let who = match &self.method {
            Method::Password { user, project } => json!([user, project]),
            Method::ApplicationCredential { .. } => Value::Null,
        };
        json!([self.name, self.auth_url, self.region, self.interface, who])
    }
}

/// The body of a request for a token by application credential. It has no scope, as Keystone refuses any.
pub fn credential_request(mut credential: Value, secret: &SecretString) -> Value {
    credential["secret"] = secret.expose_secret().into();
    json!({"auth": {"identity": {"methods": ["application_credential"], "application_credential": credential}}})
}

fn read(file: &str, bytes: &[u8]) -> Result<BTreeMap<String, Option<Settings>>, String> {
    let text = text::decode(bytes).map_err(|_| format!("{file} is neither UTF-8 nor UTF-16"))?;
    let parsed: Option<File> = serde_saphyr::from_str(&text).map_err(|error| {
        let place = error.location().map(|at| format!(" at line {}, column {}", at.line(), at.column()));
        format!("{file} is malformed{}: look for tabs, odd spaces, quotes and repeated keys", place.unwrap_or_default())
    })?;
    Ok(parsed.and_then(|file| file.clouds).unwrap_or_default())
}

fn versioned(text: &str) -> Result<String, String> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or("has an auth_url that does not begin with http:// or https://")?;
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
        return Err("has an auth_url with a user, a query or a fragment".to_owned());
    }
    if url.as_str().len() > LONGEST_URL {
        return Err(format!("has an auth_url of over {LONGEST_URL} characters"));
    }
    let mut base = url.as_str().trim_end_matches('/');
    for suffix in ["/auth/tokens", "/v3", "/v3.0", "/v2.0"] {
        base = base.strip_suffix(suffix).unwrap_or(base);
    }
    Ok(format!("{base}/v3"))
}

impl Settings {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// A user or a project: by ID, or by name within a domain.
    fn entity(&self, what: &str, name_key: &str) -> Option<Value> {
        if let Some(id) = self.get(&format!("{what}_id")) {
            return Some(json!({"id": id}));
        }
        let named = |prefix: &str| {
            ["id", "name"].into_iter().find_map(|by| Some(json!({by: self.get(&format!("{prefix}_{by}"))?})))
        };
        let domain = ([&format!("{what}_domain"), "domain", "default_domain"].into_iter().find_map(named))
            .or_else(|| Some(json!({"id": self.get("default_domain")?})))
            .or_else(|| named("user_domain"));
        Some(json!({"name": self.get(name_key)?, "domain": domain.unwrap_or(json!({"id": "default"}))}))
    }
}

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Settings {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the settings of a cloud")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<Self, M::Error> {
        let mut auth = None;
        while let Some(key) = map.next_key::<String>()? {
            let key = key.to_ascii_lowercase().replace('-', "_").replace("tenant_", "project_");
            let key = key.replace("userid", "user_id").replace("user_name", "username");
            if key == "auth" {
                auth = map.next_value::<Option<Self>>()?;
            } else if SETTINGS.contains(&key.as_str()) {
                self.0.extend(
                    map.next_value::<Option<String>>()?.filter(|text| !text.is_empty()).map(|text| (key, text)),
                );
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        self.0.extend(auth.unwrap_or_default().0);
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &str = "clouds:
  prod:
    auth:
      auth_url: https://keystone.example:5000
      username: csi
      password: 007123
      project_name: 2024
    regions: [{name: a}]
    identity_api_version: 3
    region_name: RegionOne
";

    fn request(text: impl AsRef<[u8]>) -> Value {
        Cloud::parse(text.as_ref(), None, None).unwrap().token_request()["auth"].clone()
    }

    fn refusal(text: &str, cloud: Option<&str>) -> String {
        Cloud::parse(text.as_bytes(), None, cloud).unwrap_err()
    }

    #[test]
    fn scalars_stay_text() {
        for password in
            ["007123", "1e3", "0x1F", "1.10", "true", "no", "12:30", "2024-01-01", "123456789012345678901234"]
        {
            let auth = request(PLAIN.replace("007123", password));
            assert_eq!(auth["identity"]["password"]["user"]["password"], password);
            assert_eq!(auth["scope"]["project"], json!({"name": "2024", "domain": {"id": "default"}}));
        }
    }

    #[test]
    fn the_way_a_file_was_saved_makes_no_difference() {
        let utf16: Vec<u8> = format!("\u{feff}{PLAIN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            PLAIN.replace('\n', "\r\n"),
            format!("\u{feff}{PLAIN}"),
            format!("# From the dashboard\n---\n{PLAIN}\n\n"),
            PLAIN.replace("project_name", "tenant-name").replace("auth_url", "AUTH_URL"),
        ];
        for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            assert_eq!(request(bytes), request(PLAIN));
        }
    }

    #[test]
    fn the_url_ends_in_v3_however_it_was_written() {
        for suffix in ["", "/", "/v3", "/v3/", "/v2.0", "/v3/auth/tokens"] {
            assert_eq!(
                versioned(&format!("https://k.example/identity{suffix}")).unwrap(),
                "https://k.example/identity/v3"
            );
        }
        assert!(versioned("keystone:5000").is_err());
        assert!(!versioned("https://me:hunter2@k.example").unwrap_err().contains("hunter2"));
    }

    #[test]
    fn ids_win_over_names_and_domains_fall_back() {
        let with = |more: &str| request(PLAIN.replace("      username", &format!("      {more}\n      username")));
        assert_eq!(with("project_id: 0123")["scope"]["project"], json!({"id": "0123"}));
        assert_eq!(with("user_id: 1e5")["identity"]["password"]["user"]["id"], "1e5");
        assert_eq!(with("user_domain_name: Corp")["scope"]["project"]["domain"], json!({"name": "Corp"}));
        assert_eq!(with("domain_id: d")["identity"]["password"]["user"]["domain"], json!({"id": "d"}));
    }

    #[test]
    fn a_login_by_credential_has_no_scope() {
        let credential = "application_credential_id: 1\n      application_credential_secret";
        let auth = request(PLAIN.replace("password", credential));
        assert_eq!(auth["identity"]["application_credential"], json!({"id": "1", "secret": "007123"}));
        assert_eq!(auth.get("scope"), None);
    }

    #[test]
    fn one_of_several_clouds_is_picked_by_name_and_may_inherit() {
        let two = format!("{}  test:\n    <<: *prod\n    region_name: Two\n", PLAIN.replace("prod:", "prod: &prod"));
        let secure = b"clouds: {test: {auth: {password: other}}}";
        let cloud = Cloud::parse(two.as_bytes(), Some(secure), Some("test")).unwrap();
        assert_eq!((cloud.region.as_deref(), cloud.secret.expose_secret()), (Some("Two"), "other"));
        assert!(refusal(&two, None).contains("authSecretRef.cloud to one of: prod, test"));
        assert!(refusal(&two, Some("dev")).contains("only: prod, test"));
    }

    #[test]
    fn the_names_of_clouds_stay_text_and_few() {
        let clouds = Value::from_iter((0..1000).map(|n| (format!("\n\u{1b}[2J{n}{}", "x".repeat(200)), json!({}))));
        let file = json!({"clouds": clouds}).to_string();
        for why in [refusal(&file, None), refusal(&file, Some("a\nb"))] {
            assert!(why.contains(r"\n\u{1b}[2J0") && !why.contains(char::is_control) && why.len() < 3000, "{why}");
        }
    }

    #[test]
    fn an_error_names_the_cause_and_never_the_password() {
        let broken = refusal(&PLAIN.replace("007123", "[hunter2"), None);
        assert!(broken.contains("at line") && !broken.contains("hunter2"), "{broken}");
        assert!(refusal(&PLAIN.replace("project_name", "x"), None).contains("project_id"));
        assert!(refusal(&PLAIN.replace("007123", ""), None).contains("no password"));
        assert!(refusal("", None).contains("no entry"));
    }
}
