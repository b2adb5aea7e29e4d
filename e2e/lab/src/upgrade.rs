//! What the last release leaves behind, and the check that today's programs keep it.
//!
//! A scenario starts its controller with [`Profile::LastRelease`](crate::workspace::Profile), makes state, calls
//! [`stop`], starts today's controller, waits until that has seen the state, and calls [`Stored::ensure_kept`].

use anyhow::{Result, ensure};
use json_patch::PatchOperation;
use serde_json::{Map, Value, json};

use crate::{Objects, TestEnv, history};

/// The objects of `deploy/FILE`, as the last release has it.
pub async fn example<const N: usize>(file: &str) -> Result<[Value; N]> {
    let text = fs_err::read_to_string(history::last_release().await?.root.join("deploy").join(file))?;
    let objects: Vec<Value> = serde_saphyr::from_multiple(&text)?;
    objects.try_into().map_err(|found: Vec<_>| anyhow::anyhow!("{file} has {} objects, not {N}", found.len()))
}

/// Stops the test's controllers as a rollout does, and reads what they leave in these collections.
pub async fn stop(env: &TestEnv, collections: impl IntoIterator<Item = Objects>) -> Result<Stored> {
    for controller in env.controllers() {
        controller.process().terminate().await?;
    }
    let collections = Vec::from_iter(collections);
    let before = read(&collections).await?;
    for objects in &collections {
        ensure!(before[objects.plural()] != json!({}), "there are no {} to take over", objects.plural());
    }
    Ok(Stored { collections, before })
}

/// Objects as the last release left them.
pub struct Stored {
    collections: Vec<Objects>,
    before: Value,
}

impl Stored {
    /// Checks that no object came or went, and that each has every value that it had. Fields may have been added.
    ///
    /// A change's path is `/PLURAL/NAME/FIELD/...`. Those whose path contains one of `except` pass: the script's own
    /// doing, or a step that `CHANGELOG.md` names.
    pub async fn ensure_kept(&self, except: &[&str]) -> Result<()> {
        let mut changes = changes(&self.before, &read(&self.collections).await?);
        changes.retain(|(path, _)| !except.iter().any(|part| path.contains(part)));
        let lines: Vec<String> = changes.iter().map(|(path, change)| format!("  {path}: {change}")).collect();
        ensure!(lines.is_empty(), "the upgrade changed what was stored:\n{}", lines.join("\n"));
        Ok(())
    }
}

async fn read(collections: &[Objects]) -> Result<Value> {
    let mut all = Map::new();
    for objects in collections {
        all.insert(objects.plural().to_owned(), objects.list().await?.into_iter().map(comparable).collect());
    }
    Ok(all.into())
}

/// An object by its name, without the apiserver's bookkeeping and the wording of its conditions.
fn comparable(mut object: Value) -> (String, Value) {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    for field in ["resourceVersion", "managedFields"] {
        object["metadata"][field].take();
    }
    // A field that a later release adds is no change, but this one is the start of a deletion.
    object["metadata"]["deletionTimestamp"] = object["metadata"]["deletionTimestamp"].take();
    if let Some(conditions) = object.pointer_mut("/status/conditions") {
        let by_type = |found: &Value| (text(&found["type"]), json!([found["status"], found["reason"]]));
        *conditions = conditions.as_array().into_iter().flatten().map(by_type).collect();
    }
    (text(&object["metadata"]["name"]), object)
}

/// The path and a description of each difference but a new field.
fn changes(before: &Value, after: &Value) -> Vec<(String, String)> {
    let is_new_field = |operation: &PatchOperation| {
        let parent = operation.path().parent().filter(|parent| parent.count() > 1);
        let is_in_map = parent.and_then(|parent| before.pointer(parent.as_str())).is_some_and(Value::is_object);
        matches!(operation, PatchOperation::Add(_)) && is_in_map
    };
    let describe = |operation: &PatchOperation| {
        let path = operation.path().to_string();
        let [was, is] = [before, after].map(|all| all.pointer(&path).unwrap_or(&Value::Null));
        let description = format!("{was} became {is}");
        (path, description)
    };
    json_patch::diff(before, after).iter().filter(|operation| !is_new_field(operation)).map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(patch: Value) -> Vec<String> {
        let ready = json!({"type": "Ready", "status": "True", "reason": "Held", "message": "old words"});
        let metadata = json!({"name": "a", "resourceVersion": "1", "finalizers": ["ours"]});
        let before = json!({"metadata": metadata, "status": {"id": 1, "conditions": [ready]}});
        let mut after = before.clone();
        json_patch::merge(&mut after, &patch);
        let [before, after] = [before, after].map(|object| json!({"kinds": Value::from_iter([comparable(object)])}));
        changes(&before, &after).into_iter().map(|(path, _)| path).collect()
    }

    #[test]
    fn new_fields_conditions_and_wording_are_no_change() {
        let conditions = json!([{"type": "New"}, {"type": "Ready", "status": "True", "reason": "Held"}]);
        let status = json!({"added": 1, "conditions": conditions});
        assert_eq!(changed(json!({"metadata": {"resourceVersion": "2"}, "status": status})), [""; 0]);
    }

    #[test]
    fn whatever_else_differs_is_named() {
        for (patch, path) in [
            (json!({"status": {"id": 2}}), "/kinds/a/status/id"),
            (json!({"status": {"id": null}}), "/kinds/a/status/id"),
            (json!({"status": {"conditions": []}}), "/kinds/a/status/conditions/Ready"),
            (json!({"metadata": {"finalizers": []}}), "/kinds/a/metadata/finalizers/0"),
            (json!({"metadata": {"finalizers": ["ours", "more"]}}), "/kinds/a/metadata/finalizers/1"),
            (json!({"metadata": {"deletionTimestamp": "now"}}), "/kinds/a/metadata/deletionTimestamp"),
        ] {
            assert_eq!(changed(patch), [path]);
        }
        assert_eq!(changed(json!({"metadata": {"name": "b"}})), ["/kinds/b", "/kinds/a"]);
    }
}
