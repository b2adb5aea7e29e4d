//! Replays the exchanges that were recorded with a real Trustee v0.20.0.

use std::{fs, process::ExitCode};

use anyhow::{Context, Result};
use handover_lab::need::{self, Need};
use jiff::Timestamp;
use serde_json::{Value, json};
use trustee_double::{Config, Double, Kind, Storage, admin::Admin};

fn token(kind: &str, admin: &Admin) -> Result<String> {
    let now = Timestamp::now().as_second();
    match kind {
        "no-role" => admin.sign(&json!({"exp": now + 300})),
        "other-role" => admin.sign(&json!({"role": "other", "exp": now + 300})),
        "expired" => admin.sign(&json!({"role": "admin", "exp": now - 3600})),
        "no-exp" => admin.sign(&json!({"role": "admin"})),
        "other-key" => Admin::generate()?.token(),
        _ => admin.token(),
    }
}

fn main() -> ExitCode {
    let test = || tokio::runtime::Runtime::new()?.block_on(replay());
    need::main(vec![need::test("the_double_answers_every_recorded_request_as_trustee_did", &[Need::SHARED_DATA], test)])
}

async fn replay() -> Result<()> {
    let text = fs::read_to_string(need::shared_data("trustee")?.join("kbs-v0.20.0.jsonl"))?;
    let lines: Vec<Value> = text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    // Every verdict in the recording is on the same quote.
    let quote = lines.iter().find_map(|line| line["attestation"].get("claims")).context("no quote")?;
    let (admin, http) = (Admin::generate()?, reqwest::Client::builder().no_proxy().build()?);

    let mut replayed = 0;
    for (name, kind) in [("LocalFs", Kind::LocalFs), ("LocalJson", Kind::LocalJson), ("Memory", Kind::Memory)] {
        let storage = Storage::new(kind)?;
        let start = async || Double::start(Config::plain(([127, 0, 0, 1], 0).into(), &admin.public, &storage)?).await;
        let mut double = start().await?;
        for line in lines.iter().filter(|line| line["storage"] == name) {
            let (case, request) = (line["case"].as_str().context("no case")?, &line["request"]);
            replayed += 1;
            if let Some(verdict) = line.get("attestation") {
                let ours = storage.verdict(&json!({"tpm": quote}))?;
                assert_eq!(ours["ear.trustworthiness-vector"], verdict["vector"], "{case}");
                assert_eq!(ours["ear.status"], verdict["ear.status"], "{case}");
                continue;
            }
            if case.contains("after a restart") {
                double = start().await?;
            }
            let url = format!("http://{}{}", double.address, request["path"].as_str().context("no path")?);
            let mut call = http.request(request["method"].as_str().context("no method")?.parse()?, url);
            if let Some(kind) = request["token"].as_str() {
                call = call.bearer_auth(token(kind, &admin)?);
            }
            if let Some(body) = request["body"].as_str() {
                call = call.body(if body.ends_with("left out)") { "0".repeat(2_700_000) } else { body.to_owned() });
            }
            let response = call.send().await?;
            let content_type = response.headers().get("content-type").map(|value| value.to_str()).transpose()?;
            let mut answer = json!({"status": response.status().as_u16(), "content_type": content_type});
            answer["body"] = response.text().await?.into();
            assert_eq!(answer, line["response"], "{name}: {case}");
        }
    }
    assert_eq!(replayed, lines.len());
    Ok(())
}
