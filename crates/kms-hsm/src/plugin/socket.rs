//! Claiming the Unix socket.

use std::{
    io::ErrorKind,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, bail, ensure};
use tokio::net::{UnixListener, UnixStream};

/// Listens on `path`. A socket that a crash left behind is replaced; a live one, or any other file, is not.
pub(super) async fn claim(path: &Path) -> anyhow::Result<UnixListener> {
    let shown = path.display();
    if let Ok(metadata) = fs_err::symlink_metadata(path) {
        ensure!(metadata.file_type().is_socket(), "{shown} exists and is not a socket; check --listen-addr");
        match UnixStream::connect(path).await {
            Ok(_) => bail!("another process is serving {shown}; stop it first"),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs_err::remove_file(path)?,
            Err(error) => return Err(error).with_context(|| format!("cannot tell whether {shown} is in use")),
        }
    }
    let listener = UnixListener::bind(path).with_context(|| format!("cannot listen on {shown}"))?;
    // Whoever can connect can decrypt.
    fs_err::set_permissions(path, PermissionsExt::from_mode(0o600))?;
    Ok(listener)
}
