//! Starting and stopping.

use anyhow::Result;
use kms_hsm_scenarios::plugin::DATA_KEY;

use super::*;

#[tokio::test]
async fn a_dead_socket_is_replaced_and_a_live_one_or_a_file_is_not() -> Result<()> {
    let (site, key, first) = healthy(&[]).await?;
    assert_fails(start(&site, &key, &[]).await, "another process is serving");
    let stored = first.encrypt().await?;
    first.process.kill();
    assert!(first.socket.exists());

    let second = start(&site, &key, &[]).await?;
    assert_eq!(second.decrypt(&stored).await?, DATA_KEY);
    assert!(second.process.terminate().await?.success() && !second.socket.exists());

    fs_err::write(&second.socket, "someone's file")?;
    assert_fails(start(&site, &key, &[]).await, "is not a socket");
    assert_eq!(fs_err::read_to_string(&second.socket)?, "someone's file");
    Ok(())
}

#[tokio::test]
async fn it_starts_while_the_vault_is_down() -> Result<()> {
    let site = Site::double(KEY_VAULT).await?;
    let key = site.new_version().await?;
    site.vault(|vault| vault.down = true)?;
    let plugin = start(&site, &key, &["-log-format-json"]).await?;
    site.vault(|vault| vault.down = false)?;
    handover_lab::until("readiness", async || plugin.probe("/readyz").await).await?;
    assert!(plugin.process.log().lines().all(|line| line.starts_with('{')));
    Ok(())
}

#[tokio::test]
async fn an_unsupported_flag_is_refused_by_name() -> Result<()> {
    let site = Site::double(KEY_VAULT).await?;
    let key = site.new_version().await?;
    assert_fails(start(&site, &key, &["-proxy-mode"]).await, "--proxy-mode is not supported");
    assert_fails(start(&site, &key, &["-logtostderr"]).await, "'--logtostderr'");
    assert!(site.cli(&["-version"]).await?.contains(kms_hsm::VERSION));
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
    use kms_hsm::proto::v2::key_management_service_client::KeyManagementServiceClient;
    let (_site, key, mut plugin) = healthy(&[]).await?;
    plugin.decrypt(&plugin.encrypt().await?).await?;
    assert!(remembers(&plugin, key.version().as_bytes())?, "the search finds nothing at all");
    // The new client connects only when it is used, and the old one hangs up.
    plugin.client = KeyManagementServiceClient::new(kms_hsm::proto::channel(&plugin.socket));
    handover_lab::until("the key to be wiped", async || {
        // The allocator writes over the start of a freed block by itself.
        anyhow::ensure!(!remembers(&plugin, &DATA_KEY[16..])?, "it is still there");
        Ok(())
    })
    .await
}
