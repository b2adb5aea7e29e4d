//! Many runs: each scenario once undisturbed, and then under each fault that is planned from that.

use std::{
    cell::RefCell,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::future::{join_all, try_join_all};
use handover_lab::{
    Cluster, FaultScenario,
    workspace::{self, Profile},
};

use crate::{
    Args, Controller, barrier,
    fault::{Fault, Kind},
    plan,
    pool::ClusterPool,
    results::{Outcome, Results},
    run::{Record, Run},
};

/// How many faults the sample has for each scenario, and for one that needs a cluster of its own.
const SAMPLED: (usize, usize) = (3, 1);

struct Campaign<'a> {
    args: &'a Args,
    pool: ClusterPool,
    results: RefCell<Results>,
    began: Instant,
}

struct Trial {
    controller: Controller,
    case: FaultScenario,
    fault: Fault,
    undisturbed: Arc<Record>,
}

pub async fn run(args: &Args) -> Result<()> {
    let controllers = args.controllers();
    for controller in &controllers {
        workspace::binary(&controller.to_string(), Profile::Debug).await?;
    }
    let pool = ClusterPool::new(args.jobs.get().into(), args.clusters.get().into());
    let campaign = Campaign { args, pool, results: RefCell::default(), began: Instant::now() };
    campaign.try_all(&controllers).await?;
    campaign.results.borrow().conclude(args.sample)
}

impl Campaign<'_> {
    async fn try_all(&self, controllers: &[Controller]) -> Result<()> {
        let mut cases = Vec::new();
        for controller in controllers {
            cases.extend(controller.cases()?.into_iter().map(|case| (*controller, case)));
        }
        let words = self.args.selection.scenario.as_deref().unwrap_or_default();
        cases.retain(|(_, case)| case.scenario.name.contains(words));
        cases.retain(|(controller, case)| {
            let unmet = case.scenario.unmet_need();
            unmet.inspect(|why| println!("ignored  {controller} {}: {why}", case.scenario.name)).is_none()
        });
        let planned = join_all(cases.iter().map(|(controller, case)| self.plan(*controller, case))).await;
        let mut trials: Vec<Trial> = planned.into_iter().flatten().collect();
        // Shuffled, so that a campaign that is cut short still covers each scenario and kind of fault.
        trials.sort_by_cached_key(|trial| trial.fault.draw(&format!("order {}", trial.case.scenario.name)));
        let stops_others =
            |trial: &&Trial| trial.fault.kind == Kind::ApiserverRestart && !trial.case.scenario.is_alone();
        let (restarts, rest): (Vec<&Trial>, Vec<&Trial>) = trials.iter().partition(stops_others);
        try_join_all(rest.chunks(1).map(|one| self.try_together(one, 1))).await?;
        for batch in restarts.chunks(self.args.jobs.get().into()) {
            self.try_together(batch, self.args.jobs.get().into()).await?;
        }
        Ok(())
    }

    async fn plan(&self, controller: Controller, case: &FaultScenario) -> Vec<Trial> {
        let (scenario, selection) = (&case.scenario, &self.args.selection);
        let finished = async {
            let _slot = self.slots(case).acquire().await?;
            let run = Run { case: case.clone(), trial: None, restart: None };
            self.pool.run(run, self.pool.cluster(scenario, 1).await?).await
        };
        let undisturbed = match finished.await {
            Ok(record) => Arc::new(record),
            Err(error) => {
                self.results.borrow_mut().add_broken_scenario(controller, scenario.name, &error);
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
            plan::sample(selection.seed, scenario.name, case.min_writes, journal, count)
        } else {
            selection.faults(scenario.name, journal)
        };
        let trial = |fault| Trial { controller, case: case.clone(), fault, undisturbed: undisturbed.clone() };
        faults.into_iter().map(trial).collect()
    }

    fn slots(&self, case: &FaultScenario) -> &tokio::sync::Semaphore {
        if case.scenario.is_alone() { &self.pool.own_slots } else { &self.pool.slots }
    }

    /// Runs these concurrently on one cluster, while holding `slots` of its slots.
    async fn try_together(&self, trials: &[&Trial], slots: u32) -> Result<()> {
        let Some(first) = trials.first() else { return Ok(()) };
        let _slots = self.slots(&first.case).acquire_many(slots).await?;
        if self.args.stop_after.is_some_and(|limit| self.began.elapsed() > limit) {
            trials.iter().for_each(|trial| self.note(trial, Outcome::NotRun, Duration::ZERO));
            return Ok(());
        }
        let cluster = self.pool.cluster(&first.case.scenario, trials.len()).await?;
        let runs = trials.iter().zip(barrier::participants(trials.len()));
        join_all(runs.map(|(trial, participant)| self.try_one(trial, cluster.clone(), participant))).await;
        Ok(())
    }

    async fn try_one(&self, trial: &Trial, cluster: Arc<Cluster>, participant: barrier::Participant) {
        let (began, case) = (Instant::now(), trial.case.clone());
        let run =
            Run { case, trial: Some((trial.fault.clone(), trial.undisturbed.clone())), restart: Some(participant) };
        let outcome = match self.pool.run(run, cluster).await {
            Ok(record) => record.journal.injected.into_iter().next().map_or(Outcome::Missed, Outcome::Passed),
            Err(error) => Outcome::Failed(error),
        };
        self.note(trial, outcome, began.elapsed());
    }

    fn note(&self, trial: &Trial, outcome: Outcome, took: Duration) {
        self.results.borrow_mut().add(trial.controller, trial.case.scenario.name, &trial.fault, outcome, took);
    }
}
