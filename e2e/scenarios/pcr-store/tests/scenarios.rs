//! Runs pcr-store's scenarios as tests.

fn main() -> std::process::ExitCode {
    handover_lab::harness::test(pcr_store_scenarios::all())
}
