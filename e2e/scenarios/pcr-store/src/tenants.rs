//! One namespace's trouble stops no other.

use std::{
    collections::BTreeSet,
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use axum::{
    Router,
    http::{HeaderMap, StatusCode, Uri, header},
    response::{IntoResponse, Redirect},
    routing::get,
};
use base64::{Engine, engine::general_purpose::STANDARD};
use handover_lab::{
    Controller, Objects, TestEnv, http_stub, memory_limit,
    registry::{Fault, Registry},
    until, until_within,
};
use handover_runtime::lock;
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    fixture::{Fixture, GROUP, condition, gone, message, object, reaches, ready, remove, says},
    generated::image::{Image, KERNEL, Tar, deep_files, link_chains},
    webhook::{Decision, Webhook, is_about},
};

/// A namespace alongside the test's.
pub struct Tenant {
    pub name: String,
    env: TestEnv,
}

impl Tenant {
    pub async fn new(env: &TestEnv, suffix: &str) -> Result<Self> {
        let env = env.neighbour(suffix).await?;
        Ok(Self { name: env.namespace().to_owned(), env })
    }

    /// One of our kinds.
    pub fn objects(&self, plural: &str) -> Objects {
        self.any(&format!("{GROUP}/{plural}"))
    }

    pub fn any(&self, resource: &str) -> Objects {
        self.env.objects(resource)
    }

    pub async fn approve(&self, name: &str, reference: &str) -> Result<Value> {
        self.objects("approvedimages").create(&object("ApprovedImage", name, json!({"image": reference}))).await
    }

    /// Creates the external Trustee `main`, with the admin key of the fixture's verifier.
    pub async fn connect(&self, fixture: &Fixture, url: &str) -> Result<Value> {
        let key = lock(&fixture.verifier.admin).private.clone();
        self.any("v1/secrets")
            .create(&json!({"metadata": {"name": "auth"}, "stringData": {"private.key": key}}))
            .await?;
        let external = json!({"url": url, "adminKeySecretRef": {"name": "auth"}, "takeOver": true});
        self.objects("trustees").create(&object("Trustee", "main", json!({"external": external}))).await
    }
}

/// The value of `namespaces` for the test's and these.
pub fn namespaces<'a>(env: &'a TestEnv, tenants: impl IntoIterator<Item = &'a Tenant>) -> Vec<&'a str> {
    [env.namespace()].into_iter().chain(tenants.into_iter().map(|tenant| tenant.name.as_str())).collect()
}

pub async fn slow_images_delay_no_other(env: &TestEnv) -> Result<()> {
    let (fixture, other) = (Fixture::new(env, Kind::Memory).await?, Tenant::new(env, "slow").await?);
    let slow = Registry::start(&env.cluster().sandbox).await?;
    let launch = fixture.launch().value("namespaces", json!(namespaces(env, [&other])));
    launch.value("insecureRegistries", json!([fixture.registry.address, slow.address])).start().await?;
    fixture.connect(json!({"takeOver": true})).await?;

    env.say("An image has four layers, and each takes minutes at 20 KiB/s.");
    let layer = |number| Tar::default().file(&format!("file-{number}"), vec![0; 6 << 20]).plain();
    let large = Image((0..4).map(layer).collect::<Result<_>>()?);
    let (reference, images) = (large.push(&slow).await?, other.objects("approvedimages"));
    slow.inject(Some(Fault::SlowLayers));
    other.approve("slow-0", &reference).await?;
    until("four downloads", async || (slow.pulled().len() == 4).then_some(()).context("there are fewer")).await?;
    other.approve("small", &fixture.push(1, 1).await?).await?;
    reaches(&images, "small", "Committed", "ImageCommitted").await?;

    env.say("Its namespace approves a dozen of them. Another's image has one of those layers, from a fast registry.");
    for number in 1..12 {
        other.approve(&format!("slow-{number}"), &reference).await?;
    }
    says(&images, "slow-11", "Committed", "waiting for its turn").await?;
    let mut image = fixture.distribution.image(1, 1)?;
    image.0.insert(0, large.0[0].clone());
    fixture.approve("os", &image.push(&fixture.registry).await?).await?;
    ready(&fixture.images, "os").await?;
    ensure!(condition(&images.get("slow-0").await?, "Committed")["reason"] == "Computing");

    env.say("A deleted image gives its place up.");
    other.approve("last", &fixture.push(1, 2).await?).await?;
    for number in 0..12 {
        remove(&images, &format!("slow-{number}")).await?;
    }
    reaches(&images, "last", "Committed", "ImageCommitted").await.map(drop)
}

/// The same archive, for which a reader needs a zstd window of 128 MiB.
fn with_largest_window(tar: &Tar) -> Result<Vec<u8>> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1)?;
    encoder.window_log(27)?;
    encoder.write_all(&tar.plain()?)?;
    Ok(encoder.finish()?)
}

pub async fn large_images_are_read_one_by_one_and_delay_no_other(env: &TestEnv) -> Result<()> {
    let (fixture, other) = (Fixture::new(env, Kind::Memory).await?, Tenant::new(env, "large").await?);
    let slow = Registry::start(&env.cluster().sandbox).await?;
    // The cap counts what is mapped, and mimalloc would map 1 GiB in advance.
    let launch = fixture.launch().env("MIMALLOC_ARENA_RESERVE", "32MiB");
    let launch = launch.value("namespaces", json!(namespaces(env, [&other])));
    let controller =
        launch.value("insecureRegistries", json!([fixture.registry.address, slow.address])).start().await?;
    let (images, mut random) = (other.objects("approvedimages"), fastrand::Rng::with_seed(0));
    let mut layer = || {
        let mut content = vec![0; 4 << 20];
        random.fill(&mut content);
        with_largest_window(&Tar::default().file("file", content))
    };
    let mut references = Vec::new();
    for _ in 0..2 {
        references.push(Image(vec![layer()?, layer()?]).push(&slow).await?);
    }

    env.say("A namespace has two images whose layers take 128 MiB each, for minutes. Two of those exceed the cap.");
    slow.inject(Some(Fault::SlowLayers));
    let downloads = async |count| {
        until("the downloads", async || (slow.pulled().len() >= count).then_some(()).context("there are fewer")).await
    };
    memory_limit::survives(&controller.process(), async {
        other.approve("first", &references[0]).await?;
        let is_read_again = |pulled: Vec<String>| pulled.len() > BTreeSet::from_iter(&pulled).len();
        until("its turn", async || is_read_again(slow.pulled()).then_some(()).context("it has not come")).await?;
        other.approve("second", &references[1]).await?;
        says(&images, "second", "Committed", "waiting for its turn").await?;
        ensure!(message(&images.get("first").await?, "Committed") == "reading the image");
        other.approve("small", &fixture.push(1, 1).await?).await?;
        reaches(&images, "small", "Committed", "ImageCommitted").await?;
        Ok(())
    })
    .await?;

    env.say("Another namespace's large image does not wait for them.");
    controller.restart(env).await?;
    downloads(slow.pulled().len() + 3).await?;
    let mut image = fixture.distribution.image(1, 1)?;
    image.0.push(with_largest_window(&Tar::default().file("file", "content"))?);
    fixture.approve("os", &image.push(&fixture.registry).await?).await?;
    reaches(&fixture.images, "os", "Committed", "ImageCommitted").await?;
    for name in ["first", "second"] {
        ensure!(condition(&images.get(name).await?, "Committed")["reason"] == "Computing");
    }
    Ok(())
}

pub async fn slow_admission_delays_no_other(env: &TestEnv) -> Result<()> {
    let (fixture, other) = (Fixture::new(env, Kind::Memory).await?, Tenant::new(env, "delayed").await?);
    let all = namespaces(env, [&other]);
    let webhook = Webhook::install(env, &all).await?;
    webhook.enforce(|_, request| if is_about(request, "delayed") { Decision::Delay } else { Decision::Allow });
    let controller = fixture.launch().value("namespaces", json!(all)).start().await?;
    let reference = fixture.push(1, 1).await?;

    env.say("Each write in one namespace takes 30 s, and it has enough images to fill the queue for minutes.");
    for number in 0..80 {
        other.approve(&format!("os-{number}"), &reference).await?;
    }
    until("the queue to fill", async || {
        let depth = controller.metric("handover_queue_depth", &[("controller", "approvedimage")]).await?;
        ensure!(depth >= Some(60.0), "its depth is {depth:?}");
        Ok(())
    })
    .await?;
    fixture.approve("os", &reference).await?;
    reaches(&fixture.images, "os", "Committed", "ImageCommitted").await.map(drop)
}

pub async fn a_shared_login_is_not_barred_by_a_repository_that_it_cannot_read(env: &TestEnv) -> Result<()> {
    let (fixture, other) = (Fixture::new(env, Kind::Memory).await?, Tenant::new(env, "typo").await?);
    let (behind, wrong) = (fixture.registry.address, Arc::new(AtomicUsize::new(0)));
    let counter = wrong.clone();
    // It has no token service, and answers 401 for any repository but one.
    let front = async move |uri: Uri, headers: HeaderMap| {
        let right = format!("Basic {}", STANDARD.encode("robot:correct horse"));
        let is_right = headers.get(header::AUTHORIZATION).map(|given| *given == right);
        counter.fetch_add((is_right == Some(false)).into(), Ordering::SeqCst);
        if is_right == Some(true) && (uri.path() == "/v2/" || uri.path().starts_with("/v2/os/")) {
            return Redirect::temporary(&format!("http://{behind}{uri}")).into_response();
        }
        (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Basic realm=\"lab\"")]).into_response()
    };
    let (address, _server) = http_stub::serve(|_| Router::new().fallback(front)).await?;
    let launch = fixture.launch().value("namespaces", json!(namespaces(env, [&other])));
    let controller = launch.value("insecureRegistries", json!([address])).start().await?;
    let reference = fixture.push(1, 1).await?.replace(&behind.to_string(), &address.to_string());
    let approve = async |within: &TestEnv, name: &str, reference: &str, password: &str, reason: &str| {
        let config = json!({"auths": {address.to_string(): {"username": "robot", "password": password}}});
        let secret = json!({"metadata": {"name": name}, "stringData": {".dockerconfigjson": config.to_string()}});
        within.objects("v1/secrets").create(&secret).await?;
        let images = within.objects(&format!("{GROUP}/approvedimages"));
        let spec = json!({"image": reference, "imagePullSecrets": [{"name": name}]});
        images.create(&object("ApprovedImage", name, spec)).await?;
        reaches(&images, name, "Committed", reason).await
    };
    approve(&other.env, "typo", &reference.replace("/os@", "/oss@"), "correct horse", "ComputationFailed").await?;
    approve(env, "os", &reference, "correct horse", "ImageCommitted").await?;

    approve(env, "wrong", &reference, "wrong battery", "LoginRejected").await?;
    controller.counts("handover_pcr_store_predictions_total", &[], 4).await?;
    ensure!(wrong.load(Ordering::SeqCst) == 1, "the wrong login was tried {wrong:?} times");
    Ok(())
}

pub async fn naming_a_private_layer_reveals_nothing_of_it(env: &TestEnv) -> Result<()> {
    let (fixture, other) = (Fixture::new(env, Kind::Memory).await?, Tenant::new(env, "other").await?);
    let image = fixture.distribution.image(1, 1)?;
    let manifest = image.manifest().to_string();
    let (address, _server) = http_stub::serve(|_| {
        Router::new()
            .route("/v2/os/manifests/{digest}", get(async || manifest))
            .fallback(async || StatusCode::NOT_FOUND)
    })
    .await?;
    let launch = fixture.launch().value("namespaces", json!(namespaces(env, [&other])));
    launch.value("insecureRegistries", json!([fixture.registry.address, address])).start().await?;
    let reference = image.push(&fixture.registry).await?;
    fixture.approve("os", &reference).await?;
    reaches(&fixture.images, "os", "Committed", "ImageCommitted").await?;

    env.say("Another namespace's registry has a manifest that names those layers, and none of the layers.");
    let images = other.objects("approvedimages");
    other.approve("copy", &format!("{address}/{}", image.name())).await?;
    let copy = says(&images, "copy", "Committed", "was not found").await?;
    ensure!(copy["status"]["files"].is_null() && copy["status"]["pcrs"].is_null(), "{copy}");

    env.say("In the same registry too, each namespace has to get them by itself.");
    other.approve("same", &reference).await?;
    reaches(&images, "same", "Committed", "ImageCommitted").await?;
    ensure!(fixture.registry.pulled().len() == image.0.len() * 2, "{:?}", fixture.registry.pulled());
    Ok(())
}

/// The processor time of the process, and of its main thread, in ticks.
fn ticks(controller: &Controller) -> Result<[u64; 2]> {
    let pid = controller.process().pid();
    let read = |path: String| {
        let stat = fs_err::read_to_string(path)?;
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        anyhow::Ok(fields.skip(11).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?)
    };
    Ok([read(format!("/proc/{pid}/stat"))?, read(format!("/proc/{pid}/task/{pid}/stat"))?])
}

pub async fn tangled_images_are_refused_away_from_the_main_thread(env: &TestEnv) -> Result<()> {
    let fixture = Fixture::new(env, Kind::Memory).await?;
    let controller = fixture.launch().start().await?;
    for (name, layer, why) in [("links", link_chains(4000, 38), "too many links"), ("deep", deep_files(), "too deep")] {
        let reference = Image(vec![layer.zstd()?]).push(&fixture.registry).await?;
        let before = ticks(&controller)?;
        fixture.approve(name, &reference).await?;
        // A debug build on a busy machine can outlast the usual wait, and speed is not what is tested.
        let refusal = async || says(&fixture.images, name, "Stalled", why).await;
        until_within(Duration::from_secs(300), "the refusal", refusal).await?;
        let after = ticks(&controller)?;
        let [all, main] = [0, 1].map(|index| after[index] - before[index]);
        // A share and no time, with an allowance for the requests, which do pass through that thread.
        ensure!(main <= all / 4 + 10, "the thread of the probes and the Lease did {main} of {all} ticks of work");
    }
    fixture.connect(json!({"takeOver": true})).await?;
    fixture.publish("os", 1, 1).await.map(drop)
}

pub async fn trustees_that_hang_delay_no_other(env: &TestEnv) -> Result<()> {
    let (fixture, mut tenants) = (Fixture::new(env, Kind::Memory).await?, Vec::new());
    for number in 0..12 {
        tenants.push(Tenant::new(env, &number.to_string()).await?);
    }
    // Each request that is still open holds a clone.
    let open = Arc::new(());
    let counter = Arc::downgrade(&open);
    let hang = async move || {
        let _open = counter.upgrade();
        std::future::pending::<()>().await;
    };
    let (address, _server) = http_stub::serve(|_| Router::new().fallback(hang)).await?;
    fixture.launch().value("namespaces", json!(namespaces(env, &tenants))).start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    for tenant in &tenants {
        tenant.connect(&fixture, &format!("http://{address}/{}", tenant.name)).await?;
    }
    until("all to hang at once, with none queued behind another", async || {
        ensure!(Arc::strong_count(&open) > tenants.len(), "{} do", Arc::strong_count(&open) - 1);
        Ok(())
    })
    .await?;
    fixture.publish("os", 1, 1).await?;
    fixture.verifier.restart().await?;
    fixture.published("tpm_pcr4", 1).await?;
    reaches(&tenants[0].objects("trustees"), "main", "Ready", "TrusteeHung").await.map(drop)
}

pub async fn a_deleted_namespace_stops_no_other(env: &TestEnv) -> Result<()> {
    let (fixture, other) = (Fixture::new(env, Kind::Memory).await?, Tenant::new(env, "deleted").await?);
    let controller = fixture.launch().value("namespaces", json!(namespaces(env, [&other]))).start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    fixture.publish("first", 1, 1).await?;

    env.expect_forbidden();
    let all = env.cluster().objects("v1/namespaces");
    all.delete(&other.name).await?;
    gone(&all, &other.name).await?;
    fixture.publish("second", 1, 2).await?;
    controller.restart(env).await?;
    fixture.publish("third", 1, 3).await?;
    remove(&fixture.images, "first").await?;
    fixture.verifier.restart().await?;
    fixture.published("tpm_pcr4", 2).await?;
    let up = async |namespace| {
        controller.metric("handover_watch_up", &[("watched_namespace", namespace), ("resource", "trustees")]).await
    };
    ensure!((up(env.namespace()).await?, up(&other.name).await?) == (Some(1.0), Some(0.0)));
    Ok(())
}

pub async fn a_newline_or_an_escape_in_a_path_stays_text(env: &TestEnv) -> Result<()> {
    let (fixture, controller) = Fixture::standard(env).await?;
    let path = KERNEL.replace("6.12", "6\nERROR forged\x1b[2J");
    let mut image = fixture.distribution.image(1, 1)?;
    for (name, content) in [("good", crate::generated::pe::Pe::new("k").build()), ("junk", b"junk".to_vec())] {
        image.0[2] = Tar::default().file(&path, content).gzip()?;
        fixture.approve(name, &image.push(&fixture.registry).await?).await?;
    }
    let escaped = r"6\nERROR forged\u{1b}[2J";
    let good = ready(&fixture.images, "good").await?;
    ensure!(good["status"]["files"][2]["path"].as_str().is_some_and(|path| path.contains(escaped)), "{good}");
    ensure!(message(&reaches(&fixture.images, "junk", "Ready", "ComputationFailed").await?, "Ready").contains(escaped));
    let note =
        until("the Event", async || env.events("junk", "ComputationFailed").await?.pop().context("none")).await?;
    let log = controller.process().log();
    ensure!(
        note.contains(escaped) && log.contains(escaped) && !log.contains("\nERROR forged") && !log.contains("\x1b[2J")
    );
    Ok(())
}
