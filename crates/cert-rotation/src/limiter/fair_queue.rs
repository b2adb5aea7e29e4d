//! Counts the slots that are taken, and shares the free ones fairly among namespaces.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    sync::Arc,
};

use super::{Rank, Slot};
use crate::workload::WorkloadId;

/// One namespace, for as long as it has a slot or waits for one.
#[derive(Default)]
struct NamespaceQueue {
    taken: usize,
    /// In the round-robin order. It joins just ahead of the last to get a slot, and goes last on getting one.
    position: usize,
    waiting: BTreeSet<(Rank, WorkloadId)>,
}

#[derive(Default)]
pub(super) struct FairQueue {
    namespaces: BTreeMap<Arc<str>, NamespaceQueue>,
    /// Counts in twos, which leaves the positions between for those who join.
    last_position: usize,
    taken: usize,
}

impl FairQueue {
    pub fn taken(&self) -> usize {
        self.taken
    }

    pub fn change(&mut self, id: &WorkloadId, old: Slot, new: Slot) {
        if old == new {
            return;
        }
        let joining = || NamespaceQueue { position: self.last_position.saturating_sub(1), ..NamespaceQueue::default() };
        let namespace = self.namespaces.entry(id.key.namespace.clone()).or_insert_with(joining);
        match old {
            Slot::Taken => (namespace.taken, self.taken) = (namespace.taken - 1, self.taken - 1),
            Slot::Waiting(rank) => _ = namespace.waiting.remove(&(rank, id.clone())),
            Slot::None | Slot::HeldBack => {}
        }
        match new {
            Slot::Taken => {
                (self.last_position, self.taken) = (self.last_position + 2, self.taken + 1);
                (namespace.position, namespace.taken) = (self.last_position, namespace.taken + 1);
            }
            Slot::Waiting(rank) => _ = namespace.waiting.insert((rank, id.clone())),
            Slot::None | Slot::HeldBack => {}
        }
        if namespace.taken == 0 && namespace.waiting.is_empty() {
            self.namespaces.remove(&id.key.namespace);
        }
    }

    /// Who gets the next `slots`. Each goes to the namespace that has the fewest, then round-robin, and within
    /// a namespace by rank.
    pub fn next(&self, slots: usize, is_open: impl Fn(&str) -> bool) -> Vec<WorkloadId> {
        if slots == 0 {
            return Vec::new();
        }
        let namespaces: Vec<_> =
            self.namespaces.iter().filter(|(name, _)| is_open(name)).map(|(_, namespace)| namespace).collect();
        let mut queues: Vec<_> = namespaces.iter().map(|namespace| namespace.waiting.iter()).collect();
        let mut heads: BinaryHeap<_> = (namespaces.iter().zip(&mut queues).enumerate())
            .filter_map(|(index, (namespace, queue))| {
                Some(Reverse((namespace.taken, namespace.position, queue.next()?, index)))
            })
            .collect();
        let take = |position| {
            let Reverse((taken, _, (_, id), index)) = heads.pop()?;
            heads.extend(queues[index].next().map(|head| Reverse((taken + 1, position, head, index))));
            Some(id.clone())
        };
        (self.last_position + 1..).take(slots).map_while(take).collect()
    }
}
