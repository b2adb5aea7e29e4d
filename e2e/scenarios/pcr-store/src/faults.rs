//! The scenarios that are also played under faults.

use anyhow::{Context, Result};
use handover_lab::{FaultScenario, Objects, TestEnv, scenarios};
use pcr_store::{
    api::{MACHINE, WITHDRAWN},
    trustee::values::{ACCESS, IMAGES, NAMES, TUPLES},
};
use serde_json::{Value, json};
use trustee_double::storage::RESOURCE_POLICY;

use crate::{
    act,
    coexistence::the_operator_keeps_running_and_our_rules_apply,
    delivery::keys_are_trusted_changed_and_withdrawn,
    fixture::{self, GROUP},
    import_again::a_repeated_import_undoes_nothing,
    import_guide::differences_after_an_import_are_on_the_resource_and_in_its_last_warning,
    managed::a_managed_trustee_is_deployed_and_gets_a_new_image,
    operator::upstream,
    releases::a_release_takes_a_namespace_over_and_then_keeps_it,
    removal::what_goes_with_the_trustee_resource_is_not_withdrawn,
    rule::rule,
    takeover::only_the_very_difference_that_was_shown_can_be_accepted,
    upstream_deletions::a_removed_node_is_denied_before_its_objects_go,
    waiting::a_renamed_image_keeps_its_values_until_its_successor_has_them,
};

/// The main scenarios, for the fault runs.
pub fn subjects() -> Vec<FaultScenario> {
    let scenarios = [act()].into_iter().chain(scenarios![rule =>
        keys_are_trusted_changed_and_withdrawn,
        a_managed_trustee_is_deployed_and_gets_a_new_image,
        a_renamed_image_keeps_its_values_until_its_successor_has_them,
        only_the_very_difference_that_was_shown_can_be_accepted,
        differences_after_an_import_are_on_the_resource_and_in_its_last_warning,
        a_repeated_import_undoes_nothing,
        what_goes_with_the_trustee_resource_is_not_withdrawn,
        a_removed_node_is_denied_before_its_objects_go,
    ]);
    let scenarios = scenarios.chain(
        scenarios![rule => the_operator_keeps_running_and_our_rules_apply].into_iter().map(crate::tpm::needed_by),
    );
    let brief = scenarios![rule => a_release_takes_a_namespace_over_and_then_keeps_it];
    let with_writes = scenarios.map(|scenario| (scenario, 30)).chain(brief.into_iter().map(|scenario| (scenario, 8)));
    with_writes.map(|(scenario, writes)| FaultScenario::new(scenario, writes, resources, end_state)).collect()
}

fn resources(env: &TestEnv) -> Vec<Objects> {
    ["approvedimages", "attestationkeys", "trustees"].map(|plural| env.objects(&format!("{GROUP}/{plural}"))).into()
}

async fn end_state(env: &TestEnv) -> Result<Value> {
    let verifier = fixture::verifier(env).context("there is no verifier")?;
    let mut state = json!({"has a policy": verifier.has_policy()});
    state["resource policy"] = verifier.storage.policy(RESOURCE_POLICY)?.into();
    for collection in resources(env) {
        for object in collection.list().await? {
            let (metadata, status) = (&object["metadata"], &object["status"]);
            state[format!("{}/{}", object["kind"], metadata["name"]).replace('"', "")] = json!({
                "finalizers": metadata["finalizers"],
                "conditions": status["conditions"],
                "pcrs": ([4, 7, 14].map(|id| fixture::pcr(&object, id))),
                "key": status["akPublic"],
                "reserved": status["reservedResources"],
                "superseded": status["superseded"],
                "machine": metadata["annotations"][MACHINE],
                "owner": status["ownership"]["owner"],
            });
        }
    }
    for plural in ["attestationkeys", "machines"] {
        // Most scenarios do not install these kinds.
        for object in upstream(env, plural).list().await.unwrap_or_default() {
            let metadata = &object["metadata"];
            state["upstream"][metadata["name"].as_str().unwrap_or_default()] =
                json!({"finalizers": metadata["finalizers"], "withdrawn": metadata["annotations"][WITHDRAWN]});
        }
    }
    // Trustee's lists are sorted by random words. Here they follow the objects, and then the tuples.
    for name in [TUPLES].into_iter().chain(NAMES.into_iter().filter(|name| ![IMAGES, TUPLES].contains(name))) {
        let (mut value, earlier) = (verifier.read(name).await?, state.to_string());
        if name == ACCESS {
            // Random words are compared as values, not as keys.
            value["keys"] = json!(Vec::from_iter(value["keys"].as_object().into_iter().flatten()));
        }
        let list = if name == ACCESS { &mut value["keys"] } else { &mut value };
        list.as_array_mut().into_iter().for_each(|list| list.sort_by_cached_key(|item| places(item, &earlier)));
        state["trustee"][name] = value;
    }
    state["trustee"][IMAGES] = json!(verifier.read(IMAGES).await?.as_object().map(|it| Vec::from_iter(it.keys())));
    Ok(state)
}

/// Where each string of `item` first stands in `text`.
fn places(item: &Value, text: &str) -> Vec<Option<usize>> {
    match item {
        Value::Array(all) => all.iter().flat_map(|it| places(it, text)).collect(),
        Value::Object(all) => all.values().flat_map(|it| places(it, text)).collect(),
        _ => vec![item.as_str().and_then(|word| text.find(word))],
    }
}
