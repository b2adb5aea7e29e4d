//! Our own annotations.

use handover_common::duration;
use rustls::pki_types::ServerName;

use super::{Draft, Wire, list, quote};
use crate::{
    annotation::PREFIX,
    source::{Scope, SourceId, SourceKind},
    workload::Kind,
};

/// The annotations that a workload may have under `cert-rotation.handover.dev/`.
pub const KEYS: [&str; 14] = [
    "auto",
    "secrets",
    "configmaps",
    "exclude",
    "unchecked",
    "paused",
    "delay",
    "window",
    "roll",
    "strategy",
    "tls-port",
    "tls-server-name",
    "reload-timeout",
    "record",
];

/// Parts of the names of CSI drivers that hand out certificates.
const CERTIFICATE_DRIVERS: [&str; 4] = ["cert-manager", "secrets-store", "spiffe", "secrets.stackable"];

/// Returns whether they opt the workload in.
pub(super) fn read(draft: &mut Draft<'_>) -> bool {
    for key in draft.subject.annotations.keys().filter_map(|key| key.strip_prefix(PREFIX)) {
        if !KEYS.contains(&key) {
            draft.opt_in.complain(format!("{PREFIX}{key} is not one of our workload annotations"));
        }
    }
    let on_template = draft.subject.template.annotations();
    if let Some(key) = KEYS.iter().find(|key| on_template.contains_key(&format!("{PREFIX}{key}"))) {
        draft.opt_in.complain(format!("{PREFIX}{key} belongs on the workload's own metadata, not on its pod template"));
    }
    let asked = sources(draft);
    terms(draft);
    wire(draft);
    if asked {
        let is_issuer = |driver: &&str| CERTIFICATE_DRIVERS.iter().any(|part| driver.contains(part));
        draft.opt_in.csi_driver = draft.subject.template.spec.csi_drivers().find(is_issuer).map(Box::from);
    }
    asked
}

fn sources(draft: &mut Draft<'_>) -> bool {
    let auto = parse(draft, "auto", boolean) == Some(Ok(true));
    if auto {
        draft.referenced(SourceKind::Secret).for_each(|(_, want)| want.scope = want.scope.max(Some(Scope::Material)));
        if draft.subject.borrows_template {
            draft
                .opt_in
                .complain(format!("{PREFIX}auto cannot see a template behind workloadRef: use {PREFIX}secrets"));
        }
    }
    let named =
        [named(draft, "secrets", SourceKind::Secret), named(draft, "configmaps", SourceKind::ConfigMap)].concat();
    let asked = auto || !named.is_empty();
    named.into_iter().for_each(|id| draft.want(id).scope = Some(Scope::Everything));
    named_secrets(draft, "exclude").into_iter().for_each(|id| draft.want(id).excluded = true);
    named_secrets(draft, "unchecked").into_iter().for_each(|id| draft.want(id).unchecked = true);
    asked
}

fn named_secrets(draft: &mut Draft<'_>, key: &str) -> Vec<SourceId> {
    named(draft, key, SourceKind::Secret)
}

fn named(draft: &mut Draft<'_>, key: &str, kind: SourceKind) -> Vec<SourceId> {
    let (key, annotations) = (format!("{PREFIX}{key}"), draft.subject.annotations);
    draft.names(&key, kind, list(annotations.get(&key).map_or("", String::as_str)))
}

/// A pause or a window that we cannot read still holds: its author did not want a roll at just any time.
fn terms(draft: &mut Draft<'_>) {
    let is_rollout = draft.subject.kind == Kind::Rollout;
    let strategy = |text: &str| match text.to_ascii_lowercase().as_str() {
        "template" => Ok(false),
        "restart" if is_rollout => Ok(true),
        _ => Err("write template or, on an Argo Rollout, restart".to_owned()),
    };
    let paused = parse(draft, "paused", boolean).is_some_and(|paused| paused != Ok(false));
    let windows = parse(draft, "window", str::parse).map(Result::unwrap_or_default);
    let delay = parse(draft, "delay", span).and_then(Result::ok);
    let restart = parse(draft, "strategy", strategy).and_then(Result::ok);
    let request = parse(draft, "roll", |text| Ok(handover_common::truncate(text, 64).into())).and_then(Result::ok);

    let policy = &mut draft.opt_in.policy;
    (policy.paused, policy.windows, policy.request) = (paused, windows, request);
    policy.delay = delay.or(policy.delay);
    policy.restart = restart.unwrap_or(policy.restart) || draft.subject.borrows_template;
}

fn wire(draft: &mut Draft<'_>) {
    let template = draft.subject.template;
    let port = |text: &str| {
        let port = text.parse().ok().or_else(|| template.spec.port(text)).filter(|port| *port > 0);
        port.ok_or_else(|| "write a port's number, or the name of a container port".to_owned())
    };
    let host =
        |text: &str| ServerName::try_from(text).map(|_| text.to_owned()).map_err(|_| "write a host name".to_owned());
    let server_name = parse(draft, "tls-server-name", host).and_then(Result::ok);
    let reload_timeout = parse(draft, "reload-timeout", span).and_then(Result::ok);
    match parse(draft, "tls-port", port) {
        Some(Ok(port)) => draft.opt_in.policy.wire = Some(Box::new(Wire { port, server_name, reload_timeout })),
        None if server_name.is_some() || reload_timeout.is_some() => {
            draft.opt_in.complain(format!("{PREFIX}tls-server-name and reload-timeout need {PREFIX}tls-port"));
        }
        _ => {}
    }
}

/// `None` if the annotation is absent or empty. A value that does not parse is complained of.
fn parse<T>(draft: &mut Draft<'_>, key: &str, read: impl FnOnce(&str) -> Result<T, String>) -> Option<Result<T, ()>> {
    let text = draft.subject.annotations.get(&format!("{PREFIX}{key}"))?.trim();
    let complain = |fault| draft.opt_in.complain(format!("{PREFIX}{key} is {}: {fault}", quote(text)));
    (!text.is_empty()).then(|| read(text).map_err(complain))
}

fn boolean(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("write true or false".to_owned()),
    }
}

fn span(text: &str) -> Result<std::time::Duration, String> {
    duration::parse(text).map_err(|_| "write a duration such as 90s or 1h30m".to_owned())
}
