//! Our Helm charts, as the real `helm` renders them.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::{TestEnv, output, programs, until, workspace};

const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// The folder of a chart.
pub fn dir(name: &str) -> PathBuf {
    dir_in(workspace::root(), name)
}

/// The folder of a chart, under the top folder of any commit.
pub fn dir_in(root: &Path, name: &str) -> PathBuf {
    root.join("charts").join(name)
}

/// The `appVersion` of the chart in a folder, which is the default tag of its image.
pub fn app_version(chart: &Path) -> Result<String> {
    let chart: Value = serde_saphyr::from_str(&fs_err::read_to_string(chart.join("Chart.yaml"))?)?;
    Ok(chart["appVersion"].as_str().context("the chart has no appVersion")?.to_owned())
}

async fn helm(env: &TestEnv) -> Result<Command> {
    env.cluster().command(programs::path("helm").await?, env.namespace())
}

/// Renders a chart as a release that is named after the test's namespace and lives in it.
pub async fn render_text(env: &TestEnv, name: &str, values: &Value) -> Result<String> {
    template(env, &dir(name), values).await
}

async fn template(env: &TestEnv, chart: &Path, values: &Value) -> Result<String> {
    let mut helm = helm(env).await?;
    let namespace = env.namespace();
    helm.args(["template", namespace]).arg(chart).args(["--namespace", namespace, "--values=-"]);
    output(helm, &values.to_string()).await
}

/// The objects of [`render_text`].
pub async fn render(env: &TestEnv, name: &str, values: &Value) -> Result<Vec<Value>> {
    render_dir(env, &dir(name), values).await
}

pub(crate) async fn render_dir(env: &TestEnv, chart: &Path, values: &Value) -> Result<Vec<Value>> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(&template(env, chart, values).await?)?;
    Ok(documents.into_iter().filter(Value::is_object).collect())
}

/// Checks a chart with `helm lint`, and its objects with a strict dry run on the server.
pub async fn verify(env: &TestEnv, name: &str, values: &Value) -> Result<()> {
    let mut lint = helm(env).await?;
    lint.args(["lint", "--strict", "--values"]).arg(env.write("values.json", values.to_string())?).arg(dir(name));
    output(lint, "").await?;
    let manifests = render_text(env, name, values).await?;
    let dry_run = ["apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-"];
    env.kubectl(&dry_run, &manifests).await.map(drop)
}

/// Renders a chart, installs its rights, and returns its objects. Runs under faults are many and alike, so they share
/// one rendering, and one installation of the CRDs on each cluster.
pub(crate) async fn install(env: &TestEnv, chart: &Path, values: &Value) -> Result<Vec<Value>> {
    const NAMESPACE: &str = "{namespace}";
    static RENDERED: Mutex<BTreeMap<String, String>> = Mutex::const_new(BTreeMap::new());
    let anywhere = |value: &Value| value.to_string().replace(env.namespace(), NAMESPACE);
    let key = format!("{} {} {}", env.cluster().sandbox.dir().display(), chart.display(), anywhere(values));
    let mut shared = if env.has_faults() { Some(RENDERED.lock().await) } else { None };
    let objects = match shared.as_ref().and_then(|rendered| rendered.get(&key).cloned()) {
        Some(text) => {
            shared = None;
            serde_json::from_str(&text.replace(NAMESPACE, env.namespace()))?
        }
        None => render_dir(env, chart, values).await?,
    };
    install_rights(env, &objects).await?;
    if let Some(rendered) = &mut shared {
        let namespaced = objects.iter().filter(|object| object["kind"] != "CustomResourceDefinition");
        rendered.insert(key, anywhere(&namespaced.cloned().collect()));
    }
    Ok(objects)
}

/// Installs the CRDs, service accounts and RBAC among rendered objects, and waits until the rights are in force.
pub async fn install_rights(env: &TestEnv, objects: &[Value]) -> Result<()> {
    let cluster = env.cluster();
    for object in objects {
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or(env.namespace());
        let plural = format!("{}s", object["kind"].as_str().unwrap_or_default().to_lowercase());
        let collection = match plural.as_str() {
            "customresourcedefinitions" => {
                cluster.install_crd(object).await?;
                continue;
            }
            "serviceaccounts" => cluster.objects_in(namespace, "v1/serviceaccounts"),
            "roles" | "rolebindings" => cluster.objects_in(namespace, &format!("{RBAC}/{plural}")),
            "clusterroles" | "clusterrolebindings" => cluster.objects(&format!("{RBAC}/{plural}")),
            _ => continue,
        };
        collection.apply(object).await?;
    }
    for binding in objects.iter().filter(|object| object.get("roleRef").is_some()) {
        let Some(review) = first_right(binding, objects) else { continue };
        let reviews = cluster.objects("authorization.k8s.io/v1/subjectaccessreviews");
        until("the chart's rights", async || {
            ensure!(reviews.create(&review).await?["status"]["allowed"] == true, "not allowed: {review}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

/// An access review for one right that a binding grants.
fn first_right(binding: &Value, objects: &[Value]) -> Option<Value> {
    let (role, account) = (&binding["roleRef"], &binding["subjects"][0]);
    let is_role = |object: &&Value| object["kind"] == role["kind"] && object["metadata"]["name"] == role["name"];
    let rule = objects.iter().find(is_role)?["rules"].as_array()?.iter().find(|rule| rule["resources"].is_array())?;
    let user = format!("system:serviceaccount:{}:{}", account["namespace"].as_str()?, account["name"].as_str()?);
    Some(json!({"spec": {"user": user, "resourceAttributes": {
        "namespace": binding["metadata"]["namespace"], "group": rule["apiGroups"][0], "resource": rule["resources"][0],
        "verb": rule["verbs"][0], "name": rule["resourceNames"][0],
    }}}))
}

/// The pod spec of the first rendered workload of this kind.
pub fn pod_spec<'a>(objects: &'a [Value], kind: &str) -> Result<&'a Value> {
    let workload = objects.iter().find(|object| object["kind"] == kind);
    Ok(&workload.with_context(|| format!("the chart has no {kind}"))?["spec"]["template"]["spec"])
}
