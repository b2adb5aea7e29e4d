use serde_json::{Value, json};

use super::*;
use crate::{
    source::{SourceId, SourceKind},
    workload::Kind,
};

/// Four Secrets and a ConfigMap exist. `ignored` and `matched` carry Reloader's annotations of those names.
struct Sources;

impl SourceLookup for Sources {
    fn flags(&self, id: &SourceId) -> Option<SourceFlags> {
        Some(SourceFlags { ignored: &*id.name == "ignored", matched: &*id.name == "matched" })
    }

    fn names(&self, kind: SourceKind) -> impl Iterator<Item = &str> {
        let names: &[&str] =
            if kind == SourceKind::Secret { &["tls", "ignored", "matched", "far.away"] } else { &["conf"] };
        names.iter().copied()
    }
}

fn pod_spec() -> Value {
    json!({
        "volumes": [
            {"name": "a", "secret": {"secretName": "tls"}},
            {"name": "b", "projected": {"sources": [{"secret": {"name": "ignored"}}, {"configMap": {"name": "conf"}}]}},
            {"name": "c", "secret": {"secretName": "unmounted"}},
        ],
        "containers": [{"volumeMounts": [{"name": "a"}, {"name": "b"}], "ports": [{"name": "https", "containerPort": 8443}]}],
        "initContainers": [{"envFrom": [{"secretRef": {"name": "matched"}}]}],
    })
}

fn read(flags: &[&str], own: &[(&str, &str)], on_template: &[(&str, &str)]) -> Option<OptIn> {
    #[derive(clap::Parser)]
    struct Flags {
        #[command(flatten)]
        rules: Rules,
    }
    let annotations = |pairs: &[(&str, &str)]| -> Annotations {
        let expand = |key: &str| key.replace("ours/", PREFIX).replace("R/", "reloader.stakater.com/");
        pairs.iter().map(|(key, value)| (expand(key), (*value).to_owned())).collect()
    };
    let template = json!({"metadata": {"annotations": annotations(on_template)}, "spec": pod_spec()});
    let (template, annotations) = (&serde_json::from_value(template).unwrap(), &annotations(own));
    let input = Input { namespace: "ns", kind: Kind::Deployment, annotations, template, borrows_template: false };
    <Flags as clap::Parser>::parse_from([&["x"], flags].concat()).rules.read(&input)
}

fn followed(flags: &[&str], own: &[(&str, &str)], on_template: &[(&str, &str)]) -> String {
    let follows = read(flags, own, on_template).map(|opt_in| opt_in.resolve(&Sources)).unwrap_or_default();
    follows.iter().map(|follow| &*follow.id.name).collect::<Vec<_>>().join(" ")
}

const RELOADER: &[&str] = &["--reloader-annotations"];

#[test]
fn our_annotations_choose_sources_and_scopes() {
    let own = [
        ("ours/auto", " True\r\n"),
        ("ours/secrets", "matched,\n Other ,"),
        ("ours/configmaps", "conf"),
        ("ours/exclude", "ignored"),
        ("ours/unchecked", "tls"),
    ];
    let opt_in = read(&[], &own, &[]).unwrap();
    let found: Vec<String> = opt_in.resolve(&Sources).iter().map(|f| format!("{} {:?}", f.id, f.scope)).collect();
    let wanted = [
        "secret/matched Everything",
        "secret/other Everything",
        "secret/tls Unchecked",
        "secret/unmounted Material",
        "configmap/conf Everything",
    ];
    assert_eq!((found, opt_in.warnings), (wanted.map(str::to_owned).to_vec(), vec![]));
}

#[test]
fn reloaders_rules_apply_with_their_quirks() {
    type Annotated = &'static [(&'static str, &'static str)];
    let cases: &[(&str, Annotated, &str)] = &[
        ("auto follows what is mounted and not ignored", &[("R/auto", "true")], "matched tls conf"),
        ("auto takes Go's spellings of true", &[("R/auto", "T")], "matched tls conf"),
        ("and no others", &[("R/auto", "yes")], ""),
        ("a typed auto follows its kind", &[("configmap.R/auto", "1")], "conf"),
        ("false does not override a typed auto", &[("R/auto", "false"), ("secret.R/auto", "true")], "matched tls"),
        ("nor a name", &[("R/auto", "false"), ("secret.R/reload", " elsewhere , tls")], "elsewhere tls"),
        ("search needs a match", &[("R/search", "true")], "matched"),
        ("search is exactly true", &[("R/search", "True")], ""),
        ("ignore beats a name", &[("secret.R/reload", "ignored")], ""),
        ("exclude beats auto", &[("R/auto", "true"), ("secrets.exclude.R/reload", "tls, x")], "matched conf"),
        (
            "and a pattern",
            &[("secret.R/reload", ".*"), ("secrets.exclude.R/reload", "tls")],
            "far.away matched unmounted",
        ),
        ("exclude is literal", &[("secret.R/auto", "true"), ("secrets.exclude.R/reload", "t.s")], "matched tls"),
        ("a pattern is anchored", &[("secret.R/reload", "l.")], ""),
        ("but not grouped", &[("secret.R/reload", "t|way")], "far.away tls"),
        ("a broken pattern spares the others", &[("configmap.R/reload", "(,c.nf")], "conf"),
    ];
    for (case, own, wanted) in cases {
        assert_eq!(followed(RELOADER, own, &[]), *wanted, "{case}");
        assert_eq!(followed(&[], own, &[]), "", "{case}, without the flag");
    }
}

#[test]
fn the_template_is_read_only_for_a_kind_that_the_workload_says_nothing_of() {
    let auto = [("R/auto", "true"), ("secrets.exclude.R/reload", "tls")];
    assert_eq!(followed(RELOADER, &[], &auto), "matched tls conf");
    assert_eq!(followed(RELOADER, &[("R/search", "")], &auto), "");
    assert_eq!(followed(RELOADER, &[("secret.R/auto", "false")], &auto), "conf");
}

#[test]
fn reloaders_flags_have_their_effect() {
    let with = |flag, own| followed(&["--reloader-annotations", flag], own, &[]);
    assert_eq!(with("--auto-reload-all", &[]), "matched tls conf");
    assert_eq!(with("--auto-reload-all", &[("R/auto", "false")]), "");
    assert_eq!(with("--resources-to-ignore=configMaps", &[("R/auto", "true")]), "matched tls");
    let rename = "--reloader-rename=reloader.stakater.com/auto=example.com/auto";
    assert_eq!(with(rename, &[("example.com/auto", "true")]), "matched tls conf");
    assert_eq!(with(rename, &[("R/auto", "true")]), "");
}

#[test]
fn wave_follows_everything_referenced_and_extras_of_its_own_namespace() {
    let own =
        [("wave.pusher.com/update-on-config-change", "true"), ("wave.pusher.com/extra-secrets", "a,ns/b,other/c")];
    assert_eq!(followed(RELOADER, &own, &[]), "a b ignored matched tls unmounted conf");
    assert!(read(RELOADER, &own, &[]).unwrap().warnings[0].contains("\"other/c\""));
    assert_eq!(read(RELOADER, &[("wave.pusher.com/update-on-config-change", "True")], &[]), None);
}

#[test]
fn a_malformed_annotation_is_named_and_the_rest_still_count() {
    for (key, value) in [
        ("ours/secrets", "a b"),
        ("ours/delay", "5"),
        ("ours/window", "at night"),
        ("ours/paused", "maybe"),
        ("ours/tls-port", "70000"),
        ("ours/reload-timeout", "1m"),
        ("ours/strategy", "restart"),
        ("ours/atuo", "true"),
        ("deployment.R/pause-period", "soon"),
        ("secret.R/reload", "((a{999}){999}){999}"),
    ] {
        let opt_in = read(RELOADER, &[("ours/auto", "true"), ("configmap.R/auto", "true"), (key, value)], &[]).unwrap();
        let name = key.rsplit('/').next().unwrap();
        assert!(matches!(&opt_in.warnings[..], [only] if only.contains(name)), "{key}: {:?}", opt_in.warnings);
        assert_eq!(opt_in.resolve(&Sources).len(), 5, "{key}");
    }
}

#[test]
fn a_pause_or_window_that_cannot_be_read_still_blocks() {
    let policy =
        read(&[], &[("ours/auto", "true"), ("ours/paused", "maybe"), ("ours/window", "?")], &[]).unwrap().policy;
    assert!(policy.paused);
    assert_eq!(policy.windows.unwrap().next_open(jiff::Timestamp::UNIX_EPOCH), None);
}

#[test]
fn a_port_may_be_named() {
    let opt_in = read(&[], &[("ours/auto", "true"), ("ours/tls-port", "https")], &[]).unwrap();
    assert_eq!(opt_in.policy.probe.unwrap().port, 8443);
}
