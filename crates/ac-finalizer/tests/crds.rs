//! The chart's definitions are the program's own.

use std::{env, fs, path::Path};

#[test]
fn the_chart_has_the_current_definitions() {
    for crd in ac_finalizer::api::crds() {
        let file = format!("../../charts/ac-finalizer/crd/{}.yaml", crd.spec.names.plural);
        let (path, expected) =
            (Path::new(env!("CARGO_MANIFEST_DIR")).join(file), serde_saphyr::to_string(&crd).unwrap());
        if env::var_os("UPDATE_CRDS").is_some() {
            fs::write(&path, &expected).unwrap();
        }
        assert!(
            fs::read_to_string(&path).unwrap() == expected,
            "{} is stale: run this with UPDATE_CRDS=1",
            path.display()
        );
    }
}
