//! Field paths, such as `spec.glanceAPIs.*.auth.applicationCredentialSecret`.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use serde_json::Value;

const ANY: &str = "*";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FieldPath(String);

impl FieldPath {
    /// Also takes the spellings of JSONPath: a leading dot, `[*]` and `[0]`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let dotted = text.trim().trim_start_matches('$').replace('[', ".").replace(']', "");
        let path = Self(dotted.strip_prefix('.').unwrap_or(&dotted).to_owned());
        let plain = |c: char| c.is_alphanumeric() || "-_/".contains(c);
        if !path.segments().all(|segment| segment == ANY || (!segment.is_empty() && segment.chars().all(plain))) {
            return Err(format!("the path {text:?} must be field names, indexes or *, joined by dots"));
        }
        if path.segments().next() == Some("metadata") {
            return Err(format!("the path {text:?} is in metadata, where a change starts no new generation"));
        }
        Ok(path)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn has_wildcard(&self) -> bool {
        self.segments().any(|segment| segment == ANY)
    }

    fn segments(&self) -> impl Iterator<Item = &str> {
        self.0.split('.')
    }

    /// The names at this path. Absent and empty fields name nothing; any other type means that the path is wrong.
    pub fn names<'a>(&self, object: &'a Value) -> Result<Vec<&'a str>, String> {
        let mut found = vec![object];
        for segment in self.segments() {
            found = found.into_iter().flat_map(|value| children(value, segment)).collect();
        }
        (found.into_iter().filter(|value| !value.is_null() && *value != ""))
            .map(|value| value.as_str().ok_or_else(|| format!("{} is not a string", self.0)))
            .collect()
    }

    /// The apiserver's time for the last write that can have set this field.
    pub fn written_at(&self, managers: &[ManagedFieldsEntry]) -> Option<Timestamp> {
        let segments: Vec<&str> = self.segments().collect();
        (managers.iter().filter(|entry| entry.fields_v1.as_ref().is_some_and(|fields| owns(&fields.0, &segments))))
            .filter_map(|entry| Some(entry.time.as_ref()?.0))
            .max()
    }
}

fn children<'a>(value: &'a Value, segment: &str) -> Vec<&'a Value> {
    match value {
        Value::Object(fields) if segment == ANY => fields.values().collect(),
        Value::Object(fields) => fields.get(segment).into_iter().collect(),
        Value::Array(items) if segment == ANY => items.iter().collect(),
        Value::Array(items) => segment.parse().ok().and_then(|index: usize| items.get(index)).into_iter().collect(),
        _ => Vec::new(),
    }
}

/// In a manager's field set, `f:` is a field, `k:` is a list item, and an empty set is a value that it owns whole.
fn owns(fields: &Value, path: &[&str]) -> bool {
    let (Some(fields), Some((segment, rest))) = (fields.as_object(), path.split_first()) else { return true };
    let on_path = |key: &str| key.strip_prefix("f:").map_or(key != ".", |name| *segment == ANY || name == *segment);
    fields.is_empty() || fields.iter().any(|(key, inner)| on_path(key) && owns(inner, rest))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn names(path: &str) -> Result<Vec<String>, String> {
        let apis = json!({"a": {"secret": "one"}, "b": {"secret": ""}, "c": {}, "d": {"secret": "two"}});
        let object = json!({"spec": {"apis": apis, "list": [{"name": "x"}, {"name": "y"}], "replicas": 3}});
        Ok(FieldPath::parse(path)?.names(&object)?.into_iter().map(str::to_owned).collect())
    }

    #[test]
    fn a_star_is_any_key_or_index() {
        assert_eq!(names("spec.apis.*.secret").unwrap(), ["one", "two"]);
        assert_eq!(names("spec.list.*.name").unwrap(), ["x", "y"]);
        assert_eq!(names(" .spec.list[*].name").unwrap(), ["x", "y"]);
        assert_eq!(names("$.spec.list[1].name").unwrap(), ["y"]);
        assert!(names("spec.absent.name").unwrap().is_empty());
    }

    #[test]
    fn a_wrong_path_is_an_error_and_not_an_empty_answer() {
        for path in ["", "spec..name", "spec.a*", "spec.list[?(@.x)]", "metadata.name", "spec.replicas", "spec.apis"] {
            assert!(names(path).is_err(), "{path}");
        }
    }

    #[test]
    fn only_the_manager_of_the_field_dates_it() {
        let managers: Vec<ManagedFieldsEntry> = from_value(json!([
            {"time": "2030-01-01T00:00:01Z", "fieldsV1": {"f:spec": {"f:auth": {"f:secret": {}}, "f:list": {}}}},
            {"time": "2030-01-01T00:00:09Z", "fieldsV1": {"f:spec": {".": {}, "f:replicas": {}}}},
        ]))
        .unwrap();
        let written = |path| FieldPath::parse(path).unwrap().written_at(&managers).map(|time| time.to_string());
        assert_eq!(written("spec.auth.secret").unwrap(), "2030-01-01T00:00:01Z");
        assert_eq!(written("spec.list.*.name").unwrap(), "2030-01-01T00:00:01Z");
        assert_eq!(written("spec.other"), None);
    }
}
