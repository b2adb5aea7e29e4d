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
