//! The proxy between the controllers of one run and all that they call. It listens and connects on loopback only.
//!
//! Writes pass one at a time, so that each has a number and the oracle sees the state that each one leaves.

mod call;
mod connection;
mod journal;
mod refusal;
mod relay;
mod throttling;
mod watches;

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
    TestEnv,
    route::{Route, Upstream},
};
use handover_runtime::lock;
use tokio::{
    net::TcpListener,
    sync::{RwLock, mpsc, oneshot, watch},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::connection::{Target, Tls};
pub use self::journal::Journal;
use crate::fault::{Fault, Kind};

/// Short, as the successor of a frozen leader waits it out. A leader that loses it to a busy machine is started again.
const LEASE: Duration = Duration::from_secs(9);

/// What the proxy asks of the run while it holds a write. Controllers are numbered in the order of their start.
#[derive(Debug)]
pub enum Action {
    /// Check the safety rule: the write with this label has been made.
    CheckRule(String),
    Kill(usize),
    Freeze(usize),
    Recreate,
    RestartApiserver,
}

/// Each action is answered with whether it found anything to act on.
pub type Actions = mpsc::UnboundedReceiver<(Action, oneshot::Sender<bool>)>;

#[derive(Clone)]
pub struct Proxy(Arc<Shared>);

struct Shared {
    fault: Option<Fault>,
    journal: Mutex<Journal>,
    actions: mpsc::UnboundedSender<(Action, oneshot::Sender<bool>)>,
    write_lock: tokio::sync::Mutex<()>,
    /// Each read holds this lock for reading, so taking it for writing blocks them all.
    reading: RwLock<()>,
    /// Tells the open watches that a watch fault is injected.
    watch_fault: watch::Sender<()>,
    /// Has a token for each call or watch that the fault still affects.
    unfinished: TaskTracker,
    thaw: CancellationToken,
    waking: AtomicBool,
    callers: AtomicUsize,
    closed: CancellationToken,
}

impl Proxy {
    pub fn new(fault: Option<Fault>) -> (Self, Actions) {
        let (actions, receiver) = mpsc::unbounded_channel();
        let shared = Shared {
            fault,
            journal: Mutex::default(),
            actions,
            write_lock: Default::default(),
            reading: RwLock::default(),
            watch_fault: watch::Sender::default(),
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

    /// Does `work` while all reads are blocked.
    pub async fn with_reads_blocked<T>(&self, work: impl Future<Output = T>) -> T {
        let _alone = self.0.reading.write().await;
        work.await
    }

    /// Lets the frozen leader's last write arrive. Until `awake` ends, requests for the Lease are delayed.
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

    async fn request(&self, action: Action) -> Result<bool> {
        let (done, reply) = oneshot::channel();
        self.0.actions.send((action, done))?;
        Ok(reply.await?)
    }
}

impl Route for Proxy {
    fn to<'a>(&'a self, env: &'a TestEnv, upstream: Upstream) -> BoxFuture<'a, Result<SocketAddr>> {
        Box::pin(async move {
            let target = match upstream {
                Upstream::ApiServer(server) => {
                    let tls = Tls::under(&env.cluster().credentials.authority)?;
                    Target { server, tls: Some(tls), caller: self.0.callers.fetch_add(1, Ordering::Relaxed) }
                }
                Upstream::Http(server) => Target { server, tls: None, caller: 0 },
            };
            ensure!(target.server.ip().is_loopback(), "{} is not on loopback", target.server);
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
            let address = listener.local_addr()?;
            self.spawn(connection::listen(self.clone(), listener, Arc::new(target)));
            Ok(address)
        })
    }

    fn has_faults(&self) -> bool {
        true
    }

    fn lease(&self) -> Option<Duration> {
        self.0.fault.as_ref().is_some_and(|fault| fault.kind == Kind::FrozenLeader).then_some(LEASE)
    }

    fn suspend_faults(&self, suspended: bool) {
        lock(&self.0.journal).faults_suspended = suspended;
    }
}
