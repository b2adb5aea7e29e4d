//! pcr-store's demo, benchmark and boot recorder, behind `cargo xtask`.

use std::process::ExitCode;

use clap::Parser;
use handover_lab::harness::{self, DemoArgs};
use pcr_store_scenarios::{act, bench, record};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    Demo(DemoArgs),
    Bench(bench::Args),
    RecordBoot(Box<record::Args>),
}

fn main() -> ExitCode {
    harness::main(async {
        match Task::parse() {
            Task::Demo(args) => {
                harness::demo("pcr-store: only approved images get secrets from Trustee", act(), &args).await
            }
            Task::Bench(args) => bench::run(&args).await,
            Task::RecordBoot(args) => record::run(&args).await,
        }
    })
}
