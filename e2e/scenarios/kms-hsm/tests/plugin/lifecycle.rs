//! Starting and stopping.

use std::{
    os::unix::{fs::PermissionsExt, net::UnixListener},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use handover_lab::until;
use kms_hsm::proto::v2::{StatusRequest, key_management_service_client::KeyManagementServiceClient};
use kms_hsm_scenarios::plugin::DATA_KEY;

use super::*;

#[tokio::test]
async fn a_dead_socket_is_replaced_and_a_live_one_or_a_file_is_not() -> Result<()> {
    let (vault, key, first) = healthy(&[]).await?;
    assert_fails(start(&vault, &key, &[]).await, "another process is serving");
    let stored = first.encrypt().await?;
    first.process.kill();
    assert!(first.socket.exists());

    let second = start(&vault, &key, &[]).await?;
    assert_eq!(second.decrypt(&stored).await?, DATA_KEY);
    assert!(second.process.terminate().await?.success() && !second.socket.exists());

    fs_err::write(&second.socket, "someone's file")?;
    assert_fails(start(&vault, &key, &[]).await, "is not a socket");
    assert_eq!(fs_err::read_to_string(&second.socket)?, "someone's file");
    Ok(())
}

/// The key id that a new connection to `socket` is told.
async fn served_on(socket: &Path) -> Result<String> {
    let mut client = KeyManagementServiceClient::new(kms_hsm::proto::channel(socket));
    Ok(client.status(StatusRequest {}).await?.into_inner().key_id)
}

async fn until_back(plugin: &Plugin, socket: &Path, key: &Key) -> Result<()> {
    assert_eq!(until("the socket", async || served_on(socket).await).await?, key.id());
    assert_eq!(fs_err::metadata(socket)?.permissions().mode() & 0o777, 0o600);
    plugin.probe("/healthz").await?;
    plugin.probe("/readyz").await?;
    assert!(plugin.metrics().await?.contains("handover_kms_plugin_healthy 1"));
    Ok(())
}

/// Waits until the plugin has tried to make its socket again, and says why it cannot.
async fn until_lost(plugin: &Plugin, why: &str) -> Result<()> {
    until("the probe to fail, and the log to name the cause", async || {
        let answer = plugin.probe("/readyz").await;
        ensure!(answer.as_ref().is_err_and(|error| error.to_string().ends_with(": SocketLost")), "it says {answer:?}");
        ensure!(plugin.process.log().contains(why), "the log lacks it");
        Ok(())
    })
    .await?;
    assert_fails(plugin.probe("/readyz").await, "503");
    assert!(plugin.metrics().await?.contains("handover_kms_plugin_healthy 0"));
    Ok(())
}

#[tokio::test]
async fn a_lost_socket_is_made_again() -> Result<()> {
    let vault = TestVault::double(KEY_VAULT).await?;
    let (key, run) = (vault.new_version().await?, vault.sandbox.dir().join("run"));
    let (socket, spare) = (run.join("kms/plugin.sock"), vault.sandbox.dir().join("spare"));
    let flag = format!("--listen-addr=unix://{}", socket.display());
    assert_fails(start(&vault, &key, &[&flag]).await, "cannot listen on");
    fs_err::create_dir_all(run.join("kms"))?;
    let plugin = start(&vault, &key, &[&flag]).await?;
    let mut connected = KeyManagementServiceClient::new(kms_hsm::proto::channel(&socket));
    connected.status(StatusRequest {}).await?;

    fs_err::remove_file(&socket)?;
    until_back(&plugin, &socket, &key).await?;
    fs_err::rename(&run, vault.sandbox.dir().join("gone"))?;
    until_back(&plugin, &socket, &key).await?;
    drop(UnixListener::bind(&spare)?);
    fs_err::rename(&spare, &socket)?;
    until_back(&plugin, &socket, &key).await?;
    fs_err::write(&spare, "")?;
    fs_err::rename(&spare, &socket)?;
    until_back(&plugin, &socket, &key).await?;

    fs_err::write(&spare, "someone's file")?;
    fs_err::rename(&spare, &socket)?;
    until_lost(&plugin, "is not a socket").await?;
    assert_eq!(fs_err::read_to_string(&socket)?, "someone's file");
    assert_eq!(connected.status(StatusRequest {}).await?.into_inner().healthz, "ok", "an open connection goes on");
    plugin.probe("/healthz").await.context("a restart would cut that connection")?;
    drop(connected);
    let dead = until("liveness to fail", async || plugin.probe("/healthz").await.err().context("it passes")).await?;
    assert!(dead.to_string().ends_with(": SocketLost"), "{dead}");
    fs_err::remove_file(&socket)?;
    until_back(&plugin, &socket, &key).await?;
    assert!(plugin.process.terminate().await?.success() && !socket.exists());
    Ok(())
}

#[tokio::test]
async fn another_plugins_live_socket_is_neither_taken_nor_removed() -> Result<()> {
    let (vault, _, first) = healthy(&[]).await?;
    let (second_key, third_key) = (vault.new_version().await?, vault.new_version().await?);
    let (socket, spare) = (&first.socket, vault.sandbox.dir().join("spare"));
    let second = start(&vault, &second_key, &[]).await?;
    let take_over = |plugin: &Plugin, socket: &Path| {
        fs_err::hard_link(&plugin.socket, &spare)?;
        fs_err::rename(&spare, socket)
    };
    take_over(&second, socket)?;
    until_lost(&first, "another process is serving").await?;
    assert!(first.process.terminate().await?.success());
    assert_eq!(served_on(socket).await?, second_key.id());

    let third = start(&vault, &third_key, &[]).await?;
    take_over(&third, &second.socket)?;
    until_lost(&second, "another process is serving").await?;
    third.process.kill();
    until_back(&second, &second.socket, &second_key).await
}

#[tokio::test]
async fn a_lock_on_the_folder_does_not_keep_the_plugin_from_starting() -> Result<()> {
    let vault = TestVault::double(KEY_VAULT).await?;
    let (key, folder) = (vault.new_version().await?, std::fs::File::open(vault.sandbox.dir())?);
    folder.lock()?;
    assert_eq!(start(&vault, &key, &[]).await?.status().await?.key_id, key.id());
    Ok(())
}

#[tokio::test]
async fn it_starts_while_the_vault_is_down() -> Result<()> {
    let vault = TestVault::double(KEY_VAULT).await?;
    let key = vault.new_version().await?;
    vault.inspect(|vault| vault.down = true)?;
    let plugin = start(&vault, &key, &["-log-format-json"]).await?;
    vault.inspect(|vault| vault.down = false)?;
    until("readiness", async || plugin.probe("/readyz").await).await?;
    assert!(plugin.process.log().lines().all(|line| line.starts_with('{')));
    Ok(())
}

#[tokio::test]
async fn an_unsupported_flag_is_refused_by_name() -> Result<()> {
    let vault = TestVault::double(KEY_VAULT).await?;
    let key = vault.new_version().await?;
    assert_fails(start(&vault, &key, &["-logtostderr"]).await, "'--logtostderr'");
    assert!(vault.cli(&["-version"]).await?.contains(kms_hsm::VERSION));
    Ok(())
}

/// Whether our child's heap or other anonymous memory holds `needle`.
#[cfg(target_os = "linux")]
fn remembers(plugin: &Plugin, needle: &[u8]) -> Result<bool> {
    use std::os::unix::fs::FileExt;
    let pid = plugin.process.pid();
    let memory = std::fs::File::open(format!("/proc/{pid}/mem"))?;
    for region in fs_err::read_to_string(format!("/proc/{pid}/maps"))?.lines() {
        let ([range, "rw-p", _, _, _] | [range, "rw-p", _, _, _, "[heap]"]) =
            region.split_whitespace().collect::<Vec<_>>()[..]
        else {
            continue;
        };
        let (start, end) = range.split_once('-').unwrap();
        let (start, end) = (u64::from_str_radix(start, 16)?, u64::from_str_radix(end, 16)?);
        let mut bytes = vec![0; usize::try_from(end - start)?];
        memory.read_exact_at(&mut bytes, start)?;
        if bytes.windows(needle.len()).any(|window| window == needle) {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_data_key_is_gone_from_the_heap_once_its_connection_is() -> Result<()> {
    let (_site, key, mut plugin) = healthy(&[]).await?;
    plugin.decrypt(&plugin.encrypt().await?).await?;
    assert!(remembers(&plugin, key.azure().version().as_bytes())?, "the search finds nothing at all");
    // The new client connects only when it is used, and the old one hangs up.
    plugin.client = KeyManagementServiceClient::new(kms_hsm::proto::channel(&plugin.socket));
    until("the key to be wiped", async || {
        // The allocator writes over the start of a freed block by itself.
        ensure!(!remembers(&plugin, &DATA_KEY[16..])?, "it is still there");
        Ok(())
    })
    .await
}
