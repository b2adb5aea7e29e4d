//! The namespaces and the cgroup that isolate a node from the machine.

use std::{
    env,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use fs_err as fs;

use super::{ADDRESS, NAME, daemons};
use crate::Sandbox;

/// Set inside the node's namespaces, to the name of its cgroup.
const CGROUP: &str = "LAB_NODE_CGROUP";
/// The folders over which `isolate.sh` mounts empty ones.
const COVERED: [&str; 3] = ["/run", "/var/lib", "/var/log"];
/// The programs that the machine must have, and their Debian packages.
const TOOLS: [(&str, &str); 7] = [
    ("containerd", "containerd"),
    ("ctr", "containerd"),
    ("runc", "runc"),
    ("iptables", "iptables"),
    ("ip", "iproute2"),
    ("unshare", "util-linux"),
    ("mount", "mount"),
];

/// Removes the cgroup when its stdin closes, which happens however this process ends. It retries, because a cgroup can
/// be removed only once its processes have gone.
const CGROUP_CLEANUP: &str = r#"read -r _; for _ in $(seq 120); do
    find /sys/fs/cgroup/*/"$1" -depth -type d -exec rmdir {} +
    ls -d /sys/fs/cgroup/*/"$1" || exit 0; sleep 0.5
done"#;

/// The path of one of the machine's own programs.
pub fn which(program: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).map(|dir| dir.join(program)).find(|file| file.is_file());
    found.with_context(|| format!("{program} is not installed"))
}

/// Fails, with the reason, unless this machine can hold a node.
pub fn check_machine() -> Result<()> {
    ensure!(cfg!(target_os = "linux") && rustix::process::geteuid().is_root(), "a node needs root on Linux");
    ensure!(
        Path::new("/sys/fs/cgroup/cpuset/cpuset.cpus").exists(),
        "a node needs cgroup v1, with cpuset: on cgroup v2 the kubelet would change the machine's root cgroup"
    );
    for (program, package) in TOOLS {
        which(program).with_context(|| format!("a node needs the package {package}"))?;
    }
    daemons::cni_plugins()?;
    for dir in [env::temp_dir(), crate::programs::cache_dir()?, env::current_exe()?] {
        let dir = fs::canonicalize(dir)?;
        let covered = COVERED.iter().any(|covered| dir.starts_with(covered));
        ensure!(!covered, "a node cannot see {}, as it has its own {}", dir.display(), COVERED.join(", "));
    }
    let mut probe = Command::new("unshare");
    let probe = probe.args(NAMESPACES).arg("true").output()?;
    ensure!(probe.status.success(), "a node needs namespaces: {}", String::from_utf8_lossy(&probe.stderr));
    Ok(())
}

const NAMESPACES: [&str; 8] = ["--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"];

/// Runs `program` in new namespaces, where it can start a [`super::Node`] and has no way out to any network. Nothing of
/// them is left afterwards, even if this process is killed.
pub async fn run_isolated(sandbox: &Sandbox, program: &Path, args: &[&str]) -> Result<()> {
    check_machine()?;
    daemons::Programs::fetch().await?;
    let cgroup = sandbox.dir().file_name().context("the sandbox has no name")?;
    let mut cleanup = Command::new("sh");
    cleanup.args(["-c", CGROUP_CLEANUP, "sh"]).arg(cgroup).process_group(0);
    let _cleanup = CgroupCleanup(cleanup.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);

    let mut unshare = sandbox.command("unshare");
    unshare.args(NAMESPACES).arg("sh").arg(sandbox.write("isolate.sh", include_str!("isolate.sh"))?);
    unshare.args([NAME, &ADDRESS.to_string()]).arg(cgroup).arg(program).args(args).current_dir(sandbox.dir());
    // The isolated process makes its sandboxes inside ours, and keeps them. Ours is removed from outside its mount
    // namespace, where nothing is mounted in it.
    unshare.env(CGROUP, cgroup).env("TMPDIR", sandbox.dir()).env("LAB_KEEP", "1");
    let status = tokio::process::Command::from(unshare).status().await.context("cannot run unshare")?;
    ensure!(status.success(), "the run on the node ended with {status}");
    Ok(())
}

/// The node's cgroup. Fails unless [`run_isolated`] started this process.
pub(super) fn cgroup() -> Result<String> {
    let is_isolated = fs::read_to_string("/proc/1/cmdline")?.contains("/isolate.sh\0");
    env::var(CGROUP).ok().filter(|_| is_isolated).context("a node starts only in namespaces of its own")
}

struct CgroupCleanup(Child);

impl Drop for CgroupCleanup {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.0.wait();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn outside_its_namespaces_there_is_no_cgroup_for_a_node() {
        assert!(super::cgroup().unwrap_err().to_string().contains("namespaces of its own"));
    }
}
