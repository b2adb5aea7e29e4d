//! Huge input, under a cap on memory.

use std::collections::BTreeMap;

use anyhow::Result;
use axum::{
    Router,
    body::Body,
    extract::Path,
    http::{StatusCode, header::WWW_AUTHENTICATE},
    routing::get,
};
use base64::{Engine, engine::general_purpose::STANDARD};
use handover_common::hash::sha256_hex;
use handover_lab::{TestEnv, http_stub, memory_limit};
use pcr_store::boot::efi;
use serde_json::json;
use trustee_double::Kind;

use crate::{
    fixture::{Fixture, object, remove, says},
    generated::image::{Image, MANIFEST, Tar, descriptor, layer_descriptor, manifest},
};

pub async fn huge_input_is_refused_by_name_and_stops_nothing(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let (documents, named) = manifests();
    let (address, _server) = http_stub::serve(|address| {
        let challenge = [(WWW_AUTHENTICATE, format!("Bearer realm=\"http://{address}/token\""))];
        let locked = get(async move || (StatusCode::UNAUTHORIZED, challenge));
        let document = async move |Path(digest): Path<String>| documents.get(&digest).cloned().unwrap_or_default();
        Router::new()
            .route("/v2/", locked.clone())
            .route("/v2/locked/{*rest}", locked)
            .route("/v2/stored/manifests/{digest}", get(document))
            .route(
                "/{kind}/kbs/v0/resource-policy",
                get(
                    async |Path(kind): Path<String>| {
                        if kind == "endless" { http_stub::endless() } else { Body::empty() }
                    },
                ),
            )
            .route(
                "/dense/kbs/v0/reference-value/{name}",
                get(async || Body::from(format!("[{}0]", r#"{"":0},"#.repeat(1 << 20)))),
            )
            .fallback(async || http_stub::endless())
    })
    .await?;
    // The cap counts what is mapped, and mimalloc would map 1 GiB in advance.
    let launch = fixture.launch().env("MIMALLOC_ARENA_RESERVE", "32MiB");
    let controller = launch.value("insecureRegistries", json!([fixture.registry.address, address])).start().await?;

    let any = sha256_hex("");
    let mut images = Vec::from_iter(named.into_iter().map(|(digest, why)| (format!("{address}/stored@{digest}"), why)));
    images.push((format!("{address}/endless@sha256:{any}"), "a manifest has over 4194304 bytes"));
    images.push((format!("{address}/locked@sha256:{any}"), "token service has over 1048576 bytes"));
    for (layer, why) in layers()? {
        images.push((Image(vec![layer]).push(&fixture.registry).await?, why));
    }
    memory_limit::survives(&controller.process(), async {
        for (number, (reference, why)) in images.iter().enumerate() {
            fixture.approve(&format!("huge-{number}"), reference).await?;
            says(&fixture.images, &format!("huge-{number}"), "Ready", why).await?;
        }
        platform(&fixture).await?;
        fixture.share_admin_key().await?;
        for (path, why) in
            [("endless", "over 4194304 bytes"), ("value", "over 8388608 bytes"), ("dense", "over 1000000 items")]
        {
            let external =
                json!({"url": format!("http://{address}/{path}"), "adminKeySecretRef": {"name": "trustee-auth"}});
            fixture.trustees.create(&object("Trustee", path, json!({"external": external}))).await?;
            says(&fixture.trustees, path, "Ready", why).await?;
            remove(&fixture.trustees, path).await?;
        }
        fixture.connect(json!({"takeOver": true})).await?;
        fixture.publish("os", 1, 1).await.map(drop)
    })
    .await
}

/// Documents by their digests, and the digests of those to approve, with what is wrong with each.
fn manifests() -> (BTreeMap<String, String>, Vec<(String, &'static str)>) {
    let mut documents = BTreeMap::new();
    let mut store = |document: serde_json::Value| {
        let digest = format!("sha256:{}", sha256_hex(document.to_string()));
        documents.insert(digest.clone(), document.to_string());
        digest
    };
    let (mut vast, mut nested) = (layer_descriptor(b"layer"), manifest([]));
    vast["size"] = (65_u64 << 30).into();
    for _ in 0..5 {
        store(nested.clone());
        nested = json!({"manifests": [descriptor(MANIFEST, nested.to_string().as_bytes())]});
    }
    let named = vec![
        (store(manifest(vec![layer_descriptor(b"layer"); 1025])), "up to 1024 layers"),
        (store(manifest([vast])), "over the limit of 68719476736"),
        (store(nested), "nested over 4 deep"),
    ];
    (documents, named)
}

fn layers() -> Result<[(Vec<u8>, &'static str); 4]> {
    let named = |length| Tar::default().file(&"x".repeat(length), "").zstd();
    // Each link has a long target, which is kept.
    let links = (0..17_000).fold(Tar::default(), |tar, n| tar.symlink(&format!("link-{n}"), &"x".repeat(4000)));
    // The header of a frame whose window is 1 GiB.
    let wide = vec![0x28, 0xb5, 0x2f, 0xfd, 0x00, 20 << 3, 0x01, 0x00, 0x00];
    Ok([
        (named(5000)?, "a path has over 4096 bytes"),
        (named(8 << 20)?, "over 1048576 bytes of headers"),
        (links.zstd()?, "too many files"),
        (wide, "too much memory"),
    ])
}

async fn platform(fixture: &Fixture) -> Result<()> {
    let list = STANDARD.encode(efi::list_of_one(efi::X509, efi::SHIM, &vec![0; 1 << 20]));
    fixture.platforms.create(&object("BootPlatform", "huge", json!({"secureBoot": true, "mokList": list}))).await?;
    let spec = json!({"image": fixture.push(1, 1).await?, "platformRefs": [{"name": "huge"}]});
    fixture.images.create(&object("ApprovedImage", "on-huge", spec)).await?;
    says(&fixture.images, "on-huge", "Ready", "1048576").await.map(drop)
}
