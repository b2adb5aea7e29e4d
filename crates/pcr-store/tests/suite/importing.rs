//! The decisions of the import.

use pcr_store::{
    api::{ApprovedImage, ApprovedImageSpec, ImportHistory, Past},
    boot::prediction::Prediction,
    cli::import::{
        advice::{Tls, url},
        plan::{ImageWrite, SourceImage, plan},
        report::Action,
    },
    upstream::{UpstreamCluster, UpstreamImage},
};

use crate::assert_fails;

fn reference(digit: &str) -> String {
    format!("registry.example/os@sha256:{}", digit.repeat(64))
}

fn source(name: &str, digit: &str) -> SourceImage {
    let image =
        UpstreamImage { name: name.to_owned(), reference: reference(digit), is_withdrawn: false, is_committed: true };
    SourceImage { image, values: Ok(Prediction::default()) }
}

#[test]
fn an_import_gives_a_taken_name_a_suffix_and_a_digest_one_image() {
    let ours = [ApprovedImage::new("os", ApprovedImageSpec { image: reference("a"), ..Default::default() })];
    let known = ImportHistory([(ours[0].digest().to_owned(), Past::Approved)].into());
    let steps = plan(&[source("os", "b"), source("twin", "b"), source("upper", "B")], &ours, &known, &[]).unwrap();
    let actions = Vec::from_iter(steps.iter().map(|step| (step.name.as_str(), step.action)));
    let expected = [("os", Action::Import), ("os", Action::Skip), ("twin", Action::Unchanged), ("upper", Action::Fail)];
    assert_eq!(actions, expected);
    assert!(matches!(&steps[0].write, Some(ImageWrite::Create { name, .. }) if name == "os-bbbbbbbbbbbb"));
    assert!(steps[1..].iter().all(|step| step.write.is_none()));
}

#[test]
fn an_import_finds_an_address_that_the_certificate_has() {
    let issue =
        |names: &[&str]| rcgen::generate_simple_self_signed(Vec::from_iter(names.iter().map(|it| it.to_string())));
    let find = |address: Option<&str>, names: &[&str], has_ca: bool| {
        let cluster = UpstreamCluster {
            name: "cluster".to_owned(),
            trustee_address: address.map(str::to_owned),
            trustee_secret: Some("tls".to_owned()),
            trustee_port: Some(8443),
            registers_keys: true,
        };
        let certificate = (!names.is_empty()).then(|| issue(names).unwrap().cert.pem());
        url(&cluster, "tec", &Tls { is_served: !names.is_empty(), ca: has_ca.then(String::new), certificate })
    };
    let long = "kbs-service.tec.svc.cluster.local";
    for (address, names, expected) in [
        (Some("kbs.example:8080"), &[][..], "http://kbs.example:8080"),
        (None, &[], "http://kbs-service.tec.svc:8443"),
        (Some("kbs.apps.example"), &["*.apps.example", long], "https://kbs.apps.example"),
        (Some("[2001:db8::1]:8443"), &["2001:db8::1"], "https://[2001:db8::1]:8443"),
        (Some("kbs.example"), &[long], "https://kbs-service.tec.svc.cluster.local:8443"),
        (Some("kbs-service:8443"), &["kbs-service", long], "https://kbs-service.tec.svc.cluster.local:8443"),
        (Some("proxy.example"), &["other.example"], "https://proxy.example"),
    ] {
        assert_eq!(find(address, names, !names.is_empty()).unwrap(), expected);
    }
    assert_fails(find(Some("kbs-service:8443"), &["kbs-service"], true), "add kbs-service.tec.svc");
    assert_fails(find(Some("kbs.example"), &["kbs.example"], false), "has no ca.crt");
    assert_fails(find(Some("https://kbs.example"), &[], false), "is not HOST:PORT");
}
