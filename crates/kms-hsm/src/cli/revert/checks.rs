//! Finds the obstacles to going back to the peer. It does no I/O.

use std::collections::BTreeMap;

use handover_common::conditions::{self, READY};
use serde_json::json;

use super::{
    facts::Facts,
    hypershift::{misnamed, reference},
    obstacle::{Obstacle, ObstacleKind, WAIT, list, rotate, values},
};
use crate::{
    encoding::Encoding,
    encryption_config::readers::full_name,
    inventory::{Row, Wrapping},
    key::{
        Key,
        azure::{Cloud, VaultType},
    },
    keyring::Keyring,
    peer::{Login, Peer},
};

/// How the peer is to reach the vault.
pub(super) struct Access<'a> {
    /// As `azure.json` spells it.
    pub cloud: &'a str,
    pub login: &'a Login,
    /// Whether that login's certificate is in PEM.
    pub is_pem: bool,
    pub is_proxied: bool,
}

/// The obstacles on the peer's way to the vault.
pub(super) fn access(peer: &Peer, key: &Key, Access { cloud, login, is_pem, is_proxied }: Access) -> Vec<Obstacle> {
    let (vault, names) = (&key.azure().vault, peer.clouds(key.azure().vault.type_));
    let names: Vec<_> =
        names.iter().filter(|name| **name == vault.cloud.name || Cloud::named(name) == Ok(vault.cloud)).collect();
    let place = match names.first() {
        None => Some(ObstacleKind::VaultNotSupported.because(
            format!("{peer} cannot reach a {} in {}", vault.type_, vault.cloud.name),
            match vault.type_ {
                VaultType::KeyVault => "go back to a plugin that can, as the cloud cannot change",
                VaultType::ManagedHsm => {
                    "go back to a plugin that can, as the vault's type cannot change. In the public cloud that is \
                     Azure's, or a build of the fork that you vouch for with --reaches-managed-hsm, which HyperShift \
                     takes from 4.22"
                }
            },
        )),
        Some(_) if names.iter().any(|name| name.eq_ignore_ascii_case(cloud)) => None,
        Some(name) => Some(ObstacleKind::VaultNotSupported.because(
            format!("{peer} does not find {} under the cloud {cloud:?} of azure.json", vault.host()),
            format!("give it an azure.json whose cloud is {name}, and pass that as --config-file-path"),
        )),
    };
    let proxy = (is_proxied && !peer.has_proxy_mode()).then(|| {
        ObstacleKind::VaultNotSupported.because(
            format!("{peer} cannot reach a vault in proxy mode"),
            "give it a way to the vault, directly or by HTTPS_PROXY, and leave the --proxy flags out",
        )
    });
    let login = peer.refuses(login, is_pem).map(|what| {
        ObstacleKind::LoginNotSupported.because(
            format!("{peer} cannot sign in with {what}"),
            "give it an azure.json with only a managed identity, a client secret, or a PKCS#12 certificate and its \
             password, and pass that as --config-file-path",
        )
    });
    place.into_iter().chain(proxy).chain(login).collect()
}

pub(super) fn obstacles(facts: &Facts) -> Vec<Obstacle> {
    let mut obstacles = unsettled(facts);
    obstacles.extend(other_files(facts));
    let [spelled, lowered] = facts.key.ids();
    if facts.peer.lower_case_key_id && spelled != lowered {
        obstacles.push(ObstacleKind::KeySpelling.because(
            format!("kms-hsm derives its key id from {}, and {} from that in lower case", facts.key, facts.peer),
            format!(
                "write KEY_URL and kms-hsm's flags in lower case or, after the swap, {}",
                rotate("a new version, so spelled")
            ),
        ));
    }
    obstacles.extend(unread(facts));
    obstacles.extend(lacking_flag(facts));
    if facts.peer.is_hypershift() {
        obstacles.extend(misnamed(facts));
    }
    for missing in facts.readers.missing(facts.rows) {
        let (provider, resources) = (&missing.provider, list(&missing.resources));
        obstacles.push(ObstacleKind::ProviderMissing.because(
            format!("{} lacks {provider}, which {} values of {resources} need", facts.file, missing.live),
            format!("{}: {}", missing.advice, missing.entry),
        ));
    }
    obstacles
}

/// What is stored proves nothing about the next write while a key is changing, or may change.
fn unsettled(facts: &Facts) -> Vec<Obstacle> {
    let mut obstacles = Vec::new();
    if let Some(other) = facts.keyrings.iter().map(|keyring| &keyring.write).find(|key| key.id() != facts.key.id()) {
        obstacles.push(ObstacleKind::NotSettled.because(
            format!("kms-hsm's plugins write with {other}, and not with {}", facts.key),
            match facts.stored.resource {
                Some(_) => "name that key or none, and wait until every node has the resource's keyring",
                None => {
                    "if the keyring file is left from an earlier attempt and `kms-hsm audit` shows no value under \
                     its key, move it away. Otherwise name that key"
                }
            },
        ));
    }
    // KMS v1 stores no key id, so there the interim one does no harm.
    if facts.keyrings.iter().any(|keyring| keyring.interim) && !facts.writes_v1() {
        let problem = format!(
            "a change of encoding is half done, and kms-hsm writes under a key id that {} does not read",
            facts.peer
        );
        let step = facts.declaration(&[]) + "let the controller finish it";
        obstacles.push(Obstacle { commands: vec![WAIT.to_owned()], ..ObstacleKind::NotSettled.because(problem, step) });
        return obstacles;
    }
    let Some(resource) = &facts.stored.resource else { return obstacles };
    let (spec, status) = (&resource.spec, resource.status.clone().unwrap_or_default());
    if spec.azure.follow_versions {
        let active = reference(facts.key);
        let obstacle = ObstacleKind::NotSettled
            .because("a rotation can start at any time, as followVersions is set", "turn it off");
        obstacles.push(obstacle.by_patch(json!({"azure": {"followVersions": false, "activeKey": active}})));
    }
    let ready = conditions::find(&status.conditions, READY);
    let wanted = spec.azure.key(&spec.azure.active_key).ok().filter(|_| !spec.azure.follow_versions);
    let coming = status.rotation.map(|rotation| rotation.to).or(status.queued_key);
    let problem = match coming.or(wanted.filter(|key| facts.keyrings.iter().any(|keyring| keyring.write != *key))) {
        Some(key) => format!("a rotation to {key} is under way"),
        None if status.observed_generation != resource.metadata.generation => {
            "the controller has not seen the resource's last change".to_owned()
        }
        // The controller proves nothing of a cluster that writes under KMS v1.
        None if facts.writes_v1() || conditions::is_true(&status.conditions, READY) => return obstacles,
        None => format!("the resource is not Ready: {}", ready.map_or("", |ready| &ready.message)),
    };
    let step = "let the controller finish. If it cannot, delete the resource, and pass --keyring";
    obstacles.push(Obstacle { commands: vec![WAIT.to_owned()], ..ObstacleKind::NotSettled.because(problem, step) });
    obstacles
}

/// The result is true only for apiservers that run with the file that was judged.
fn other_files(facts: &Facts) -> Option<Obstacle> {
    let ours = facts.readers.entries.iter().map(|entry| {
        (entry.resources.clone(), Vec::from_iter(entry.providers.iter().map(|provider| provider.name.clone())))
    });
    let ours: Vec<_> = ours.collect();
    let differs = |node: &&String| {
        let file = facts.stored.reports.get(*node).and_then(|report| report.encryption_config.clone());
        file.is_some_and(|file| !file.entries.into_iter().map(|it| (it.resources, it.providers)).eq(ours.clone()))
    };
    let nodes = facts.status()?.nodes.iter().filter(|node| node.current).map(|node| &node.name);
    let nodes = list(nodes.filter(differs));
    (!nodes.is_empty()).then(|| {
        ObstacleKind::OtherConfiguration.because(
            format!("the EncryptionConfiguration on {nodes} has other providers or resources than {}", facts.file),
            "finish rolling the file out, and pass the one that the apiservers run with",
        )
    })
}

/// KMS v1 stores no key id. Its values are under the peer's key if the plugins have had no other, or if the
/// controller found none left when it verified that key.
fn v1_is_under_the_key(facts: &Facts, row: &Row) -> bool {
    let is_only_key = facts.knows_flags
        && !facts.keyrings.is_empty()
        && facts.keyrings.iter().flat_map(Keyring::keys).all(|key| key == facts.key);
    let verified = facts.status().and_then(|status| status.history.first()).is_some_and(|last| last.to == *facts.key);
    let resources = facts.stored.resource.iter().flat_map(|resource| &resource.spec.resources);
    is_only_key || (verified && resources.into_iter().any(|name| *name == full_name(&row.resource)))
}

/// The values whose key, algorithm or encoding the peer does not read.
fn unread(facts: &Facts) -> Vec<Obstacle> {
    let (encoding, peer, backup) = (facts.peer.encoding(), facts.peer, facts.backup());
    let mut found = BTreeMap::<(ObstacleKind, String), Vec<&Row>>::new();
    for row in facts.rows.iter().filter(|row| facts.concerns(row) || row.storage.is_damaged()) {
        let mut note = |reason, detail: String| found.entry((reason, detail)).or_default().push(row);
        let key = backup.filter(|key| row.storage.provider == facts.hypershift_name(key)).unwrap_or(facts.key);
        let [spelled, lowered] = key.ids();
        let id = if peer.lower_case_key_id { lowered } else { spelled };
        match (&row.storage.key_id, &row.key) {
            _ if row.storage.is_damaged() => {}
            (None, _) if v1_is_under_the_key(facts, row) => {}
            (None, _) => note(ObstacleKind::KeyUnknown, String::new()),
            (Some(stored), _) if *stored == id => {}
            (_, Some(named)) if named == key && row.storage.is_interim(named) => {
                note(ObstacleKind::InterimKeyId, String::new());
            }
            (Some(_), Some(named)) if named == key => note(ObstacleKind::KeySpelling, key.to_string()),
            (Some(_), Some(named)) => note(ObstacleKind::OtherKey, named.to_string()),
            (Some(stored), None) => note(ObstacleKind::OtherKey, format!("the key id {stored}")),
        }
        match row.storage.wrapping {
            None => note(ObstacleKind::Damaged, String::new()),
            Some(Wrapping::Aes) => note(ObstacleKind::KeyNotRsa, String::new()),
            Some(Wrapping::Rsa(stored)) if stored != encoding => note(ObstacleKind::OtherEncoding, String::new()),
            Some(_) => {}
        }
    }
    let set_encoding = |problem| {
        let step = "have the controller rewrite the data in that encoding, which needs a KMS v2 provider";
        ObstacleKind::OtherEncoding.because(problem, step).by_patch(json!({"azure": {"ciphertextEncoding": encoding}}))
    };
    let describe = |((reason, detail), rows): ((ObstacleKind, String), Vec<&Row>)| {
        let values = values(&rows);
        let declare = facts.declaration(&rows);
        let (problem, step) = match reason {
            ObstacleKind::OtherEncoding => {
                let obstacle = set_encoding(format!("{values} are not in the encoding {encoding}, which {peer} reads"));
                return Obstacle { step: declare + &obstacle.step, ..obstacle };
            }
            ObstacleKind::KeyUnknown => (
                format!("{values} are under KMS v1, which does not say that their key is {}", facts.key),
                "pass the KEY_URL in the plugin's flags, and its --keyring. If there are further keys, move the \
                 data to a KMS v2 provider, and wait until the resource is Ready"
                    .to_owned(),
            ),
            ObstacleKind::InterimKeyId => (
                format!("{values} are under the interim key id of a change of encoding, which {peer} does not read"),
                "wait until the resource is Ready, by when the controller has moved them to the plain id".to_owned(),
            ),
            ObstacleKind::KeySpelling => (
                format!("{values} have another id of {detail} than the one that {peer} derives from that spelling"),
                format!(
                    "wait until the resource is Ready. If they stay, {}",
                    rotate("a new version, in the vault's spelling")
                ),
            ),
            ObstacleKind::OtherKey => (
                format!("{values} are under {detail}, and {peer} reads only {}", facts.key),
                "check KEY_URL, letter case included. If it is right, name the other key as spec.azure.backupKey \
                 unless the keyring has it, and wait until the resource is Ready"
                    .to_owned(),
            ),
            ObstacleKind::KeyNotRsa => {
                (format!("{values} are under an AES key, which {peer} cannot use"), rotate("an RSA key"))
            }
            _ => (
                format!("{values} are damaged, or of a plugin that is not Azure's"),
                "write those objects again, or delete them; `kms-hsm audit` shows their provider".to_owned(),
            ),
        };
        reason.because(problem, declare + &step)
    };
    let mut obstacles: Vec<Obstacle> = found.into_iter().map(describe).collect();
    if obstacles.iter().all(|obstacle| obstacle.reason != ObstacleKind::OtherEncoding) {
        obstacles.extend(writes_otherwise(facts).map(|problem| {
            let obstacle = set_encoding(format!("{problem}, and {peer} reads only {encoding}"));
            Obstacle { step: facts.declaration(&[]) + &obstacle.step, ..obstacle }
        }));
    }
    obstacles
}

/// What makes a plugin's next writes differ from the peer's encoding, although no value does yet.
fn writes_otherwise(facts: &Facts) -> Option<String> {
    let other = |encoding: Option<Encoding>| encoding.filter(|encoding| *encoding != facts.peer.encoding());
    let in_keyring = facts.keyrings.iter().find_map(|keyring| other(keyring.encoding));
    let mut nodes = facts.status().into_iter().flat_map(|status| &status.nodes);
    in_keyring.map(|encoding| format!("the keyring has the plugins write the encoding {encoding}")).or_else(|| {
        nodes
            .find_map(|node| Some(format!("the plugin on {} writes the encoding {}", node.name, other(node.encoding)?)))
    })
}

/// The arguments decide the encoding until a keyring does. Once there is a status, that says what they came to.
fn lacking_flag(facts: &Facts) -> Option<Obstacle> {
    let (wanted, peer) = (facts.peer.encoding(), facts.peer);
    let decide = facts.status().is_none() && facts.keyrings.iter().all(|keyring| keyring.encoding.is_none());
    let flagged = facts.flagged_encoding.filter(|flagged| decide && *flagged != wanted)?;
    Some(ObstacleKind::OtherEncoding.because(
        format!("with these arguments kms-hsm may write the encoding {flagged}, and {peer} reads only {wanted}"),
        format!("give kms-hsm's plugin --ciphertext-encoding={wanted}"),
    ))
}
