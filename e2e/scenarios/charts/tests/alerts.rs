//! The alerts, in Prometheus's own rule engine. Their cases are in `alerts/`.

#![cfg(test)]

use std::{
    collections::BTreeSet,
    path::Path,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result};
use handover_lab::{
    need::{self, Need},
    output,
    workspace::root,
};
use handover_packaging::{NAMES, helm, read, read_yaml};
use regex_lite::Regex;
use serde_json::{Value, json};

const CASES: &str = "e2e/scenarios/charts/alerts";

const PROMTOOL: &[Need] = &[Need::Program("promtool")];

fn main() -> ExitCode {
    need::main(vec![
        test("the_rules_are_valid_and_pass_their_cases", PROMTOOL, the_rules_are_valid_and_pass_their_cases),
        test(
            "each_alert_has_a_runbook_entry_a_case_that_fires_and_one_that_does_not",
            &[],
            each_alert_has_a_runbook_entry_a_case_that_fires_and_one_that_does_not,
        ),
        test("each_metric_of_an_alert_is_on_its_dashboard", &[], each_metric_of_an_alert_is_on_its_dashboard),
        test("a_release_alerts_on_its_own_series_alone", PROMTOOL, a_release_alerts_on_its_own_series_alone),
        test("alerts_can_be_left_out_changed_and_labelled", &[], alerts_can_be_left_out_changed_and_labelled),
    ])
}

fn test<F: Future<Output = Result<()>> + 'static>(name: &str, needs: &[Need], test: fn() -> F) -> need::Trial {
    need::test(name, needs, move || tokio::runtime::Runtime::new()?.block_on(test()))
}

async fn promtool(command: &[&str], file: &Path) -> Result<()> {
    let mut promtool = Command::new("promtool");
    promtool.args(command).arg(file);
    output(promtool, "").await.map(drop)
}

fn each<'a>(list: &'a Value, key: &'a str) -> impl Iterator<Item = &'a Value> {
    list.as_array().into_iter().flatten().flat_map(move |item| item[key].as_array().into_iter().flatten())
}

fn alerts(name: &str) -> Result<Vec<Value>> {
    Ok(each(&read_yaml::<Value>(&format!("deploy/{name}/alerts.yaml"))?["groups"], "rules").cloned().collect())
}

fn words(pattern: &str, text: &str) -> BTreeSet<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect()
}

async fn the_rules_are_valid_and_pass_their_cases() -> Result<()> {
    for name in NAMES {
        promtool(&["check", "rules"], &root().join(format!("deploy/{name}/alerts.yaml"))).await?;
    }
    for file in fs_err::read_dir(root().join(CASES))? {
        promtool(&["test", "rules"], &file?.path()).await?;
    }
    Ok(())
}

async fn each_alert_has_a_runbook_entry_a_case_that_fires_and_one_that_does_not() -> Result<()> {
    let mut cases = BTreeSet::new();
    for name in NAMES.into_iter().chain(["shared"]) {
        for case in each(&read_yaml::<Value>(&format!("{CASES}/{name}.yaml"))?["tests"], "alert_rule_test") {
            let fires = case["exp_alerts"][0].is_object();
            cases.insert((case["alertname"].as_str().context("a case names no alert")?.to_owned(), fires));
        }
    }
    let all = NAMES.map(alerts).into_iter().collect::<Result<Vec<_>>>()?.concat();
    let names: BTreeSet<_> = all.iter().filter_map(|alert| alert["alert"].as_str().map(str::to_owned)).collect();
    for name in NAMES {
        let page = format!("docs/{name}/troubleshooting.md");
        let entries = words(r"(?m)^### (Handover\w+)$", &read(&page)?);
        let links = alerts(name)?.into_iter().map(|alert| alert["annotations"]["runbook"].as_str().map(str::to_owned));
        let anchors = entries.iter().map(|entry| Some(format!("{page}#{}", entry.to_lowercase())));
        assert_eq!(BTreeSet::from_iter(links), BTreeSet::from_iter(anchors));
    }
    assert_eq!(cases, names.iter().flat_map(|name| [(name.clone(), false), (name.clone(), true)]).collect());
    Ok(())
}

/// The dashboards' queries are run against what the controllers really export, so this ties the alerts to that too.
async fn each_metric_of_an_alert_is_on_its_dashboard() -> Result<()> {
    for name in NAMES {
        let metrics = |file| anyhow::Ok(words(r"(handover_\w+)\{", &read(&format!("deploy/{name}/{file}"))?));
        let (watched, shown) = (metrics("alerts.yaml")?, metrics("dashboard.json")?);
        assert!(!watched.is_empty() && watched.is_subset(&shown), "{name}: {:?}", watched.difference(&shown));
    }
    Ok(())
}

async fn rule(name: &str, values: Value) -> Result<Value> {
    Ok(helm::find(&helm::render(name, "first", "here", &values).await?, "PrometheusRule")?["spec"].clone())
}

async fn a_release_alerts_on_its_own_series_alone() -> Result<()> {
    let values = json!({"prometheusRule": {"enabled": true}, "serviceMonitor": {"enabled": true}});
    for name in NAMES {
        for alert in each(&rule(name, values.clone()).await?["groups"], "rules") {
            let query = alert["expr"].as_str().context("no query")?;
            let selectors = words(r"(handover_\w+|up)\b *[^\w{,)= ]", query);
            assert!(selectors.is_empty(), "{query} has a metric without labels");
            assert_eq!(
                query.matches('{').count(),
                query.matches(r#"handover_release="here/first""#).count(),
                "{query}"
            );
        }
    }
    let folder = tempfile::tempdir()?;
    fs_err::write(folder.path().join("rules.json"), rule("pcr-store", values).await?.to_string())?;
    let healthy = |metric| json!({"series": format!(r#"{metric}{{job="pcr-store", handover_release="here/second"}}"#), "values": "1x20"});
    let firing = r#"{alertname="HandoverControllerDown", handover_release="here/first"}"#;
    let case = json!({"rule_files": ["rules.json"], "tests": [{
        "interval": "1m",
        "input_series": (["up", "handover_leader", "handover_ready"].map(healthy)),
        "promql_expr_test": [{
            "expr": r#"count by (alertname, handover_release) (ALERTS{alertstate="firing"})"#,
            "eval_time": "15m",
            "exp_samples": [{"labels": firing, "value": 1}],
        }],
    }]});
    fs_err::write(folder.path().join("case.json"), case.to_string())?;
    promtool(&["test", "rules"], &folder.path().join("case.json")).await
}

async fn alerts_can_be_left_out_changed_and_labelled() -> Result<()> {
    let settings = json!({
        "enabled": true,
        "disabled": ["HandoverControllerDown", "HandoverReconcilesFailing", "HandoverThrottled", "HandoverWatchDown"],
        "overrides": {"HandoverTrusteeOutOfStep": {"for": "1m", "labels": {"team": "b"}}},
        "alertLabels": {"team": "a"},
        "runbookUrl": "https://docs.example/alerts",
    });
    let rules = &rule("pcr-store", json!({"prometheusRule": settings})).await?["groups"][0]["rules"];
    assert_eq!(rules[0]["annotations"]["runbook_url"], "https://docs.example/alerts#handovertrusteeoutofstep");
    assert_eq!(json!([rules[0]["for"], rules[0]["labels"]]), json!(["1m", {"severity": "critical", "team": "b"}]));
    assert_eq!(rules[1]["labels"], json!({"severity": "warning", "team": "a"}));
    Ok(())
}
