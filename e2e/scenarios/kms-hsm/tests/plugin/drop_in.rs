//! What the existing plugins start with, and what it means to them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};

use handover_lab::{free_port, until};
use kms_hsm::proto::{
    self,
    v2::{StatusRequest, key_management_service_client::KeyManagementServiceClient},
};
use kms_hsm_scenarios::plugin::DATA_KEY;
use serde_json::json;
use vault_double::{CLIENT, TENANT};

use super::*;

async fn assert_serves(plugin: Result<Plugin>, key: &Key, case: &str) {
    let plugin = plugin.unwrap_or_else(|error| panic!("{case}: {error:#}"));
    let status = plugin.status().await.unwrap_or_else(|error| panic!("{case}: {error}: {}", plugin.process.log()));
    assert_eq!((status.healthz.as_str(), status.key_id), ("ok", key.id()), "{case}");
}

#[tokio::test]
async fn their_arguments_start_us_with_the_same_key() -> Result<()> {
    let vault = TestVault::double(KEY_VAULT).await?;
    let key = vault.new_version().await?;
    let quoted = format!("-key-version=\"{}\"\n", key.azure().version());
    for flags in [
        &["--proxy-port", "-1", "--proxy-address=nowhere"][..],
        &["--metrics-addr="],
        &["--log-format-json", "true", "--key-version=other", "--managed-hsm"],
        &["--", "--key-name=other", "-nonsense"],
        &["-keyvault-name", " \"prod\" ", "-key-name=\"etcd\"", &quoted],
        &["-v=0x2", "-version=false", "-managed-hsm=F", "-metrics-backend", "Prometheus", "-configFilePath="],
        &["-v", "-1", "-healthz-timeout=0"],
        &["-healthz-timeout", "-1s", "-healthz-path=/"],
    ] {
        assert_serves(start(&vault, &key, flags).await, &key, &flags.join(" ")).await;
    }
    Ok(())
}

#[tokio::test]
async fn their_azure_json_signs_us_in_with_the_same_credential() -> Result<()> {
    let vault = TestVault::double(KEY_VAULT).await?;
    let key = vault.new_version().await?;
    vault.azure()?.directory(|directory| directory.secret = "0123456789012.50".to_owned());
    let yaml = format!("tenantId: {TENANT}\naadClientId: {CLIENT}\naadClientSecret: 0123456789012.50\n");
    let json = serde_json::to_string_pretty(&vault.azure()?.azure_json(vault_double::CLOUDS[0]))?;
    let utf16 = |bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{json}").encode_utf16().flat_map(bytes).collect();
    let mut files: Vec<Vec<u8>> = vec![utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)];
    for more in [
        "useFederatedWorkloadIdentityExtension: true\naadFederatedTokenFile: /absent",
        "useWorkloadIdentityExtension: true",
        "useFederatedWorkloadIdentityExtension: maybe\naadFederatedTokenFile: [1]",
        "useManagedIdentityExtension: no\ncloud: ~\naadClientCertPath: null",
        "tenantID: other\naadClientID: other\nUseManagedIdentityExtension: true",
        "aadClientCertPath: /absent\naadClientCertPassword: p\naadMSIDataPlaneIdentityPath: /absent",
        "tags: {a: 1, a: 2}\nqps: .inf\n7: seven\nlist: !custom [1]",
        "---\ncloud: AzureChinaCloud",
    ] {
        files.push(format!("{yaml}{more}\n").into());
    }
    for file in files {
        fs_err::write(&vault.config, &file)?;
        assert_serves(start(&vault, &key, &[]).await, &key, &String::from_utf8_lossy(&file)).await;
    }
    assert!(vault.azure()?.directory(|directory| directory.tokens.values().all(|token| token.method == "secret")));
    Ok(())
}

#[tokio::test]
async fn a_file_describes_the_cloud_that_is_called_azure_stack() -> Result<()> {
    let cloud = vault_double::CLOUDS[4];
    let vault = TestVault::double(&format!("prod.vault.{}", cloud.domain)).await?;
    let key = vault.new_version().await?;
    let config = vault.azure()?.azure_json(vault_double::Cloud { name: "AZURESTACKCLOUD", ..cloud });
    fs_err::write(&vault.config, config.to_string())?;
    assert_fails(start(&vault, &key, &[]).await, "needs AZURE_ENVIRONMENT_FILEPATH");
    let command = async |resource: &str| {
        let environment = json!({
            "activeDirectoryEndpoint": format!("https://{}/", cloud.authority),
            "keyVaultDNSSuffix": format!("vault.{}", cloud.domain),
            "resourceIdentifiers": {"keyVault": resource},
        });
        let mut command = vault.command(Profile::Debug).await?;
        command.env("AZURE_ENVIRONMENT_FILEPATH", vault.sandbox.write("cloud.json", environment.to_string())?);
        anyhow::Ok(command)
    };
    let check = async |resource| {
        let mut check = command(resource).await?;
        check.args(["check", &key.to_string(), "--config-file-path"]).arg(&vault.config);
        handover_lab::output(check, "").await
    };
    let resource = format!("https://vault.{}", cloud.domain);
    assert!(check(&resource).await?.contains("in AzureStackCloud"));
    assert_fails(check("https://elsewhere.example").await, "SignInFailed");

    let (mut plugin, socket) = (command(&resource).await?, vault.sandbox.dir().join("kms.sock"));
    plugin.args(key_flags(&key)).arg("-config-file-path").arg(&vault.config);
    plugin.args(["-keyvault-name=prod", "-healthz-port=0", "-metrics-addr=", "-bind-address=127.0.0.1"]);
    let process =
        vault.sandbox.start("plugin-stack", plugin.arg(format!("-listen-addr=unix://{}", socket.display())))?;
    let client = KeyManagementServiceClient::new(proto::channel(&socket));
    process.ready(async || Ok(client.clone().status(StatusRequest {}).await.map(drop)?)).await?;
    let status = client.clone().status(StatusRequest {}).await?.into_inner();
    assert_eq!((status.healthz.as_str(), status.key_id), ("ok", key.id()));
    Ok(())
}

#[tokio::test]
async fn proxy_mode_sends_every_call_to_the_proxy_and_keeps_the_key_id() -> Result<()> {
    let vault = TestVault::double(KEY_VAULT).await?;
    let (key, azure) = (vault.new_version().await?, vault.azure()?);
    let (port, tunnels) = (format!("--proxy-port={}", azure.relay_address().port()), azure.tunnels());
    let flags = ["--proxy-mode", "--proxy-address=127.0.0.1", &port];
    let plugin = start(&vault, &key, &flags).await?;
    let stored = plugin.encrypt().await?;
    assert_eq!((plugin.decrypt(&stored).await?, stored.key_id), (DATA_KEY.to_vec(), key.id()));
    let (url, config) = (key.to_string(), vault.config.to_string_lossy());
    vault.cli(&[&["check", &url, "--config-file-path", &config], &flags[..]].concat()).await?;
    assert_eq!(azure.tunnels(), tunnels);
    assert!(plugin.process.log().contains("in the clear"));
    Ok(())
}

#[tokio::test]
async fn by_default_both_ports_answer_over_both_ip_versions() -> Result<()> {
    let vault = TestVault::double(KEY_VAULT).await?;
    let (key, ports) = (vault.new_version().await?, [free_port()?, free_port()?]);
    let mut command = vault.command(Profile::Debug).await?;
    command.args(key_flags(&key)).arg("-config-file-path").arg(&vault.config).args([
        "-keyvault-name=prod".to_owned(),
        format!("-listen-addr=unix://{}", vault.sandbox.dir().join("kms.sock").display()),
        format!("-healthz-port={:#x}", ports[0]),
        format!("-metrics-addr={}", ports[1]),
    ]);
    let process = vault.sandbox.start("plugin-everywhere", &mut command)?;
    let hosts = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
    for host in hosts.into_iter().filter(|host| TcpListener::bind((*host, 0)).is_ok()) {
        for port in ports {
            process.ready(async || Ok(TcpStream::connect((host, port)).map(drop)?)).await?;
        }
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_name_after_an_at_sign_is_a_socket_with_no_file() -> Result<()> {
    use std::os::{linux::net::SocketAddrExt, unix::net};
    let vault = TestVault::double(KEY_VAULT).await?;
    let key = vault.new_version().await?;
    let plugin = start(&vault, &key, &[&format!("--listen-addr=unix://@{}", key.azure().version())]).await?;
    net::UnixStream::connect_addr(&net::SocketAddr::from_abstract_name(key.azure().version())?)?;
    let mut client = KeyManagementServiceClient::new(proto::channel(format!("@{}", key.azure().version()).as_ref()));
    assert_eq!(client.status(StatusRequest {}).await?.into_inner().key_id, key.id());
    assert_eq!(plugin.probe("/readyz").await?, "ok");
    Ok(())
}

#[tokio::test]
async fn the_oldest_api_version_that_serves_is_the_default() -> Result<()> {
    for (host, version, type_) in [(KEY_VAULT, "2016-10-01", "RSA"), (MANAGED_HSM, "7.2", "oct-HSM")] {
        let vault = TestVault::double(host).await?;
        let key = vault.create(&json!({"kty": type_})).await?;
        vault.inspect(|vault| vault.api_versions = vec![version])?;
        assert_serves(start(&vault, &key, &[]).await, &key, host).await;
    }
    Ok(())
}

#[tokio::test]
async fn an_api_version_that_the_vault_lacks_is_no_refusal_of_the_key() -> Result<()> {
    let (vault, key, plugin) = healthy(&["--health-cache=0"]).await?;
    vault.inspect(|vault| vault.api_versions = vec!["7.5"])?;
    // An error in place of this answer would stop the apiserver's writes.
    let status = plugin.status().await?;
    assert_eq!((status.healthz.as_str(), status.key_id), ("RequestNotUnderstood", key.id()));
    drop(plugin);
    let plugin = start(&vault, &key, &[]).await?;
    assert_eq!(until("a status", async || Ok(plugin.status().await?)).await?.healthz, "RequestNotUnderstood");
    drop(plugin);
    assert_serves(start(&vault, &key, &["--vault-api-version=7.5"]).await, &key, "7.5").await;

    let (url, config) = (key.to_string(), vault.config.to_string_lossy());
    let check = ["check", &url, "--config-file-path", &config, "--vault-api-version=7.5"];
    assert_fails(vault.cli(&check[..4]).await, "pass a --vault-api-version");
    vault.cli(&check).await.map(drop)
}
