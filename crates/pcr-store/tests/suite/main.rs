//! The tests that use generated binaries and keys, in one binary because linking is the slow part.

#![cfg(test)]

mod boots;
mod chains;
mod combinations;
// The scenarios use more of it.
#[allow(dead_code)]
#[path = "../../../../e2e/scenarios/pcr-store/src/generated/mod.rs"]
mod generated;
mod images;
mod importing;
mod managed;
mod parsers;
mod policies;
mod properties;
mod publishing;
mod takeover;
mod upstream_keys;

use std::sync::Arc;

use pcr_store::boot::{
    Refusal,
    chain::{self, Binaries, Rest},
    machine::{Machine, Phase},
    pe::Binary,
    prediction::Prediction,
    quirks::Overrides,
};

fn binary(file: &[u8]) -> Arc<Binary> {
    Arc::new(Binary::parse(file).unwrap().unwrap())
}

fn shim_grub(shim: &[u8], grub: &[u8], kernel: &[u8]) -> Binaries {
    Binaries { shim: Some(binary(shim)), rest: Rest::Grub { grub: binary(grub), kernel: binary(kernel) } }
}

fn uki(shim: Option<&[u8]>, systemd_boot: Option<&[u8]>, uki: &[u8]) -> Binaries {
    Binaries { shim: shim.map(binary), rest: Rest::Uki { systemd_boot: systemd_boot.map(binary), uki: binary(uki) } }
}

/// The prediction, for a platform named `lab` if the machine has firmware variables.
fn predict(binaries: &Binaries, machine: &Machine, phases: &[Phase]) -> Result<Prediction, Refusal> {
    let boot = chain::predict(binaries, machine, phases, &Overrides::default())?;
    let platform = machine.variables.as_ref().map(|_| "lab".to_owned());
    Ok(Prediction { pcrs: boot.pcrs, handoff: Some(boot.handoff), platform, ..Prediction::default() })
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, impl std::fmt::Display>, complaint: &str) {
    match result {
        Ok(value) => panic!("expected an error with {complaint:?}, got {value:?}"),
        Err(error) => assert!(error.to_string().contains(complaint), "{complaint:?} is not in: {error}"),
    }
}
