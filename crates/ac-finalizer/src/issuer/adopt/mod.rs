//! Puts a credential among what a Secret has already, so that nothing of the user's is lost. No I/O.
//!
//! A file of the user's gets the credential, and the settings that it lacks. Only the login that the credential
//! replaces is taken out, since clients would go on using it. The caller keeps each original that lost something.

mod ini;
#[cfg(test)]
mod tests;
mod yaml;

use std::collections::{BTreeMap, BTreeSet};

use handover_common::hash::sha256_fields;
use serde::{Deserialize, Serialize};

use super::{
    clouds::decode,
    render::{CA_KEY, CLOUDS_KEY, Data, Format, ID_KEY, SECRET_KEY, SECURE_KEY},
};

/// They are kept in an annotation. Any further settings count as the user's.
const MOST_MARKS: usize = 2000;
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

    fn parts_in(self, bytes: &[u8]) -> [bool; 2] {
        [self.0, self.1].map(|part| contains(bytes, part))
    }

    /// Puts `new` wherever this one stands. Short text is no ID or secret of Keystone's, and could match anything.
    pub fn replace_in(self, bytes: &[u8], new: Pair) -> Vec<u8> {
        let changes = [(self.0, new.0), (self.1, new.1)].into_iter().filter(|(old, _)| old.len() >= 32);
        narrow(&changes.fold(widen(bytes), |text, (old, new)| text.replace(old, new)))
    }
}

/// Our part in a key of the user's.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// Whether it has the credential's ID, and its secret.
    #[serde(default)]
    pub has: [bool; 2],
    /// A digest of each setting that we added. It follows the spec for as long as the user leaves it alone.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub marks: BTreeSet<String>,
}

impl Share {
    pub fn is_intact(&self, bytes: &[u8], credential: Pair) -> bool {
        self.has.into_iter().zip(credential.parts_in(bytes)).all(|(had, has)| has || !had)
    }
}

/// What an earlier write left in a Secret.
#[derive(Default)]
pub struct Earlier<'a> {
    pub credential: Option<Pair<'a>>,
    /// The keys that are wholly ours.
    pub keys: &'a [String],
    pub shared: BTreeMap<String, Share>,
    /// Whether the user has edited any of `keys`, and those edits are to be kept.
    pub keeps_edits: bool,
}

/// The next content of a Secret.
#[derive(Debug, Default)]
pub struct Composed {
    pub data: Data,
    pub keys: Vec<String>,
    pub shared: BTreeMap<String, Share>,
    /// The keys that lose something of the user's, as they were.
    pub originals: Data,
}

/// A file after a merge.
struct Merged {
    bytes: Vec<u8>,
    marks: BTreeSet<String>,
    /// Whether a setting of the user's was replaced or taken out.
    displaces: bool,
}

/// Fails, with the reason, for a file of the user's that cannot take the credential.
pub fn compose(existing: &Data, earlier: &Earlier, mut rendered: Data, new: Pair) -> Result<Composed, String> {
    let mut next = Composed::default();
    let mut marks_left = MOST_MARKS;
    let sets_variables = rendered.contains_key("OS_AUTH_TYPE");
    // Clients lay it over clouds.yaml, so its password would win.
    if let Some((secure, clouds)) = existing.get(SECURE_KEY).zip(rendered.get(CLOUDS_KEY).cloned())
        && yaml::has_cloud_of(secure, &clouds)
    {
        rendered.entry(SECURE_KEY.to_owned()).or_insert(yaml::login_of(&clouds));
    }
    for (key, original) in existing {
        let (was_ours, share) = (earlier.keys.contains(key), earlier.shared.get(key));
        if was_ours && !earlier.keeps_edits {
            continue;
        }
        let old = earlier.credential.filter(|_| was_ours || share.is_some() || rendered.contains_key(key));
        let users = old.map_or_else(|| original.clone(), |old| old.replace_in(original, new));
        let mut keep = |bytes: Vec<u8>, marks: BTreeSet<String>| {
            let marks: BTreeSet<String> = marks.into_iter().take(marks_left).collect();
            marks_left -= marks.len();
            next.shared.insert(key.clone(), Share { has: new.parts_in(&bytes), marks });
            next.data.insert(key.clone(), bytes);
        };
        let Some(ours) = rendered.get(key) else {
            if was_ours || (sets_variables && key.starts_with("OS_") && is_of_another_login(key)) {
                next.originals.insert(key.clone(), original.clone());
            } else if share.is_some() {
                keep(users, BTreeSet::new());
            } else {
                next.data.insert(key.clone(), users);
            }
            continue;
        };
        let is_file_of_ours = new.is_in(ours) && ![ID_KEY, SECRET_KEY].contains(&key.as_str());
        if users.trim_ascii().is_empty() || (users == *ours && (was_ours || is_file_of_ours)) {
            continue;
        }
        let marks = match share {
            Some(share) => share.marks.clone(),
            None if was_ours => {
                merge(key, b"\n", ours, &BTreeSet::new(), new).ok().flatten().map(|all| all.marks).unwrap_or_default()
            }
            None => BTreeSet::new(),
        };
        match merge(key, &users, ours, &marks, new) {
            Ok(Some(merged)) => {
                next.originals.extend(merged.displaces.then(|| (key.clone(), original.clone())));
                keep(merged.bytes, merged.marks);
                rendered.remove(key);
            }
            Err(why) if !was_ours => return Err(format!("has a key {key} that {why}")),
            Ok(None) | Err(_) => _ = next.originals.insert(key.clone(), original.clone()),
        }
    }
    next.keys = rendered.keys().cloned().collect();
    next.data.extend(rendered);
    Ok(next)
}

/// `None` means that the key is one value of the login, and is replaced.
fn merge(key: &str, users: &[u8], ours: &[u8], marks: &BTreeSet<String>, new: Pair) -> Result<Option<Merged>, String> {
    let kept = |bytes: Vec<u8>| Ok(Some(Merged { bytes, marks: BTreeSet::new(), displaces: false }));
    let is_one_word = |bytes: &[u8]| !bytes.trim_ascii().iter().any(u8::is_ascii_whitespace);
    match (key, Format::of(key)) {
        (ID_KEY | SECRET_KEY, _) => Ok(None),
        _ if users == ours => kept(users.to_vec()),
        (CLOUDS_KEY | SECURE_KEY, _) => yaml::merge(users, ours, marks).map(Some),
        (CA_KEY, _) => {
            let dense = |pem: &[u8]| widen(pem).split_ascii_whitespace().collect::<String>();
            kept(if dense(users).contains(&dense(ours)) { users.to_vec() } else { [users, b"\n", ours].concat() })
        }
        (_, format @ (Format::Ini | Format::Manager)) => {
            let is_utf16 = matches!(users, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
            let converted = decode(users).filter(|_| is_utf16).map(String::into_bytes);
            ini::merge(converted.as_deref().unwrap_or(users), ours, marks, new, format).map(Some)
        }
        (_, Format::Plain) if is_one_word(users) && (is_of_our_login(key) || new.is_in(ours)) => Ok(None),
        // It needs no credential, or had the earlier one and has been given this.
        _ if !new.is_in(ours) || new.parts_in(users) == new.parts_in(ours) => kept(users.to_vec()),
        _ => Err("is in no format that can be merged; move its settings into the template, and remove the key".into()),
    }
}

/// `auth-url`, `Auth_URL` and `export OS_AUTH_URL` are one setting.
fn canonical(name: &str) -> String {
    let name = name.trim_ascii().to_ascii_lowercase().replace('-', "_");
    let name = name.strip_prefix("export ").unwrap_or(&name).trim_ascii();
    name.strip_prefix("os_").unwrap_or(name).to_owned()
}

fn is_of_another_login(name: &str) -> bool {
    OF_OTHER_LOGINS.contains(&&*canonical(name))
}

fn is_of_our_login(name: &str) -> bool {
    OF_OUR_LOGIN.contains(&&*canonical(name))
}

fn mark(setting: [&str; 3]) -> String {
    hex::encode(&sha256_fields(setting)[..4])
}

pub fn contains(bytes: &[u8], part: &str) -> bool {
    !part.is_empty() && widen(bytes).contains(part)
}

/// One character for each byte, so that text in any encoding that extends ASCII comes back as it was.
fn widen(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

fn narrow(text: &str) -> Vec<u8> {
    text.chars().filter_map(|c| u8::try_from(c).ok()).collect()
}

/// A file's lines, and how to put them together again as it was saved.
struct Lines {
    bom: &'static str,
    lines: Vec<String>,
    ending: &'static str,
}

impl Lines {
    /// `bom` is the byte order mark as it stands in `text`.
    fn new(text: &str, bom: &'static str) -> Self {
        let (bom, text) = text.strip_prefix(bom).map_or(("", text), |rest| (bom, rest));
        let ending = ["\r\n", "\n", "\r"].into_iter().find(|ending| text.contains(ending)).unwrap_or("\n");
        let text = if ending == "\r" { text.replace('\r', "\n") } else { text.to_owned() };
        Self { bom, lines: text.lines().map(str::to_owned).collect(), ending }
    }

    fn join(&self, lines: impl IntoIterator<Item = String>) -> String {
        lines.into_iter().fold(self.bom.to_owned(), |text, line| text + &line + self.ending)
    }
}

fn indent(line: &str) -> &str {
    &line[..line.len() - line.trim_ascii_start().len()]
}

/// Splits a value from the comment after it, which keeps the blanks before it.
fn split_comment<'a>(value: &'a str, starts: &[char]) -> (&'a str, &'a str) {
    let (mut quote, mut last) = (None, ' ');
    for (at, c) in value.char_indices() {
        match quote {
            Some(open) if c == open && (last != '\\' || open == '\'') => quote = None,
            None if "\"'".contains(c) && " \t=[{,".contains(last) => quote = Some(c),
            None if starts.contains(&c) && last.is_ascii_whitespace() => {
                return value.split_at(value[..at].trim_ascii_end().len());
            }
            _ => {}
        }
        last = if last == '\\' && c == '\\' { '/' } else { c };
    }
    (value, "")
}

/// What is left of a line whose setting is taken out.
fn remains(line: &str, comment: &str) -> Option<String> {
    (!comment.is_empty()).then(|| format!("{}{}", indent(line), comment.trim_ascii_start()))
}
