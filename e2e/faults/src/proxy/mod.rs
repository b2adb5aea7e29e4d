//! The proxy between the controllers of one run and all that they call. It listens and connects on loopback only.
//!
//! Writes pass one at a time, so that each has a number and the judge sees the state that each one leaves.

mod call;
mod journal;
mod refusal;
mod relay;
mod throttling;
mod watches;
mod wire;

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::{Result, ensure};
use futures::future::BoxFuture;
use handover_lab::{
    Stage,
    route::{Route, Upstream},
};
use handover_runtime::lock;
use tokio::{
    net::TcpListener,
    sync::{RwLock, mpsc, oneshot, watch},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::journal::Journal;
use self::wire::{Gate, Tls};
use crate::fault::{Fault, Kind};

/// Short, as the successor of a frozen leader waits it out. A leader that loses it to a busy machine is started again.
const LEASE: Duration = Duration::from_secs(9);

/// What the proxy asks of the run while it holds a write. Controllers are numbered in the order of their start.
#[derive(Debug)]
pub enum Cue {
    /// The write with this label has been made.
    Judge(String),
    Kill(usize),
    Freeze(usize),
    Recreate,
    RestartApiserver,
}

/// Each cue is answered with whether there was anything to do it to.
pub type Cues = mpsc::UnboundedReceiver<(Cue, oneshot::Sender<bool>)>;

#[derive(Clone)]
pub struct Proxy(Arc<Shared>);

struct Shared {
    fault: Option<Fault>,
    journal: Mutex<Journal>,
    cues: mpsc::UnboundedSender<(Cue, oneshot::Sender<bool>)>,
    turn_to_write: tokio::sync::Mutex<()>,
    /// Every read shares this, so that all can be held up.
    reading: RwLock<()>,
    /// Changes when the fault strikes the watches.
    jolt: watch::Sender<()>,
    /// Has a token for each call or watch on which the fault is still at work.
    unfinished: TaskTracker,
    thaw: CancellationToken,
    waking: AtomicBool,
    callers: AtomicUsize,
    closed: CancellationToken,
}

impl Proxy {
    pub fn new(fault: Option<Fault>) -> (Self, Cues) {
        let (cues, receiver) = mpsc::unbounded_channel();
        let shared = Shared {
            fault,
            journal: Mutex::default(),
            cues,
            turn_to_write: Default::default(),
            reading: RwLock::default(),
            jolt: watch::Sender::default(),
            unfinished: TaskTracker::new(),
            thaw: CancellationToken::new(),
            waking: AtomicBool::new(false),
            callers: AtomicUsize::new(0),
            closed: CancellationToken::new(),
        };
        (Self(Arc::new(shared)), receiver)
    }

    pub fn journal(&self) -> Journal {
        lock(&self.0.journal).clone()
    }

    /// How many writes were attempted, or `None` while a call hangs or a watch is held back.
    pub fn activity(&self) -> Option<usize> {
        self.0.unfinished.is_empty().then(|| lock(&self.0.journal).attempts.len())
    }

    /// Does `work` while no read passes.
    pub async fn unseen<T>(&self, work: impl Future<Output = T>) -> T {
        let _alone = self.0.reading.write().await;
        work.await
    }

    /// Lets the frozen leader's last write arrive. Until `awake` ends, news of the Lease is slow to come.
    pub async fn thaw<T>(&self, awake: impl Future<Output = T>) -> T {
        self.0.thaw.cancel();
        self.0.waking.store(true, Ordering::Relaxed);
        let result = awake.await;
        self.0.waking.store(false, Ordering::Relaxed);
        result
    }

    /// Ends every listener and connection.
    pub fn close(&self) {
        self.0.closed.cancel();
    }

    fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        let task = self.0.closed.clone().run_until_cancelled_owned(task);
        tokio::spawn(async move { drop(task.await) });
    }

    async fn cue(&self, cue: Cue) -> Result<bool> {
        let (done, answer) = oneshot::channel();
        self.0.cues.send((cue, done))?;
        Ok(answer.await?)
    }
}

impl Route for Proxy {
    fn to<'a>(&'a self, stage: &'a Stage, upstream: Upstream) -> BoxFuture<'a, Result<SocketAddr>> {
        Box::pin(async move {
            let gate = match upstream {
                Upstream::ApiServer(server) => {
                    let tls = Tls::under(&stage.cluster().credentials.authority)?;
                    Gate { server, tls: Some(tls), caller: self.0.callers.fetch_add(1, Ordering::Relaxed) }
                }
                Upstream::Http(server) => Gate { server, tls: None, caller: 0 },
            };
            ensure!(gate.server.ip().is_loopback(), "{} is not on loopback", gate.server);
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
            let address = listener.local_addr()?;
            self.spawn(wire::listen(self.clone(), listener, Arc::new(gate)));
            Ok(address)
        })
    }

    fn has_faults(&self) -> bool {
        true
    }

    fn lease(&self) -> Option<Duration> {
        self.0.fault.as_ref().is_some_and(|fault| fault.kind == Kind::FrozenLeader).then_some(LEASE)
    }

    fn spare(&self, spared: bool) {
        lock(&self.0.journal).spared = spared;
    }
}
