//! A chart's `values.schema.json`, from the shape of its `values.yaml`.

use serde_json::{Map, Value, json};

/// Values that are handed to Kubernetes as they are, so that their defaults do not show all that they may hold.
const OPEN: [&str; 3] = ["resources", "podSecurityContext", "securityContext"];

/// A schema that refuses unknown keys and values of another type than the default's.
pub fn of_values(values: &Value) -> Value {
    let mut schema = of("", values);
    schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    // Helm adds it when the chart is a dependency of another.
    schema["properties"]["global"] = json!({"type": "object"});
    schema
}

fn of(key: &str, default: &Value) -> Value {
    match default {
        Value::Null => json!({}),
        Value::Bool(_) => json!({"type": "boolean"}),
        Value::Number(_) if key == "maxUnavailable" => json!({"type": ["integer", "string"]}),
        Value::Number(_) => json!({"type": "integer", "minimum": 0}),
        // `--set image.tag=2` gives a number.
        Value::String(_) if key == "tag" => json!({"type": ["string", "integer"]}),
        Value::String(_) => json!({"type": "string"}),
        Value::Array(_) => json!({"type": "array"}),
        Value::Object(fields) if fields.is_empty() || OPEN.contains(&key) || key == "nodeSelector" => {
            json!({"type": "object"})
        }
        Value::Object(fields) => {
            let properties: Map<_, _> = fields.iter().map(|(key, default)| (key.clone(), of(key, default))).collect();
            json!({"type": "object", "additionalProperties": false, "properties": properties})
        }
    }
}
