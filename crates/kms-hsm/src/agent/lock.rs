//! Lets one agent at a time serve a node. Two, as during a move of the release, could set its keyring file back.

use std::{
    fs::{File, TryLockError},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use tracing::{info, warn};

#[derive(Default)]
pub(super) struct NodeLock {
    file: Option<File>,
    waits: bool,
}

impl NodeLock {
    /// Whether another agent has the lock beside `keyring`. If none has, we keep it until the process ends.
    pub(super) fn is_taken(&mut self, keyring: &Path) -> bool {
        if self.file.is_some() {
            return false;
        }
        let path = keyring.with_added_extension("lock");
        // Whoever can read the file can lock it.
        let opened = File::options().append(true).create(true).mode(0o600).open(path);
        // Where no file can be made, no keyring can be written either, and the report must go out to say so.
        let Ok(file) = opened else { return false };
        let taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        match (std::mem::replace(&mut self.waits, taken), taken) {
            (false, true) => warn!("another agent serves this node; standing by until it stops"),
            (true, false) => info!("the other agent has stopped; taking over"),
            _ => {}
        }
        self.file = (!taken).then_some(file);
        taken
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn no_other_user_of_the_node_can_take_the_lock() {
        let folder = tempfile::tempdir().unwrap();
        let (keyring, mut first) = (folder.path().join("keyring.json"), NodeLock::default());
        assert!(!first.is_taken(&keyring) && NodeLock::default().is_taken(&keyring));
        assert_eq!(fs_err::metadata(folder.path().join("keyring.json.lock")).unwrap().mode() & 0o077, 0);
    }
}
