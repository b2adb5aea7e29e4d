//! What the steps share.

use std::sync::Mutex;

use handover_runtime::{
    cache::{Cache, Key},
    process::Queue,
};

use crate::cluster::{Cluster, releases::question_to};

pub struct Context<'a> {
    pub cluster: &'a Cluster,
    pub queue: Queue<Key>,
    /// The key of the annotation that asks this release.
    pub question: String,
    /// When we were asked, by Lease.
    pub questions: Mutex<Cache<String>>,
}

impl<'a> Context<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        let question = question_to(&cluster.releases.ours);
        Self { cluster, queue: Queue::default(), question, questions: Mutex::default() }
    }
}
