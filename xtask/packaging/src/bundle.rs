//! pcr-store's bundle for the Operator Lifecycle Manager, from its chart.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::{Files, helm, objects, read, read_yaml, yaml};

/// Where the committed bundle is.
pub const DIR: &str = "deploy/pcr-store/bundle";

const NAME: &str = "pcr-store";
const SOURCE: &str = "charts/pcr-store";
const EXAMPLES: [&str; 3] = ["approved-image", "attestation-key", "managed-trustee"];
const LABELS: [(&str, &str); 6] = [
    ("mediatype", "registry+v1"),
    ("manifests", "manifests/"),
    ("metadata", "metadata/"),
    ("package", NAME),
    ("channels", "alpha"),
    ("channel.default", "alpha"),
];

/// The images that a bundle names. Give digests, so that a mirror can serve them.
#[derive(Debug, clap::Args)]
pub struct Images {
    /// pcr-store's own image.
    #[arg(long, value_name = "REFERENCE")]
    pub image: String,
    /// The image of a managed Trustee.
    #[arg(long, value_name = "REFERENCE")]
    pub trustee_image: String,
}

impl Images {
    /// Nothing is published, so the committed bundle names local images, as the chart does.
    pub fn placeholders() -> Result<Self> {
        let values: Value = read_yaml("charts/pcr-store/values.yaml")?;
        Ok(Self {
            image: format!("{}:{}", text(&values["image"]["repository"])?, text(&helm::metadata(NAME)?["appVersion"])?),
            trustee_image: "localhost/trustee:v0.20.0".to_owned(),
        })
    }
}

/// The bundle's files, by their paths within it.
pub async fn files(images: &Images) -> Result<Files> {
    // OLM says which namespaces to serve. Empty means all.
    let served = json!({"fieldRef": {"fieldPath": "metadata.annotations['olm.targetNamespaces']"}});
    let values = json!({
        "trusteeImage": images.trustee_image,
        "extraEnv": [{"name": "HANDOVER_NAMESPACES", "valueFrom": served}],
    });
    let rendered = helm::plain(NAME, "operators", &values).await?;
    let crds: Vec<_> = rendered.iter().filter(|object| object["kind"] == "CustomResourceDefinition").collect();

    let mut files = Files::new();
    for crd in &crds {
        files.insert(format!("manifests/{}.yaml", text(&crd["metadata"]["name"])?).into(), yaml(SOURCE, [*crd])?);
    }
    let version = service_version(images, &rendered, &crds)?;
    files.insert(format!("manifests/{NAME}.clusterserviceversion.yaml").into(), yaml(SOURCE, [&version])?);

    let labels = LABELS.map(|(key, value)| (format!("operators.operatorframework.io.bundle.{key}.v1"), value));
    let annotations: Map<_, _> = labels.iter().map(|(key, value)| (key.clone(), json!(value))).collect();
    files.insert("metadata/annotations.yaml".into(), yaml(SOURCE, [&json!({"annotations": annotations})])?);
    let labels = labels.map(|(key, value)| format!("LABEL {key}={value}\n")).concat();
    let copies = "COPY manifests /manifests/\nCOPY metadata /metadata/\n";
    files.insert("Containerfile".into(), format!("{}FROM scratch\n{labels}{copies}", yaml(SOURCE, [])?));
    Ok(files)
}

fn service_version(images: &Images, rendered: &[Value], crds: &[&Value]) -> Result<Value> {
    let chart = helm::metadata(NAME)?;
    let version = text(&chart["appVersion"])?;
    let mut deployment = helm::find(rendered, "Deployment")?.clone();
    deployment["spec"]["template"]["spec"]["containers"][0]["image"] = json!(images.image);
    // OLM grants `permissions` in its own namespace and in those that are served, and cluster-wide if that is all.
    let roles = rendered.iter().filter_map(|object| object["rules"].as_array());
    let (cluster, namespaced): (Vec<_>, Vec<_>) =
        roles.flatten().partition(|rule| rule["resources"] == json!(["customresourcedefinitions"]));
    let grant = |rules| json!([{"serviceAccountName": NAME, "rules": rules}]);
    let mut examples = Vec::new();
    for example in EXAMPLES {
        examples.extend(objects(&read(&format!("deploy/pcr-store/examples/{example}.yaml"))?)?);
    }
    let modes = ["OwnNamespace", "SingleNamespace", "MultiNamespace", "AllNamespaces"];
    Ok(json!({
        "apiVersion": "operators.coreos.com/v1alpha1",
        "kind": "ClusterServiceVersion",
        "metadata": {
            "name": format!("{NAME}.v{version}"),
            "annotations": {
                "alm-examples": format!("{:#}\n", json!(examples)),
                "capabilities": "Basic Install",
                "categories": "Security",
                "containerImage": images.image,
                "description": chart["description"],
                "olm.skipRange": format!("<{version}"),
            },
        },
        "spec": {
            "displayName": NAME,
            "description": chart["description"],
            "keywords": chart["keywords"],
            "provider": {"name": "Handover"},
            "version": version,
            "maturity": "alpha",
            "minKubeVersion": text(&chart["kubeVersion"])?.trim_start_matches(">=").trim_end_matches("-0"),
            "installModes": modes.map(|mode| json!({"type": mode, "supported": true})),
            "customresourcedefinitions": {"owned": crds.iter().map(|crd| owned(crd)).collect::<Value>()},
            "install": {"strategy": "deployment", "spec": {
                "permissions": grant(namespaced),
                "clusterPermissions": grant(cluster),
                "deployments": [{"name": NAME, "label": deployment["metadata"]["labels"], "spec": deployment["spec"]}],
            }},
            "relatedImages": [{"name": NAME, "image": images.image}, {"name": "trustee", "image": images.trustee_image}],
        },
    }))
}

fn owned(crd: &Value) -> Value {
    let (kind, version) = (&crd["spec"]["names"]["kind"], &crd["spec"]["versions"][0]);
    let description = &version["schema"]["openAPIV3Schema"]["description"];
    json!({
        "name": crd["metadata"]["name"], "kind": kind, "version": version["name"],
        "displayName": kind, "description": description,
    })
}

fn text(value: &Value) -> Result<&str> {
    value.as_str().with_context(|| format!("the chart has {value} where text was expected"))
}
