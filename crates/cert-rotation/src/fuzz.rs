//! What the fuzz targets run. Each panics if its input breaks a promise.

use jiff::Timestamp;
use serde_json::json;

use crate::{
    api::{
        annotations::{Annotations, Input, RECORD, ReloaderArgs, Rules},
        record::Record,
    },
    material::{Material, Values, Verdict},
    rotation::model::{B, Model},
    workload::Kind,
};

/// Text is a certificate, a key and a CA, between NUL bytes. Other input is the first two as DER, split at `|||`.
pub fn material(input: &[u8]) {
    use base64::{Engine, engine::general_purpose::STANDARD};
    let pem = |label: &str, der| format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", STANDARD.encode(der));
    let parts: Vec<Vec<u8>> = match input.windows(3).position(|window| window == b"|||") {
        Some(at) => vec![pem("CERTIFICATE", &input[..at]).into(), pem("PRIVATE KEY", &input[at + 3..]).into()],
        None => input.split(|byte| *byte == 0).map(Vec::from).collect(),
    };
    let values = Values::from_iter(["tls.crt", "tls.key", "ca.crt"].map(str::to_owned).into_iter().zip(parts));
    let Some(material) = Material::find(&values) else { return };
    let is_rejected = matches!(material.verdict(Timestamp::UNIX_EPOCH), Verdict::Rejected(..));
    assert!(is_rejected || material.digest.is_some(), "usable material has no digest");
}

/// Lines of `KEY=VALUE` are a workload's annotations, by which it is planned for before and after a change.
pub fn annotations(input: &str) {
    let pairs = input.lines().filter_map(|line| line.split_once('='));
    let annotations = &Annotations::from_iter(pairs.map(|(key, value)| (key.to_owned(), value.to_owned())));
    let pod = json!({"volumes": [{"name": "a", "secret": {"secretName": "tls"}}], "containers": [{}]});
    let Ok(template) = &serde_json::from_value(json!({"metadata": {}, "spec": pod})) else { unreachable!() };
    let reloader = ReloaderArgs { reloader_annotations: true, ..ReloaderArgs::default() };
    let input = Input { namespace: "ns", kind: Kind::Deployment, annotations, template, borrows_template: false };
    let Some(opt_in) = (Rules { reloader, ..Rules::default() }).read(&input) else { return };
    opt_in.resolve(&());

    let mut model = Model::new();
    model.policy = opt_in.policy;
    model.record = annotations.get(RECORD).and_then(|text| Record::parse(text));
    model.reconcile();
    let Some(record) = model.wait(5).write(B).reconcile().record else { unreachable!() };
    assert_eq!(Record::parse(&json!(record).to_string()).as_ref(), Some(&*record), "we cannot read our own record");
}
