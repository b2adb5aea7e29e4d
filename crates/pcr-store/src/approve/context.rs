//! What the reconciles of images share, and what is remembered of an image between them.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Instant,
};

use handover_runtime::{
    backoff::Retry,
    cache::Key,
    lock,
    process::{Manager, Next},
};
use kube::ResourceExt;

use super::{Predictor, predictor::Task};
use crate::{api::ApprovedImage, cluster::Refusals, intervals::Intervals};

pub struct Context {
    pub(super) manager: Manager,
    pub(super) predictor: Arc<Predictor>,
    intervals: Intervals,
    /// Only of the images that have work outstanding.
    states: Mutex<BTreeMap<Key, ImageState>>,
}

#[derive(Default)]
pub struct ImageState {
    uid: Option<String>,
    pub task: Option<Task>,
    pub refusals: Refusals,
    pub retry: Retry,
}

impl Context {
    pub fn new(manager: Manager, predictor: Predictor, intervals: Intervals) -> Self {
        Self { manager, predictor: Arc::new(predictor), intervals, states: Mutex::default() }
    }

    /// Stops the work on an image that has gone, or that another release serves.
    pub fn forget(&self, key: &Key) {
        lock(&self.states).remove(key);
    }

    /// The state of this very image, and not of an earlier one of its name.
    pub(super) fn take_state(&self, key: &Key, image: &ApprovedImage) -> ImageState {
        let (state, uid) = (lock(&self.states).remove(key), image.uid());
        state.filter(|it| it.uid == uid).unwrap_or(ImageState { uid, ..ImageState::default() })
    }

    /// Keeps the state if work is outstanding, and returns when to retry.
    pub(super) fn keep_state(&self, key: Key, mut state: ImageState, is_unfinished: bool, began: Instant) -> Next {
        self.intervals.schedule(&mut state.retry, is_unfinished, began);
        let next = if is_unfinished { Next::After(state.retry.left(began)) } else { Next::OnChange };
        if state.task.is_some() || is_unfinished {
            lock(&self.states).insert(key, state);
        }
        next
    }
}
