//! The keyring that the plugin serves, kept in step with its file.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use handover_runtime::{lock, output::causes};
use prometheus::{IntGauge, Registry};
use tracing::{info, warn};

use super::{error::CallError, options::Options};
use crate::{
    envelope::{Annotations, named_key},
    files,
    key::Key,
    keyring::Keyring,
    metrics,
    store::KeyStore,
};

pub(super) struct Keys {
    file: Option<PathBuf>,
    /// The key in the flags, as it is spelled there.
    flagged: Option<Key>,
    falls_back: bool,
    state: Mutex<Served>,
    disagrees: IntGauge,
}

#[derive(Default)]
struct Served {
    keyring: Option<Arc<Keyring>>,
    problem: Option<String>,
}

impl Keys {
    pub(super) fn new(options: &Options, registry: &Registry) -> prometheus::Result<Self> {
        let (file, flagged, falls_back) = (options.keyring.clone(), options.flagged.clone(), options.falls_back);
        let disagrees = metrics::FLAGS_DISAGREE.register(registry)?;
        Ok(Self { file, flagged, falls_back, state: Mutex::default(), disagrees })
    }

    /// The keyring, or why there is none.
    pub(super) fn current(&self) -> Result<Arc<Keyring>, String> {
        let state = lock(&self.state);
        let waiting = || format!("waiting for a keyring: {}", state.problem.as_deref().unwrap_or("none was read"));
        state.keyring.clone().ok_or_else(waiting)
    }

    pub(super) fn problem(&self) -> Option<String> {
        lock(&self.state).problem.clone()
    }

    /// Why an agent's writes would not reach this plugin.
    pub(super) fn why_ignoring_agent(&self) -> Option<String> {
        self.problem().or_else(|| self.file.is_none().then(|| "the plugin runs without --keyring".to_owned()))
    }

    pub(super) fn flagged(&self) -> Option<&Key> {
        self.flagged.as_ref()
    }

    /// The keyring to decrypt with. Until there is one, the key in the flags stands in for it.
    pub(super) fn current_or_flagged(&self) -> Result<Arc<Keyring>, CallError> {
        let flagged = || self.flagged.clone().map(|key| Arc::new(Keyring::new(0, key)));
        self.current().or_else(|why| flagged().ok_or_else(|| CallError::no_keyring(why)))
    }

    /// Every key that decrypts. The one in the flags always does: the file may be stale.
    fn readers(&self) -> Result<Vec<Key>, CallError> {
        let mut keys: Vec<Key> = self.current_or_flagged()?.keys().cloned().collect();
        keys.extend(self.flagged.clone().filter(|key| !keys.contains(key)));
        Ok(keys)
    }

    pub(super) fn fallback(&self) -> Option<&Key> {
        self.flagged.as_ref().filter(|_| self.falls_back)
    }

    /// Reads the file again. Whatever is wrong with it, the keyring in use stays.
    pub(super) fn reload(&self, store: &dyn KeyStore) {
        let mut state = lock(&self.state);
        match self.next(state.keyring.as_deref(), store) {
            Ok(next) => {
                if state.keyring.as_deref() != Some(&next) {
                    info!(epoch = next.epoch, write = %next.write, keys = next.keys().count(), "serving a new keyring");
                    self.compare_flags(&next);
                    state.keyring = Some(Arc::new(next));
                }
                state.problem = None;
            }
            Err(error) => {
                let problem = causes(error.as_ref());
                if state.problem.as_ref() != Some(&problem) {
                    warn!(problem, "not using the keyring file");
                }
                state.problem = Some(problem);
            }
        }
    }

    /// The file still decides what is written, because the other nodes may not read the key in these flags.
    fn compare_flags(&self, keyring: &Keyring) {
        let unwritten = self.flagged.as_ref().filter(|key| !keyring.has_written_with(key));
        self.disagrees.set(unwritten.is_some().into());
        if let Some(flagged) = unwritten {
            warn!(
                %flagged, write = %keyring.write,
                "the flags and the keyring file disagree: both keys decrypt, and the file's encrypts, so keep both \
                 enabled; to rotate, set spec.azure.activeKey"
            );
        }
    }

    fn next(&self, served: Option<&Keyring>, store: &dyn KeyStore) -> anyhow::Result<Keyring> {
        // Only a file that is absent leads to the flags. One that is damaged means that they may be out of date.
        let Some(offered) = self.file.as_deref().map(files::load_keyring).transpose()?.flatten() else {
            return match self.fallback() {
                Some(key) if served.is_none_or(|served| served.epoch == 0) => Ok(Keyring::new(0, key.clone())),
                _ => anyhow::bail!("{} does not exist", self.file.clone().unwrap_or_default().display()),
            };
        };
        store.allow(&offered.write)?;
        if let Some(served) = served.filter(|served| **served != offered) {
            served.admits(&offered)?;
        }
        Ok(offered)
    }

    /// The key that decrypts, and that `key_id` stands for.
    pub(super) fn resolve(&self, key_id: &str, annotations: &Annotations) -> Result<Key, CallError> {
        let readers = self.readers()?;
        // The flags and the annotation may spell a key otherwise than the keyring does.
        let known = named_key(key_id, annotations)
            .or_else(|| readers.iter().chain(&self.flagged).find(|key| key.every_id().any(|id| id == key_id)).cloned());
        if let Some(key) = known.as_ref().filter(|key| readers.contains(key)) {
            return Ok(key.clone());
        }
        self.current().map_err(CallError::no_keyring)?;
        Err(CallError::unknown_key(match known {
            Some(key) => format!("key {key} is not in the keyring; add it as spec.azure.backupKey"),
            None => format!("no key in the keyring has the id {:?}", handover_common::truncate(key_id, 64)),
        }))
    }
}
