//! Fills the generated parts of the manual, which stand between two comments in pages that are otherwise written by hand.

mod commands;
mod reasons;
mod resources;

use std::path::Path;

use anyhow::{Context, Result, bail};
use clap::CommandFactory;
use handover_lab::{manual::page, workspace::root};
use handover_runtime::{metric::Metric, process};

use crate::{
    Files, NAMES, read,
    values::{self, Setting},
};

const START: &str = "<!-- generated: ";
const END: &str = "<!-- end of generated -->";

/// Each page that has generated parts, with those up to date.
pub fn files() -> Result<Files> {
    let mut files = Files::new();
    for path in page::files(&root().join("docs"), "md")? {
        let text = fs_err::read_to_string(&path)?;
        if text.lines().any(|line| line.starts_with(START)) {
            let folder = path.parent().and_then(Path::file_name).unwrap_or_default();
            let controller = NAMES.into_iter().find(|name| folder == *name);
            let filled = fill(&text, |name| part(name, controller)).with_context(|| path.display().to_string())?;
            files.insert(path.strip_prefix(root())?.into(), filled);
        }
    }
    Ok(files)
}

fn fill(page: &str, part: impl Fn(&str) -> Result<String>) -> Result<String> {
    let (mut filled, mut lines) = (String::new(), page.lines());
    while let Some(line) = lines.next() {
        filled += &format!("{line}\n");
        if let Some(name) = line.strip_prefix(START).and_then(|rest| rest.strip_suffix(" -->")) {
            let next = lines.find(|line| *line == END || line.starts_with(START));
            next.filter(|line| *line == END).with_context(|| format!("the part {name} lacks its {END}"))?;
            filled += &format!("\n{}\n\n{END}\n", part(name)?.trim());
        }
    }
    Ok(filled)
}

/// In a controller's folder a part is about that controller, and elsewhere about what all four share.
fn part(name: &str, controller: Option<&str>) -> Result<String> {
    Ok(match (name, controller) {
        ("commands", Some(controller)) => commands::of(program(controller)?.0),
        ("resources", Some(controller)) => resources::of(controller)?,
        ("reasons", Some(controller)) => reasons::of(controller)?,
        ("alerts", Some(controller)) => shared_alerts(controller)?,
        ("metrics", Some(controller)) => metrics(program(controller)?.1),
        ("metrics", None) => metrics(process::METRICS),
        ("values", _) => chart_values(controller)?,
        _ => bail!("no part {name} can be generated here"),
    })
}

fn program(name: &str) -> Result<(clap::Command, &'static [Metric])> {
    Ok(match name {
        "cert-rotation" => (cert_rotation::cli::Command::command(), cert_rotation::METRICS),
        "ac-finalizer" => (ac_finalizer::cli::Cli::command(), ac_finalizer::METRICS),
        "kms-hsm" => (kms_hsm::cli::Command::command(), kms_hsm::METRICS),
        "pcr-store" => (pcr_store::cli::Cli::command(), pcr_store::METRICS),
        _ => bail!("no controller is named {name}"),
    })
}

fn metrics(metrics: &[Metric]) -> String {
    let row = |metric: &Metric| [code(metric.name), codes(metric.labels), metric.help.to_owned()];
    table(["Metric", "Labels", "Meaning"], metrics.iter().map(row))
}

/// A chart's own values, or those that are the same in every chart.
fn chart_values(controller: Option<&str>) -> Result<String> {
    let charts = NAMES.map(values::of_chart).into_iter().collect::<Result<Vec<_>>>()?;
    let is_shared = |setting: &Setting| charts.iter().all(|chart| chart.contains(setting));
    let settings = values::of_chart(controller.unwrap_or(NAMES[0]))?;
    let listed = settings.into_iter().filter(|setting| is_shared(setting) == controller.is_none());
    let row = |Setting { path, default, comment }| [code(path.join(".")), code(default), comment];
    Ok(table(["Value", "Default", "Meaning"], listed.map(row)))
}

/// The troubleshooting entries of the alerts that `charts/_handover.tpl` gives this controller.
fn shared_alerts(controller: &str) -> Result<String> {
    let rules = read(&format!("deploy/{controller}/alerts.yaml"))?;
    let entries = read("xtask/packaging/shared-alerts.md")?;
    let has_rule =
        |entry: &&str| entry.lines().next().is_some_and(|alert| rules.contains(&format!("alert: {alert}\n")));
    let entries = String::from_iter(entries.split("### ").filter(has_rule).map(|entry| format!("### {entry}")));
    let namespace = if controller == "kms-hsm" { "kube-system" } else { "handover" };
    Ok(entries.replace("{name}", controller).replace("{namespace}", namespace))
}

fn code(text: impl std::fmt::Display) -> String {
    format!("`{text}`")
}

fn codes(texts: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    Vec::from_iter(texts.into_iter().map(code)).join(", ")
}

fn one_line(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let line =
        |cells: [String; N]| format!("| {} |\n", cells.map(|cell| one_line(&cell).replace('|', "\\|")).join(" | "));
    format!(
        "{}|{}\n{}",
        line(header.map(str::to_owned)),
        "---|".repeat(N),
        String::from_iter(rows.into_iter().map(line))
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_between_the_comments_is_replaced() {
        let part = |name: &str| Ok(table(["A"], [[format!("{name}\n| more")]]));
        let filled = fill(&format!("before\n{START}x -->\nstale\n{END}\nafter\n"), part).unwrap();
        assert_eq!(filled, format!("before\n{START}x -->\n\n| A |\n|---|\n| x \\| more |\n\n{END}\nafter\n"));
        assert_eq!(fill(&filled, part).unwrap(), filled);
        assert!(fill(&format!("{START}x -->\nby hand\n{START}y -->\n{END}\n"), part).is_err());
    }
}
