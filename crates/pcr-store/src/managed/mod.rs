//! The reconciler of a managed Trustee. Each reconcile applies all its objects anew, so whatever changed, in us or in
//! them, converges.
//!
//! The publisher runs it before each delivery, and so also when one of those objects changes. The [`Rollout`] that it
//! returns goes into the Trustee's one status write.

mod apply;
pub mod keys;
mod objects;
pub mod plan;
mod render;
pub mod rollout;
mod snapshot;
mod status;
pub mod tls;

use handover_runtime::{clock, process::Manager};

use self::{objects::Objects, rollout::Rollout, snapshot::Snapshot};
use crate::api::{Finding, Managed, Trustee};

pub use self::{objects::owns, snapshot::cluster_ip};

/// Applies the Trustee's objects, and tells how far its pod has come. `image` is the one to deploy, or why there is
/// none.
pub async fn reconcile(
    manager: &Manager,
    trustee: &Trustee,
    spec: &Managed,
    image: &Result<String, Finding>,
) -> Rollout {
    let converge = async {
        let (image, objects) = (image.as_ref().map_err(Finding::clone)?, Objects { client: manager.client(), trustee });
        let snapshot = Snapshot::gather(&objects, spec).await?;
        let plan = plan::plan(&snapshot, image, clock::now())?;
        apply::secret(&objects, &snapshot, &plan).await?;
        status::warn_of_new_authority(manager, trustee, &plan).await;
        let (main, trial) = apply::workload(&objects, &snapshot, &plan).await?;
        Ok::<_, Finding>(status::rollout(&snapshot, &plan, &main, trial.as_ref()))
    };
    converge.await.unwrap_or_else(Rollout::from)
}
