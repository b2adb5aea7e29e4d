//! Puts a credential among what a Secret has already, so that nothing of the user's is lost. No I/O.
//!
//! A file of the user's gets the credential, and the settings that it lacks. Only the login that the credential
//! replaces is taken out, since clients would go on using it. The caller keeps each original that lost something.

mod ini;
mod lines;
mod login;
#[cfg(test)]
mod tests;
mod yaml;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub use self::{lines::contains, login::Pair};
use self::{
    lines::widen,
    login::{Merged, is_of_another_login, is_of_our_login},
};
use crate::render::{CA_KEY, CLOUDS_KEY, Data, Format, ID_KEY, SECRET_KEY, SECURE_KEY};

/// How many added settings are remembered, in an annotation. Any further settings count as the user's.
const MOST_MARKS: usize = 2000;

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
        (_, format @ (Format::Ini | Format::Shell)) => ini::merge(users, ours, marks, new, format).map(Some),
        (_, Format::Plain) if is_one_word(users) && (is_of_our_login(key) || new.is_in(ours)) => Ok(None),
        // It needs no credential, or had the earlier one and has been given this.
        _ if !new.is_in(ours) || new.parts_in(users) == new.parts_in(ours) => kept(users.to_vec()),
        _ => Err("is in no format that can be merged; move its settings into the template, and remove the key".into()),
    }
}
