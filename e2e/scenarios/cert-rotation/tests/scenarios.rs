//! Runs cert-rotation's scenarios as tests.

fn main() -> std::process::ExitCode {
    handover_lab::harness::test(cert_rotation_scenarios::all())
}
