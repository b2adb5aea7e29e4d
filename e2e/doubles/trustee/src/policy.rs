//! Evaluates policies as Trustee does, with regorus.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use regorus::Engine;
use serde_json::Value;

/// The claim `executables` that an attestation policy gives `claims`.
pub fn executables(rego: &str, values: &BTreeMap<String, Value>, claims: &Value) -> Result<u64> {
    let (mut engine, values) = (Engine::new(), values.clone());
    let query = move |arguments: Vec<regorus::Value>| {
        let name = arguments.first().context("no name")?.as_string()?.to_string();
        regorus::Value::from_json_str(&values.get(&name).unwrap_or(&Value::Null).to_string())
    };
    engine.add_extension("query_reference_value".to_owned(), 1, Box::new(query))?;
    evaluate(engine, rego, claims, "trust_claims")?["executables"].as_u64().context("the policy gave no verdict")
}

/// Whether a resource policy lets the bearer of a token with these claims in.
pub fn allows(rego: &str, token: &Value) -> Result<bool> {
    Ok(evaluate(Engine::new(), rego, token, "allow")? == true)
}

fn evaluate(mut engine: Engine, rego: &str, input: &Value, rule: &str) -> Result<Value> {
    engine.add_policy("policy.rego".to_owned(), rego.to_owned())?;
    engine.set_input_json(&input.to_string())?;
    Ok(serde_json::to_value(engine.eval_rule(format!("data.policy.{rule}"))?)?)
}
