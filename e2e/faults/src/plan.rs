//! Which faults to inject, given what an undisturbed run did. No I/O.

use std::ops::RangeInclusive;

use clap::ValueEnum;

use crate::{
    fault::{Fault, InjectionPoint, Kind, draw},
    proxy::Journal,
};

/// The flags that narrow the full set.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct Selection {
    /// Only the scenarios whose names contain this.
    #[arg(long, value_name = "WORDS")]
    pub scenario: Option<String>,
    /// Only these faults.
    #[arg(long, value_delimiter = ',', value_name = "KIND,...")]
    fault: Vec<Kind>,
    /// Only at these writes.
    #[arg(long, value_delimiter = ',', value_name = "N[-M],...", value_parser = range)]
    writes: Vec<RangeInclusive<usize>>,
    /// Only at this kind of read, such as list:pods.
    #[arg(long, value_name = "LABEL", conflicts_with = "writes")]
    read: Option<String>,
    /// Only the Ith of N parts, each a mixture of all faults. With one seed, the N parts make the whole.
    #[arg(long, value_name = "I/N", value_parser = shard)]
    shard: Option<(usize, usize)>,
    /// Decides the sample, the shards, the order of the runs and the delays of watches.
    #[arg(long, default_value_t)]
    pub seed: u64,
}

fn range(text: &str) -> Result<RangeInclusive<usize>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.parse().ok().zip(last.parse().ok()).filter(|(first, last)| (1..=*last).contains(first));
    range.map(|(first, last)| first..=last).ok_or("give a number from 1 up, or a range such as 1-10")
}

fn shard(text: &str) -> Result<(usize, usize), &'static str> {
    let parts = text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
    parts.filter(|(index, count)| (1..=*count).contains(index)).ok_or("give a part and their number, such as 2/8")
}

impl Selection {
    /// Every selected fault of one scenario.
    pub fn faults(&self, scenario: &str, undisturbed: &Journal) -> Vec<Fault> {
        let kinds = kinds(undisturbed).filter(|kind| self.fault.is_empty() || self.fault.contains(kind));
        let faults = kinds.flat_map(|kind| {
            self.points(kind, undisturbed).into_iter().map(move |point| Fault { kind, point, seed: self.seed })
        });
        faults
            .filter(|fault| self.shard.is_none_or(|(index, count)| fault.draw(scenario) % count + 1 == index))
            .collect()
    }

    fn points(&self, kind: Kind, undisturbed: &Journal) -> Vec<InjectionPoint> {
        let is_wanted = |point: &InjectionPoint| match point {
            _ if self.writes.is_empty() && self.read.is_none() => true,
            InjectionPoint::Write(number) => self.writes.iter().any(|range| range.contains(number)),
            InjectionPoint::Read(label) => self.read.as_ref() == Some(label),
        };
        if kind.affects_reads() {
            reads(kind, undisturbed).filter(is_wanted).collect()
        } else {
            (1..=undisturbed.writes.len()).map(InjectionPoint::Write).filter(is_wanted).collect()
        }
    }
}

fn kinds(undisturbed: &Journal) -> impl Iterator<Item = Kind> {
    Kind::value_variants().iter().copied().filter(|kind| !kind.affects_watches() || undisturbed.has_watches())
}

fn reads(kind: Kind, undisturbed: &Journal) -> impl Iterator<Item = InjectionPoint> {
    let labels = undisturbed.reads.iter().filter(move |label| match kind {
        // A watch has no end, so it cannot be cut off half way.
        Kind::BrokenRead => !label.starts_with("watch:"),
        // From another server, 403 rejects a login, after which a long wait is right.
        Kind::RefusedReads => !label.contains(":/"),
        _ => true,
    });
    labels.cloned().map(InjectionPoint::Read)
}

/// `count` faults of different kinds, at points that every run of the scenario reaches.
pub fn sample(seed: u64, scenario: &str, min_writes: usize, undisturbed: &Journal, count: usize) -> Vec<Fault> {
    // A restart stops all the other runs, and a patch need not follow the write that is drawn.
    let is_sampled = |kind: &Kind| ![Kind::ApiserverRestart, Kind::UndoneWrite].contains(kind);
    let mut kinds: Vec<Kind> = kinds(undisturbed).filter(is_sampled).collect();
    kinds.sort_by_key(|kind| draw(seed, &format!("{scenario} {kind}")));
    let fault = |kind: Kind| {
        let point = if kind.affects_reads() {
            // Whether some other label came up in the undisturbed run does not change the choice.
            reads(kind, undisturbed).min_by_key(|point| draw(seed, &format!("{scenario} {kind} {point:?}")))?
        } else {
            InjectionPoint::Write(1 + draw(seed, &format!("{scenario} {kind} write")) % min_writes)
        };
        Some(Fault { kind, point, seed })
    };
    kinds.into_iter().filter_map(fault).take(count).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn journal(writes: usize) -> Journal {
        let mut journal = Journal::default();
        journal.writes = vec![String::new(); writes];
        journal.reads = ["list:pods", "watch:pods"].map(str::to_owned).into();
        journal
    }

    #[test]
    fn the_shards_make_the_whole() {
        let faults = |shard| Selection { shard, ..Selection::default() }.faults("s", &journal(10));
        let (whole, parts) = (faults(None), (1..=3).flat_map(|index| faults(Some((index, 3)))).collect::<Vec<_>>());
        assert_eq!((whole.len(), parts.len()), (16 * 10 + 9, 16 * 10 + 9));
        assert!(whole.iter().all(|fault| parts.contains(fault)));
    }

    #[test]
    fn the_sample_depends_on_the_seed_and_not_on_the_count_of_writes() {
        assert_eq!(sample(1, "s", 5, &journal(7), 4), sample(1, "s", 5, &journal(9), 4));
        let points =
            |seed| sample(seed, "s", 5, &journal(7), 4).into_iter().map(|f| (f.kind, f.point)).collect::<Vec<_>>();
        assert_ne!(points(1), points(2));
    }

    #[test]
    fn an_empty_range_or_a_shard_that_does_not_exist_is_refused() {
        assert!(["0", "5-3", "a"].iter().all(|text| range(text).is_err()) && range("2-4") == Ok(2..=4));
        assert!(["0/4", "5/4", "1"].iter().all(|text| shard(text).is_err()) && shard("4/4") == Ok((4, 4)));
    }
}
