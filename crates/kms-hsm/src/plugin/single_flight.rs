//! Lets concurrent callers with the same question share one answer.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex},
};

use handover_runtime::lock;
use tokio::sync::watch;

pub(super) struct SingleFlight<K, V> {
    running: Arc<Mutex<HashMap<K, watch::Receiver<Option<V>>>>>,
}

impl<K, V> Default for SingleFlight<K, V> {
    fn default() -> Self {
        Self { running: Arc::default() }
    }
}

impl<K: Clone + Eq + Hash + Send + 'static, V: Clone + Send + Sync + 'static> SingleFlight<K, V> {
    /// Joins the work for `question`, or starts `work`. It runs as a task, so a caller that gives up does not end it
    /// for the others. Nothing is kept afterwards. `None` means that the task died.
    pub(super) async fn run(&self, question: K, work: impl Future<Output = V> + Send + 'static) -> Option<V> {
        let mut answer = (lock(&self.running).entry(question.clone()))
            .or_insert_with(|| {
                let (sender, receiver) = watch::channel(None);
                let running = self.running.clone();
                tokio::spawn(async move {
                    let value = work.await;
                    lock(&running).remove(&question);
                    sender.send_replace(Some(value));
                });
                receiver
            })
            .clone();
        answer.wait_for(Option::is_some).await.ok()?.clone()
    }
}
