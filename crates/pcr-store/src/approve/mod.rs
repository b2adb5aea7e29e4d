//! The reconciler of ApprovedImages: it keeps each image's predicted values in the image's own status.
//!
//! It runs when an image or a BootPlatform of its namespace changes, and when the [`predictor`] has made progress.

mod apply;
mod context;
mod logins;
mod plan;
mod predictor;
mod progress;
mod snapshot;
mod status;

pub use self::{context::Context, predictor::Predictor};

use std::time::Instant;

use handover_runtime::{cache::Key, process::Next};

use self::{progress::Progress, snapshot::Snapshot};
use crate::cluster::{Error, Writer};

pub async fn reconcile(context: &Context, key: Key) -> Result<Next, Error> {
    let Some(mut image) = snapshot::image(context.manager.client(), &key).await? else {
        context.forget(&key);
        return Ok(Next::OnChange);
    };
    let (mut state, began) = (context.take_state(&key, &image), Instant::now());
    let mut writer = Writer::new(&context.manager, &mut state.refusals, state.retry.is_due(began));

    // Values get published as soon as they are stored, so the finalizer comes first.
    let progress = match writer.add_finalizer(&mut image).await {
        Err(why) => Progress::Waiting(why),
        Ok(()) => {
            let snapshot = Snapshot::gather(context.manager.client(), &image).await;
            let plan = plan::plan(&snapshot);
            snapshot.platforms.err().into_iter().for_each(|error| writer.note(error));
            apply::apply(plan, &image, &context.predictor, &mut state.task)
        }
    };
    status::report(&context.manager, &image, progress, &mut writer).await;

    let ending = writer.finish();
    let next = context.keep_state(key, state, ending.is_unfinished, began);
    ending.error.map_or(Ok(next), Err)
}
