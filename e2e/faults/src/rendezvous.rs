//! Lets the runs on one cluster share one restart of its apiserver, each at the write that it has chosen.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::OnceCell;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

/// One run's part. A run that ends without arriving drops it, and holds nobody up.
pub struct Ticket {
    absent: TaskTrackerToken,
    done: Arc<OnceCell<()>>,
}

pub fn tickets(count: usize) -> Vec<Ticket> {
    let (tracker, done) = (TaskTracker::new(), Arc::<OnceCell<()>>::default());
    let tickets = (0..count).map(|_| Ticket { absent: tracker.token(), done: done.clone() }).collect();
    tracker.close();
    tickets
}

impl Ticket {
    /// Waits for all the others. Then one of them does its `work`, and all go on.
    pub async fn meet(self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let tracker = self.absent.task_tracker().clone();
        drop(self.absent);
        tracker.wait().await;
        self.done.get_or_try_init(|| work).await.copied()
    }
}
