//! The keyring that the plugin serves, kept in step with its file.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use handover_common::{lock, output::causes};
use tracing::{info, warn};

use super::{
    envelope::{Annotations, named_key},
    refusal::Refusal,
};
use crate::{key::Key, keyring::Keyring, vault::Vaults};

pub(super) struct Keys {
    file: Option<PathBuf>,
    /// The key in the flags, as it is spelled there.
    flagged: Option<Key>,
    falls_back: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    keyring: Option<Arc<Keyring>>,
    problem: Option<String>,
}

impl Keys {
    pub(super) fn new(file: Option<PathBuf>, flagged: Option<Key>, falls_back: bool) -> Self {
        Self { file, flagged, falls_back, state: Mutex::default() }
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
    pub(super) fn obstacle(&self) -> Option<String> {
        self.problem().or_else(|| self.file.is_none().then(|| "the plugin runs without --keyring".to_owned()))
    }

    pub(super) fn fallback(&self) -> Option<&Key> {
        self.flagged.as_ref().filter(|_| self.falls_back)
    }

    /// Reads the file again. Whatever is wrong with it, the keyring in use stays.
    pub(super) fn reload(&self, vaults: &Vaults) {
        let mut state = lock(&self.state);
        match self.next(state.keyring.as_deref(), vaults) {
            Ok(next) => {
                if state.keyring.as_deref() != Some(&next) {
                    info!(epoch = next.epoch, write = %next.write, keys = next.keys().count(), "serving a new keyring");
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

    fn next(&self, held: Option<&Keyring>, vaults: &Vaults) -> anyhow::Result<Keyring> {
        // Only a file that is absent leads to the flags. One that is damaged means that they may be out of date.
        let Some(offered) = self.file.as_deref().map(Keyring::load).transpose()?.flatten() else {
            return match self.fallback() {
                Some(key) if held.is_none_or(|held| held.epoch == 0) => Ok(Keyring::new(0, key.clone())),
                _ => anyhow::bail!("{} does not exist", self.file.clone().unwrap_or_default().display()),
            };
        };
        vaults.allow(&offered.write)?;
        if let Some(held) = held.filter(|held| **held != offered) {
            held.admits(&offered)?;
        }
        Ok(offered)
    }

    /// The key in the keyring that `key_id` stands for.
    pub(super) fn resolve(&self, key_id: &str, annotations: &Annotations) -> Result<Key, Refusal> {
        let keyring = self.current().map_err(Refusal::no_keyring)?;
        // The flags and the annotation may spell a key otherwise than the keyring does.
        let known = named_key(key_id, annotations).or_else(|| {
            keyring.keys().chain(&self.flagged).find(|key| key.ids().iter().any(|id| id == key_id)).cloned()
        });
        Err(Refusal::unknown_key(match known {
            Some(key) if keyring.contains(&key) => return Ok(key),
            Some(key) => format!("key {key} is not in the keyring; add it as spec.azure.backupKey"),
            None => format!("no key in the keyring has the id {:?}", handover_common::truncate(key_id, 64)),
        }))
    }
}
