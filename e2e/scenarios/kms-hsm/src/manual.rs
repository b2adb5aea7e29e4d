//! The manual's commands, pointed at a fixture. Every path of a real node is replaced by one in the sandbox.

use anyhow::Result;
use handover_lab::{TestEnv, manual::Steps};
use kms_hsm::key::Key;

use crate::{fixture::Fixture, peer};

/// The blocks at `place`, for the first node and `key`. No kubelet runs the chart's pods, so Helm cannot wait for them.
pub(crate) fn steps<'a>(env: &'a TestEnv, place: &str, key: &Key) -> Result<Steps<'a>> {
    let fixture = Fixture::of(env)?;
    let credential = fixture.vault.config.display();
    Ok(handover_lab::manual::steps(env, place)?
        .with("KEY_URL", key)
        .with("FILE", fixture.nodes[0].encryption.display())
        .with("REGISTRY", "registry.example")
        .replace("--api-servers 3", format!("--api-servers {}", fixture.nodes.len()))
        .replace("/etc/kms-hsm/azure.json", &credential)
        .replace("/etc/kubernetes/azure.json", &credential)
        .replace("/var/lib/kms-hsm", "node")
        .replace("/opt/azurekms.socket", fixture.nodes[0].socket.display())
        .replace(" --wait", "")
        .var("ETCDCTL_ENDPOINTS", fixture.etcd_url()))
}

/// The same, for commands that call the vault. `FLAGS` are the arguments of a plugin with `key`.
pub(crate) fn steps_with_vault<'a>(env: &'a TestEnv, place: &str, key: &Key) -> Result<Steps<'a>> {
    let fixture = Fixture::of(env)?;
    let flags =
        format!("{} --keyring={}", peer::arguments(&fixture, key).join(" "), fixture.nodes[0].keyring.display());
    let steps = steps(env, place, key)?.with("FLAGS", flags);
    Ok(fixture.vault.variables().iter().fold(steps, |steps, (name, value)| steps.var(name, value.display())))
}

/// Restarts the first node's apiserver with the EncryptionConfiguration that a command wrote into `folder`.
pub(crate) async fn roll_out(env: &TestEnv, folder: &str) -> Result<()> {
    let (fixture, file) = (Fixture::of(env)?, env.folder().join(folder).join("encryption-config.yaml"));
    fixture.put(&fixture.nodes[0], &fs_err::read_to_string(file)?).await?;
    fixture.restart_apiserver(&fixture.nodes[0]).await
}
