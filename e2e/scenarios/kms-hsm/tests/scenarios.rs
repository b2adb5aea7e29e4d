//! Runs kms-hsm's scenarios as tests.

fn main() -> std::process::ExitCode {
    handover_lab::harness::test(kms_hsm_scenarios::all())
}
