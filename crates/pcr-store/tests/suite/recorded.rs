//! Real binaries against the TPMs that measured them.

use std::{fs, path::Path};

use anyhow::Result;
use pcr_store::boot::event::Pcr;
use pcr_store_scenarios::fixtures::{image::Image, shared};
use serde_json::Value;

use crate::{assert_fails, command_line::run};

fn json(file: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(file)?)?)
}

#[tokio::test]
async fn the_three_recorded_boots_match_their_tpms_in_every_predicted_pcr() -> Result<()> {
    let Some(boots) = shared("boots") else { return Ok(()) };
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
