use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{lines::narrow, *};

const CONF: &str = "\
# Written by the platform team
[Global]
auth-url = https://old.example/v3 ; the internal endpoint
username = csi
Password = \"p;a#ss\" # ask Kim
tenant-name = shop
region = RegionTwo
ca-file = /etc/ca.pem

; Octavia
[LoadBalancer]
floating-network-id=1234
[Global \"other\"]
password=kept
[Networking]
public-network-name=a
public-network-name=b
";

const CLOUDS: &str = "\
# From the dashboard
clouds:
  openstack: # production
    auth:
      # the service user
      auth_url: https://k.example/v3
      username: csi
      password: 007123 # ask Kim
      project_name: shop
    region_name: RegionTwo
    verify: no
    regions:
    - name: a

  # staging
  other:
    auth: {username: me, password: 007123}
cache: {expiration_time: 3600}
";

fn pair(version: u8) -> [String; 2] {
    [format!("{version}d").repeat(16), format!("{version}e").repeat(32)]
}

fn rendered(version: u8, more: &str) -> Data {
    let [id, secret] = pair(version);
    let conf = format!(
        "[Global]\nauth-url=https://k.example/v3\napplication-credential-id={id}\n\
         application-credential-secret={secret}\nregion=RegionOne\n\n[BlockStorage]\n{more}\n"
    );
    let auth = json!({"auth_url": "https://k.example/v3", "application_credential_id": id, "application_credential_secret": secret});
    let cloud = json!({"auth": auth, "auth_type": "v3applicationcredential", "region_name": "RegionOne"});
    let clouds = json!({"clouds": {"openstack": cloud}}).to_string();
    let openrc = format!("export OS_APPLICATION_CREDENTIAL_SECRET={secret}\n");
    let all = [(ID_KEY, id), (SECRET_KEY, secret), ("cloud.conf", conf), (CLOUDS_KEY, clouds), ("openrc", openrc)];
    all.map(|(key, text)| (key.to_owned(), text.into())).into()
}

fn adopt(key: &str, file: impl AsRef<[u8]>) -> Result<Composed, String> {
    let ([id, secret], existing) = (pair(1), [(key.to_owned(), file.as_ref().to_vec())].into());
    compose(&existing, &Earlier::default(), rendered(1, "rescan=true"), Pair(&id, &secret))
}

fn rotate(last: &Composed, keeps_edits: bool, more: &str) -> Composed {
    let ([old_id, old_secret], [id, secret]) = (pair(1), pair(2));
    let credential = Some(Pair(&old_id, &old_secret));
    let earlier = Earlier { credential, keys: &last.keys, shared: last.shared.clone(), keeps_edits };
    compose(&last.data, &earlier, rendered(2, more), Pair(&id, &secret)).unwrap()
}

/// With the credential of this version as `ID` and `SECRET`.
fn text(composed: &Composed, key: &str, version: u8) -> String {
    let [id, secret] = pair(version);
    String::from_utf8_lossy(&composed.data[key]).replace(&id, "ID").replace(&secret, "SECRET")
}

fn merged_conf() -> String {
    let credential = "ca.pem\napplication-credential-id=ID\napplication-credential-secret=SECRET\n";
    let login = "username = csi\nPassword = \"p;a#ss\" # ask Kim\ntenant-name = shop\n";
    CONF.replace("old.example", "k.example").replace(login, "# ask Kim\n").replace("ca.pem\n", credential)
        + "\n[BlockStorage]\nrescan=true\n"
}

#[test]
fn a_cloud_conf_loses_only_its_login_and_that_is_kept_apart() {
    let first = adopt("cloud.conf", CONF).unwrap();
    assert_eq!(text(&first, "cloud.conf", 1), merged_conf());
    assert_eq!(first.originals, [("cloud.conf".to_owned(), CONF.into())].into());

    let second = rotate(&first, false, "rescan=true");
    assert_eq!((text(&second, "cloud.conf", 2), second.originals.len()), (merged_conf(), 0));
}

#[test]
fn the_way_a_cloud_conf_was_saved_stays() {
    let saved: [fn(&str) -> String; 6] = [
        |text| text.replace(" = ", ": "),
        |text| text.replace('\n', "\r\n"),
        |text| text.replace('\n', "\r"),
        |text| format!("\u{feff}{text}"),
        |text| text.replace("[Global]", " [ global ]  ; main"),
        |text| text.replace("Octavia", "Zoë’s\u{a0}Octavia").replace("region =", "\tREGION\t="),
    ];
    for save in saved {
        assert_eq!(text(&adopt("cloud.conf", save(CONF)).unwrap(), "cloud.conf", 1), save(&merged_conf()));
    }
    let utf16: Vec<u8> = format!("\u{feff}{CONF}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [utf16, CONF.trim_end().into()] {
        assert_eq!(text(&adopt("cloud.conf", file).unwrap(), "cloud.conf", 1), merged_conf());
    }
    let latin1 = [b"; caf\xe9\n", CONF.as_bytes()].concat();
    assert!(adopt("cloud.conf", latin1).unwrap().data["cloud.conf"].starts_with(b"; caf\xe9\n# Written"));
    let mixed = adopt("cloud.conf", b"\xef\xbb\xbf[Global]\n; caf\xe9\n").unwrap();
    assert!(mixed.data["cloud.conf"].starts_with(b"\xef\xbb\xbf[Global]\nauth-url="));
}

#[test]
fn what_we_added_follows_the_template_until_the_user_changes_it() {
    let mut first = adopt("cloud.conf", CONF).unwrap();
    assert!(text(&rotate(&first, false, "rescan=false"), "cloud.conf", 2).ends_with("[BlockStorage]\nrescan=false\n"));
    assert!(text(&rotate(&first, false, ""), "cloud.conf", 2).ends_with("[BlockStorage]\n"));

    let edited = widen(&first.data["cloud.conf"]).replace("rescan=true", "rescan=mine");
    first.data.insert("cloud.conf".to_owned(), narrow(&edited));
    assert!(text(&rotate(&first, false, "rescan=false"), "cloud.conf", 2).ends_with("[BlockStorage]\nrescan=mine\n"));
}

#[test]
fn an_edit_of_a_file_that_we_made_is_kept_with_adopt() {
    let mut first = adopt("notes", "mine").unwrap();
    first.data.get_mut("cloud.conf").unwrap().extend(b"[Route]\nrouter-id=7\n");
    let second = rotate(&first, true, "rescan=true");
    assert!(text(&second, "cloud.conf", 2).contains("secret=SECRET\nregion=RegionOne\n"));
    assert!(text(&second, "cloud.conf", 2).ends_with("rescan=true\n[Route]\nrouter-id=7\n"));
    assert_eq!((second.originals.len(), Vec::from_iter(second.shared.keys())), (0, vec![&"cloud.conf".to_owned()]));
    assert_eq!(second.data["notes"], b"mine");
}

#[test]
fn a_clouds_yaml_keeps_its_comments_spelling_and_other_clouds() {
    let login = "      username: csi\n      password: 007123 # ask Kim\n      project_name: shop\n";
    let credential =
        "      # ask Kim\n      application_credential_id: \"ID\"\n      application_credential_secret: \"SECRET\"\n";
    let expected =
        CLOUDS.replace(login, credential).replace(": a\n", ": a\n    auth_type: \"v3applicationcredential\"\n");
    let saved: [fn(&str) -> String; 4] = [
        str::to_owned,
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")),
        |text| format!("---\n{text}...\n"),
        |text| text.replace("openstack:", "'openstack' :"),
    ];
    for save in saved {
        let first = adopt(CLOUDS_KEY, save(CLOUDS)).unwrap();
        assert_eq!((text(&first, CLOUDS_KEY, 1), first.originals.len()), (save(&expected), 1));
        let second = rotate(&first, false, "");
        assert_eq!((text(&second, CLOUDS_KEY, 2), second.originals.len()), (save(&expected), 0));
    }
}

#[test]
fn a_cloud_is_added_to_a_file_of_any_style() {
    let other = json!({"auth": {"password": "p"}});
    for file in [
        "clouds:\n    other:\n        auth:\n            password: p",
        "clouds: {other: {auth: {password: p}}} # all\n",
        "{\"clouds\": {\"other\": {\"auth\": {\"password\": \"p\"}}}}",
        "clouds:\n  other: &base\n    auth: {password: p}\n  openstack:\n    <<: *base\n",
        "clouds:\n  openstack:\n  other:\n    auth: {password: p}\n",
    ] {
        let read: Value = serde_saphyr::from_str(&text(&adopt(CLOUDS_KEY, file).unwrap(), CLOUDS_KEY, 1)).unwrap();
        let auth = &read["clouds"]["openstack"]["auth"];
        assert!(read["clouds"]["other"] == other && auth["application_credential_id"] == "ID", "{file}: {read}");
        assert!(auth["password"].is_null(), "{file}");
    }
}

#[test]
fn what_cannot_be_merged_is_refused_without_its_content() {
    for (key, file, why) in [
        (CLOUDS_KEY, "clouds:\n  openstack: &a\n    auth: {password: hunter2}\n  other: *a\n", "no anchor"),
        (CLOUDS_KEY, "clouds: {other: {auth: {username: hunter2, password: 007}}}", "block style"),
        (CLOUDS_KEY, "clouds:\n\topenstack: [hunter2", "not a well-formed"),
        ("cloud.conf", "[Global]\nnote=hunter2\\", "is continued"),
        ("cloud.conf", "global:\n  password: hunter2\n", "cannot be merged"),
    ] {
        let error = adopt(key, file).unwrap_err();
        assert!(error.contains(why) && error.contains(key) && !error.contains("hunter2"), "{file}: {error}");
    }
}

#[test]
fn other_kinds_of_key_lose_nothing_either() {
    let openrc = adopt("openrc", "#!/bin/sh\nexport OS_PASSWORD='a b'\nexport OS_CACERT=/ca\n").unwrap();
    let expected = "#!/bin/sh\nexport OS_CACERT=/ca\nexport OS_APPLICATION_CREDENTIAL_SECRET=SECRET\n";
    assert_eq!((text(&openrc, "openrc", 1).as_str(), openrc.originals.len()), (expected, 1));

    let secure = adopt(SECURE_KEY, "clouds:\n  openstack:\n    auth:\n      password: hunter2\n").unwrap();
    assert!(!text(&secure, SECURE_KEY, 1).contains("hunter2") && secure.originals.contains_key(SECURE_KEY));
    assert_eq!(adopt(ID_KEY, "mine").unwrap().originals[ID_KEY], b"mine");

    let one = |key: &str, text: &str| Data::from([(key.to_owned(), text.into())]);
    let with = |key, users, ours| compose(&one(key, users), &Earlier::default(), one(key, ours), Pair("ID", "SECRET"));
    assert_eq!(with(CA_KEY, "theirs\n", "ours\n").unwrap().data[CA_KEY], b"theirs\n\nours\n");
    assert_eq!(with("OS_REGION_NAME", "Two", "One").unwrap().data["OS_REGION_NAME"], b"Two");
    assert!(with("a.json", "{\"mine\": 1}", "[\"SECRET\"]").unwrap_err().contains("no format that can be merged"));
}

#[test]
fn an_orphaned_secret_is_taken_up_again_whatever_its_formats() {
    let ([old_id, old_secret], [id, secret]) = (pair(1), pair(2));
    let json = |key: &str, more: &str, secret: &str| (key.to_owned(), format!("[{more}{secret:?}]").into_bytes());
    let (mut orphaned, mut next) = (rendered(1, ""), rendered(2, ""));
    orphaned.extend([json("a.json", "", &old_secret), json("edited.json", "1, ", &old_secret)]);
    next.extend([json("a.json", "", &secret), json("edited.json", "", &secret)]);
    let earlier = Earlier { credential: Some(Pair(&old_id, &old_secret)), ..Earlier::default() };
    let composed = compose(&orphaned, &earlier, next.clone(), Pair(&id, &secret)).unwrap();
    next.extend([json("edited.json", "1, ", &secret)]);
    assert_eq!((composed.data, composed.shared.len()), (next, 1));
    assert_eq!(Vec::from_iter(composed.originals.keys()), [ID_KEY, SECRET_KEY]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_line_but_the_login_stays_in_its_order(picks in prop::collection::vec(0..17_usize, 0..30)) {
        let lines: Vec<&str> = CONF.lines().collect();
        let file: Vec<&str> = ["[Route]"].into_iter().chain(picks.iter().map(|pick| lines[*pick])).collect();
        let first = adopt("cloud.conf", file.join("\n") + "\n").unwrap();
        let merged = text(&first, "cloud.conf", 1);
        prop_assert_eq!(&text(&rotate(&first, false, "rescan=true"), "cloud.conf", 2), &merged);
        prop_assert_eq!(merged.matches("secret=SECRET").count(), 1);

        let (mut rest, mut section) = (merged.lines(), "");
        for line in file {
            section = if line.starts_with('[') { line } else { section };
            let is_login = ["auth-url", "username", "password", "tenant"].iter().any(|it| line.to_lowercase().starts_with(it));
            prop_assert!((is_login && section == "[Global]") || rest.any(|kept| kept == line), "{} is lost", line);
        }
    }
}
