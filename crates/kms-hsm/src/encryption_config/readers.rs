//! Which stored values an EncryptionConfiguration has a provider for, and what to put back for the others.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::json;

use super::providers::{Entry, IDENTITY, Provider, providers};
use crate::inventory::{Place, Row};

/// Built-in resources lie in etcd without their group, which a wildcard such as `*.apps` needs.
const GROUPS: [(&str, &str); 15] = [
    ("apps", "controllerrevisions daemonsets deployments replicasets statefulsets"),
    ("autoscaling", "horizontalpodautoscalers"),
    ("batch", "cronjobs jobs"),
    ("policy", "poddisruptionbudgets"),
    (
        "admissionregistration.k8s.io",
        "mutatingadmissionpolicies mutatingadmissionpolicybindings mutatingwebhookconfigurations \
         validatingadmissionpolicies validatingadmissionpolicybindings validatingwebhookconfigurations",
    ),
    ("certificates.k8s.io", "certificatesigningrequests clustertrustbundles podcertificaterequests"),
    ("coordination.k8s.io", "leasecandidates leases"),
    ("discovery.k8s.io", "endpointslices"),
    ("flowcontrol.apiserver.k8s.io", "flowschemas prioritylevelconfigurations"),
    ("networking.k8s.io", "ingressclasses ingresses ipaddresses networkpolicies servicecidrs"),
    ("node.k8s.io", "runtimeclasses"),
    ("rbac.authorization.k8s.io", "clusterrolebindings clusterroles rolebindings roles"),
    ("resource.k8s.io", "deviceclasses resourceclaims resourceclaimtemplates resourceslices"),
    ("scheduling.k8s.io", "priorityclasses"),
    (
        "storage.k8s.io",
        "csidrivers csinodes csistoragecapacities storageclasses volumeattachments volumeattributesclasses",
    ),
];
/// Those of OpenShift's own apiservers, which store them without a group too.
pub(crate) const OPENSHIFT_RESOURCES: [&str; 3] =
    ["routes.route.openshift.io", "oauthaccesstokens.oauth.openshift.io", "oauthauthorizetokens.oauth.openshift.io"];

/// An EncryptionConfiguration, as an apiserver reads with it.
pub(crate) struct Readers {
    pub entries: Vec<Entry>,
}

/// A provider that some values need, and that their resources lack.
#[derive(Debug, Serialize)]
pub(crate) struct Missing {
    pub provider: String,
    pub resources: BTreeSet<String>,
    pub live: u64,
    history: u64,
    /// What to add to their providers, as one line of YAML.
    pub entry: String,
    /// Where it goes, and what else it needs.
    pub advice: String,
}

/// A resource's name in an EncryptionConfiguration, from its name in an inventory.
pub(crate) fn full_name(stored: &str) -> String {
    let built_in = GROUPS.iter().find(|(_, names)| names.split(' ').any(|name| name == stored));
    let openshift = OPENSHIFT_RESOURCES.into_iter().find(|name| name.split('.').next() == Some(stored));
    built_in.map_or_else(|| openshift.unwrap_or(stored).to_owned(), |(group, _)| format!("{stored}.{group}"))
}

impl Readers {
    pub(crate) fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        Ok(Self { entries: Entry::all_of(bytes)? })
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Provider> {
        self.entries.iter().flat_map(|entry| &entry.providers)
    }

    /// The providers of an inventory's resource. The first one writes.
    pub(crate) fn of(&self, resource: &str) -> Vec<Provider> {
        providers(&self.entries, &full_name(resource))
    }

    /// What this apiserver's live and older values need beside it. Another apiserver has a file of its own.
    pub(crate) fn missing(&self, rows: &[Row]) -> Vec<Missing> {
        let mut missing = BTreeMap::new();
        for row in rows.iter().filter(|row| row.place != Some(Place::Freed) && !row.is_outside()) {
            let provider = &row.storage.provider;
            if row.storage.is_damaged() || self.of(&row.resource).iter().any(|known| known.reads(provider)) {
                continue;
            }
            let found = missing.entry(provider).or_insert_with(|| {
                let (entry, advice) = self.entry_for(provider, &row.resource);
                Missing { provider: provider.clone(), resources: BTreeSet::new(), live: 0, history: 0, entry, advice }
            });
            found.resources.insert(full_name(&row.resource));
            *(if row.place == Some(Place::History) { &mut found.history } else { &mut found.live }) += row.count;
        }
        missing.into_values().collect()
    }

    fn entry_for(&self, stored: &str, resource: &str) -> (String, String) {
        const LAST: &str = "add it after their other providers";
        match stored.splitn(3, ':').collect::<Vec<_>>()[..] {
            ["kms", version, name] => {
                if let Some(known) = self.all().find(|known| known.name == stored) {
                    return (known.text.clone(), "add them to the entry that has this provider".to_owned());
                }
                let own = self.of(resource);
                let sibling = own.iter().chain(self.all()).find(|known| known.endpoint.is_some());
                let entry = sibling.unwrap_or(&Provider::ours(name)).twin(version, name).text;
                let gate = if version == "v1" { ", and --feature-gates=KMSv1=true" } else { "" };
                (entry, format!("{LAST}, with the socket of a plugin that has their keys{gate}"))
            }
            [kind, _, name] => (
                format!("{kind}: {{keys: [{{name: {}, secret: SECRET}}]}}", json!(name)),
                format!("{LAST}, with that key's secret from a copy of the former file"),
            ),
            _ => (Provider::identity().text, LAST.to_owned()),
        }
    }
}

impl Missing {
    pub(crate) fn describe_all(all: &[Self]) -> Vec<String> {
        let describe = |Self { provider, resources, live, history, entry, advice }: &Self| {
            let resources = Vec::from_iter(resources.iter().map(String::as_str)).join(", ");
            let what = if provider == IDENTITY { "identity, for plaintext" } else { provider };
            [
                format!("Missing: {what} ({live} live, {history} in history) of {resources}; {advice}:"),
                format!("  - {entry}"),
            ]
        };
        if all.is_empty() { vec!["Missing: no provider".to_owned()] } else { all.iter().flat_map(describe).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::{Inventory, Value};

    const FILE: &str = "kind: EncryptionConfiguration
resources:
  - resources: [secrets]
    providers:
      - kms: {apiVersion: v2, name: new, endpoint: 'unix:///opt/azurekms.socket', timeout: 35s}
      - aescbc: {keys: [{name: second, secret: c2VjcmV0}]}
  - resources: ['*.apps', routes.route.openshift.io]
    providers: [{aesgcm: {keys: [{name: first, secret: c2VjcmV0}]}}]
";

    #[test]
    fn a_provider_counts_only_for_its_own_resources_and_keys() {
        let readers = Readers { entries: Entry::all_of(FILE.as_bytes()).unwrap() };
        let socket = r#"endpoint: "unix:///opt/azurekms.socket", timeout: 35s}"#;
        for (path, value, entry) in [
            ("secrets", "k8s:enc:kms:v2:new:\x12\x02id", None),
            ("secrets", "k8s:enc:aescbc:v1:second:", None),
            ("deployments", "k8s:enc:aesgcm:v1:first:", None),
            ("routes", "k8s:enc:aesgcm:v1:first:", None),
            ("pods", "plain", None),
            ("secrets", "k8s:enc:kms:v2:old:\x12\x02id", Some(format!(r#"v2, name: "old", {socket}"#))),
            ("secrets", "k8s:enc:kms:v1:new:", Some(format!(r#"v1, name: "new", {socket}"#))),
            ("secrets", "k8s:enc:aescbc:v1:first:", Some(r#"aescbc: {keys: [{name: "first", secret: SECRET"#.into())),
            ("secrets", "plain", Some("identity: {}".into())),
            ("deployments", "plain", Some("identity: {}".into())),
            ("configmaps", "k8s:enc:kms:v2:new:\x12\x02id", Some(r#""name":"new""#.into())),
        ] {
            let (mut inventory, path) = (Inventory::new("/registry", None), format!("/registry/{path}/a/b"));
            let value = Value { path: path.as_bytes(), bytes: value.as_bytes(), place: Place::Live, whole: true };
            inventory.add(&value).unwrap();
            let missing = readers.missing(&inventory.rows().unwrap());
            assert_eq!(missing.len(), usize::from(entry.is_some()), "{path}: {missing:?}");
            assert!(missing.iter().zip(&entry).all(|(found, entry)| found.entry.contains(entry)), "{missing:?}");
            assert!(!format!("{missing:?}").contains("c2VjcmV0"));
        }
    }
}
