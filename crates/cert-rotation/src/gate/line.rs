//! Who holds the places among the rollouts, and whose turn comes next.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    sync::Arc,
};

use super::{Place, Rank};
use crate::workload::WorkloadId;

/// One namespace, for as long as it holds a place or waits for one.
#[derive(Default)]
struct Share {
    holding: usize,
    /// Its position in the round: just ahead of the last to get a place when it joins, and last after a place.
    last_turn: usize,
    waiting: BTreeSet<(Rank, WorkloadId)>,
}

#[derive(Default)]
pub(super) struct Line {
    shares: BTreeMap<Arc<str>, Share>,
    /// Counts in twos, which leaves the positions between for those who join.
    turns: usize,
    holding: usize,
}

impl Line {
    pub fn holding(&self) -> usize {
        self.holding
    }

    pub fn change(&mut self, id: &WorkloadId, old: Place, new: Place) {
        if old == new {
            return;
        }
        let joining = || Share { last_turn: self.turns.saturating_sub(1), ..Share::default() };
        let share = self.shares.entry(id.key.namespace.clone()).or_insert_with(joining);
        match old {
            Place::Holding => (share.holding, self.holding) = (share.holding - 1, self.holding - 1),
            Place::Waiting(rank) => _ = share.waiting.remove(&(rank, id.clone())),
            Place::None | Place::HeldBack => {}
        }
        match new {
            Place::Holding => {
                (self.turns, self.holding) = (self.turns + 2, self.holding + 1);
                (share.last_turn, share.holding) = (self.turns, share.holding + 1);
            }
            Place::Waiting(rank) => _ = share.waiting.insert((rank, id.clone())),
            Place::None | Place::HeldBack => {}
        }
        if share.holding == 0 && share.waiting.is_empty() {
            self.shares.remove(&id.key.namespace);
        }
    }

    /// Who gets the next `places`. Each goes to the namespace that holds the fewest, then to the one whose turn it
    /// is, and there by rank.
    pub fn next(&self, places: usize, is_open: impl Fn(&str) -> bool) -> Vec<WorkloadId> {
        if places == 0 {
            return Vec::new();
        }
        let shares: Vec<_> = self.shares.iter().filter(|(name, _)| is_open(name)).map(|(_, share)| share).collect();
        let mut queues: Vec<_> = shares.iter().map(|share| share.waiting.iter()).collect();
        let mut heads: BinaryHeap<_> = (shares.iter().zip(&mut queues).enumerate())
            .filter_map(|(index, (share, queue))| Some(Reverse((share.holding, share.last_turn, queue.next()?, index))))
            .collect();
        let take = |turn| {
            let Reverse((holding, _, (_, id), index)) = heads.pop()?;
            heads.extend(queues[index].next().map(|head| Reverse((holding + 1, turn, head, index))));
            Some(id.clone())
        };
        (self.turns + 1..).take(places).map_while(take).collect()
    }
}
