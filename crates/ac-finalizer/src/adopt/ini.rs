//! Merges into `cloud.conf`, an oslo configuration or an `openrc`, line by line. Other lines stay byte for byte.

use std::collections::{BTreeMap, BTreeSet};

use handover_runtime::text;

use super::{
    lines::{Lines, indent, narrow, remains, split_comment, split_preamble, widen},
    login::{Merged, Pair, canonical, is_of_another_login, is_of_our_login, mark},
};
use crate::render::Format;

/// A line, with those that continue it.
struct Entry {
    lines: Vec<String>,
    /// Its section's name in lower case, and the subsection's as it is.
    section: String,
    kind: Kind,
}

enum Kind {
    Header,
    Setting(Setting),
    Other,
}

struct Setting {
    name: String,
    /// All that stands before the value.
    lead: String,
    value: String,
    comment: String,
}

impl Setting {
    fn mark(&self, section: &str) -> String {
        mark([section, &self.name, &self.value])
    }
}

pub fn merge(users: &[u8], ours: &[u8], marks: &BTreeSet<String>, new: Pair, format: Format) -> Result<Merged, String> {
    let (preamble, users) = split_preamble(users);
    // A file that is not Unicode, such as one in Latin-1, is merged as it is.
    let file = Lines::new(&text::decode(users).map_or_else(|_| widen(users), |text| widen(text.as_bytes())));
    let (existing, template) = (parse(&file.lines, format), parse(&Lines::new(&widen(ours)).lines, format));
    let has_credential = |setting: &Setting| new.is_in(setting.value.as_bytes());
    let logins: BTreeSet<&str> =
        settings(&template).filter(|(_, it)| has_credential(it)).map(|(at, _)| &*at.section).collect();
    // Such as YAML under the key `cloud-config`, or the Secret's value encoded twice.
    let has_headers = |entries: &[Entry]| entries.iter().any(|entry| matches!(entry.kind, Kind::Header));
    let has_text = existing.iter().any(|entry| !is_blank_or_comment(&entry.lines[0], format));
    if (logins.is_empty() && new.is_in(ours)) || (has_text && has_headers(&template) && !has_headers(&existing)) {
        return Err("is not made of [sections] and name=value lines, as the template is, so cannot be merged".into());
    }
    let is_forced =
        |section: &str, it: &Setting| has_credential(it) || (logins.contains(section) && is_of_our_login(&it.name));
    let forced: BTreeMap<_, _> = settings(&template)
        .filter(|(at, it)| is_forced(&at.section, it))
        .map(|(at, it)| ((&*at.section, &*it.name), it))
        .collect();
    let wanted: BTreeSet<String> = settings(&template).map(|(at, it)| it.mark(&at.section)).collect();
    let named: BTreeSet<_> = settings(&template).map(|(at, it)| (&*at.section, &*it.name)).collect();

    let mut merged = Merged { bytes: Vec::new(), marks: BTreeSet::new(), displaces: false };
    let mut output: Vec<Vec<String>> = Vec::new();
    // The settings that need nothing added, and the entry after which each section's go.
    let (mut complete, mut ends) = (BTreeSet::new(), BTreeMap::new());
    for entry in &existing {
        let section = &*entry.section;
        let mut lines = entry.lines.clone();
        if let Kind::Setting(setting) = &entry.kind {
            let (place, mark) = ((section, &*setting.name), setting.mark(section));
            let is_ours = marks.contains(&mark);
            if let Some(ours) = forced.get(&place) {
                if ours.value != setting.value {
                    lines = vec![format!("{}{}{}", setting.lead, ours.value, setting.comment)];
                    merged.displaces |= !is_ours && !setting.value.is_empty();
                }
                merged.marks.extend((is_ours && !has_credential(ours)).then(|| ours.mark(section)));
                complete.insert(place);
            } else if is_ours && wanted.contains(&mark) {
                merged.marks.insert(mark);
            } else if is_ours
                || (logins.contains(section) && is_of_another_login(&setting.name) && !named.contains(&place))
            {
                lines = Vec::from_iter(remains(&entry.lines[0], &setting.comment));
                merged.displaces |= !is_ours;
            } else {
                complete.insert(place);
            }
        }
        if !matches!(entry.kind, Kind::Other) {
            ends.insert(section, output.len());
        }
        output.push(lines);
    }

    let present = merged.marks.clone();
    for (entry, setting) in settings(&template) {
        let (section, mark) = (&*entry.section, setting.mark(&entry.section));
        if complete.contains(&(section, &*setting.name)) || present.contains(&mark) {
            continue;
        }
        let end = *ends.entry(section).or_insert_with(|| {
            let header = template.iter().find(|it| it.section == section && matches!(it.kind, Kind::Header));
            output.push(header.map(|header| vec![String::new(), header.lines[0].clone()]).unwrap_or_default());
            output.len() - 1
        });
        // oslo takes a line that is indented further for the rest of the one above.
        let beside = existing.get(end).filter(|it| matches!(it.kind, Kind::Setting(_)));
        let indent = beside.filter(|_| format == Format::Ini).map_or("", |it| indent(&it.lines[0]));
        output[end].push(format!("{indent}{}", entry.lines[0].trim_ascii_start()));
        output[end].extend(entry.lines[1..].iter().cloned());
        merged.marks.extend((!has_credential(setting)).then_some(mark));
    }
    // A last line that ends in a backslash would swallow the first of ours.
    let lines = output.concat();
    let reread = parse(&lines, format);
    let found: BTreeSet<String> = settings(&reread).map(|(at, it)| it.mark(&at.section)).collect();
    if forced.iter().any(|((section, _), setting)| !found.contains(&setting.mark(section))) {
        return Err("ends in a line that is continued, so nothing can be added to it".into());
    }
    Ok(Merged { bytes: [preamble, &narrow(&file.join(lines))].concat(), ..merged })
}

fn settings(entries: &[Entry]) -> impl Iterator<Item = (&Entry, &Setting)> {
    entries.iter().filter_map(|entry| match &entry.kind {
        Kind::Setting(setting) => Some((entry, setting)),
        _ => None,
    })
}

fn comment_starts(format: Format) -> &'static [char] {
    if format == Format::Shell { &['#'] } else { &['#', ';'] }
}

fn is_blank_or_comment(line: &str, format: Format) -> bool {
    line.trim_ascii().is_empty() || line.trim_ascii().starts_with(comment_starts(format))
}

fn parse(lines: &[String], format: Format) -> Vec<Entry> {
    let (mut entries, mut section) = (Vec::new(), String::new());
    let mut rest = lines.iter();
    while let Some(line) = rest.next() {
        let mut lines = vec![line.clone()];
        let header = line.trim_ascii().strip_prefix('[').and_then(|inside| inside.split_once(']'));
        let kind = if is_blank_or_comment(line, format) {
            Kind::Other
        } else if let Some((inside, _)) = header.filter(|_| format == Format::Ini) {
            let (name, subsection) = inside.split_once('"').unwrap_or((inside, ""));
            section = format!("{} {}", name.trim_ascii().to_ascii_lowercase(), subsection.trim_ascii());
            Kind::Header
        } else if let Some(mut setting) = setting(line, format) {
            while setting.comment.is_empty()
                && lines.last().is_some_and(|last| (last.len() - last.trim_end_matches('\\').len()) % 2 == 1)
                && let Some(more) = rest.next()
            {
                setting.value += more;
                lines.push(more.clone());
            }
            Kind::Setting(setting)
        } else {
            Kind::Other
        };
        entries.push(Entry { lines, section: section.clone(), kind });
    }
    entries
}

fn setting(line: &str, format: Format) -> Option<Setting> {
    // oslo takes a colon too. In git's syntax, a name alone means `true`.
    let separators: &[char] = if format == Format::Shell { &['='] } else { &['=', ':'] };
    let (code, comment) = split_comment(line, comment_starts(format));
    let (name, separator, value) = match code.find(separators) {
        Some(at) => (&code[..at], &code[at..=at], &code[at + 1..]),
        None if format == Format::Ini => (code, "=", ""),
        None => return None,
    };
    let lead = format!("{name}{separator}{}", indent(value));
    let name = canonical(name);
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
    is_name.then(|| Setting { name, lead, value: value.trim_ascii().to_owned(), comment: comment.to_owned() })
}
