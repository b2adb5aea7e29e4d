//! Plays the controllers' acts one after another.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};

use crate::{Controller, cargo};

/// The last line of an act that stays up.
const KEPT: &str = "Press Ctrl-C to stop it all.";

pub fn play(controllers: &[Controller], keep: bool) -> Result<()> {
    let mut kept = Vec::new();
    let played = controllers.iter().try_for_each(|controller| {
        let mut command = cargo::scenarios(*controller)?;
        if !keep {
            return cargo::finish(command.arg("demo"));
        }
        let mut act = command.args(["demo", "--keep"]).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(act.stdout.take().context("no pipe from the act")?).lines();
        kept.push(act);
        let stays = lines.map_while(Result::ok).inspect(|line| println!("{line}")).any(|line| line == KEPT);
        ensure!(stays, "the act of {} failed", controller.name());
        Ok(())
    });
    for mut act in kept {
        if played.is_err() {
            act.kill()?;
        }
        act.wait()?;
    }
    played
}
