//! What the fuzz target runs. It panics if its input breaks a promise.

use serde_json::json;

use crate::{
    adopt::{Earlier, Pair, compose},
    clouds::Cloud,
    field_path::FieldPath,
    render::{Content, Options, render},
};

/// A file of the user's either takes the credential or is refused.
fn adopt(key: &str, users: &[u8], ours: &[u8]) {
    let (new, one) = (Pair("the-id", "the-secret"), |bytes: &[u8]| [(key.to_owned(), bytes.to_vec())].into());
    if let Ok(composed) = compose(&one(users), &Earlier::default(), one(ours), new) {
        assert!(new.is_in(&composed.data[key]), "a merged file lacks the credential");
    }
}

/// The input is a clouds.yaml, a template and a path, between `|||`.
pub fn login(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let mut later = text.split("|||").skip(1);
    let (template, path) = (later.next().unwrap_or_default(), later.next().unwrap_or_default());
    if let Ok(path) = FieldPath::parse(path) {
        assert_eq!(FieldPath::parse(path.as_str()).as_ref(), Ok(&path), "a path changes when it is read again");
        _ = path.names(&json!({"spec": {"list": [{"name": "a"}, 1], "map": {"a": {"name": "b"}}}}));
    }

    adopt("cloud.conf", template.as_bytes(), b"[Global]\napplication-credential-secret=the-secret\nregion=one\n");

    let file = &input[..input.windows(3).position(|window| window == b"|||").unwrap_or(input.len())];
    let Ok(cloud) = Cloud::parse(file, None, None) else { return };
    cloud.token_request();
    let content = Content { cloud: &cloud, ca: None, id: "the-id", secret: &"the-secret".into() };
    let mut target = Options::default();
    // What we write must say to its reader what the login said to us.
    if let Ok(data) = render(&target, &content) {
        let read = Cloud::parse(&data["clouds.yaml"], None, None).map(|read| (read.name, read.region));
        assert_eq!(read, Ok((cloud.name.clone(), cloud.region.clone())));
        adopt("clouds.yaml", file, &data["clouds.yaml"]);
    }
    target.templates.insert("a.conf".to_owned(), template.to_owned());
    _ = render(&target, &content);
}
