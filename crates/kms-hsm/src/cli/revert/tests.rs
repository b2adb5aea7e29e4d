use clap::Parser;
use serde_json::{Value as Json, json};

use super::{ObstacleKind::*, *};
use crate::{
    encoding::Encoding,
    encryption_config::providers::Entry,
    inventory::{Storage, Wrapping},
    key::example,
};

const AZURE: Wrapping = Wrapping::Rsa(Encoding::Azure);
const OPENSHIFT: Wrapping = Wrapping::Rsa(Encoding::Openshift);

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    peer: Peer,
}

fn peer(flags: &str) -> Peer {
    Flags::parse_from(["check-revert", "--to"].into_iter().chain(flags.split(' '))).peer
}

fn reasons(obstacles: &[Obstacle]) -> Vec<ObstacleKind> {
    obstacles.iter().map(|obstacle| obstacle.reason).collect()
}

/// A cluster that has rotated from version 1 to 2, and is Ready.
struct Fixture {
    /// As `VERSION:NAME`, with the socket after a space if it is another.
    providers: Vec<String>,
    rows: Vec<Row>,
    /// Null if it has been deleted.
    resource: Json,
    keyring: Keyring,
    knows_flags: bool,
    flagged_encoding: Option<Encoding>,
}

fn row(resource: &str, provider: &str, key: Option<Key>, wrapping: Wrapping) -> Row {
    let storage =
        Storage { provider: format!("kms:{provider}"), key_id: key.as_ref().map(Key::id), wrapping: Some(wrapping) };
    Row { resource: resource.to_owned(), storage, key, place: Some(Place::Live), count: 40, is_protected: true }
}

fn named(version: &str, key: &str) -> String {
    format!("{version}:{}", example(key).azure().provider_name())
}

impl Fixture {
    fn under(provider: &str, wrapping: Wrapping) -> Self {
        let time = "2026-01-01T00:00:00Z";
        let ready = json!({"type": "Ready", "status": "True", "reason": "", "message": "", "lastTransitionTime": time});
        let resource = json!({
            "metadata": {"generation": 2},
            "spec": {"providerName": provider[3..], "apiServers": 1, "azure": {
                "activeKey": {"keyVaultName": "prod", "keyName": "etcd", "keyVersion": "2"},
            }},
            "status": {
                "observedGeneration": 2, "conditions": [ready], "history": [{"to": example("2"), "startedAt": time}],
                "nodes": [{"name": "a", "current": true}],
            },
        });
        let key = provider.starts_with("v2").then(|| example("2"));
        let mut keyring = Keyring::new(3, example("1"));
        keyring.promote(&example("2"));
        let (providers, rows) = (vec![provider.to_owned()], vec![row("secrets", provider, key, wrapping)]);
        Self { providers, rows, resource, keyring, knows_flags: true, flagged_encoding: Some(Encoding::Azure) }
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn and(mut self, row: Row, socket: &str) -> Self {
        self.providers.push(format!("{}{socket}", &row.storage.provider[4..]));
        self.rows.push(row);
        self
    }

    fn checked<T>(&self, flags: &str, check: impl FnOnce(&Facts) -> T) -> T {
        let providers = self.providers.iter().map(|text| {
            let (name, socket) = text.split_once(' ').unwrap_or((text, "a"));
            json!({"kms": {"apiVersion": name[..2], "name": name[3..], "endpoint": format!("unix:///{socket}")}})
        });
        let entry = json!({"resources": ["secrets"], "providers": Vec::from_iter(providers)});
        let file = json!({"kind": "EncryptionConfiguration", "resources": [entry]}).to_string();
        let readers = Readers { entries: Entry::all_of(file.as_bytes()).unwrap() };
        let (mut stored, bytes) = (StoredResources::default(), self.resource.to_string());
        let path = b"/registry/kms.handover.dev/etcdencryptions/cluster";
        if !self.resource.is_null() {
            stored
                .add("/registry/", &Value { path, bytes: bytes.as_bytes(), place: Place::Live, whole: true })
                .unwrap();
        }
        let (key, keyring) = (example("2"), self.keyring.clone());
        let provider = plugins_provider(&readers, &stored, &self.rows, &key).unwrap();
        let (peer, keyrings, rows) = (&peer(flags), &[keyring], &self.rows);
        check(&Facts {
            peer,
            key: &key,
            keyrings,
            knows_flags: self.knows_flags,
            flagged_encoding: self.flagged_encoding,
            rows,
            stored: &stored,
            readers: &readers,
            file: "f",
            provider: &provider,
        })
    }
}

#[test]
fn each_obstacle_in_the_data_and_the_resource_is_named() {
    let (azure, old, new) = (|| Fixture::under("v2:p", AZURE), || Some(example("1")), || Some(example("2")));
    let hosted = || Fixture::under(&named("v2", "2"), OPENSHIFT);
    let backup = || row("secrets", &named("v2", "1"), old(), OPENSHIFT);
    let rotation = json!({"to": example("3"), "startedAt": "2026-01-01T00:00:00Z"});
    let (shouted, interim) =
        (example("2").to_string().replace("etcd", "ETCD"), example("2").interim_id(Encoding::Azure));
    let shouted = shouted.parse().unwrap();
    let alone = |provider| Fixture {
        resource: Json::Null,
        keyring: Keyring::new(1, example("2")),
        ..Fixture::under(provider, AZURE)
    };
    let forked = || alone("v2:p").with(|it| it.rows[0].storage.wrapping = Some(OPENSHIFT));
    let half_way = |it: &mut Fixture| (it.keyring.encoding, it.keyring.interim) = (Some(Encoding::Azure), true);
    let cases: Vec<(Fixture, &str, &[ObstacleKind])> = vec![
        (azure(), "azure", &[]),
        (azure(), "openshift --release 4.18 --lower-case-key-id", &[]),
        (azure(), "openshift --release 4.18", &[]),
        (azure(), "openshift --release v4.19.3", &[OtherEncoding]),
        (
            azure().with(|it| it.resource["status"]["nodes"][0]["encoding"] = "openshift".into()),
            "azure",
            &[OtherEncoding],
        ),
        (Fixture::under("v2:p", Wrapping::Aes), "azure", &[KeyNotRsa]),
        (azure().with(|it| it.rows[0].storage.wrapping = None), "azure", &[Damaged]),
        (azure().with(|it| it.rows[0] = row("secrets", "v2:p", Some(shouted), AZURE)), "azure", &[KeySpelling]),
        (azure().with(|it| it.rows[0].storage.key_id = Some(interim)), "azure", &[InterimKeyId]),
        (alone("v2:p"), "azure", &[]),
        (forked(), "openshift --release 4.19", &[OtherEncoding]),
        (forked().with(|it| it.flagged_encoding = Some(Encoding::Openshift)), "openshift --release 4.19", &[]),
        (forked().with(|it| it.keyring.encoding = Some(Encoding::Openshift)), "openshift --release 4.19", &[]),
        (alone("v2:p").with(|it| it.keyring.encoding = Some(Encoding::Openshift)), "azure", &[OtherEncoding]),
        (alone("v2:p").with(half_way), "azure", &[NotSettled]),
        (azure().with(half_way), "azure", &[NotSettled]),
        (alone("v1:p").with(half_way), "azure", &[]),
        (alone("v1:p").with(|it| it.knows_flags = false), "azure", &[KeyUnknown]),
        (azure().and(row("secrets", "v2:q", old(), AZURE), ""), "azure", &[OtherKey]),
        (azure().and(row("secrets", "v2:q", old(), AZURE), " another-plugin"), "azure", &[]),
        (azure().with(|it| it.rows.push(row("secrets", "v2:q", new(), AZURE))), "azure", &[ProviderMissing]),
        (azure().with(|it| it.rows.push(row("/openshift.io/*", "v2:q", old(), AZURE))), "azure", &[OtherKey]),
        (azure().with(|it| it.rows.push(row("/other/*", "v2:q", Some(example("9")), AZURE))), "azure", &[]),
        (azure().with(|it| it.resource["status"]["rotation"] = rotation), "azure", &[NotSettled]),
        (
            azure().with(|it| it.resource["spec"]["azure"]["activeKey"]["keyVersion"] = "3".into()),
            "azure",
            &[NotSettled],
        ),
        (azure().with(|it| it.resource["spec"]["azure"]["followVersions"] = true.into()), "azure", &[NotSettled]),
        (azure().with(|it| it.resource["metadata"]["generation"] = 3.into()), "azure", &[NotSettled]),
        (azure().with(|it| it.resource["status"]["conditions"][0]["status"] = "False".into()), "azure", &[NotSettled]),
        (Fixture::under("v1:p", AZURE), "azure", &[]),
        (Fixture::under("v1:p", AZURE).with(|it| it.resource["status"]["history"] = json!([])), "azure", &[KeyUnknown]),
        (hosted(), "hypershift --release 4.22", &[]),
        (Fixture::under(&named("v2", "1"), OPENSHIFT), "hypershift --release 4.22", &[ProviderName]),
        (Fixture::under(&named("v2", "1"), OPENSHIFT), "hypershift --release 4.19", &[ProviderName]),
        (hosted().with(|it| it.providers.insert(0, "v2:p".into())), "hypershift --release 4.22", &[ProviderName]),
        (hosted().and(backup(), ""), "hypershift --release 4.21", &[]),
        (hosted().and(backup(), ""), "hypershift --release 4.22", &[OtherKey, ProviderName]),
        (Fixture::under(&named("v2", "2"), AZURE), "hypershift --release 4.18", &[ProviderName]),
        (Fixture::under(&named("v1", "2"), AZURE), "hypershift --release 4.18", &[]),
        (Fixture::under(&named("v1", "2"), OPENSHIFT), "hypershift --release 4.20", &[]),
        (
            hosted().with(|it| it.rows.push(row("events", &named("v2", "2"), new(), OPENSHIFT))),
            "hypershift --release 4.22",
            &[ResourceNotCovered, ProviderMissing],
        ),
    ];
    for (number, (cluster, flags, expected)) in cases.into_iter().enumerate() {
        let obstacles = cluster.checked(flags, checks::obstacles);
        assert_eq!(reasons(&obstacles), expected, "case {number}, {flags}: {obstacles:#?}");
    }
}

#[test]
fn a_former_key_under_its_own_name_becomes_hypershifts_backup_key() {
    let backup = row("secrets", &named("v2", "1"), Some(example("1")), OPENSHIFT);
    let cluster = Fixture::under(&named("v2", "2"), OPENSHIFT).and(backup, "");
    let settings =
        cluster.checked("hypershift --release 4.20", |facts| json!(PeerSettings::of(facts, Path::new("x"), None)));
    let azure = &settings["hostedCluster"]["spec"]["secretEncryption"]["kms"]["azure"];
    assert_eq!([&azure["activeKey"]["keyVersion"], &azure["backupKey"]["keyVersion"]], ["2", "1"]);
    assert_eq!(settings["backupArguments"][3], "--listen-addr=unix:///opt/azurekmsbackup.socket");
    let entries = Entry::all_of(settings["encryptionConfig"].as_str().unwrap().as_bytes()).unwrap();
    let names = Vec::from_iter(entries[0].providers.iter().map(|provider| provider.name.replace("kms:", "")));
    assert_eq!(names, [named("v2", "2"), named("v2", "1"), "identity".to_owned()]);
}

#[test]
fn the_vault_the_cloud_and_the_login_must_be_the_peers() {
    let certificate = |has_password| Login::Certificate { path: "c".into(), has_password };
    let (public, hsm, secret) = ("vault.azure.net", "managedhsm.azure.net", Login::ClientSecret);
    let cases: [(&str, &str, &str, &Login, &[ObstacleKind]); 16] = [
        ("azure", public, "", &secret, &[]),
        ("azure", public, "AzureChinaCloud", &secret, &[VaultNotSupported]),
        ("azure", hsm, "azurecloud", &Login::ManagedIdentity, &[]),
        ("azure", "managedhsm.azure.cn", "AzureChinaCloud", &secret, &[VaultNotSupported]),
        ("azure", "vault.sovcloud-api.fr", "AzureBleuCloud", &secret, &[VaultNotSupported]),
        ("azure", "vault.usgovcloudapi.net", "AzureUSGovernmentCloud", &secret, &[]),
        (
            "openshift --release 4.19",
            "vault.usgovcloudapi.net",
            "AzureUSGovernmentCloud",
            &secret,
            &[VaultNotSupported],
        ),
        ("openshift --release 4.19", "vault.usgovcloudapi.net", "AzureGovernmentCloud", &secret, &[]),
        ("openshift --release 4.22", hsm, "", &secret, &[VaultNotSupported]),
        ("hypershift --release 4.21 --reaches-managed-hsm", hsm, "", &secret, &[VaultNotSupported]),
        ("hypershift --release 4.22 --reaches-managed-hsm", hsm, "", &secret, &[]),
        ("openshift --release 5.0", public, "", &Login::Foreign("that"), &[LoginNotSupported]),
        ("openshift --release 4.18", public, "", &Login::DataPlaneIdentity, &[LoginNotSupported]),
        ("openshift --release 4.19", public, "", &Login::DataPlaneIdentity, &[]),
        ("azure", public, "", &certificate(true), &[]),
        ("azure", public, "", &certificate(false), &[LoginNotSupported]),
    ];
    for (flags, suffix, cloud, login, expected) in cases {
        let key = format!("https://prod.{suffix}/keys/etcd/1").parse().unwrap();
        let obstacles = checks::access(&peer(flags), &key, Access { cloud, login, is_pem: false, is_proxied: false });
        assert_eq!(reasons(&obstacles), expected, "{flags} {suffix} {cloud} {login:?}");
    }
    let checked = |flags, login, is_pem, is_proxied| {
        reasons(&checks::access(&peer(flags), &example("1"), Access { cloud: "", login, is_pem, is_proxied }))
    };
    let pkcs12 = certificate(true);
    assert_eq!(checked("azure", &pkcs12, true, false), [LoginNotSupported]);
    assert_eq!(checked("openshift --release 4.18", &secret, false, true), []);
    for flags in ["openshift --release 4.19", "hypershift --release 4.18"] {
        assert_eq!(checked(flags, &secret, false, true), [VaultNotSupported]);
    }
    assert_eq!(
        ["4.22", "5.0"].map(|it| peer(&format!("openshift --release {it}")).knows_workload_identity()),
        [false, true]
    );
    assert!(peer("hypershift").check().is_err() && peer("azure --release 4.19").check().is_err());
}
