//! What the reconciles share, and what each leaves for the next.

use std::{path::PathBuf, sync::atomic::AtomicBool};

use handover_runtime::process::{Manager, WatchHealth};
use tokio::{sync::Mutex, time::Instant};

use super::{lock::NodeLock, uses::UseLog};
use crate::{
    api::{EtcdEncryption, ReportSpec},
    cluster::resource::ResourceReader,
    metrics::{AGENT_SYNCS, ResultCounter},
};

/// The node that the agent serves.
pub(crate) struct Node {
    pub name: String,
    pub keyring: PathBuf,
    /// The plugin's socket.
    pub socket: PathBuf,
    pub encryption_config: Option<PathBuf>,
    /// Whether its agents elect one among them. If not, a lock beside the keyring decides.
    pub has_lease: bool,
}

impl Node {
    pub(super) fn uses_file(&self) -> PathBuf {
        self.keyring.with_added_extension("uses")
    }
}

pub(super) struct Context {
    pub manager: Manager,
    pub node: Node,
    pub reader: ResourceReader,
    pub reconciles: ResultCounter,
    pub watch: WatchHealth,
    /// Whether the watch has shown a change since the resource was last read.
    pub resource_changed: AtomicBool,
    pub memory: Mutex<NodeMemory>,
}

#[derive(Default)]
pub(super) struct NodeMemory {
    /// When the resource was last read, and what was found.
    pub resource: Option<(Instant, Option<EtcdEncryption>)>,
    pub uses: UseLog,
    /// The last report that was stored.
    pub sent: Option<ReportSpec>,
    lock: NodeLock,
    is_serving: bool,
}

impl Context {
    pub(super) fn new(manager: &Manager, node: Node, watch: WatchHealth) -> prometheus::Result<Self> {
        let reconciles = ResultCounter::new(manager.registry(), AGENT_SYNCS)?;
        let (reader, (resource_changed, memory)) = (ResourceReader::new(manager), Default::default());
        Ok(Self { manager: manager.clone(), node, reader, reconciles, watch, resource_changed, memory })
    }

    /// Whether this agent is the one that serves the node.
    pub(super) fn serves_node(&self, memory: &mut NodeMemory) -> bool {
        let serves =
            if self.node.has_lease { self.manager.is_leader() } else { !memory.lock.is_taken(&self.node.keyring) };
        if serves && !memory.is_serving {
            // Its predecessor may have added to the file until just now.
            memory.uses = UseLog::load(&self.node.uses_file());
        }
        memory.is_serving = serves;
        serves
    }
}
