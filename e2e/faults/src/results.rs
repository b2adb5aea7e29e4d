//! The results: each as it comes, and a table at the end.

use std::{collections::BTreeMap, io::Write, time::Duration};

use anyhow::{Result, ensure};
use tabwriter::TabWriter;

use crate::{
    Controller,
    fault::{Fault, Kind},
};

pub enum Outcome {
    /// With the label of the call into which the fault was injected.
    Passed(String),
    Failed(anyhow::Error),
    /// The run ended before it reached the injection point. That shows nothing.
    Missed,
    /// The time was up.
    NotRun,
}

#[derive(Default, Clone, Copy)]
struct Counts {
    passed: usize,
    failed: usize,
    missed: usize,
    not_run: usize,
}

#[derive(Default)]
pub struct Results {
    counts: BTreeMap<(Controller, Kind), Counts>,
    failures: Vec<String>,
}

impl Results {
    pub fn add(&mut self, controller: Controller, scenario: &str, fault: &Fault, outcome: Outcome, took: Duration) {
        let command = format!("cargo xtask test --faults {controller} --scenario {scenario} {fault}");
        let (counts, seconds) = (self.counts.entry((controller, fault.kind)).or_default(), took.as_secs());
        match outcome {
            Outcome::Passed(call) => {
                counts.passed += 1;
                println!("passed {seconds:3} s  {command}  # {call}");
            }
            Outcome::Missed => {
                counts.missed += 1;
                println!("missed {seconds:3} s  {command}");
            }
            Outcome::Failed(error) => {
                counts.failed += 1;
                println!("FAILED {seconds:3} s  {command}\n{error:#}\n");
                self.failures.push(command);
            }
            Outcome::NotRun => counts.not_run += 1,
        }
    }

    pub fn add_broken_scenario(&mut self, controller: Controller, scenario: &str, error: &anyhow::Error) {
        println!("FAILED with no fault: {controller} {scenario}\n{error:#}\n");
        self.failures.push(format!("{controller} {scenario}, with no fault"));
    }

    /// Prints the table. The number of writes varies a little, so only where `all_must_inject` is a miss an error.
    pub fn conclude(&self, all_must_inject: bool) -> Result<()> {
        let mut table = TabWriter::new(Vec::new());
        writeln!(table, "CONTROLLER\tFAULT\tPASSED\tFAILED\tMISSED\tNOT RUN")?;
        for ((controller, kind), Counts { passed, failed, missed, not_run }) in &self.counts {
            writeln!(table, "{controller}\t{kind}\t{passed}\t{failed}\t{missed}\t{not_run}")?;
        }
        println!("\n{}", String::from_utf8(table.into_inner()?)?);
        ensure!(self.failures.is_empty(), "these runs failed:\n{}", self.failures.join("\n"));
        ensure!(self.counts.values().any(|counts| counts.passed > 0), "no fault was injected, so nothing was shown");
        ensure!(
            !all_must_inject || self.counts.values().all(|counts| counts.missed == 0),
            "a fault was never injected"
        );
        Ok(())
    }
}
