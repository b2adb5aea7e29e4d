//! Works out what Trustee has from as few reads as possible.
//!
//! A read that meets an attestation hangs Trustee v0.21.0 for good. So a function here asks for a value only when it
//! cannot decide without it, and is then called again.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Desired, Inherited, planner::Planner};
use crate::{
    boot::event::Digest,
    publisher::snapshot::{Approved, Lost},
    trustee::{
        client::Stored,
        record::{Owner, Record},
        values::{
            self, ACCESS, Access, IMAGES, Images, KEYS, NAMES, TUPLES, Values, is_about_keys, is_private, is_upstreams,
        },
    },
};

/// The reference values that were just read, by name.
#[derive(Default)]
pub(crate) struct Reads(pub BTreeMap<String, Stored>);

/// The names to read, in this order, before the decision can be made.
#[derive(Debug, PartialEq)]
pub(crate) struct Unread(pub Vec<String>);

impl Reads {
    /// Each of `names` with its value.
    pub fn get<N: AsRef<str>>(&self, names: impl IntoIterator<Item = N>) -> Result<Vec<(N, &Stored)>, Unread> {
        let (mut found, mut unread) = (Vec::new(), Vec::new());
        for name in names {
            match self.0.get(name.as_ref()) {
                Some(stored) => found.push((name, stored)),
                None => unread.push(name.as_ref().to_owned()),
            }
        }
        if unread.is_empty() { Ok(found) } else { Err(Unread(unread)) }
    }

    pub fn one(&self, name: &str) -> Result<&Stored, Unread> {
        self.0.get(name).ok_or_else(|| Unread(vec![name.to_owned()]))
    }
}

/// What is known of Trustee's content.
#[derive(Debug, Clone)]
pub struct Contents {
    /// The values that were read, or that need no reading.
    pub values: BTreeMap<&'static str, Stored>,
    /// The record, which is ours or claimed.
    pub record: Option<Record>,
    /// Whether there is a record, if only a damaged one.
    pub is_recorded: bool,
    /// Whether a test has just proven all of it, the copies included.
    pub is_proven: bool,
}

impl Contents {
    /// What a test has shown Trustee to hold.
    pub fn proven(values: &Values, owner: &Owner) -> Self {
        let digests = values.iter().map(|(name, value)| ((*name).to_owned(), vec![Digest::of(value)]));
        Self {
            values: values.iter().map(|(name, value)| (*name, Stored::Value(value.clone()))).collect(),
            record: Some(Record::new(owner, digests.collect())),
            is_recorded: true,
            is_proven: true,
        }
    }

    /// Takes from an `earlier` record the names that the test has left out.
    #[must_use]
    pub fn remembering(mut self, earlier: Option<&Record>) -> Self {
        if let (Some(record), Some(earlier)) = (&mut self.record, earlier) {
            for (name, digests) in &earlier.values {
                record.values.entry(name.clone()).or_insert_with(|| digests.clone());
            }
        }
        self
    }

    /// The digests of what the record says that we wrote under `name`.
    pub fn recorded(&self, name: &str) -> &[Digest] {
        self.record.as_ref().map_or(&[], |record| record.digests(name))
    }

    /// Whether the record shows that `stored` is what we wrote under `name`.
    pub fn has_written(&self, name: &str, stored: &Stored) -> bool {
        stored.text().is_some_and(|text| self.recorded(name).contains(&Digest::of(text)))
    }

    /// The values that can be used.
    pub fn inherited(&self) -> Inherited {
        let values = self.values.iter().filter_map(|(name, stored)| Some((*name, stored.text()?.to_owned())));
        Inherited { values: values.collect(), is_recorded: self.is_recorded }
    }
}

/// What Trustee has, given its `stored` record, and what it should have.
pub(super) fn inspect(planner: &Planner, stored: &Stored, reads: &Reads) -> Result<(Contents, Desired), Unread> {
    let presumed = &planner.presumed;
    let (record, is_recorded) = (Record::of(stored), *stored != Stored::Absent);
    let take_over = planner.trustee.is_ours_alone();
    let mut contents = Contents { values: BTreeMap::new(), record, is_recorded, is_proven: false };
    if let Some(record) = contents.record.as_ref().filter(|_| take_over) {
        // What we wrote last is what we mean to keep, whatever has become of it.
        let known = presumed.values.iter().filter(|(name, it)| record.digests(name).last() == Some(&Digest::of(it)));
        contents.values.extend(known.map(|(name, value)| (*name, Stored::Value(value.clone()))));
    }
    add_values(&mut contents, planner, reads, |name| if is_private(name) { is_recorded } else { !take_over })?;
    if is_recorded && contents.record.is_none() && !take_over {
        contents.record = Some(record_from_copies(&contents, planner.owner, reads)?);
    }
    let has_lost = planner.approved.lost != Lost::default();
    if is_recorded && (has_lost || !planner.trustee.has_published()) {
        // Where a predecessor has not said whom a list is for, a restore goes by the list itself.
        let left = contents.inherited().values;
        let lacks_keys = values::parse::<Access>(&left, ACCESS).is_none();
        let lacks_images = values::parse::<Images>(&left, IMAGES).is_none();
        add_values(&mut contents, planner, reads, |name| {
            (name == KEYS && lacks_keys) || (name == TUPLES && lacks_images)
        })?;
    }
    // What went with a CRD is only in Trustee, so after a loss of storage it is put back as we last wrote it.
    let inherited = |contents: &Contents| {
        let mut inherited = contents.inherited();
        for (account, list) in [(IMAGES, TUPLES), (ACCESS, KEYS)] {
            if has_lost && ![account, list].iter().any(|name| inherited.values.contains_key(name)) {
                inherited.values.extend(presumed.values.get(account).map(|value| (account, value.clone())));
            }
        }
        inherited
    };
    let mut desired = planner.desired(&inherited(&contents));
    let (keys, pcrs) = (desired.keep_keys.is_some(), desired.keep_pcrs.is_some());
    if keys || pcrs {
        add_values(&mut contents, planner, reads, |name| if is_about_keys(name) { keys } else { pcrs })?;
        // Without a list, what Trustee has lost is put back as we last wrote it.
        let (mut inherited, Approved { keys_unknown, images_unknown, .. }) = (inherited(&contents), planner.approved);
        for (name, value) in &presumed.values {
            let keys_unknown = keys_unknown.as_ref().or(planner.approved.upstream_keys.as_ref().err());
            let unknown = if is_about_keys(name) { keys_unknown } else { images_unknown.as_ref() };
            if unknown.is_some() {
                inherited.values.entry(name).or_insert_with(|| value.clone());
            }
        }
        desired = planner.desired(&inherited);
    }
    Ok((contents, desired))
}

/// Adds to `contents` the values that are needed and that it lacks.
fn add_values(
    contents: &mut Contents,
    planner: &Planner,
    reads: &Reads,
    is_needed: impl Fn(&str) -> bool,
) -> Result<(), Unread> {
    let is_ours = |name: &str| planner.is_alone() || !is_upstreams(name);
    // The operator's lists never feed ours. But the last release kept its keys only under that name.
    let has_only_list = contents.recorded(ACCESS).is_empty() && !contents.recorded(KEYS).is_empty();
    let lacking = NAMES.into_iter().filter(|name| is_needed(name) && !contents.values.contains_key(name));
    for (name, stored) in reads.get(lacking.filter(|name| is_ours(name) || (*name == KEYS && has_only_list)))? {
        if is_ours(name) || contents.has_written(name, stored) {
            contents.values.insert(name, stored.clone());
        }
    }
    Ok(())
}

/// Replaces a damaged record. Only we write copies, so they tell as well what we wrote.
fn record_from_copies(contents: &Contents, owner: &Owner, reads: &Reads) -> Result<Record, Unread> {
    let mut digests = BTreeMap::new();
    for (name, stored) in contents.values.iter().filter(|(name, _)| !is_private(name)) {
        let digest = match reads.one(&values::copy_name(name))? {
            Stored::Value(copy) => {
                serde_json::from_str(copy).ok().and_then(|it: Value| it["digest"].as_str()?.parse().ok())
            }
            Stored::Unreadable => Some(stored.text().map(Digest::of).unwrap_or_default()),
            Stored::Absent => None,
        };
        digests.extend(digest.map(|digest| ((*name).to_owned(), vec![digest])));
    }
    Ok(Record::new(owner, digests))
}
