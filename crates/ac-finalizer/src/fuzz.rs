//! What the fuzz target runs. It panics if its input breaks a promise.

use serde_json::json;

use crate::{
    api::Target,
    cluster::FieldPath,
    issuer::{
        clouds::Cloud,
        render::{Content, render},
    },
};

/// The input is a clouds.yaml, a template and a path, between `|||`.
pub fn login(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let mut later = text.split("|||").skip(1);
    let (template, path) = (later.next().unwrap_or_default(), later.next().unwrap_or_default());
    if let Ok(path) = FieldPath::parse(path) {
        assert_eq!(FieldPath::parse(path.as_str()).as_ref(), Ok(&path), "a path changes when it is read again");
        _ = path.names(&json!({"spec": {"list": [{"name": "a"}, 1], "map": {"a": {"name": "b"}}}}));
    }

    let file = &input[..input.windows(3).position(|window| window == b"|||").unwrap_or(input.len())];
    let Ok(cloud) = Cloud::parse(file, None, None) else { return };
    cloud.token_request();
    let content = Content { cloud: &cloud, ca: None, id: "id", secret: &"secret".into() };
    let mut target = Target::default();
    // What we write must say to its reader what the login said to us.
    if let Ok(data) = render(&target, &content) {
        let read = Cloud::parse(&data["clouds.yaml"], None, None).map(|read| (read.name, read.region));
        assert_eq!(read, Ok((cloud.name.clone(), cloud.region.clone())));
    }
    target.templates.insert("a.conf".to_owned(), template.to_owned());
    _ = render(&target, &content);
}
