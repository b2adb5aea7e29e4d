//! The script with which the release workflow begins.
#![cfg(test)]

use std::process::Command;

use anyhow::Result;
use handover_lab::{output, workspace::root};

async fn plan(registry: &str, has_login: bool) -> Result<String> {
    let chart: serde_json::Value = handover_packaging::read_yaml("charts/kms-hsm/Chart.yaml")?;
    let mut command = Command::new(root().join(".github/release-plan.sh"));
    command.arg(format!("kms-hsm-v{}", chart["version"].as_str().unwrap()));
    command.env("REGISTRY", registry).env("HAS_LOGIN", has_login.to_string());
    output(command, "").await
}

#[tokio::test]
async fn the_workflows_own_token_is_for_githubs_registry_alone() -> Result<()> {
    assert!(plan("ghcr.io/team", false).await?.contains("own-token=true"));
    assert!(plan("ghcr.io/team", true).await?.contains("own-token=false"));
    for registry in ["registry.example/team", "ghcr.io.example/team", "registry.example/ghcr.io"] {
        assert!(plan(registry, true).await?.contains("own-token=false"));
        let refusal = format!("{:#}", plan(registry, false).await.unwrap_err());
        assert!(refusal.contains("REGISTRY_PASSWORD"), "{refusal}");
    }
    Ok(())
}
