//! Makes the end states of two runs comparable.

use std::{collections::BTreeMap, sync::LazyLock};

use regex_lite::{Captures, Regex};
use serde_json::Value;

/// These count edits, and so differ with each retry.
const COUNTERS: [&str; 1] = ["observedGeneration"];

#[expect(clippy::expect_used, reason = "the patterns are constants, and the tests compile them")]
fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

static TIME: LazyLock<Regex> = LazyLock::new(|| pattern(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z"));
/// Addresses, keys in base64, UUIDs, and digests or IDs in hex.
static RANDOM: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"127\.\d+\.\d+\.\d+:\d+|[A-Za-z0-9+/]{80,}=*|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}")
});

pub fn without_times(text: &str) -> String {
    TIME.replace_all(text, "TIME").into_owned()
}

/// By its path, each value of a state.
///
/// A random word becomes a number, the same wherever it occurs. So it still shows whether the credential in a Secret
/// is the one that Keystone has, or the hash on a pod the one on its template.
pub fn normalise(state: &Value, namespace: &str) -> BTreeMap<String, String> {
    let mut leaves = BTreeMap::new();
    flatten(state, String::new(), &mut leaves);
    let mut numbers = BTreeMap::new();
    for text in leaves.values_mut() {
        let number = |found: &Captures<'_>| {
            let next = numbers.len() + 1;
            format!("#{}", numbers.entry(found[0].to_owned()).or_insert(next))
        };
        *text = RANDOM.replace_all(&without_times(text).replace(namespace, "NAMESPACE"), number).into_owned();
    }
    leaves
}

fn flatten(value: &Value, path: String, leaves: &mut BTreeMap<String, String>) {
    match value {
        Value::Null => {}
        Value::Object(fields) if !fields.is_empty() => {
            for (name, field) in fields.iter().filter(|(name, _)| !COUNTERS.contains(&name.as_str())) {
                flatten(field, format!("{path}/{name}"), leaves);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            items.iter().enumerate().for_each(|(index, item)| flatten(item, format!("{path}/{index}"), leaves));
        }
        leaf => _ = leaves.insert(path, leaf.to_string()),
    }
}

/// One line for each path at which the two differ.
pub fn differences(wanted: &BTreeMap<String, String>, found: &BTreeMap<String, String>) -> Vec<String> {
    let paths = wanted.keys().chain(found.keys().filter(|path| !wanted.contains_key(*path)));
    let describe = |path: &String| {
        let [wanted, found] = [wanted, found].map(|state| state.get(path).map_or("absent", String::as_str));
        (wanted != found).then(|| format!("{path} is {found}, and {wanted} in the undisturbed run"))
    };
    paths.filter_map(describe).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn state(namespace: &str, in_keystone: &[&str], in_secret: &str) -> BTreeMap<String, String> {
        let note = format!("{namespace} at 2026-01-01T00:00:0{}Z", namespace.len());
        let ids: Vec<String> = in_keystone.iter().map(|id| id.repeat(32)).collect();
        normalise(&json!({"keystone": ids, "secret": in_secret.repeat(32), "note": note}), namespace)
    }

    #[test]
    fn names_and_times_do_not_matter_but_what_is_equal_to_what_does() {
        let wanted = state("run-1", &["a"], "a");
        assert_eq!(differences(&wanted, &state("run-22", &["b"], "b")), [""; 0]);
        assert_eq!(
            differences(&wanted, &state("run-1", &["b"], "c")),
            [r##"/secret is "#2", and "#1" in the undisturbed run"##]
        );
        assert_eq!(differences(&wanted, &state("run-1", &["b", "c"], "b")).len(), 1);
    }
}
