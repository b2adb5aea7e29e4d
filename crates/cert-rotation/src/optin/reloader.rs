//! Reloader's annotations, by Reloader's rules, quirks included.

use clap::builder::BoolishValueParser;
use handover_common::duration;
use regex_lite::{Regex, RegexBuilder};

use super::{Draft, is_name, list, quote};
use crate::{
    source::{SourceId, SourceKind},
    workload::{Annotations, Kind},
};

const AUTO: &str = "reloader.stakater.com/auto";
const SEARCH: &str = "reloader.stakater.com/search";
const MATCH: &str = "reloader.stakater.com/match";
const IGNORE: &str = "reloader.stakater.com/ignore";
const PAUSE_PERIOD: &str = "deployment.reloader.stakater.com/pause-period";
const STRATEGY: &str = "reloader.stakater.com/rollout-strategy";

/// The keys that exist once for Secrets and once for ConfigMaps.
struct Typed {
    kind: SourceKind,
    auto: &'static str,
    reload: &'static str,
    exclude: &'static str,
}

const TYPED: [Typed; 2] = [
    Typed {
        kind: SourceKind::Secret,
        auto: "secret.reloader.stakater.com/auto",
        reload: "secret.reloader.stakater.com/reload",
        exclude: "secrets.exclude.reloader.stakater.com/reload",
    },
    Typed {
        kind: SourceKind::ConfigMap,
        auto: "configmap.reloader.stakater.com/auto",
        reload: "configmap.reloader.stakater.com/reload",
        exclude: "configmaps.exclude.reloader.stakater.com/reload",
    },
];

const COMPILED_PATTERN_BYTES: usize = 32 * 1024;

/// The flags that stand for Reloader's.
#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Reloader and Wave")]
pub struct ReloaderArgs {
    /// Honour the annotations of Reloader and Wave.
    #[arg(long, env = "HANDOVER_RELOADER_ANNOTATIONS", value_parser = BoolishValueParser::new())]
    pub reloader_annotations: bool,
    /// Follow every workload whose annotations do not say otherwise.
    #[arg(long, env = "HANDOVER_AUTO_RELOAD_ALL", value_parser = BoolishValueParser::new())]
    #[arg(requires = "reloader_annotations")]
    pub auto_reload_all: bool,
    /// Kinds that Reloader's annotations do not follow.
    #[arg(long, env = "HANDOVER_RESOURCES_TO_IGNORE", value_enum, ignore_case = true, value_delimiter = ',')]
    #[arg(requires = "reloader_annotations", value_name = "KINDS")]
    pub resources_to_ignore: Vec<SourceKind>,
    /// Reloader's annotations follow only Secrets and ConfigMaps with these labels.
    #[arg(long, env = "HANDOVER_RESOURCE_LABEL_SELECTOR", value_parser = crate::cli::selector)]
    #[arg(requires = "reloader_annotations", value_name = "SELECTOR")]
    pub resource_label_selector: Option<String>,
    /// Read one of Reloader's annotations under another key.
    #[arg(long, env = "HANDOVER_RELOADER_RENAME", value_delimiter = ',', value_parser = rename)]
    #[arg(requires = "reloader_annotations", value_name = "USUAL=YOURS")]
    pub reloader_rename: Vec<(String, String)>,
}

fn rename(text: &str) -> Result<(String, String), String> {
    let typed = TYPED.iter().flat_map(|keys| [keys.auto, keys.reload, keys.exclude]);
    let known: Vec<&str> = [AUTO, SEARCH, MATCH, IGNORE, PAUSE_PERIOD, STRATEGY].into_iter().chain(typed).collect();
    match text.split_once('=').map(|(usual, yours)| (usual.trim(), yours.trim())) {
        Some((usual, yours)) if known.contains(&usual) && !yours.is_empty() => Ok((usual.to_owned(), yours.to_owned())),
        _ => Err(format!("write USUAL=YOURS, where USUAL is one of {}", known.join(", "))),
    }
}

impl ReloaderArgs {
    fn get<'a>(&self, annotations: &'a Annotations, usual: &str) -> Option<&'a str> {
        let renamed = self.reloader_rename.iter().find(|(from, _)| from == usual);
        annotations.get(renamed.map_or(usual, |(_, to)| to)).map(String::as_str)
    }

    /// What a source's own annotations say.
    pub fn marks(&self, annotations: Option<&Annotations>) -> Marks {
        let is_true = |key| annotations.and_then(|annotations| self.get(annotations, key)) == Some("true");
        Marks { ignored: is_true(IGNORE), matched: is_true(MATCH) }
    }
}

/// A source's say in Reloader's rules.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Marks {
    pub ignored: bool,
    pub matched: bool,
}

/// A workload's claim on a source.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Claim {
    /// By `search`.
    IfMatched,
    Always,
}

impl Claim {
    /// A source that is gone keeps its place, so that its return with new content rolls.
    pub(super) fn holds(self, marks: Option<Marks>) -> bool {
        marks.is_none_or(|marks| !marks.ignored && (self == Self::Always || marks.matched))
    }
}

/// The regular expressions of one `reload` annotation.
#[derive(Debug, Clone)]
pub(super) struct Patterns {
    pub kind: SourceKind,
    expressions: Vec<Regex>,
    excluded: Vec<String>,
}

impl Patterns {
    pub(super) fn matches(&self, id: &SourceId) -> bool {
        id.kind == self.kind
            && !self.excluded.iter().any(|name| **name == *id.name)
            && self.expressions.iter().any(|expression| expression.is_match(&id.name))
    }
}

impl PartialEq for Patterns {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, &self.excluded) == (other.kind, &other.excluded)
            && self.expressions.iter().map(Regex::as_str).eq(other.expressions.iter().map(Regex::as_str))
    }
}

/// Returns whether they opt the workload in.
pub(super) fn read(draft: &mut Draft<'_>, args: &ReloaderArgs) -> bool {
    let followed = TYPED.iter().filter(|keys| !args.resources_to_ignore.contains(&keys.kind));
    let asked = followed.filter(|keys| read_kind(draft, args, keys)).count() > 0;
    let own = draft.subject.annotations;
    if let Some(period) = args.get(own, PAUSE_PERIOD).filter(|_| asked && draft.subject.kind == Kind::Deployment) {
        match duration::parse(period) {
            Ok(period) => draft.opt_in.policy.delay = Some(period),
            Err(error) => draft.opt_in.complain(format!("{PAUSE_PERIOD}: {error}")),
        }
    }
    draft.opt_in.policy.restart = draft.subject.kind == Kind::Rollout && args.get(own, STRATEGY) == Some("restart");
    asked
}

fn read_kind(draft: &mut Draft<'_>, args: &ReloaderArgs, keys: &Typed) -> bool {
    let own = draft.subject.annotations;
    let has_own = [keys.reload, SEARCH, AUTO, keys.auto].iter().any(|key| args.get(own, key).is_some());
    let annotations = if has_own { own } else { draft.subject.template.annotations() };
    let get = |key| args.get(annotations, key).unwrap_or_default();
    let excluded: Vec<String> = list(args.get(own, keys.exclude).unwrap_or_default()).map(str::to_owned).collect();
    let is_excluded = |id: &SourceId| excluded.iter().any(|name| **name == *id.name);

    let mut auto = args.auto_reload_all && get(AUTO).is_empty() && get(keys.auto).is_empty();
    for key in [AUTO, keys.auto] {
        match get(key) {
            "1" | "t" | "T" | "true" | "True" | "TRUE" => auto = true,
            "" | "0" | "f" | "F" | "false" | "False" | "FALSE" => {}
            other => draft.opt_in.complain(format!("{key} is {}, which Reloader takes for false", quote(other))),
        }
    }
    let claim = if auto { Some(Claim::Always) } else { (get(SEARCH) == "true").then_some(Claim::IfMatched) };
    (draft.referenced(keys.kind))
        .filter(|(id, want)| want.reference.is_some_and(|reference| reference.mounted) && !is_excluded(id))
        .for_each(|(_, want)| want.reloader = claim);

    let mut expressions = Vec::new();
    for pattern in draft.first(keys.reload, get(keys.reload).split(',').map(str::trim).filter(|item| !item.is_empty()))
    {
        // A plain name needs no search through the namespace.
        if is_name(pattern) && !pattern.contains('.') {
            let id = SourceId::new(keys.kind, pattern);
            if !is_excluded(&id) {
                draft.want(id).reloader = Some(Claim::Always);
            }
            continue;
        }
        // Reloader adds no group, so `a|b` means "starts with a, or ends with b".
        match RegexBuilder::new(&format!("^{pattern}$")).size_limit(COMPILED_PATTERN_BYTES).build() {
            Ok(expression) => expressions.push(expression),
            Err(error) => draft.opt_in.complain(format!("{}: {} is no pattern: {error}", keys.reload, quote(pattern))),
        }
    }
    if !expressions.is_empty() {
        draft.opt_in.patterns.push(Patterns { kind: keys.kind, expressions, excluded });
    }
    claim.is_some() || !get(keys.reload).trim().is_empty()
}
