//! kms-hsm's demo and benchmark, behind `cargo xtask`.

use std::process::ExitCode;

use clap::Parser;
use handover_lab::harness::{self, DemoArgs};
use kms_hsm_scenarios::bench::{self, BenchArgs};

#[derive(Parser)]
enum Task {
    Demo(DemoArgs),
    Bench(BenchArgs),
}

fn main() -> ExitCode {
    harness::main(async {
        match Task::parse() {
            Task::Demo(args) => {
                let title = "kms-hsm: rotate etcd's key under two running apiservers";
                harness::demo(title, kms_hsm_scenarios::demo(), &args).await
            }
            Task::Bench(args) => bench::run(&args).await,
        }
    })
}
