//! Decides what to do about each of upstream's images. An image is its digest, whatever either side calls it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use kube::ResourceExt;

use super::report::Action;
use crate::{
    api::{ApprovedImage, ImportHistory, Past},
    boot::{event::Digest, prediction::Prediction},
    upstream::UpstreamImage,
};

/// An image of upstream's.
#[derive(Debug, Clone)]
pub struct SourceImage {
    /// The object.
    pub image: UpstreamImage,
    /// Its values, or why there are none to use.
    pub values: Result<Prediction, String>,
}

/// What to do about one image.
#[derive(Debug, PartialEq)]
pub struct Step {
    /// Its name upstream, or ours if upstream has none.
    pub name: String,
    /// What to report.
    pub action: Action,
    /// Why.
    pub detail: String,
    /// What to write.
    pub write: Option<ImageWrite>,
}

/// A change to an image of ours.
#[derive(Debug, PartialEq)]
#[allow(missing_docs)]
pub enum ImageWrite {
    /// Create it.
    Create { name: String, image: UpstreamImage, values: Option<Prediction> },
    /// Add the values to its status. With `annotate`, do so even if it does not ask to keep them.
    Fill { name: String, digest: String, values: Prediction, annotate: bool },
}

/// Whether this is `sha256:` and a digest in lower case.
pub fn is_digest(text: &str) -> bool {
    text.strip_prefix("sha256:").is_some_and(|hex| hex.parse::<Digest>().is_ok_and(|it| it.to_string() == hex))
}

/// `again` names the images to approve, whatever was withdrawn.
pub fn plan(
    sources: &[SourceImage],
    ours: &[ApprovedImage],
    known: &ImportHistory,
    again: &[String],
) -> Result<Vec<Step>> {
    for name in again {
        let is_approved_upstream = sources.iter().any(|it| it.image.name == *name && !it.image.is_withdrawn);
        ensure!(is_approved_upstream, "--again {name}: upstream approves no image of that name");
    }
    // Of several for one digest, the first is imported.
    let mut sources = Vec::from_iter(sources);
    sources.sort_by_key(|it| (!again.contains(&it.image.name), it.values.is_err()));
    let mut planner =
        ImportPlanner { ours, known, names: ours.iter().map(ResourceExt::name_any).collect(), new: [].into() };
    let mut steps = Vec::from_iter(sources.iter().map(|it| planner.step(it, again.contains(&it.image.name))));

    let is_approved_upstream =
        |digest: &str| sources.iter().any(|it| it.image.digest() == digest && !it.image.is_withdrawn);
    let left = ours.iter().filter(|it| it.metadata.deletion_timestamp.is_none() && known.0.contains_key(it.digest()));
    steps.extend(left.filter(|image| !is_approved_upstream(image.digest())).map(|image| Step {
        name: image.name_any(),
        action: Action::Skip,
        detail: "upstream does not approve it, and it stays approved here until you delete it".to_owned(),
        write: None,
    }));
    steps.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(steps)
}

struct ImportPlanner<'a> {
    ours: &'a [ApprovedImage],
    known: &'a ImportHistory,
    /// Those that are taken.
    names: BTreeSet<String>,
    /// By digest, the name of each image that this run writes.
    new: BTreeMap<String, String>,
}

impl ImportPlanner<'_> {
    fn step(&mut self, source: &SourceImage, again: bool) -> Step {
        let (action, detail, write) = self.decide(source, again);
        if let Some(ImageWrite::Create { name, .. } | ImageWrite::Fill { name, .. }) = &write {
            self.names.insert(name.clone());
            self.new.insert(source.image.digest().to_owned(), name.clone());
        }
        Step { name: source.image.name.clone(), action, detail, write }
    }

    fn decide(&self, source: &SourceImage, again: bool) -> (Action, String, Option<ImageWrite>) {
        let (SourceImage { image, values }, digest) = (source, source.image.digest());
        let leave = |action, detail: &str| (action, detail.to_owned(), None);
        if image.is_withdrawn {
            return leave(Action::Skip, "it is being deleted");
        }
        if !(image.reference.contains('@') && is_digest(digest)) {
            return leave(Action::Fail, "its reference does not end in a SHA-256 digest");
        }
        if let Some(name) = self.new.get(digest) {
            return leave(Action::Unchanged, &format!("it is the same image as {name}"));
        }
        let approvals = self.ours.iter().filter(|it| it.digest() == digest && it.metadata.deletion_timestamp.is_none());
        let best = approvals.max_by_key(|it| (has_imported(it), it.keeps_imported(), it.name_any() == image.name));
        if let Some(ours) = best {
            return existing(source, ours, again);
        }
        let flag = format!("--again {}", image.name);
        match self.known.0.get(digest).filter(|_| !again) {
            Some(Past::Approved) => {
                return leave(Action::Withdrawn, &format!("it was withdrawn here: {flag} brings it back"));
            }
            Some(Past::Unknown) => {
                let advice = format!("approve it with {flag}, or withdraw it upstream too");
                return leave(Action::Fail, &format!("no record tells whether it was withdrawn here: {advice}"));
            }
            None => {}
        }
        let suffix = digest.trim_start_matches("sha256:");
        let names =
            [image.name.clone(), format!("{}-{suffix:.12}", format!("{:.240}", image.name).trim_end_matches('.'))];
        let Some(name) = names.into_iter().find(|name| !self.names.contains(name)) else {
            return leave(Action::Fail, "pcr-store's image of that name is for another image, or is being deleted");
        };
        let (action, mut detail) = match values {
            Ok(_) => (Action::Import, "its events replay".to_owned()),
            Err(why) => (Action::Recompute, format!("{why}, so it is left to be computed from its registry")),
        };
        if name != image.name {
            detail += &format!("; its name is taken, so it is imported as {name}");
        }
        (action, detail, Some(ImageWrite::Create { name, image: image.clone(), values: values.clone().ok() }))
    }
}

/// Imported values leave PCR 7 unchecked, so only an image that asks for them gets them.
fn existing(
    SourceImage { image, values }: &SourceImage,
    ours: &ApprovedImage,
    again: bool,
) -> (Action, String, Option<ImageWrite>) {
    let name = ours.name_any();
    let detail = match values {
        Ok(values) if !has_imported(ours) && (again || ours.keeps_imported()) => {
            let write =
                ImageWrite::Fill { name, digest: ours.digest().to_owned(), values: values.clone(), annotate: again };
            return (Action::Import, "its events replay".to_owned(), Some(write));
        }
        Ok(_) if !has_imported(ours) => {
            format!("pcr-store's image {name} does not keep imported values: --again {} adds them", image.name)
        }
        Err(why) if !has_imported(ours) => format!("{why}, so pcr-store's image {name} is computed from its registry"),
        _ if name != image.name => format!("it is imported as {name}"),
        _ => String::new(),
    };
    (Action::Unchanged, detail, None)
}

fn has_imported(image: &ApprovedImage) -> bool {
    image.keeps_imported() && image.predictions().any(|stored| stored.imported && stored.is_sound())
}
