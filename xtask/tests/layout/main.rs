//! Keeps the code in the shape that `docs/development/architecture.md` describes.

#![cfg(test)]

mod imports;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use imports::{Crate, Name};

/// Each may use those after it. A controller's `Cargo.toml` lists its modules by layer; `cli` and `api` are their own.
const LAYERS: [&str; 5] = ["cli", "reconcilers", "counterparts", "api", "knowledge"];
const STEPS: [&str; 4] = ["snapshot", "plan", "apply", "status"];
/// What only code that does I/O, or reads a clock, has a use for.
const IMPURE: [&[&str]; 9] = [
    &["kube", "Api"],
    &["kube", "Client"],
    &["handover_runtime", "process", "Manager"],
    &["handover_runtime", "clock"],
    &["Instant", "now"],
    &["tokio"],
    &["reqwest"],
    &["std", "fs"],
    &["fs_err"],
];

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates").join(name)
}

fn manifest(name: &str) -> toml::Table {
    toml::from_str(&fs::read_to_string(folder(name).join("Cargo.toml")).unwrap()).unwrap()
}

/// The crates of this workspace that `name` is built from.
fn our_dependencies(name: &str) -> Vec<String> {
    let is_ours = |name: &&String| name.starts_with("handover-") || folder(name).exists();
    manifest(name)["dependencies"].as_table().unwrap().keys().filter(is_ours).cloned().collect()
}

/// The index in [`LAYERS`] of each top module.
fn layers(name: &str) -> BTreeMap<String, usize> {
    let listed: BTreeMap<String, Vec<String>> =
        manifest(name)["package"]["metadata"]["layers"].clone().try_into().unwrap();
    let modules = |layer: &str| listed.get(layer).cloned().unwrap_or_else(|| vec![layer.to_owned()]);
    let with_index = |(index, layer)| modules(layer).into_iter().map(move |module| (module, index));
    LAYERS.into_iter().enumerate().flat_map(with_index).collect()
}

fn circles(code: &Crate) -> Vec<String> {
    code.circles().iter().map(|circle| format!("a circle:\n  {}", circle.join("\n  "))).collect()
}

fn check_controller(name: &str) {
    assert_eq!(our_dependencies(name), ["handover-common", "handover-runtime"]);
    let (code, layers) = (Crate::read(&folder(name).join("src")), layers(name));
    let layer_of = |module: &Name| layers.get(module.first()?).copied();
    let mut faults = circles(&code);
    for (module, source) in code.0.iter().filter(|(module, _)| !module.is_empty()) {
        let shown = module.join("::");
        let Some(layer) = layer_of(module) else {
            faults.push(format!("{shown} is in no layer of Cargo.toml"));
            continue;
        };
        let above = code.uses(module).into_iter().filter(|used| layer_of(used).is_some_and(|of_used| of_used < layer));
        faults.extend(above.map(|used| format!("{shown} uses {}, of a layer above it", used.join("::"))));
        let is_reconciler = LAYERS[layer] == "reconcilers";
        if is_reconciler && module.len() == 1 {
            let missing = STEPS.iter().filter(|step| !code.0.contains_key(&vec![shown.clone(), step.to_string()]));
            faults.extend(missing.map(|step| format!("the reconciler {shown} has no {step}")));
        }
        if ["api", "knowledge"].contains(&LAYERS[layer]) || (is_reconciler && module.iter().any(|name| name == "plan"))
        {
            let is_impure =
                |path: &&Name| IMPURE.iter().any(|start| path.get(..start.len()).is_some_and(|it| it == *start));
            let impure = source.paths.iter().filter(is_impure).map(|path| path.join("::"));
            let impure = impure.chain(source.has_async.then(|| "async".to_owned()));
            faults.extend(impure.map(|what| format!("{shown} must do no I/O, and has {what}")));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn cert_rotation_has_the_shape() {
    check_controller("cert-rotation");
}

#[test]
fn ac_finalizer_has_the_shape() {
    check_controller("ac-finalizer");
}

#[test]
fn kms_hsm_has_the_shape() {
    check_controller("kms-hsm");
}

#[test]
fn pcr_store_has_the_shape() {
    check_controller("pcr-store");
}

#[test]
fn the_shared_crates_know_no_controller_and_have_no_circle() {
    for (name, dependencies) in [("common", &[][..]), ("runtime", &["handover-common"])] {
        assert_eq!(our_dependencies(name), dependencies);
        let faults = circles(&Crate::read(&folder(name).join("src")));
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    }
}
