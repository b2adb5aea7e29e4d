//! Many runs: each scenario once undisturbed, and then under each fault that is planned from that.

use std::{
    cell::RefCell,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::future::{join_all, try_join_all};
use handover_lab::{
    Cluster, Subject,
    workspace::{self, Profile},
};

use crate::{
    Args, Controller,
    fault::{Fault, Kind},
    plan, rendezvous,
    run::{Record, Run},
    tally::{Tally, Verdict},
    venue::Venue,
};

/// How many faults the sample has for each scenario, and for one that needs a cluster of its own.
const SAMPLED: (usize, usize) = (3, 1);

struct Campaign<'a> {
    args: &'a Args,
    venue: Venue,
    tally: RefCell<Tally>,
    began: Instant,
}

struct Trial {
    controller: Controller,
    subject: Subject,
    fault: Fault,
    undisturbed: Arc<Record>,
}

pub async fn run(args: &Args) -> Result<()> {
    let controllers = args.controllers();
    for controller in &controllers {
        workspace::binary(&controller.to_string(), Profile::Debug).await?;
    }
    let venue = Venue::new(args.jobs.get().into(), args.clusters.get().into());
    let campaign = Campaign { args, venue, tally: RefCell::default(), began: Instant::now() };
    campaign.try_all(&controllers).await?;
    campaign.tally.borrow().conclude(args.sample)
}

impl Campaign<'_> {
    async fn try_all(&self, controllers: &[Controller]) -> Result<()> {
        let mut subjects = Vec::new();
        for controller in controllers {
            subjects.extend(controller.subjects()?.into_iter().map(|subject| (*controller, subject)));
        }
        let words = self.args.selection.scenario.as_deref().unwrap_or_default();
        subjects.retain(|(_, subject)| subject.scenario.name.contains(words));
        let planned = join_all(subjects.iter().map(|(controller, subject)| self.plan(*controller, subject))).await;
        let mut trials: Vec<Trial> = planned.into_iter().flatten().collect();
        // Mixed, so that a campaign that is cut short has seen some of everything.
        trials.sort_by_cached_key(|trial| trial.fault.draw(&format!("order {}", trial.subject.scenario.name)));
        let stops_others =
            |trial: &&Trial| trial.fault.kind == Kind::ApiserverRestart && !trial.subject.scenario.is_alone();
        let (restarts, rest): (Vec<&Trial>, Vec<&Trial>) = trials.iter().partition(stops_others);
        try_join_all(rest.chunks(1).map(|one| self.try_together(one, 1))).await?;
        for wave in restarts.chunks(self.args.jobs.get().into()) {
            self.try_together(wave, self.args.jobs.get().into()).await?;
        }
        Ok(())
    }

    async fn plan(&self, controller: Controller, subject: &Subject) -> Vec<Trial> {
        let (scenario, selection) = (&subject.scenario, &self.args.selection);
        let played = async {
            let _seat = self.seats(subject).acquire().await?;
            let run = Run { subject: subject.clone(), trial: None, restart: None };
            self.venue.play(run, self.venue.cluster(scenario, 1).await?).await
        };
        let undisturbed = match played.await {
            Ok(record) => Arc::new(record),
            Err(error) => {
                self.tally.borrow_mut().add_broken_scenario(controller, scenario.name, &error);
                return Vec::new();
            }
        };
        let journal = &undisturbed.journal;
        let (writes, reads) = (journal.writes.len(), journal.reads.len());
        println!("{controller} {}: {writes} writes, {reads} kinds of read", scenario.name);
        if self.args.verbose {
            journal.writes.iter().zip(1..).for_each(|(label, number)| println!("  write {number} is {label}"));
            journal.reads.iter().for_each(|label| println!("  it reads {label}"));
            undisturbed.end_state.iter().for_each(|(path, value)| println!("  {path} ends as {value}"));
        }
        let faults = if self.args.sample {
            let count = if scenario.is_alone() { SAMPLED.1 } else { SAMPLED.0 };
            plan::sample(selection.seed, scenario.name, subject.sure_writes, journal, count)
        } else {
            selection.faults(scenario.name, journal)
        };
        let trial = |fault| Trial { controller, subject: subject.clone(), fault, undisturbed: undisturbed.clone() };
        faults.into_iter().map(trial).collect()
    }

    fn seats(&self, subject: &Subject) -> &tokio::sync::Semaphore {
        if subject.scenario.is_alone() { &self.venue.own_seats } else { &self.venue.seats }
    }

    /// Plays these side by side on one cluster, taking up `seats` of its seats.
    async fn try_together(&self, trials: &[&Trial], seats: u32) -> Result<()> {
        let Some(first) = trials.first() else { return Ok(()) };
        let _seats = self.seats(&first.subject).acquire_many(seats).await?;
        if self.args.stop_after.is_some_and(|limit| self.began.elapsed() > limit) {
            trials.iter().for_each(|trial| self.note(trial, Verdict::NotRun, Duration::ZERO));
            return Ok(());
        }
        let cluster = self.venue.cluster(&first.subject.scenario, trials.len()).await?;
        let tickets = rendezvous::tickets(trials.len());
        join_all(trials.iter().zip(tickets).map(|(trial, ticket)| self.try_one(trial, cluster.clone(), ticket))).await;
        Ok(())
    }

    async fn try_one(&self, trial: &Trial, cluster: Arc<Cluster>, ticket: rendezvous::Ticket) {
        let (began, subject) = (Instant::now(), trial.subject.clone());
        let run = Run { subject, trial: Some((trial.fault.clone(), trial.undisturbed.clone())), restart: Some(ticket) };
        let verdict = match self.venue.play(run, cluster).await {
            Ok(record) => record.journal.struck.into_iter().next().map_or(Verdict::Missed, Verdict::Passed),
            Err(error) => Verdict::Failed(error),
        };
        self.note(trial, verdict, began.elapsed());
    }

    fn note(&self, trial: &Trial, verdict: Verdict, took: Duration) {
        self.tally.borrow_mut().add(trial.controller, trial.subject.scenario.name, &trial.fault, verdict, took);
    }
}
