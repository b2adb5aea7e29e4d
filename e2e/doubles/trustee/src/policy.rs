//! Evaluates policies as Trustee does, with regorus.

use anyhow::{Context, Result, ensure};
use regorus::Engine;
use serde_json::{Value, json};

/// Trustee panics on any other.
const TRUST_CLAIMS: [&str; 8] = [
    "instance-identity",
    "configuration",
    "executables",
    "file-system",
    "hardware",
    "runtime-opaque",
    "storage-opaque",
    "sourced-data",
];

/// An attestation policy's verdict on `claims`, as in a token's `submods.cpu0`. `value` looks up a reference value.
pub fn verdict(
    rego: &str,
    value: impl Fn(&str) -> Result<Option<Value>> + Clone + Send + Sync + 'static,
    claims: &Value,
) -> Result<Value> {
    let mut engine = engine(rego, claims)?;
    let query = move |arguments: Vec<regorus::Value>| {
        let found = value(arguments.first().context("no name")?.as_string()?)?;
        regorus::Value::from_json_str(&found.unwrap_or_default().to_string())
    };
    engine.add_extension("query_reference_value".to_owned(), 1, Box::new(query))?;
    let vector = serde_json::to_value(engine.eval_rule("data.policy.trust_claims".to_owned())?)?;
    let mut worst = 0;
    for (name, claim) in vector.as_object().context("the policy gave no verdict")? {
        ensure!(TRUST_CLAIMS.contains(&name.as_str()), "{name} is no trust claim");
        worst = claim.as_u64().context("a trust claim is no number")?.max(worst);
    }
    let status = match worst {
        0..2 => "none",
        2..32 => "affirming",
        32..96 => "warning",
        _ => "contraindicated",
    };
    let mut verdict = json!({"ear.status": status, "ear.trustworthiness-vector": vector});
    if rego.contains("\nextensions") {
        let extensions = serde_json::to_value(engine.eval_rule("data.policy.extensions".to_owned())?)?;
        for extension in extensions.as_array().context("the extensions are no list")? {
            verdict[extension["name"].as_str().context("an extension has no name")?] = extension["value"].clone();
        }
    }
    Ok(verdict)
}

/// Whether a resource policy serves `path`, which begins with the plugin, to a machine with this verdict.
pub fn allows(rego: &str, verdict: &Value, path: &str) -> Result<bool> {
    let mut engine = engine(rego, &json!({"submods": {"cpu0": verdict}}))?;
    let mut parts = path.split('/');
    let data = json!({"plugin": parts.next(), "resource-path": Vec::from_iter(parts), "query": {}});
    engine.add_data_json(&data.to_string())?;
    Ok(engine.eval_rule("data.policy.allow".to_owned())? == regorus::Value::Bool(true))
}

fn engine(rego: &str, input: &Value) -> Result<Engine> {
    let mut engine = Engine::new();
    engine.add_policy("policy.rego".to_owned(), rego.to_owned())?;
    engine.set_input_json(&input.to_string())?;
    Ok(engine)
}
