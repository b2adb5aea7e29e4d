//! The controllers' requests, from the apiserver's audit log.

use std::{ops::Range, path::Path};

use anyhow::Result;
use fs_err as fs;
use jiff::Timestamp;
use serde_json::{Value, json};

/// Only service accounts are audited, and only controllers under test use those. Of Events and our own kinds the
/// bodies are kept too, so that a status can be searched after it was overwritten.
pub(super) fn policy() -> Value {
    let accounts = ["system:serviceaccounts"];
    let groups = ["events.k8s.io", "credentials.handover.dev", "kms.handover.dev", "attestation.handover.dev"];
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived", "ResponseStarted"],
        "rules": [
            {"level": "Request", "userGroups": accounts, "resources": groups.map(|group| json!({"group": group}))},
            {"level": "Metadata", "userGroups": accounts},
            {"level": "None"},
        ],
        "omitManagedFields": true,
    })
}

/// One finished request.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    /// `get`, `list`, `watch`, `create`, `update`, `patch` or `delete`.
    pub verb: String,
    /// The plural of its kind; empty for discovery.
    pub resource: String,
    /// Its path and query.
    pub uri: String,
    /// The HTTP status of the answer.
    pub code: u64,
    /// Whether RBAC refused it.
    pub forbidden: bool,
    /// What it wrote, if that was an Event, or the status, report or metadata of one of our kinds.
    pub published: String,
}

impl Request {
    /// Whether it could change anything.
    pub fn is_write(&self) -> bool {
        !["get", "list", "watch"].contains(&self.verb.as_str())
    }

    /// Whether it is a watch or concerns a Lease: the requests that an idle controller still makes.
    pub fn is_upkeep(&self) -> bool {
        self.verb == "watch" || self.resource == "leases"
    }
}

/// The requests of the service accounts of `namespace`, from every audit log in `dir`. During `restarts` an
/// apiserver refuses everyone, as it has yet to load the roles; that is no missing right.
pub(crate) fn read(dir: &Path, namespace: &str, restarts: &[Range<Timestamp>]) -> Result<Vec<Request>> {
    let user = format!("\"username\":\"system:serviceaccount:{namespace}:");
    let mut requests = Vec::new();
    for file in fs::read_dir(dir)? {
        let path = file?.path();
        if path.extension().is_none_or(|extension| extension != "jsonl") {
            continue;
        }
        let log = fs::read_to_string(path)?;
        // The last line may be half written.
        for line in log.split_inclusive('\n').filter(|line| line.ends_with('\n') && line.contains(&user)) {
            let mut entry: Value = serde_json::from_str(line)?;
            let mut body = entry["requestObject"].take();
            // A spec is the user's, and is only sent back with the status.
            if entry["objectRef"]["subresource"] == "status" && body.is_object() {
                body = body["status"].take();
            }
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            let at: Timestamp = text(&entry["requestReceivedTimestamp"]).parse()?;
            requests.push(Request {
                verb: text(&entry["verb"]),
                resource: text(&entry["objectRef"]["resource"]),
                uri: text(&entry["requestURI"]),
                code: entry["responseStatus"]["code"].as_u64().unwrap_or_default(),
                forbidden: entry["annotations"]["authorization.k8s.io/decision"] == "forbid"
                    && !restarts.iter().any(|restart| restart.contains(&at)),
                published: if body.is_null() { String::new() } else { body.to_string() },
            });
        }
    }
    Ok(requests)
}
