//! Runs the controllers' demos one after another.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};

use crate::{Controller, cargo};

/// The last line of a demo that keeps running.
const KEPT: &str = "Press Ctrl-C to stop it all.";

pub fn run(controllers: &[Controller], keep: bool) -> Result<()> {
    let mut kept = Vec::new();
    let result = controllers.iter().try_for_each(|controller| {
        let mut command = cargo::scenarios(*controller)?;
        if !keep {
            return cargo::finish(command.arg("demo"));
        }
        let mut demo = command.args(["demo", "--keep"]).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(demo.stdout.take().context("no pipe from the demo")?).lines();
        kept.push(demo);
        let stays = lines.map_while(Result::ok).inspect(|line| println!("{line}")).any(|line| line == KEPT);
        ensure!(stays, "the demo of {} failed", controller.name());
        Ok(())
    });
    for mut demo in kept {
        if result.is_err() {
            demo.kill()?;
        }
        demo.wait()?;
    }
    result
}
