//! What an import prints.

use serde::Serialize;
use serde_json::Value;

/// What became of one object.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Row {
    /// Its kind.
    pub kind: &'static str,
    /// Its name.
    pub name: String,
    /// What was done, or would be.
    pub action: Action,
    /// Why.
    pub detail: String,
}

/// What was done with an object.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Action {
    /// It was copied, with its values.
    Import,
    /// It was copied, and its values are left to the controller.
    Recompute,
    /// It was labelled.
    Label,
    /// An earlier run did it.
    Unchanged,
    /// It was withdrawn here, and stays so.
    Withdrawn,
    /// It is not something to import.
    Skip,
    /// It needs a person.
    Fail,
}

/// What is left for the user to do.
#[derive(Debug, Default)]
pub struct Advice {
    /// What to know.
    pub notes: Vec<String>,
    /// What to apply.
    pub manifests: Vec<Value>,
}
