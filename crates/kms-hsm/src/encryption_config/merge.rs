//! Adds our provider to a cluster's present EncryptionConfiguration, and drops none of the others.
//!
//! An apiserver takes the name of a KMS v2 provider once in the whole file, and joins the providers of all entries that
//! name a resource, in order. So where no entry has exactly our resources, ours gets an entry of its own.
//!
//! The file can hold local keys, so no error quotes more of it than the names of resources.

use anyhow::{Context, bail, ensure};
use handover_runtime::text;
use serde_json::Value;

use super::{
    outline::{KMS, check_resource, documents},
    providers::{ENDPOINT, Entry, IDENTITY, PEERS_ENDPOINTS, Provider, USUAL_NAME, providers, render, wildcards},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Stage {
    /// Read with the key, and go on writing as before.
    Read,
    /// Write with the key, and still read what was written before.
    Write,
}

/// The file that the apiservers run with.
pub(crate) struct ExistingConfig {
    text: String,
    entries: Vec<Entry>,
    /// As the file has it, if it does.
    ours: Provider,
    /// The provider whose socket and resources ours takes over.
    former: Option<Provider>,
    pub provider_name: String,
}

impl ExistingConfig {
    /// Without a `provider_name`, ours is the provider at our socket, or else at a peer's. A new one calls the plugin
    /// of the provider `socket_of`, or else our static pod.
    pub(crate) fn parse(bytes: Vec<u8>, provider_name: Option<&str>, socket_of: Option<&str>) -> anyhow::Result<Self> {
        let entries = Entry::all_of(&bytes)?;
        ensure!(
            documents::<Value>(&bytes)?.len() == 1,
            "it has several documents, of which an apiserver reads the first; keep the others elsewhere"
        );
        let all = || entries.iter().flat_map(|entry| &entry.providers);
        let at = |endpoint| {
            let mut names = all().filter(|known| known.is_at(endpoint)).filter_map(Provider::kms_name);
            names.find_map(|(version, name)| (version == "v2").then_some(name))
        };
        let found = [ENDPOINT].into_iter().chain(PEERS_ENDPOINTS).find_map(at);
        let provider_name = provider_name.or(found).unwrap_or(USUAL_NAME).to_owned();
        let named = |name| {
            let provider = all().find(|known| known.kms_name().is_some_and(|(_, known)| known == name)).cloned();
            provider.with_context(|| format!("it has no KMS provider named {name}, which --socket-of names"))
        };
        let former = socket_of.map(named).transpose()?;
        ensure!(
            all().all(|known| known.name != format!("{KMS}v1:{provider_name}")),
            "it has a KMS v1 provider named {provider_name}; choose another --provider-name"
        );
        let new = former.as_ref().map_or_else(|| Provider::ours(&provider_name), |it| it.twin("v2", &provider_name));
        let ours = all().find(|known| known.name == new.name).cloned().unwrap_or(new);
        ensure!(
            former.as_ref().is_none_or(|former| former.endpoint == ours.endpoint),
            "it has the provider {provider_name} at another socket than that of --socket-of"
        );
        ensure!(
            all().filter(|known| known.name == ours.name).count() <= 1,
            "it has the provider {provider_name} twice, which an apiserver refuses"
        );
        Ok(Self { text: text::decode(&bytes)?.into_owned(), entries, ours, former, provider_name })
    }

    /// Whether the apiservers would call the plugin of our static pod.
    pub(crate) fn uses_our_socket(&self) -> bool {
        self.ours.is_at(ENDPOINT)
    }

    /// A KMS provider at another socket, if ours is the first to call our static pod.
    pub(crate) fn other_plugin(&self) -> Option<&str> {
        let mut all = self.entries.iter().flat_map(|entry| &entry.providers);
        let is_first = self.uses_our_socket() && !all.clone().any(|known| known.is_at(ENDPOINT));
        all.find_map(Provider::kms_name).map(|(_, name)| name).filter(|_| is_first)
    }

    /// The resources to put under our provider: those that have it, and the `wanted` ones. If that makes none, Secrets
    /// and all that the file encrypts by name.
    pub(crate) fn resources(&self, wanted: Vec<String>) -> anyhow::Result<Vec<String>> {
        let of = |chosen: &dyn Fn(&Entry) -> bool| {
            Vec::from_iter(self.entries.iter().filter(|entry| chosen(entry)).flat_map(|entry| entry.resources.clone()))
        };
        let mut resources = of(&|entry| self.former.iter().chain([&self.ours]).any(|it| entry.has(it)));
        for name in &resources {
            check_resource(name).map_err(anyhow::Error::msg).context("in the entry of --from that has our provider")?;
        }
        resources.extend(wanted);
        if resources.is_empty() {
            resources.push("secrets".to_owned());
            resources.extend(of(&|entry| entry.providers.iter().any(|provider| provider.name != IDENTITY)));
            resources.retain(|name| check_resource(name).is_ok());
        }
        Ok(resources)
    }

    /// The file for `stage`. One that is at that stage already comes back as it is.
    pub(crate) fn merged(&self, stage: Stage, resources: &[String]) -> anyhow::Result<String> {
        let place =
            |resource: &String| providers(&self.entries, resource).iter().position(|it| it.name == self.ours.name);
        let lacking: Vec<&str> = resources.iter().filter(|name| place(name).is_none()).map(String::as_str).collect();
        let (writing, reading): (Vec<_>, Vec<_>) = resources.iter().partition(|name| place(name) == Some(0));
        let entries = match stage {
            Stage::Write if !lacking.is_empty() => bail!(
                "apiservers that run with --from cannot read {} with this provider, so none may write with it yet; \
                 roll out --stage read first, and pass that file",
                lacking.join(", ")
            ),
            Stage::Read if reading.is_empty() => {
                bail!("--from is at --stage write already, and --stage read would stop encrypting with the key")
            }
            Stage::Write if reading.is_empty() => return Ok(self.text.clone()),
            Stage::Read if lacking.is_empty() => return Ok(self.text.clone()),
            Stage::Write => self.arranged(resources, &Vec::from_iter(resources), &[])?,
            Stage::Read => self.arranged(resources, &writing, &reading)?,
        };
        Ok(render(&entries))
    }

    /// The entries with our provider first for the resources that are `writing`, and later for those `reading`.
    fn arranged(&self, all: &[String], writing: &[&String], reading: &[&String]) -> anyhow::Result<Vec<Entry>> {
        let mut entries = self.entries.clone();
        entries.iter_mut().for_each(|entry| entry.providers.retain(|provider| provider.name != self.ours.name));
        entries.retain(|entry| !entry.providers.is_empty());
        // An apiserver refuses a name that comes after its wildcard.
        let must_follow = |entry: &Entry| {
            writing.iter().any(|name| entry.names(name))
                || all.iter().flat_map(|name| wildcards(name)).any(|wildcard| entry.names(&wildcard))
        };
        let mut later = entries.split_off(entries.iter().position(must_follow).unwrap_or(entries.len()));
        for &resource in reading {
            if entries.iter().any(|entry| entry.names(resource)) {
                continue;
            }
            let mut copies = providers(&later, resource);
            // A name keeps its later entries, but loses its wildcard's.
            if later.iter().any(|entry| entry.names(resource)) {
                copies.truncate(1);
            }
            ensure!(
                copies.iter().all(|provider| !provider.name.starts_with(KMS)),
                "{resource} is under another KMS provider, whose name may appear only once; in --from, list that \
                 provider's resources by name, in the first entry"
            );
            entries.insert(0, Entry { resources: vec![resource.clone()], providers: copies });
        }
        let ours = self.ours.clone();
        if let Some(entry) = entries.iter_mut().find(|entry| entry.is_for(all)) {
            entry.providers.push(ours);
        } else if let Some(entry) = later.first_mut().filter(|entry| entry.is_for(all)) {
            entry.providers.insert(0, ours);
        } else {
            entries.push(Entry { resources: all.to_vec(), providers: vec![ours] });
        }
        entries.extend(later);
        Ok(entries)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const SECRET: &str = "c2VjcmV0";
    const NAMES: [&str; 5] = ["secrets", "configmaps", "events", "deployments.apps", "widgets.example.com"];

    /// Entries as `RESOURCE,... PROVIDER,...`, with semicolons between them.
    fn file(entries: &str) -> String {
        let provider = |kind: &str| match kind {
            IDENTITY => json!({kind: {}}),
            "ours" | "theirs" => json!({"kms": {"apiVersion": "v2", "name": kind, "endpoint": "unix:///x"}}),
            "v1" => json!({"kms": {"name": "ours", "endpoint": "unix:///x", "cachesize": 9}}),
            _ => json!({kind: {"keys": [{"name": "no", "secret": SECRET}, {"name": "007", "secret": SECRET}]}}),
        };
        let entries = entries.split("; ").map(|entry| entry.split_once(' ').unwrap()).map(|(names, kinds)| {
            let providers = Vec::from_iter(kinds.split(',').map(provider));
            json!({"resources": Vec::from_iter(names.split(',')), "providers": providers})
        });
        format!("{:#}", json!({"kind": "EncryptionConfiguration", "resources": Vec::from_iter(entries)}))
    }

    fn merge(text: &str, stage: Stage, wanted: &str) -> anyhow::Result<String> {
        let present = ExistingConfig::parse(text.into(), Some("ours"), None)?;
        let mut resources = present.resources(wanted.split_terminator(',').map(str::to_owned).collect())?;
        resources.sort();
        resources.dedup();
        present.merged(stage, &resources)
    }

    /// Each resource's providers, once the file has passed an apiserver's rule for wildcards.
    fn lists(text: &str) -> [Vec<Value>; 5] {
        let entries = ExistingConfig::parse(text.into(), Some("ours"), None).unwrap().entries;
        for (at, entry) in entries.iter().enumerate() {
            let mut masks = entry.resources.iter().flat_map(|name| wildcards(name));
            assert!(!masks.any(|mask| entries[..at].iter().any(|earlier| earlier.names(&mask))), "{text}");
        }
        NAMES.map(|name| providers(&entries, name).iter().map(|it| serde_saphyr::from_str(&it.text).unwrap()).collect())
    }

    #[test]
    fn both_stages_keep_every_provider_and_a_second_run_changes_nothing() {
        let is_ours = |provider: &Value| provider["kms"]["name"] == "ours";
        for (entries, wanted, moved) in [
            ("secrets aescbc,identity", "", "secrets"),
            ("secrets. aesgcm; configmaps secretbox,theirs; events identity", "", "secrets,configmaps"),
            ("secrets,configmaps theirs,aescbc", "secrets", "secrets"),
            ("configmaps aescbc", "", "secrets,configmaps"),
            (
                "events identity; *.apps aesgcm; *.* aescbc,identity",
                "secrets,deployments.apps",
                "secrets,deployments.apps",
            ),
            ("secrets aescbc; *. aesgcm; deployments.apps secretbox,identity", "", "secrets,deployments.apps"),
            ("secrets,*.apps aescbc", "secrets,deployments.apps", "secrets,deployments.apps"),
            ("secrets ours", "configmaps", "secrets,configmaps"),
            ("secrets ours; secrets,configmaps aescbc,identity", "configmaps", "secrets,configmaps"),
        ] {
            for text in [file(entries), format!("\u{feff}{}", file(entries).replace('\n', "\r\n"))] {
                let read = merge(&text, Stage::Read, wanted).unwrap();
                let write = merge(&read, Stage::Write, "").unwrap();
                assert_eq!(merge(&read, Stage::Read, wanted).unwrap(), read);
                assert_eq!(merge(&write, Stage::Write, wanted).unwrap(), write);
                let [before, reading, writing] = [&text, &read, &write].map(|text| lists(text));
                for (at, name) in NAMES.iter().enumerate() {
                    let (before, reading, writing) = (&before[at], &reading[at], &writing[at]);
                    if moved.split(',').any(|moved| moved == *name) {
                        assert!(reading[0] == before[0] && reading.iter().any(is_ours), "{name} in {read}");
                        assert!(is_ours(&writing[0]), "{name} in {write}");
                        assert!(before.iter().all(|it| reading.contains(it) && writing.contains(it)), "{write}");
                    } else {
                        assert!(before == reading && before == writing, "{name} in {write}");
                    }
                }
            }
        }
    }

    #[test]
    fn a_new_name_takes_over_the_socket_and_the_resources_of_the_former() {
        let text = file("events aescbc; secrets,configmaps theirs,identity");
        let stage = |text: &str, stage, socket_of| {
            let present = ExistingConfig::parse(text.into(), Some("ours"), socket_of)?;
            present.merged(stage, &present.resources(Vec::new())?)
        };
        let read = stage(&text, Stage::Read, Some("theirs")).unwrap();
        let [secrets, configmaps, events, ..] = lists(&stage(&read, Stage::Write, None).unwrap());
        assert_eq!(secrets[0], json!({"kms": {"apiVersion": "v2", "name": "ours", "endpoint": "unix:///x"}}));
        assert!(secrets == configmaps && secrets[1..] == lists(&text)[0] && events == lists(&text)[2]);
        assert!(stage(&text, Stage::Read, Some("their")).unwrap_err().to_string().contains("no KMS provider named"));
    }

    #[test]
    fn the_provider_at_a_peers_socket_is_the_one_to_adopt() {
        for endpoint in PEERS_ENDPOINTS {
            let present =
                ExistingConfig::parse(file("secrets theirs").replace("unix:///x", endpoint).into(), None, None);
            assert_eq!(present.unwrap().provider_name, "theirs");
        }
    }

    #[test]
    fn what_would_be_unsafe_is_refused_and_no_key_is_quoted() {
        let local = file("secrets aescbc");
        for (text, stage, wanted, cause) in [
            (local.clone(), Stage::Write, "", "roll out --stage read first"),
            (file("secrets aescbc,ours"), Stage::Write, "configmaps", "cannot read configmaps"),
            (file("secrets ours,identity"), Stage::Read, "", "at --stage write already"),
            (file("*.* theirs"), Stage::Read, "", "by name"),
            (file("*. aescbc,ours"), Stage::Write, "", "not the name of one resource"),
            (file("secrets v1"), Stage::Read, "", "another --provider-name"),
            (file("secrets ours; configmaps aescbc,ours"), Stage::Write, "", "twice"),
            (format!("{local}\n---\n{local}"), Stage::Read, "", "several documents"),
            (local.replace("\"007\"", "7"), Stage::Read, "", "in quotes"),
            (local.replace("aescbc", SECRET), Stage::Read, "", "unknown kind of provider"),
            (local.replace(&format!("{SECRET}\""), SECRET), Stage::Read, "", "at line"),
        ] {
            let error = format!("{:#}", merge(&text, stage, wanted).unwrap_err());
            assert!(error.contains(cause) && !error.contains(SECRET), "{error}");
        }
    }
}
