//! The writes to the node's files.

use std::path::Path;

use handover_runtime::output::causes;
use tracing::{info, warn};

use super::{
    context::{Node, NodeMemory},
    uses::UseLog,
};
use crate::{files, keyring::Keyring};

/// Replaces the keyring file, after a copy if it has `damage`. An error is a message for the report.
pub(super) fn write_keyring(path: &Path, keyring: &Keyring, damage: Option<&str>) -> Result<(), String> {
    if let Some(error) = damage {
        let aside = path.with_added_extension("damaged");
        warn!(error, copy = %aside.display(), "replacing a damaged keyring file");
        fs_err::copy(path, aside).map_err(|error| causes(&error))?;
    }
    files::store_keyring(keyring, path).map_err(|error| causes(error.as_ref()))?;
    info!(epoch = keyring.epoch, write = %keyring.write, "wrote the keyring");
    Ok(())
}

/// Stores the uses, if they have changed.
pub(super) fn keep_uses(node: &Node, memory: &mut NodeMemory, uses: UseLog) {
    if uses != memory.uses
        && let Err(error) = uses.store(&node.uses_file())
    {
        warn!(error = causes(error.as_ref()), "the keys' uses are reported, but will not outlast a restart");
    }
    memory.uses = uses;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::example;

    #[test]
    fn a_damaged_file_is_set_aside_before_it_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let (path, wanted) = (folder.path().join("keyring.json"), Keyring::new(1, example("1")));
        fs_err::write(&path, "{half").unwrap();
        let damage = files::load_keyring(&path).unwrap_err().to_string();
        write_keyring(&path, &wanted, Some(&damage)).unwrap();
        assert_eq!(files::load_keyring(&path).unwrap(), Some(wanted));
        assert_eq!(fs_err::read_to_string(folder.path().join("keyring.json.damaged")).unwrap(), "{half");
    }
}
