//! Lets the runs on one cluster share one restart of its apiserver, each at the write that it has chosen.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::OnceCell;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

/// One run's handle on the barrier. A run that ends without reaching it drops the handle, and so blocks no other.
pub struct Participant {
    pending: TaskTrackerToken,
    done: Arc<OnceCell<()>>,
}

pub fn participants(count: usize) -> Vec<Participant> {
    let (tracker, done) = (TaskTracker::new(), Arc::<OnceCell<()>>::default());
    let participants = (0..count).map(|_| Participant { pending: tracker.token(), done: done.clone() }).collect();
    tracker.close();
    participants
}

impl Participant {
    /// Waits for all the others. Then one of them does its `work`, and all go on.
    pub async fn wait_then(self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let tracker = self.pending.task_tracker().clone();
        drop(self.pending);
        tracker.wait().await;
        self.done.get_or_try_init(|| work).await.copied()
    }
}
