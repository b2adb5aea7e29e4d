//! The charts and the plain manifests, with the real Helm on a real apiserver. No controller runs here.

mod examples;
mod install_guide;
mod lifecycle;
mod moving;
mod pcr_store;
mod plain;
mod rights;
mod rollback;
mod values;

use anyhow::{Context, Result, ensure};
use handover_lab::TestEnv;
use serde_json::{Value, json};

fn main() -> std::process::ExitCode {
    handover_lab::harness::test(
        [
            install_guide::all(),
            lifecycle::all(),
            pcr_store::all(),
            plain::all(),
            moving::all(),
            rights::all(),
            rollback::all(),
            values::all(),
        ]
        .concat(),
    )
}

/// Nothing here changes trust material, so there is no safety rule to watch.
async fn no_rule(_: &TestEnv) -> Result<()> {
    Ok(())
}

/// Checks that something was refused, and why.
fn refused<T>(result: Result<T>, cause: &str) -> Result<()> {
    let error = format!("{:#}", result.err().with_context(|| format!("it was accepted, in spite of {cause}"))?);
    ensure!(error.contains(cause), "it was refused, but not for {cause}: {error}");
    Ok(())
}

fn of_kind<'a>(objects: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| object["kind"] == kind)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Has the apiserver validate and admit a manifest, and store nothing.
async fn dry_run(env: &TestEnv, manifest: &str) -> Result<()> {
    let apply = ["apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-"];
    env.kubectl(&apply, manifest).await.map(drop)
}

/// Several objects as one manifest.
fn stream<'a>(objects: impl IntoIterator<Item = &'a Value>) -> String {
    objects.into_iter().map(|object| format!("---\n{object}\n")).collect()
}

/// Makes the test's namespace refuse any pod that is not at the restricted Pod Security level.
async fn restrict(env: &TestEnv) -> Result<()> {
    let label = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    env.cluster().objects("v1/namespaces").patch(env.namespace(), &label).await?;
    let unrestricted = json!({"containers": [{"name": "any", "image": "any"}]});
    handover_lab::until("Pod Security", async || refused(admit(env, &unrestricted).await, "restricted")).await
}

/// Pod Security only warns about a workload, so it is asked about the pod.
async fn admit(env: &TestEnv, spec: &Value) -> Result<()> {
    dry_run(env, &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}).to_string())
        .await
}
