//! A custom resource, which an apiserver reads only when somebody asks for it.

use anyhow::Result;
use handover_lab::{Objects, TestEnv};
use serde_json::json;

use crate::fixture::Fixture;

pub(crate) const WIDGETS: &str = "widgets.example.com";

/// Restarts the apiservers with widgets among the encrypted resources, and creates the widget `w`.
pub(crate) async fn encrypt_one(env: &TestEnv) -> Result<Objects> {
    let fixture = Fixture::of(env)?;
    for node in &fixture.nodes {
        fixture.set_up(node, &["--resources", &format!("secrets,{WIDGETS}")]).await?;
    }
    fixture.start_apiservers().await?;
    let version =
        json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let names = json!({"kind": "Widget", "plural": "widgets"});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": WIDGETS},
        "spec": {"group": "example.com", "scope": "Namespaced", "names": names, "versions": [version]},
    });
    env.cluster().install_crd(&definition).await?;
    let widgets = env.objects("example.com/v1/widgets");
    widgets.create(&json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "w"}})).await?;
    Ok(widgets)
}
