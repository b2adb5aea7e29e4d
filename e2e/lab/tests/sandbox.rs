//! However the lab's owner ends, it leaves no process and no folder behind.
#![cfg(test)]
#![cfg(target_os = "linux")]

use std::{
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::ensure;
use handover_lab::{Sandbox, until};
use rustix::process::{Pid, Signal, kill_process_group};

/// Not a test: the tests below run it as a process of its own, and end it.
#[test]
#[ignore = "run by the other tests of this file"]
fn owner() {
    let sandbox = Sandbox::new().unwrap();
    // A grandchild, which no destructor of ours knows of.
    let mut command = sandbox.command("sh");
    let process = sandbox.start("child", command.args(["-c", "sleep 600 & echo $!; wait"])).unwrap();
    while !process.log().ends_with('\n') {
        std::thread::yield_now();
    }
    println!("\nstarted {} {}", process.log().trim(), sandbox.dir().display());
    std::io::stdin().lines().next();
    panic!("as asked");
}

async fn leaves_nothing(signal: Option<Signal>) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--ignored", "--exact", "owner", "--nocapture"]).env_remove("LAB_KEEP").process_group(0);
    let mut owner = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(owner.stdout.take().unwrap()).lines().map(Result::unwrap);
    let started = lines.find_map(|line| line.strip_prefix("started ").map(str::to_owned)).unwrap();
    let (pid, dir) = started.split_once(' ').unwrap();
    // A process that has ended and is not yet collected has no command line.
    let runs = || std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty());
    assert!(Path::new(&format!("/proc/{pid}")).exists() && Path::new(dir).exists());

    // A terminal signals the whole group. Without a signal, the end of its input makes the owner panic.
    signal.inspect(|signal| kill_process_group(Pid::from_child(&owner), *signal).unwrap());
    assert!(!owner.wait().unwrap().success());
    let gone = async || {
        ensure!(!runs() && !Path::new(dir).exists());
        Ok(())
    };
    until("the clean-up", gone).await.unwrap();
}

#[tokio::test]
async fn after_ctrl_c() {
    leaves_nothing(Some(Signal::INT)).await;
}

#[tokio::test]
async fn after_a_kill() {
    leaves_nothing(Some(Signal::KILL)).await;
}

#[tokio::test]
async fn after_a_panic() {
    leaves_nothing(None).await;
}
