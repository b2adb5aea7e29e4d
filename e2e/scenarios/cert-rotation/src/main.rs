//! cert-rotation's demo and benchmark, behind `cargo xtask`.

use std::process::ExitCode;

use cert_rotation_scenarios::{bench, demo};
use clap::Parser;
use handover_lab::harness::{self, DemoArgs};

#[derive(Parser)]
enum Task {
    Demo(DemoArgs),
    /// Measure the controller under a fixed load, beside a reference that only patches.
    Bench(bench::Args),
    /// That reference.
    #[command(hide = true)]
    Reference,
}

fn main() -> ExitCode {
    harness::main(async {
        match Task::parse() {
            Task::Demo(args) => harness::demo(demo::TITLE, demo::act(), &args).await,
            Task::Bench(args) => bench::run(args).await,
            Task::Reference => bench::reference::run().await,
        }
    })
}
