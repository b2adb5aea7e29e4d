//! The fields of a controller's custom resources, from its CRDs.

use anyhow::Result;
use handover_lab::{manual::page, workspace::root};
use serde_json::Value;

use super::{code, codes, one_line, table};

/// Fields of Kubernetes' own types, which its documentation describes.
const EMBEDDED: [&str; 4] = ["matchExpressions", "resources", "secretSelector", "tolerations"];
/// No user writes this kind, so its spec is listed as briefly as a status.
const WRITTEN_BY_US: &str = "KeyringReport";

pub fn of(controller: &str) -> Result<String> {
    let mut text = String::new();
    for file in page::files(&root().join("charts").join(controller).join("crd"), "yaml")? {
        let crd: Value = serde_saphyr::from_str(&fs_err::read_to_string(file)?)?;
        let (kind, version) = (words(&crd["spec"]["names"]["kind"]), &crd["spec"]["versions"][0]);
        let parts = &version["schema"]["openAPIV3Schema"]["properties"];
        let rows = [fields("spec", &parts["spec"], kind != WRITTEN_BY_US), fields("status", &parts["status"], false)];
        text += &format!(
            "### {kind}\n\n{} It is {}, in `{}/{}`. `kubectl explain {}` describes every nested field.\n\n{}\n",
            one_line(words(&parts["spec"]["description"])),
            if crd["spec"]["scope"] == "Cluster" { "cluster-scoped" } else { "namespaced" },
            words(&crd["spec"]["group"]),
            words(&version["name"]),
            words(&crd["metadata"]["name"]),
            table(["Field", "Type", "Default", "Meaning"], rows.concat()),
        );
    }
    Ok(text)
}

fn words(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A row for each field of an object and, if `nested`, for the fields of those.
fn fields(path: &str, object: &Value, nested: bool) -> Vec<[String; 4]> {
    let mut rows = Vec::new();
    for (name, field) in object["properties"].as_object().into_iter().flatten() {
        let (element, brackets) = field.get("items").map_or((field, ""), |items| (items, "[]"));
        let is_required = nested && object["required"].as_array().is_some_and(|names| names.contains(&name[..].into()));
        let default = match field.get("default").filter(|_| nested) {
            Some(default) => code(default),
            None => if is_required { "required" } else { "" }.to_owned(),
        };
        let (path, description) = (format!("{path}.{name}"), words(&field["description"]).to_owned());
        let children = Vec::from_iter(element["properties"].as_object().into_iter().flat_map(|it| it.keys()));
        if nested && children == ["name"] {
            rows.push([code(format!("{path}{brackets}.name")), "string".to_owned(), default, description]);
            continue;
        }
        rows.push([code(&path), type_of(field), default, description]);
        if nested && !EMBEDDED.contains(&name.as_str()) {
            rows.extend(fields(&format!("{path}{brackets}"), element, true));
        }
    }
    rows
}

fn type_of(field: &Value) -> String {
    match (field["enum"].as_array(), words(&field["type"])) {
        (Some(choices), _) => codes(choices.iter().filter_map(Value::as_str)),
        (None, "array") => "list".to_owned(),
        (None, other) => other.to_owned(),
    }
}
