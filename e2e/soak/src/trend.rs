//! Whether a process grows. The first quarter of a run is its warm-up; the second is compared with the last.

use std::fmt;

use anyhow::{Context, Result};
use fs_err as fs;

/// What is measured, and how much it may grow. An allocator settles slowly, and a counter's series appears with its
/// first use. Under load, descriptors show the latency of the last minutes, so they are compared at rest.
const MEASURES: [(&str, f64); 3] = [("memory in MiB", 1.0), ("descriptors", f64::INFINITY), ("metric series", 3.0)];

/// One reading of each of [`MEASURES`].
#[derive(Debug, Clone, Copy)]
pub struct Sample([f64; 3]);

impl Sample {
    /// Memory is the heap and the stacks. The pages of the binary come and go with the machine's other work.
    pub fn take(pid: u32, metrics: &str) -> Result<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
        let mib = kib.context("the process has ended")?.parse::<f64>()? / 1024.0;
        let series = metrics.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).count();
        Ok(Self([mib, descriptors(pid)? as f64, series as f64]))
    }
}

/// How many files and sockets a process has open.
pub fn descriptors(pid: u32) -> Result<usize> {
    Ok(fs::read_dir(format!("/proc/{pid}/fd"))?.count())
}

/// For each of [`MEASURES`], its median in each quarter of the run.
pub struct Trend([[f64; 4]; 3]);

/// `None` if there are fewer than four samples.
pub fn of(samples: &[Sample]) -> Option<Trend> {
    let median = |measure: usize, quarter: usize| {
        let part = &samples[samples.len() * quarter / 4..samples.len() * (quarter + 1) / 4];
        let mut values = Vec::from_iter(part.iter().map(|sample| sample.0[measure]));
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    };
    (samples.len() >= 4).then(|| Trend([0, 1, 2].map(|measure| [0, 1, 2, 3].map(|quarter| median(measure, quarter)))))
}

impl Trend {
    /// The measures that grew by more than they may.
    pub fn growth(&self) -> impl Iterator<Item = &'static str> {
        (MEASURES.into_iter().zip(self.0))
            .filter_map(|((name, allowance), [_, early, _, late])| (late - early > allowance).then_some(name))
    }
}

impl fmt::Display for Trend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |((name, _), quarters): ((&str, f64), [f64; 4])| {
            format!("{name} {}", quarters.map(|value| ((value * 10.0).round() / 10.0).to_string()).join(" "))
        };
        f.write_str(&Vec::from_iter(MEASURES.into_iter().zip(self.0).map(line)).join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn growth(sample: impl Fn(f64) -> [f64; 3]) -> Vec<&'static str> {
        of(&Vec::from_iter((0..240).map(|step| Sample(sample(step.into()))))).unwrap().growth().collect()
    }

    #[test]
    fn a_steady_leak_is_growth_and_a_warm_up_or_a_spike_is_not() {
        assert_eq!(growth(|step| [step / 100.0, 9.0, 50.0]), ["memory in MiB"]);
        assert_eq!(growth(|step| [5.0, 9.0, step / 30.0]), ["metric series"]);
        assert!(growth(|step| [step.min(60.0), 9.0, if step % 7.0 == 0.0 { step } else { 50.0 }]).is_empty());
    }
}
