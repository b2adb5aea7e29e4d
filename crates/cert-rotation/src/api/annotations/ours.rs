//! Our own annotations.

use handover_common::duration;
use rustls::pki_types::ServerName;

use super::{
    KEYS, PREFIX, TlsProbe,
    builder::{Builder, list, quote},
};
use crate::{
    source::{Scope, SourceId, SourceKind},
    workload::Kind,
};

/// Parts of the names of CSI drivers that hand out certificates.
const CERTIFICATE_DRIVERS: [&str; 4] = ["cert-manager", "secrets-store", "spiffe", "secrets.stackable"];

/// Returns whether they opt the workload in.
pub(super) fn read(builder: &mut Builder<'_>) -> bool {
    for key in builder.input.annotations.keys().filter_map(|key| key.strip_prefix(PREFIX)) {
        if !KEYS.contains(&key) {
            builder.opt_in.warn(format!("{PREFIX}{key} is not a known workload annotation"));
        }
    }
    let on_template = builder.input.template.annotations();
    if let Some(key) = KEYS.iter().find(|key| on_template.contains_key(&format!("{PREFIX}{key}"))) {
        builder.opt_in.warn(format!("{PREFIX}{key} belongs on the workload's own metadata, not on its pod template"));
    }
    let asked = sources(builder);
    policy(builder);
    probe(builder);
    if asked {
        let is_issuer = |driver: &&str| CERTIFICATE_DRIVERS.iter().any(|part| driver.contains(part));
        builder.opt_in.csi_driver = builder.input.template.spec.csi_drivers().find(is_issuer).map(Box::from);
    }
    asked
}

fn sources(builder: &mut Builder<'_>) -> bool {
    let auto = parse(builder, "auto", boolean) == Some(Ok(true));
    if auto {
        builder
            .referenced(SourceKind::Secret)
            .for_each(|(_, selection)| selection.scope = selection.scope.max(Some(Scope::Material)));
        if builder.input.borrows_template {
            builder.opt_in.warn(format!("{PREFIX}auto cannot see a template behind workloadRef: use {PREFIX}secrets"));
        }
    }
    let listed =
        [named(builder, "secrets", SourceKind::Secret), named(builder, "configmaps", SourceKind::ConfigMap)].concat();
    let asked = auto || !listed.is_empty();
    listed.into_iter().for_each(|id| builder.select(id).scope = Some(Scope::Everything));
    named(builder, "exclude", SourceKind::Secret).into_iter().for_each(|id| builder.select(id).excluded = true);
    named(builder, "unchecked", SourceKind::Secret).into_iter().for_each(|id| builder.select(id).unchecked = true);
    asked
}

fn named(builder: &mut Builder<'_>, key: &str, kind: SourceKind) -> Vec<SourceId> {
    let (key, annotations) = (format!("{PREFIX}{key}"), builder.input.annotations);
    builder.names(&key, kind, list(annotations.get(&key).map_or("", String::as_str)))
}

/// A pause or a window that we cannot read still blocks: its author did not want a roll at just any time.
fn policy(builder: &mut Builder<'_>) {
    let is_rollout = builder.input.kind == Kind::Rollout;
    let strategy = |text: &str| match text.to_ascii_lowercase().as_str() {
        "template" => Ok(false),
        "restart" if is_rollout => Ok(true),
        _ => Err("write template or, on an Argo Rollout, restart".to_owned()),
    };
    let paused = parse(builder, "paused", boolean).is_some_and(|paused| paused != Ok(false));
    let windows = parse(builder, "window", str::parse).map(Result::unwrap_or_default);
    let delay = parse(builder, "delay", span).and_then(Result::ok);
    let restart = parse(builder, "strategy", strategy).and_then(Result::ok);
    let request = parse(builder, "roll", |text| Ok(handover_common::truncate(text, 64).into())).and_then(Result::ok);

    let policy = &mut builder.opt_in.policy;
    (policy.paused, policy.windows, policy.request) = (paused, windows, request);
    policy.delay = delay.or(policy.delay);
    policy.restart = restart.unwrap_or(policy.restart) || builder.input.borrows_template;
}

fn probe(builder: &mut Builder<'_>) {
    let template = builder.input.template;
    let port = |text: &str| {
        let port = text.parse().ok().or_else(|| template.spec.port(text)).filter(|port| *port > 0);
        port.ok_or_else(|| "write a port's number, or the name of a container port".to_owned())
    };
    let host =
        |text: &str| ServerName::try_from(text).map(|_| text.to_owned()).map_err(|_| "write a host name".to_owned());
    let server_name = parse(builder, "tls-server-name", host).and_then(Result::ok);
    let reload_timeout = parse(builder, "reload-timeout", span).and_then(Result::ok);
    match parse(builder, "tls-port", port) {
        Some(Ok(port)) => builder.opt_in.policy.probe = Some(Box::new(TlsProbe { port, server_name, reload_timeout })),
        None if server_name.is_some() || reload_timeout.is_some() => {
            builder.opt_in.warn(format!("{PREFIX}tls-server-name and reload-timeout need {PREFIX}tls-port"));
        }
        _ => {}
    }
}

/// `None` if the annotation is absent or empty. A value that does not parse gets a warning.
fn parse<T>(
    builder: &mut Builder<'_>,
    key: &str,
    read: impl FnOnce(&str) -> Result<T, String>,
) -> Option<Result<T, ()>> {
    let text = builder.input.annotations.get(&format!("{PREFIX}{key}"))?.trim();
    let warn = |fault| builder.opt_in.warn(format!("{PREFIX}{key} is {}: {fault}", quote(text)));
    (!text.is_empty()).then(|| read(text).map_err(warn))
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
