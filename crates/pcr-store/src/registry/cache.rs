//! The summaries of layers that were verified, so that no layer is downloaded twice.
//!
//! In memory they are kept by scope and digest. To know a layer's digest is no proof that one may read it, and a
//! download that is shared is as slow as its registry.

use std::{
    collections::HashMap,
    env, io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Instant,
};

use fs_err as fs;
use handover_runtime::lock;
use tokio::sync::OnceCell;
use tracing::warn;

use super::{Error, layer::Layer};
use crate::boot::event::Digest;

/// Beyond this much memory, the layers that were used longest ago are forgotten.
const CAPACITY: usize = 32 << 20;
/// What an entry takes however few files it has. Without it, small layers would hardly count.
const ENTRY_WEIGHT: usize = 1 << 10;
/// A summary is good only for the code that made it.
const FORMAT: &str = concat!("v1-", env!("CARGO_PKG_VERSION"));

type Slot = Arc<OnceCell<Arc<Layer>>>;

/// Layer summaries in memory, and optionally on disk.
#[derive(Debug, Default)]
pub struct LayerCache {
    slots: Mutex<HashMap<(String, Digest), (Instant, Slot)>>,
    directory: Option<PathBuf>,
}

impl LayerCache {
    /// A cache that also keeps its entries in `directory`, if there is one.
    pub fn new(directory: Option<PathBuf>) -> Self {
        Self { directory, ..Self::default() }
    }

    /// The summary of a layer. Of several callers of one `scope` that miss at once, only one runs `scan`.
    pub(super) async fn get(
        &self,
        scope: &str,
        digest: Digest,
        scan: impl Future<Output = Result<Layer, Error>>,
    ) -> Result<Arc<Layer>, Error> {
        let slot = {
            let mut slots = lock(&self.slots);
            let (used, slot) =
                slots.entry((scope.to_owned(), digest)).or_insert_with(|| (Instant::now(), Slot::default()));
            *used = Instant::now();
            slot.clone()
        };
        let file = self.directory.as_ref().map(|directory| directory.join(format!("{digest}.{FORMAT}.json")));
        let fill = || async {
            if let Some(layer) = file.as_ref().and_then(|file| serde_json::from_slice(&fs::read(file).ok()?).ok()) {
                return Ok(Arc::new(layer));
            }
            let layer = scan.await?;
            if let Some(Err(error)) = file.as_ref().map(|file| store(file, &layer)) {
                warn!(%error, "cannot cache a layer");
            }
            Ok(Arc::new(layer))
        };
        let result = slot.get_or_try_init(fill).await.cloned();
        drop(slot);
        self.evict();
        result
    }

    fn evict(&self) {
        let mut slots = lock(&self.slots);
        slots.retain(|_, (_, slot)| slot.initialized() || Arc::strong_count(slot) > 1);
        let mut filled: Vec<_> =
            slots.iter().filter_map(|(key, (used, slot))| Some((*used, key.clone(), slot.get()?.weight()))).collect();
        filled.sort();
        let mut total = 0;
        for (_, key, weight) in filled.into_iter().rev() {
            // One that is too large does not take the older ones with it.
            match total + weight + ENTRY_WEIGHT {
                more @ ..=CAPACITY => total = more,
                _ => drop(slots.remove(&key)),
            }
        }
    }
}

fn store(file: &Path, layer: &Layer) -> io::Result<()> {
    let partial = file.with_extension(format!("{}.partial", std::process::id()));
    fs::create_dir_all(file.parent().unwrap_or(file))?;
    fs::write(&partial, serde_json::to_vec(layer)?)?;
    fs::rename(partial, file)
}
