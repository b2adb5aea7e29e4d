//! The tables that describe chains: the fields, their values, and their invalid values.

use std::fmt;

use serde_json::{Value, json};

/// A field of a spec, or an annotation, and the values that it takes in turn.
#[derive(Debug, Clone)]
#[must_use]
pub struct Field {
    pub(super) path: Vec<&'static str>,
    pub(super) values: [Value; 2],
    pub(super) invalid: Vec<(Value, &'static str)>,
}

impl Field {
    /// The field at a dotted path below `spec`. A value of the wrong type is added to its invalid ones.
    pub fn spec(path: &'static str, set: impl Into<Value>, change: impl Into<Value>) -> Self {
        let (path, values) = (Vec::from_iter(["spec"].into_iter().chain(path.split('.'))), [set.into(), change.into()]);
        let wrong_type = if values[0].is_array() { json!(true) } else { json!([true]) };
        Self { invalid: vec![(wrong_type, path[path.len() - 1])], path, values }
    }

    /// A boolean below `spec`, which is set to true and then to false.
    pub fn switch(path: &'static str) -> Self {
        Self::spec(path, true, false)
    }

    /// An annotation.
    pub fn annotation(key: &'static str, set: &str, change: &str) -> Self {
        Self { path: vec!["metadata", "annotations", key], values: [set.into(), change.into()], invalid: Vec::new() }
    }

    /// Adds an invalid value, and words that the error about it must contain.
    pub fn broken(mut self, value: impl Into<Value>, expected: &'static str) -> Self {
        self.invalid.push((value.into(), expected));
        self
    }

    /// Adds an unusual value, for which no error is expected.
    pub fn odd(self, value: impl Into<Value>) -> Self {
        self.broken(value, "")
    }

    /// Says that the apiserver refuses an object without it.
    pub fn required(self) -> Self {
        self.broken(Value::Null, "is invalid")
    }

    /// Null takes the field out.
    fn put(&self, manifest: &mut Value, value: &Value) {
        let Some((name, parents)) = self.path.split_last() else { return };
        let parent = parents.iter().fold(manifest, |object, key| &mut object[key]);
        parent[name] = value.clone();
        parent.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    }
}

/// How many of the two values must show in what is observed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Effect {
    Never,
    Once,
    Twice,
}

/// An object, and the fields that are edited in it together.
#[derive(Debug, Clone)]
#[must_use]
pub struct Chain {
    base: Value,
    pub(super) fields: Vec<Field>,
    pub(super) effect: Effect,
    pub(super) one_way: bool,
}

impl Chain {
    /// Setting and changing the fields must each have an effect. Removing one restores what `base` has there.
    pub fn new(base: &Value, fields: impl IntoIterator<Item = Field>) -> Self {
        Self { base: base.clone(), fields: Vec::from_iter(fields), effect: Effect::Twice, one_way: false }
    }

    /// Says that the two values have the same effect.
    pub fn alike(self) -> Self {
        Self { effect: Effect::Once, ..self }
    }

    /// Says that neither value shows while nothing else happens.
    pub fn unseen(self) -> Self {
        Self { effect: Effect::Never, ..self }
    }

    /// Says that there is no way back from the second values, so they are not removed, and the chain ends with them.
    pub fn one_way(self) -> Self {
        Self { one_way: true, ..self }
    }

    pub(super) fn kind(&self) -> &str {
        self.base["kind"].as_str().unwrap_or_default()
    }

    /// The initials of the kind, which keep the objects' names apart.
    pub(super) fn tag(&self) -> String {
        self.kind().matches(char::is_uppercase).collect::<String>().to_lowercase()
    }

    pub(super) fn start(&self) -> Value {
        self.base.clone()
    }

    pub(super) fn set(&self) -> Value {
        self.with(0)
    }

    pub(super) fn changed(&self) -> Value {
        self.with(1)
    }

    pub(super) fn removed(&self) -> Value {
        if self.one_way { self.changed() } else { self.start() }
    }

    pub(super) fn end(&self) -> Value {
        self.with(self.one_way.into())
    }

    /// The manifests with one invalid value each, and the words that each one's error must contain.
    pub(super) fn invalid_manifests(&self) -> impl Iterator<Item = (Value, &'static str)> {
        self.fields.iter().flat_map(move |field| {
            field.invalid.iter().map(move |(value, expected)| {
                let mut manifest = self.removed();
                field.put(&mut manifest, value);
                (manifest, *expected)
            })
        })
    }

    fn with(&self, index: usize) -> Value {
        let mut manifest = self.start();
        self.fields.iter().for_each(|field| field.put(&mut manifest, &field.values[index]));
        manifest
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind())?;
        self.fields.iter().try_for_each(|field| write!(f, " {}", field.path.join(".")))
    }
}
