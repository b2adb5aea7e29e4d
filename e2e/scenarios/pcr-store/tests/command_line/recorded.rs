//! Real binaries against the TPMs that measured them, and other projects' results.

use std::{fs, path::Path};

use anyhow::Result;
use handover_lab::need::shared_data;
use pcr_store::boot::{
    combine::{Tuple, combine},
    event::{Digest, Event, PCRS, Pcr},
    prediction::Prediction,
};
use pcr_store_scenarios::generated::{cross_check, image::Image};
use serde::Deserialize;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

use crate::{assert_fails, run};

fn json(file: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(file)?)?)
}

pub async fn the_three_recorded_boots_match_their_tpms_in_every_predicted_pcr() -> Result<()> {
    let boots = shared_data("boots")?;
    for name in ["grub-secureboot-on", "grub-secureboot-off", "uki-secureboot-off"] {
        let (case, layout) = (boots.join(name), tempfile::tempdir()?);
        Image::recorded(&case)?.write(layout.path())?;
        let source = format!("oci:{}", layout.path().display());
        let [efivars, log] = ["efivars", "eventlog.bin"].map(|file| case.join(file).display().to_string());

        let pcrs: Vec<Pcr> =
            serde_json::from_value(run(&["predict", &source, "--efivars", &efivars]).await?["pcrs"].take())?;
        let tpm = json(&case.join("pcrs.json"))?;
        let ids: &[u8] = if name.starts_with("uki") { &[4, 7, 11, 12, 14] } else { &[4, 7, 11, 14] };
        assert_eq!(pcrs.iter().map(|pcr| pcr.id).collect::<Vec<_>>(), ids);
        for pcr in &pcrs {
            assert!(pcr.replays());
            assert_eq!(pcr.value.to_string(), tpm["sha256"][pcr.id.to_string()], "{name}: PCR {}", pcr.id);
        }
        let explain = ["explain", &source, "--efivars", &efivars, "--event-log", &log];
        assert_eq!(run(&explain).await?["matches"], true, "{name}");
        let (from_log, from_files) =
            (run(&["platform", "--event-log", &log]).await?, run(&["platform", "--efivars", &efivars]).await?);
        assert_eq!(from_log["spec"]["variables"], from_files["spec"]["variables"], "{name}");
        if name == "grub-secureboot-on" {
            assert_fails(
                run(&[&explain[..], &["--kernel-events", "1"]].concat()).await,
                "PCR 4, event 6: predicted no more",
            );
        }
    }
    Ok(())
}

pub async fn the_recorded_binaries_read_as_the_crate_authenticode_reads_them() -> Result<()> {
    let mut signatures = 0;
    for file in fs::read_dir(shared_data("boots")?.join("files"))? {
        signatures += cross_check::agree(&fs::read(file?.path())?)?;
    }
    assert!(signatures >= 3, "shim, GRUB and the kernel are signed");
    Ok(())
}

pub async fn the_mixed_states_equal_those_of_compute_pcrs() -> Result<()> {
    #[derive(Deserialize)]
    struct Case {
        case: String,
        images: Vec<Vec<Event>>,
        tuples: BTreeSet<BTreeMap<String, Digest>>,
        values: BTreeMap<String, BTreeSet<Digest>>,
    }
    let folder = shared_data("compute-pcrs")?;
    let cases: Vec<Case> = serde_json::from_slice(&fs::read(folder.join("combinations.json"))?)?;
    assert!(!cases.is_empty());
    for case in cases {
        let stored = |events: &Vec<Event>| {
            let pcrs = PCRS.map(|id| Pcr::from_events(id, events)).into_iter().filter(|pcr| !pcr.events.is_empty());
            Prediction { pcrs: pcrs.collect(), imported: true, ..Prediction::default() }
        };
        let states = combine(&case.images.iter().map(stored).collect::<Vec<_>>());
        let named = |tuple: &Tuple| PCRS.iter().filter_map(|id| Some((id.to_string(), tuple.get(*id)?))).collect();
        assert_eq!(states.keys().map(named).collect::<BTreeSet<_>>(), case.tuples, "{}", case.case);
        for (name, values) in case.values {
            let id = name.trim_start_matches("tpm_pcr").parse()?;
            assert_eq!(states.keys().filter_map(|tuple| tuple.get(id)).collect::<BTreeSet<_>>(), values);
        }
    }
    Ok(())
}
