//! A Grafana dashboard, from the rows of panels in `dashboards/`.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::read;

/// The width of Grafana's grid.
const COLUMNS: usize = 24;
/// It also matches the series of a Prometheus that does not add the label.
const SCOPE: &str = r#"handover_release=~"$release""#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Row {
    title: String,
    panels: Vec<Panel>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Panel {
    title: String,
    #[serde(default)]
    about: String,
    unit: Option<String>,
    /// Show the present value, and no graph.
    stat: Option<Stat>,
    /// By their legends.
    queries: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Stat {
    good_from: Option<f64>,
    bad_from: Option<f64>,
    /// Show the legend in place of the value.
    #[serde(default)]
    named: bool,
}

pub fn of(name: &str) -> Result<Value> {
    let mut rows = Vec::new();
    for part in [name, "queue", "shared"] {
        let text = read(&format!("xtask/packaging/dashboards/{part}.yaml"))?;
        rows.extend(serde_saphyr::from_str::<Vec<Row>>(&text.replace("NAME", name).replace("$scope", SCOPE))?);
    }
    let releases = format!(r#"label_values(handover_build_info{{job="{name}"}}, handover_release)"#);
    Ok(json!({
        "uid": format!("handover-{name}"),
        "title": format!("Handover / {name}"),
        "tags": ["handover"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "1m",
        "time": {"from": "now-6h", "to": "now"},
        "templating": {"list": [
            {"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"},
            {
                "name": "release", "label": "Release", "type": "query", "datasource": datasource(), "query": releases,
                "refresh": 2, "multi": true, "includeAll": true, "allValue": ".*",
                "current": {"text": "All", "value": "$__all"},
            },
        ]},
        "panels": lay_out(&rows),
    }))
}

fn datasource() -> Value {
    json!({"type": "prometheus", "uid": "${datasource}"})
}

/// Each row has its present values on one line, and its graphs below, two to a line.
fn lay_out(rows: &[Row]) -> Vec<Value> {
    let (mut placed, mut y) = (Vec::new(), 0);
    let mut line = |panels: Vec<Value>, height: usize| {
        let width = COLUMNS / panels.len();
        for (index, mut panel) in panels.into_iter().enumerate() {
            panel["id"] = json!(placed.len() + 1);
            panel["gridPos"] = json!({"x": index * width, "y": y, "w": width, "h": height});
            placed.push(panel);
        }
        y += height;
    };
    for row in rows {
        line(vec![json!({"type": "row", "title": row.title, "collapsed": false})], 1);
        let (stats, graphs): (Vec<_>, Vec<_>) = row.panels.iter().partition(|panel| panel.stat.is_some());
        for (panels, across, height) in [(stats, 4, 4), (graphs, 2, 8)] {
            panels.chunks(across).for_each(|chunk| line(chunk.iter().map(|panel| panel.json()).collect(), height));
        }
    }
    placed
}

impl Panel {
    fn json(&self) -> Value {
        let instant = self.stat.is_some();
        let targets = self.queries.iter().zip('A'..).map(|((legend, query), id)| {
            let legend = if legend.is_empty() { &self.title } else { legend };
            json!({"refId": id, "expr": query, "legendFormat": legend, "instant": instant, "range": !instant})
        });
        let mut panel = json!({
            "type": if instant { "stat" } else { "timeseries" },
            "title": self.title,
            "description": self.about,
            "datasource": datasource(),
            "targets": targets.collect::<Value>(),
            "fieldConfig": {"defaults": {"unit": self.unit.as_deref().unwrap_or("short")}},
        });
        if let Some(stat) = &self.stat {
            let labelled = self.queries.keys().any(|legend| !legend.is_empty());
            let text = if labelled { "value_and_name" } else { "value" };
            let text = if stat.named { "name" } else { text };
            panel["options"] = json!({"textMode": text, "reduceOptions": {"calcs": ["lastNotNull"]}});
            panel["fieldConfig"]["defaults"]["thresholds"] = json!({"mode": "absolute", "steps": stat.steps()});
        }
        panel
    }
}

impl Stat {
    fn steps(&self) -> Value {
        let step = |color, from: Option<f64>| json!({"color": color, "value": from});
        match (self.good_from, self.bad_from) {
            (good @ Some(_), _) => json!([step("red", None), step("green", good)]),
            (_, bad @ Some(_)) => json!([step("green", None), step("red", bad)]),
            _ => json!([step("text", None)]),
        }
    }
}
