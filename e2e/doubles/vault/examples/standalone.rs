//! Runs the double by itself until Ctrl-C, to try another client against it. It prints the variables to set.

use std::process::ExitCode;

use handover_lab::{Sandbox, harness};
use vault_double::{Azure, CLOUDS};

fn main() -> ExitCode {
    harness::main(async {
        let stop = handover_runtime::process::termination()?;
        let (azure, sandbox) = (Azure::start().await?, Sandbox::new()?);
        for host in ["lab.vault.azure.net", "lab.managedhsm.azure.net"] {
            azure.vault(host, |_| println!("# serving https://{host}"));
        }
        let config = sandbox.write("azure.json", azure.azure_json(CLOUDS[0]).to_string())?;
        println!("export HTTPS_PROXY={} NO_PROXY=127.0.0.1", azure.proxy_url());
        println!("# proxy mode at {}", azure.relay_address());
        println!("export SSL_CERT_FILE={}", sandbox.write("ca.pem", azure.authority())?.display());
        println!("export KMS_HSM_TEST_AZURE_JSON={}", config.display());
        stop.await;
        Ok(())
    })
}
