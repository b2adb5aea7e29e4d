//! ac-finalizer's demo and benchmark, behind `cargo xtask`.

use std::process::ExitCode;

use ac_finalizer_scenarios::{act, bench};
use clap::Parser;
use handover_lab::harness::{self, DemoArgs};

const TITLE: &str = "ac-finalizer: no application credential is revoked while something still uses it";

#[derive(Parser)]
enum Task {
    Demo(DemoArgs),
    Bench(bench::Args),
}

fn main() -> ExitCode {
    harness::main(async {
        match Task::parse() {
            Task::Demo(args) => harness::demo(TITLE, act::demo(), &args).await,
            Task::Bench(args) => bench::run(&args).await,
        }
    })
}
