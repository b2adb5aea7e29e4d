//! Takes rights away from a running controller, and gives them back.

use anyhow::{Context, Result, ensure};
use handover_lab::until;
use serde_json::{Value, json};

use crate::{
    NAME,
    fixture::{Fixture, items},
};

/// Takes a verb on a resource out of the controller's Role, and returns the rules as they were.
pub async fn withhold(fixture: &Fixture, resource: &str, verb: &str) -> Result<Value> {
    let mut role = fixture.objects("rbac.authorization.k8s.io/v1/roles").list().await?.pop().context("no Role")?;
    let before = role["rules"].clone();
    for rule in role["rules"].as_array_mut().into_iter().flatten() {
        if items(&rule["resources"]).any(|listed| listed == resource) {
            rule["verbs"] = items(&rule["verbs"]).filter(|listed| *listed != verb).cloned().collect();
        }
    }
    set_rules(fixture, &role["rules"]).await?;
    let account = format!("--as=system:serviceaccount:{0}:{0}-{NAME}", fixture.namespace);
    until("the right to go", async || {
        let answer = fixture.env.kubectl(&["auth", "can-i", verb, resource, &account], "").await;
        ensure!(answer.is_err(), "it is still granted");
        Ok(before.clone())
    })
    .await
}

pub async fn set_rules(fixture: &Fixture, rules: &Value) -> Result<()> {
    let name = format!("{0}-{NAME}:{0}", fixture.namespace);
    fixture.objects("rbac.authorization.k8s.io/v1/roles").patch(&name, &json!({"rules": rules})).await.map(drop)
}
