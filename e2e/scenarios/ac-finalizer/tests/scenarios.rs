//! Runs ac-finalizer's scenarios as tests.

fn main() -> std::process::ExitCode {
    handover_lab::harness::test(ac_finalizer_scenarios::all())
}
