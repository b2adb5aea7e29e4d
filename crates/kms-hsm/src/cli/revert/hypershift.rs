//! HyperShift's names for providers, and the way of the data to them.

use serde_json::json;

use super::{
    facts::Facts,
    obstacle::{Obstacle, ObstacleKind, list, values},
};
use crate::{
    encryption_config::readers::{OPENSHIFT_RESOURCES, full_name},
    inventory::{KMS_V1, Row},
    key::Key,
};

const REWRITE: &str = "kubectl get RESOURCE --all-namespaces --output json | kubectl replace --filename -";

/// The resources in HyperShift's EncryptionConfiguration.
pub(super) fn hypershift_resources() -> Vec<String> {
    ["secrets", "configmaps"].into_iter().chain(OPENSHIFT_RESOURCES).map(str::to_owned).collect()
}

/// A key as HyperShift's spec and ours name it.
pub(super) fn reference(key: &Key) -> serde_json::Value {
    json!({"keyVaultName": key.azure().vault.name(), "keyName": key.azure().name(), "keyVersion": key.azure().version()})
}

/// HyperShift writes its own EncryptionConfiguration, whose resources are fixed and whose names follow the keys.
pub(super) fn misnamed(facts: &Facts) -> Vec<Obstacle> {
    let (name, covered) = (facts.hypershift_name(facts.key), hypershift_resources());
    let read = [Some(name.clone()), facts.backup().map(|key| facts.hypershift_name(key))];
    let is_ours = |row: &&Row| !row.storage.is_plaintext() && (!row.is_outside() || facts.concerns(row));
    let is_covered = |row: &&Row| row.is_outside() || covered.contains(&full_name(&row.resource));
    let (mut misplaced, uncovered): (Vec<&Row>, Vec<&Row>) = facts.rows.iter().filter(is_ours).partition(is_covered);
    misplaced
        .retain(|row| !row.storage.is_damaged() && !read.iter().flatten().any(|name| *name == row.storage.provider));

    let mut obstacles = Vec::new();
    let encrypting = facts.readers.entries.iter().flat_map(|entry| &entry.resources);
    let writers =
        encrypting.filter_map(|resource| Some((resource, facts.readers.of(resource).into_iter().next()?.name)));
    let (ours, others): (Vec<_>, Vec<_>) =
        writers.filter(|(_, writer)| writer != "identity").partition(|(resource, _)| covered.contains(resource));
    let uncovered = uncovered.iter().map(|row| full_name(&row.resource));
    let uncovered = list(uncovered.chain(others.iter().map(|(resource, _)| (*resource).clone())));
    if !uncovered.is_empty() {
        let obstacle = ObstacleKind::ResourceNotCovered.because(
            format!("HyperShift has no provider for {uncovered}, which this cluster encrypts"),
            "list identity first for that on every apiserver, rewrite its objects as plaintext, and delete the \
             EtcdEncryption, which would wait for it to be encrypted; then pass --keyring",
        );
        obstacles.push(Obstacle { commands: vec![REWRITE.to_owned()], ..obstacle });
    }
    let problem = if misplaced.is_empty() {
        let Some((resource, writer)) = ours.iter().find(|(_, writer)| *writer != name) else { return obstacles };
        format!("the apiservers write {resource} under {writer}")
    } else {
        format!("{} are under {}", values(&misplaced), list(misplaced.iter().map(|row| &row.storage.provider)))
    };
    let problem = format!("{problem}, and HyperShift names the provider of {} {name}", facts.key);
    obstacles.push(renaming(facts, problem, &name, facts.declaration(&misplaced)));
    obstacles
}

/// The stages that are left on the way to HyperShift's `name`.
fn renaming(facts: &Facts, problem: String, name: &str, declare: String) -> Obstacle {
    let new = facts.key.azure().provider_name();
    if name.starts_with(KMS_V1) {
        let entry = facts.provider.twin("v1", &new).text;
        let step = format!(
            "with --feature-gates=KMSv1=true, add `{entry}` as the last provider on every apiserver, then make it \
             the first on every apiserver, and rewrite each encrypted resource"
        );
        return Obstacle { commands: vec![REWRITE.to_owned()], ..ObstacleKind::ProviderName.because(problem, step) };
    }
    let config = format!("kms-hsm config {} --from {} --provider-name {new}", facts.key, facts.file);
    let former = facts.provider.kms_name().unwrap_or_default().1;
    // Into a folder, since a redirection onto the present file would empty it first.
    let stage = |name: &str| format!("{config} --stage {name} --only encryption-config.yaml --out-dir {new}-{name}");
    let commands = match facts.readers.of("secrets").iter().position(|known| known.name == name) {
        None => vec![format!("{} --socket-of {former}", stage("read")), stage("write")],
        Some(0) => Vec::new(),
        Some(_) => vec![stage("write")],
    };
    let step = declare
        + "move the data to that name. Put each file that `config` writes in the place of the present one, and \
           restart every apiserver, before you run the next command";
    Obstacle { commands, ..ObstacleKind::ProviderName.because(problem, step) }.by_patch(json!({"providerName": new}))
}
