//! Claiming the Unix socket, and making it again when it is lost.

use std::{
    io::{self, ErrorKind},
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use futures::stream::{self, AbortHandle, Abortable, Stream};
use handover_runtime::{lock, output::causes};
use tokio::{
    net::{UnixListener, UnixStream},
    time::{Instant, MissedTickBehavior, interval, sleep},
};
use tracing::{info, warn};

use crate::proto::abstract_name;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Whoever can read the folder can lock it, so a lock that lasts is no plugin's, and must not keep us from serving.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// A file's device and inode. No other file gets those of a socket while it is listened on.
type FileId = (u64, u64);

pub(super) struct Socket {
    path: PathBuf,
    file: Mutex<FileId>,
    /// Why it could not be made again.
    problem: Mutex<Option<String>>,
    listening: AbortHandle,
    clients: ConnectionGuard,
}

/// Kept for as long as a connection is open.
pub(super) type ConnectionGuard = Arc<()>;

impl Socket {
    /// Listens on `path`, and keeps the socket there for as long as its connections are asked for.
    pub(super) async fn claim(
        path: &Path,
    ) -> anyhow::Result<(Arc<Self>, impl Stream<Item = io::Result<(UnixStream, ConnectionGuard)>> + use<>)> {
        let (listener, file) = listen(path).await?;
        let (listening, registration) = AbortHandle::new_pair();
        let (path, clients) = (path.to_owned(), ConnectionGuard::default());
        let socket = Arc::new(Self { path, file: file.into(), problem: None.into(), listening, clients });
        let mut checks = interval(CHECK_INTERVAL);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let next = |(socket, mut listener, mut checks): (Arc<Self>, UnixListener, tokio::time::Interval)| async move {
            let accepted = loop {
                tokio::select! {
                    accepted = listener.accept() => break accepted,
                    _ = checks.tick() => socket.restore(&mut listener).await,
                }
            };
            Some((accepted.map(|(connection, _)| (connection, socket.clients.clone())), (socket, listener, checks)))
        };
        Ok((socket.clone(), Abortable::new(stream::unfold((socket, listener, checks), next), registration)))
    }

    /// Whether a new connection to the path comes to this process.
    pub(super) fn is_reachable(&self) -> bool {
        abstract_name(&self.path).is_some() || file_id(&self.path).is_ok_and(|found| found == *lock(&self.file))
    }

    /// Whether any connection is open.
    pub(super) fn has_clients(&self) -> bool {
        Arc::strong_count(&self.clients) > 1
    }

    /// Stops listening, and frees the path unless another process has it by now.
    pub(super) fn release(&self) {
        self.listening.abort();
        if self.is_reachable() && abstract_name(&self.path).is_none() {
            fs_err::remove_file(&self.path).ok();
        }
    }

    /// Connections that are open go on, whatever becomes of the file.
    async fn restore(&self, listener: &mut UnixListener) {
        if self.is_reachable() {
            *lock(&self.problem) = None;
            return;
        }
        let listened = async {
            // Not at the start, where a missing folder is a wrong flag or a missing mount.
            fs_err::create_dir_all(folder_of(&self.path))?;
            listen(&self.path).await
        };
        match listened.await {
            Ok((new, file)) => {
                (*listener, *lock(&self.file), *lock(&self.problem)) = (new, file, None);
                info!(socket = %self.path.display(), "the socket was removed or replaced; made it again");
            }
            Err(error) => {
                let error = causes(error.as_ref());
                if lock(&self.problem).replace(error.clone()).as_ref() != Some(&error) {
                    warn!(%error, "the socket is lost, and cannot be made again yet");
                }
            }
        }
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn file_id(path: &Path) -> io::Result<FileId> {
    fs_err::metadata(path).map(|metadata| (metadata.dev(), metadata.ino()))
}

/// A dead socket, an empty file or an empty folder is replaced; a live socket, or anything else, is not.
async fn listen(path: &Path) -> anyhow::Result<(UnixListener, FileId)> {
    if let Some(name) = abstract_name(path) {
        warn!("a socket with no file has no permissions: every process in this network namespace can decrypt");
        let listener = UnixListener::bind(name).with_context(|| format!("cannot listen on {}", path.display()))?;
        return Ok((listener, FileId::default()));
    }
    let (_lock, shown) = (lock_folder(folder_of(path)).await, path.display());
    match fs_err::symlink_metadata(path) {
        Ok(found) if found.file_type().is_socket() => match UnixStream::connect(path).await {
            Ok(_) => bail!("another process is serving {shown}; stop it first"),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs_err::remove_file(path)?,
            Err(error) => return Err(error).with_context(|| format!("cannot tell whether {shown} is in use")),
        },
        Ok(found) if found.is_dir() && fs_err::remove_dir(path).is_ok() => {}
        Ok(found) => {
            ensure!(found.is_file() && found.len() == 0, "{shown} exists and is not a socket; check --listen-addr");
            fs_err::remove_file(path)?;
        }
        Err(_) => {}
    }
    let listener = UnixListener::bind(path).with_context(|| format!("cannot listen on {shown}"))?;
    // Whoever can connect can decrypt.
    fs_err::set_permissions(path, PermissionsExt::from_mode(0o600))?;
    Ok((listener, file_id(path)?))
}

/// Locks `folder`. Of two plugins that found the same dead socket, the second would else remove the first's new one.
async fn lock_folder(folder: &Path) -> Option<std::fs::File> {
    let (folder, deadline) = (std::fs::File::open(folder).ok()?, Instant::now() + LOCK_TIMEOUT);
    while matches!(folder.try_lock(), Err(std::fs::TryLockError::WouldBlock)) && Instant::now() < deadline {
        sleep(Duration::from_millis(20)).await;
    }
    Some(folder)
}
