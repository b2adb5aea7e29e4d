//! Reloader's annotations, by Reloader's rules, quirks included.

use clap::builder::BoolishValueParser;
use handover_common::duration;
use regex_lite::RegexBuilder;

use super::{
    builder::{Annotations, Builder, list, quote},
    reloader_rules::{Patterns, SourceFlags, Trigger},
};
use crate::{
    parse::{self, is_name},
    source::{SourceId, SourceKind},
    workload::Kind,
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
    /// Also read the annotations of Reloader and Wave. The other flags of this group need it.
    #[arg(long, env = "HANDOVER_RELOADER_ANNOTATIONS", value_parser = BoolishValueParser::new())]
    pub reloader_annotations: bool,
    /// Treat every workload as if it had Reloader's `auto` annotation, unless it opts out.
    #[arg(long, env = "HANDOVER_AUTO_RELOAD_ALL", value_parser = BoolishValueParser::new())]
    #[arg(requires = "reloader_annotations")]
    pub auto_reload_all: bool,
    /// Do not follow these kinds through Reloader's annotations.
    #[arg(long, env = "HANDOVER_RESOURCES_TO_IGNORE", value_enum, ignore_case = true, value_delimiter = ',')]
    #[arg(requires = "reloader_annotations", value_name = "KINDS")]
    pub resources_to_ignore: Vec<SourceKind>,
    /// Through Reloader's annotations, follow only the Secrets and ConfigMaps with these labels.
    #[arg(long, env = "HANDOVER_RESOURCE_LABEL_SELECTOR", value_parser = parse::selector)]
    #[arg(requires = "reloader_annotations", value_name = "SELECTOR")]
    pub resource_label_selector: Option<String>,
    /// Read one of Reloader's annotations under another key. It replaces flags such as `--auto-annotation`.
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
    pub fn flags(&self, annotations: Option<&Annotations>) -> SourceFlags {
        let is_true = |key| annotations.and_then(|annotations| self.get(annotations, key)) == Some("true");
        SourceFlags { ignored: is_true(IGNORE), matched: is_true(MATCH) }
    }
}

/// Returns whether they opt the workload in.
pub(super) fn read(builder: &mut Builder<'_>, args: &ReloaderArgs) -> bool {
    let followed = TYPED.iter().filter(|keys| !args.resources_to_ignore.contains(&keys.kind));
    let asked = followed.filter(|keys| read_kind(builder, args, keys)).count() > 0;
    let own = builder.input.annotations;
    if let Some(period) = args.get(own, PAUSE_PERIOD).filter(|_| asked && builder.input.kind == Kind::Deployment) {
        match duration::parse(period) {
            Ok(period) => builder.opt_in.policy.delay = Some(period),
            Err(error) => builder.opt_in.warn(format!("{PAUSE_PERIOD}: {error}")),
        }
    }
    builder.opt_in.policy.restart = builder.input.kind == Kind::Rollout && args.get(own, STRATEGY) == Some("restart");
    asked
}

fn read_kind(builder: &mut Builder<'_>, args: &ReloaderArgs, keys: &Typed) -> bool {
    let own = builder.input.annotations;
    let has_own = [keys.reload, SEARCH, AUTO, keys.auto].iter().any(|key| args.get(own, key).is_some());
    let annotations = if has_own { own } else { builder.input.template.annotations() };
    let get = |key| args.get(annotations, key).unwrap_or_default();
    let excluded: Vec<String> = list(args.get(own, keys.exclude).unwrap_or_default()).map(str::to_owned).collect();
    let is_excluded = |id: &SourceId| excluded.iter().any(|name| **name == *id.name);

    let mut auto = args.auto_reload_all && get(AUTO).is_empty() && get(keys.auto).is_empty();
    for key in [AUTO, keys.auto] {
        match get(key) {
            "1" | "t" | "T" | "true" | "True" | "TRUE" => auto = true,
            "" | "0" | "f" | "F" | "false" | "False" | "FALSE" => {}
            other => builder.opt_in.warn(format!("{key} is {}, which Reloader treats as false", quote(other))),
        }
    }
    let trigger = if auto { Some(Trigger::Always) } else { (get(SEARCH) == "true").then_some(Trigger::IfMatched) };
    (builder.referenced(keys.kind))
        .filter(|(id, selection)| selection.reference.is_some_and(|reference| reference.mounted) && !is_excluded(id))
        .for_each(|(_, selection)| selection.reloader = trigger);

    let mut expressions = Vec::new();
    for pattern in
        builder.first(keys.reload, get(keys.reload).split(',').map(str::trim).filter(|item| !item.is_empty()))
    {
        // A plain name needs no search through the namespace.
        if is_name(pattern) && !pattern.contains('.') {
            let id = SourceId::new(keys.kind, pattern);
            if !is_excluded(&id) {
                builder.select(id).reloader = Some(Trigger::Always);
            }
            continue;
        }
        // Reloader adds no group, so `a|b` means "starts with a, or ends with b".
        match RegexBuilder::new(&format!("^{pattern}$")).size_limit(COMPILED_PATTERN_BYTES).build() {
            Ok(expression) => expressions.push(expression),
            Err(error) => {
                builder.opt_in.warn(format!("{}: {} is not a valid pattern: {error}", keys.reload, quote(pattern)));
            }
        }
    }
    if !expressions.is_empty() {
        builder.opt_in.patterns.push(Patterns { kind: keys.kind, expressions, excluded });
    }
    trigger.is_some() || !get(keys.reload).trim().is_empty()
}
