//! Merges one cloud into a `clouds.yaml`.
//!
//! The result is decided on the parsed file. Then only the lines that differ are rewritten, so that comments and
//! spelling stay, and the text is read again to prove that it says what was decided.

use std::collections::BTreeSet;

use handover_runtime::text;
use serde_json::{Map, Value, json};

use super::{
    lines::{Lines, indent, remains, split_comment, split_preamble},
    login::{Merged, canonical, is_of_another_login, is_of_our_login, mark},
};

type Mapping = Map<String, Value>;

pub fn has_cloud_of(users: &[u8], ours: &[u8]) -> bool {
    let users = text::decode(users).ok().and_then(|text| read(&text));
    users
        .zip(cloud(ours))
        .is_some_and(|(users, (name, _))| users.get("clouds").is_some_and(|all| !all[&name].is_null()))
}

/// Our file with nothing but its login.
pub fn login_of(ours: &[u8]) -> Vec<u8> {
    let (name, mut settings) = cloud(ours).unwrap_or_default();
    settings.retain(|key, _| is_of_our_login(key));
    json!({"clouds": {name: settings}}).to_string().into()
}

pub fn merge(users: &[u8], ours: &[u8], marks: &BTreeSet<String>) -> Result<Merged, String> {
    let malformed =
        || "is not a well-formed clouds.yaml: look for tabs, odd spaces, quotes and repeated keys".to_owned();
    let text = text::decode(users).map_err(|_| "is neither UTF-8 nor UTF-16")?;
    let (before, (name, wanted)) = read(&text).zip(cloud(ours)).ok_or_else(malformed)?;
    let mut after = before.clone();
    let settings = section(&mut after, "clouds").and_then(|clouds| section(clouds, &name)).ok_or_else(malformed)?;
    let (marks, displaces) = decide(&name, settings, &wanted, marks);

    let file = Lines::new(&text);
    let lines = match serde_json::from_str::<Value>(&text) {
        _ if after == before => Some(file.lines.clone()),
        Ok(_) => Some(format!("{:#}", json!(after)).lines().map(str::to_owned).collect()),
        Err(_) => rewrite(&file.lines, "", &before, &after),
    };
    let edited = lines.map(|lines| file.join(lines)).filter(|edited| read(edited).as_ref() == Some(&after));
    let edited = edited.ok_or(
        "cannot take the credential without a change to the rest of it; write that cloud out in full and in block \
         style, with no anchor that another uses, or name a new one in target.cloud",
    )?;
    Ok(Merged { bytes: [split_preamble(users).0, edited.as_bytes()].concat(), marks, displaces })
}

/// Changes a cloud's settings. Returns the marks of those that are ours, and whether any of the user's was removed.
fn decide(name: &str, settings: &mut Mapping, wanted: &Mapping, marks: &BTreeSet<String>) -> (BTreeSet<String>, bool) {
    let mark = |key: &str, value: &Value| mark([name, key, &value.to_string()]);
    let (mut ours, mut displaces) = (BTreeSet::new(), false);
    settings.retain(|key, value| {
        let is_replaced = (is_of_our_login(key) || is_of_another_login(key)) && wanted.get(key) != Some(value);
        displaces |= is_replaced;
        !is_replaced && !marks.contains(&mark(key, value))
    });
    for (key, value) in wanted {
        let is_it = |present: &String| canonical(present) == *key || (key == "region_name" && present == "regions");
        if !settings.keys().any(is_it) {
            ours.extend((!is_of_our_login(key)).then(|| mark(key, value)));
            settings.insert(key.clone(), value.clone());
        }
    }
    (ours, displaces)
}

fn read(text: &str) -> Option<Mapping> {
    Some(serde_saphyr::from_str::<Option<Mapping>>(text).ok()?.unwrap_or_default())
}

/// The name and the settings of the one cloud in a file of ours.
fn cloud(ours: &[u8]) -> Option<(String, Mapping)> {
    let file = read(str::from_utf8(ours).ok()?)?;
    let (name, settings) = file.get("clouds")?.as_object()?.iter().next()?;
    Some((name.clone(), settings.as_object()?.clone()))
}

fn section<'a>(parent: &'a mut Mapping, key: &str) -> Option<&'a mut Mapping> {
    let value = parent.entry(key).or_insert(Value::Null);
    if value.is_null() {
        *value = json!({});
    }
    value.as_object_mut()
}

fn is_content(line: &str) -> bool {
    let is_marker = ["---", "...", "%"].iter().any(|marker| line.starts_with(marker));
    !line.trim_ascii().is_empty() && !line.trim_ascii().starts_with('#') && !is_marker
}

/// Rewrites the lines of a block mapping that says `before` to say `after`. An empty one is indented by `margin`.
fn rewrite(lines: &[String], margin: &str, before: &Mapping, after: &Mapping) -> Option<Vec<String>> {
    let margin = lines.iter().find(|line| is_content(line)).map_or(margin, |line| indent(line));
    let is_entry =
        |line: &str| is_content(line) && indent(line) == margin && !line.trim_ascii().starts_with(['-', '}', ']']);
    let starts: Vec<usize> = (0..lines.len()).filter(|at| is_entry(&lines[*at])).collect();
    let end_of = |lines: &[String]| lines.iter().rposition(|line| is_content(line)).map(|last| last + 1);
    let (mut output, mut done, mut written) = (Vec::new(), 0, BTreeSet::new());
    for (index, &start) in starts.iter().enumerate() {
        let entry = &lines[start..starts.get(index + 1).copied().unwrap_or(lines.len())];
        let entry = &entry[..end_of(entry)?];
        output.extend_from_slice(&lines[done..start]);
        done = start + entry.len();
        let (head, comment) = split_comment(&entry[0], &['#']);
        let (key, inline) = split_key(head.trim_ascii())?;
        let is_block = inline.is_empty() || (inline.starts_with('&') && !inline.contains(' '));
        match (before.get(&key), after.get(&key)) {
            (old, new) if old == new => output.extend_from_slice(entry),
            (Some(Value::Object(old)), Some(Value::Object(new))) if is_block => {
                output.push(entry[0].clone());
                output.extend(rewrite(&entry[1..], &format!("{margin}  "), old, new)?);
            }
            (_, new) => {
                let mut fresh = Vec::new();
                if let Some(new) = new {
                    is_spelled_alike(new, &entry.join(" ")).then_some(())?;
                    write(&mut fresh, margin, &key, new);
                    fresh[0] += comment;
                }
                let commented = entry.iter().skip(usize::from(new.is_some()));
                output.extend(commented.filter_map(|line| remains(line, split_comment(line, &['#']).1)));
                output.extend(fresh);
            }
        }
        written.insert(key);
    }
    let end = if starts.is_empty() { lines.len() } else { done };
    output.extend_from_slice(&lines[done..end]);
    for (key, value) in after.iter().filter(|(key, value)| !written.contains(*key) && before.get(*key) != Some(value)) {
        write(&mut output, margin, key, value);
    }
    output.extend_from_slice(&lines[end..]);
    Some(output)
}

/// The key of an entry, and what follows it on the line.
fn split_key(head: &str) -> Option<(String, &str)> {
    let quoted = head.chars().next().filter(|c| "\"'".contains(*c)).and_then(|quote| head[1..].find(quote));
    let is_colon = |(at, _): &(usize, &str)| {
        quoted.is_none_or(|end| *at > end) && head[at + 1..].chars().next().is_none_or(|c| c.is_ascii_whitespace())
    };
    let (at, _) = head.match_indices(':').find(is_colon)?;
    let key = head[..at].trim_ascii();
    Some((
        if quoted.is_some() { serde_saphyr::from_str(key).ok()? } else { key.to_owned() },
        head[at + 1..].trim_ascii(),
    ))
}

/// Whether each value that is carried over would be written as it stands: `0012` must not become `12`.
fn is_spelled_alike(value: &Value, text: &str) -> bool {
    match value {
        Value::Object(all) => all.values().all(|inner| is_spelled_alike(inner, text)),
        Value::Array(items) => items.iter().all(|item| is_spelled_alike(item, text)),
        Value::Number(_) | Value::Bool(_) => {
            let written = value.to_string();
            text.split([' ', ',', '{', '}', '[', ']']).any(|word| word == written)
        }
        Value::Null | Value::String(_) => true,
    }
}

fn write(output: &mut Vec<String>, margin: &str, key: &str, value: &Value) {
    let is_plain = key.contains('_') && key.chars().all(|c| c.is_ascii_lowercase() || c == '_');
    let key = if is_plain || ["clouds", "auth", "interface", "cacert"].contains(&key) {
        key.to_owned()
    } else {
        json!(key).to_string()
    };
    match value.as_object().filter(|inner| !inner.is_empty()) {
        Some(inner) => {
            output.push(format!("{margin}{key}:"));
            inner.iter().for_each(|(key, value)| write(output, &format!("{margin}  "), key, value));
        }
        None => output.push(format!("{margin}{key}: {value}")),
    }
}
