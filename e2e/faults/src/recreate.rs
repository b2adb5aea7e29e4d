//! Deletes objects and creates them again, as a restore from a backup does: the same content under a new UID.

use anyhow::Result;
use handover_lab::{Objects, until};
use serde_json::{Value, json};

/// Returns whether there was any object.
pub async fn all_in(collections: &[Objects]) -> Result<bool> {
    let mut any = false;
    for collection in collections {
        for object in collection.list().await? {
            if object["metadata"]["deletionTimestamp"].is_null() {
                recreate(collection, object).await?;
                any = true;
            }
        }
    }
    Ok(any)
}

async fn recreate(collection: &Objects, mut object: Value) -> Result<()> {
    let name = object["metadata"]["name"].as_str().unwrap_or_default().to_owned();
    collection.patch(&name, &json!({"metadata": {"finalizers": null}})).await?;
    collection.delete(&name).await?;
    for field in ["uid", "resourceVersion", "creationTimestamp"] {
        object["metadata"][field] = Value::Null;
    }
    until("the name to be free", async || collection.create(&object).await).await?;
    if !object["status"].is_null() {
        let generation = object["metadata"]["generation"].clone();
        renumber(&mut object["status"], &generation);
        collection.patch(&format!("{name}/status"), &json!({"status": object["status"]})).await?;
    }
    Ok(())
}

/// The new object is at generation 1. A status that was behind must stay so, or the script would take it for current.
fn renumber(status: &mut Value, generation: &Value) {
    if let Some(observed) = status.get_mut("observedGeneration") {
        *observed = u8::from(observed == generation).into();
    }
    let conditions = status.get_mut("conditions").and_then(Value::as_array_mut);
    conditions.into_iter().flatten().for_each(|condition| renumber(condition, generation));
}
