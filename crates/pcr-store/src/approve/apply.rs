//! Starts and stops the prediction for an image.

use std::sync::Arc;

use super::{Predictor, plan::Plan, predictor::Task, progress::Progress};
use crate::api::ApprovedImage;

/// Makes `task` the one that the plan needs, and tells how far it is. A task that is dropped stops.
pub fn apply(plan: Plan, image: &ApprovedImage, predictor: &Arc<Predictor>, task: &mut Option<Task>) -> Progress {
    let (next, progress) = match plan {
        Plan::Unknown(failure) => (task.take(), Progress::Waiting(failure.why)),
        Plan::Keep => (None, Progress::Kept),
        Plan::Wait(why) => (None, Progress::Waiting(why)),
        Plan::Predict(job) => match task.take().filter(|it| it.subject == (image.metadata.generation, job.inputs)) {
            Some(running) => return task.insert(running).progress(),
            None => (Some(predictor.start(image, job.inputs)), Progress::Started),
        },
    };
    *task = next;
    progress
}
