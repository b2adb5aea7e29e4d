//! Lets one agent at a time serve a node. Two, as during a move of the release, could set its keyring file back.

use std::{
    fs::{File, TryLockError},
    path::Path,
};

use tracing::{info, warn};

#[derive(Default)]
pub(super) struct Sole {
    held: Option<File>,
    waits: bool,
}

impl Sole {
    /// Whether another agent has the lock beside `keyring`. If none has, we keep it until the process ends.
    pub(super) fn is_taken(&mut self, keyring: &Path) -> bool {
        if self.held.is_some() {
            return false;
        }
        let path = keyring.with_added_extension("lock");
        // Where no file can be made, no keyring can be written either, and the report must go out to say so.
        let Ok(file) = File::options().append(true).create(true).open(path) else { return false };
        let taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        match (std::mem::replace(&mut self.waits, taken), taken) {
            (false, true) => warn!("another agent serves this node; standing by until it stops"),
            (true, false) => info!("the other agent has stopped; taking over"),
            _ => {}
        }
        self.held = (!taken).then_some(file);
        taken
    }
}
