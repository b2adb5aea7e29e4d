//! A chart's `values.schema.json`, from its commented `values.yaml`.

use anyhow::Result;
use serde_json::{Value, json};

use crate::values::{self, Setting};

/// A schema that refuses unknown keys, and values that cannot be right.
pub fn of_chart(name: &str) -> Result<Value> {
    let mut schema = json!({"$schema": "http://json-schema.org/draft-07/schema#"});
    for setting in values::of_chart(name)? {
        let place = setting.path.iter().fold(&mut schema, |group, key| {
            group["type"] = json!("object");
            group["additionalProperties"] = json!(false);
            &mut group["properties"][key]
        });
        *place = of(&setting);
        place["description"] = json!(setting.comment);
    }
    // A chart that depends on this one passes these.
    schema["properties"]["global"] = json!({"type": "object"});
    schema["properties"]["enabled"] = json!({"type": "boolean"});
    Ok(schema)
}

fn of(setting: &Setting) -> Value {
    let list_of = |items: Value| json!({"type": "array", "items": items});
    let path: Vec<&str> = setting.path.iter().map(String::as_str).collect();
    match (path.as_slice(), &setting.default) {
        (["image", "pullPolicy"], _) => json!({"enum": ["Always", "IfNotPresent", "Never"]}),
        // `--set image.tag=2` gives a number.
        (["image", "tag"], _) => json!({"type": ["string", "integer"]}),
        (["image", "digest"], _) => json!({"type": "string", "pattern": "^([a-z0-9]+:[0-9a-f]{32,})?$"}),
        (["log", "format"], _) => json!({"enum": ["text", "json"]}),
        (["log", "level"], _) => json!({"enum": ["error", "warn", "info", "debug", "trace"]}),
        ([.., "maxUnavailable"], _) => json!({"type": ["integer", "string"], "minimum": 0, "pattern": "^[0-9]+%?$"}),
        // An empty name would turn a Role into a ClusterRole.
        (["namespaces" | "ignoreNamespaces"], _) => {
            list_of(json!({"type": "string", "pattern": "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"}))
        }
        // A wildcard here would become a wildcard in the RBAC rules.
        (["encryptedResources"], _) => list_of(json!({"type": "string", "pattern": "^[a-z0-9][-a-z0-9.]*$"})),
        (["reloader", "ignore"], _) => list_of(json!({"type": "string"})),
        ([.., "extraArgs"], _) => list_of(json!({"type": ["string", "number"]})),
        ([.., "allowedHosts" | "disabled" | "insecureRegistries"], _) => list_of(json!({"type": "string"})),
        ([.., "labels" | "alertLabels" | "podLabels" | "annotations" | "podAnnotations" | "selector"], _) => {
            json!({"type": "object", "additionalProperties": {"type": "string"}})
        }
        (_, Value::Array(_)) => list_of(json!({"type": "object"})),
        (_, Value::Object(_)) => json!({"type": "object"}),
        (_, Value::Bool(_)) => json!({"type": "boolean"}),
        (_, Value::Number(_)) => json!({"type": "integer", "minimum": 0}),
        (_, Value::String(_)) => json!({"type": "string"}),
        (_, Value::Null) => json!({}),
    }
}
