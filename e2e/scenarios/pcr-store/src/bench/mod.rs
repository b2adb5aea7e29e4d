//! Prediction against what a Job must at least do, and the cost of combinations and of the policies.

mod fleet;

use std::{
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use handover_lab::{
    Sandbox, TestEnv, harness, output,
    registry::Registry,
    until_within,
    workspace::{self, Profile},
};
use pcr_store::{
    api::{ApprovedImage, DEFAULT_REQUEST_LIMIT, Trustee},
    boot::{
        chain::{Binaries, Rest, predict},
        machine::Machine,
        pe::Binary,
        prediction::Prediction,
        quirks::Overrides,
    },
    publisher::{
        plan::{Inherited, desired},
        snapshot::Approved,
    },
};
use serde_json::{Value, json};
use trustee_double::Kind;

use crate::{
    fixture::{Fixture, object, ready},
    generated::{
        image::{CONFIG, GRUB, KERNEL, SHIM, Tar, manifest},
        pe::Pe,
    },
};

const MIB: f64 = (1 << 20) as f64;

/// Measures prediction against skopeo and tar, and the combinations of many images.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The size of the image's files, in megabytes.
    #[arg(long, default_value_t = 2000)]
    megabytes: usize,
    /// How many layers hold them.
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u16).range(3..))]
    layers: u16,
    /// How often to time each side. The best time counts.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// Measure only the combinations.
    #[arg(long)]
    combinations_only: bool,
    /// Measure only the policies and the test, with these numbers of keys in rising order.
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(2..))]
    keys: Vec<u32>,
}

/// Runs the benchmark, and prints each figure alongside its target.
pub async fn run(args: &Args) -> Result<()> {
    println!("pcr-store; load average {}", fs::read_to_string("/proc/loadavg")?.split(' ').next().unwrap_or_default());
    if !args.keys.is_empty() {
        return fleet::run(&args.keys).await;
    }
    combinations()?;
    if args.combinations_only {
        return Ok(());
    }
    let binary = workspace::binary("pcr-store", Profile::Release).await?;
    let env = harness::bench_env().await?;
    let fixture = Fixture::new(&env, Kind::Memory).await?;
    let address = fixture.registry.real().unwrap_or(fixture.registry.address);
    let (first, second) = push_images(&env.cluster().sandbox, &fixture.registry, args).await?;
    let [first, second] = [first, second].map(|digest| format!("{address}/os@{digest}"));

    let (mut ours, mut theirs) = (Duration::MAX, Duration::MAX);
    for _ in 0..args.runs {
        let mut predict = env.cluster().sandbox.command(&binary);
        predict.args(["predict", &first, "--insecure-registry", &address.to_string()]);
        ours = ours.min(timed(predict).await?);
        theirs = theirs.min(copy_and_unpack(&env, &first).await.context("the baseline needs skopeo and tar")?);
    }
    println!(
        "  predict: {ours:.1?}; skopeo copy and tar: {theirs:.1?}; ratio {:.2} (target 0.50)",
        ours.div_duration_f64(theirs)
    );

    let controller = fixture.launch().value("insecureRegistries", json!([address])).release().start().await?;
    fixture.connect(json!({"takeOver": true})).await?;
    let mut downloaded = 0.0;
    for (name, reference) in [("first", &first), ("second", &second)] {
        let began = Instant::now();
        fixture.approve(name, reference).await?;
        until_within(Duration::from_secs(1800), "the image", async || ready(&fixture.images, name).await).await?;
        let total = controller.metric("handover_pcr_store_layer_bytes_total", &[]).await?.unwrap_or_default();
        println!(
            "  the {name} image: Ready after {:.1?}, {:.1} MiB downloaded",
            began.elapsed(),
            (total - downloaded) / MIB
        );
        downloaded = total;
    }
    println!("  the controller's peak memory: {:.1} MiB (target 96)", controller.process().usage()?.peak_mib);
    let io = fs::read_to_string(format!("/proc/{}/io", controller.process().pid()))?;
    let written = io.lines().find_map(|line| line.strip_prefix("write_bytes: ")).unwrap_or("unknown");
    println!("  bytes that it wrote to disk, which is its log: {written}");
    Ok(())
}

/// Pushes an image laid out as ostree's are, and a second with another kernel. Returns their digests.
async fn push_images(sandbox: &Sandbox, registry: &Registry, args: &Args) -> Result<(String, String)> {
    let (mut random, corpus) = (fastrand::Rng::with_seed(1), corpus());
    let mut text = |length: usize| &corpus[random.usize(..corpus.len() - length)..][..length];
    let loaders =
        Tar::default().file(SHIM, Pe::shim("16.1", &[], &[]).build()).file(GRUB, Pe::grub("debian", "2.12").build());
    let (mut layers, mut files, mut compressed) = (Vec::new(), 0, 0);
    let mut push = async |layer: Tar| {
        let mut gzip = Command::new("gzip");
        let packed = gzip.args(["--fast", "--stdout"]).arg(sandbox.write("layer.tar", layer.plain()?)?).output()?;
        ensure!(packed.status.success(), "gzip failed");
        let size = packed.stdout.len();
        compressed += size;
        let digest = registry.push_blob("os", packed.stdout).await?;
        Ok(json!({"mediaType": "application/vnd.oci.image.layer.v1.tar+gzip", "digest": digest, "size": size}))
    };
    layers.push(push(loaders).await?);
    for index in 2..args.layers {
        let (mut layer, mut left) = (Tar::default(), args.megabytes * 1_000_000 / usize::from(args.layers - 2));
        while left > 0 {
            // From 512 bytes to 256 KiB: about 40,000 files in 2 GB.
            let size = left.min(512 << (files % 10));
            let stored = format!("sysroot/ostree/repo/objects/{:02x}/{files:062x}.file", files % 256);
            layer = layer.file(&stored, text(size)).hard_link(&format!("usr/share/package-{index}/{files}"), &stored);
            (left, files) = (left - size, files + 1);
        }
        layers.push(push(layer).await?);
    }
    let mut digests = Vec::new();
    registry.push_blob("os", CONFIG.to_vec()).await?;
    for tag in ["first", "second"] {
        let kernel = push(Tar::default().file(KERNEL, Pe::new(tag).with(".data", text(12 << 20)).build())).await?;
        digests.push(registry.push_manifest("os", tag, &manifest(layers.iter().cloned().chain([kernel]))).await?);
    }
    let kind = if registry.real().is_some() { "a real registry" } else { "the lab's registry" };
    println!(
        "  {} MB in {files} files and {} layers, {:.0} MiB in gzip, in {kind}",
        args.megabytes,
        args.layers,
        compressed as f64 / MIB
    );
    Ok((digests.remove(0), digests.remove(0)))
}

/// Bytes that compress about as well as an operating system does.
fn corpus() -> Vec<u8> {
    let (mut random, mut bytes) = (fastrand::Rng::with_seed(2), Vec::new());
    while bytes.len() < 16 << 20 {
        let run = random.usize(4..32);
        match bytes.len().checked_sub(random.usize(32..4096)).filter(|_| random.usize(..10) < 7) {
            Some(earlier) => bytes.extend_from_within(earlier..earlier + run),
            None => bytes.extend(std::iter::repeat_with(|| random.u8(..) & random.u8(..)).take(run)),
        }
    }
    bytes
}

async fn timed(command: Command) -> Result<Duration> {
    let began = Instant::now();
    output(command, "").await?;
    Ok(began.elapsed())
}

async fn copy_and_unpack(env: &TestEnv, reference: &str) -> Result<Duration> {
    let sandbox = &env.cluster().sandbox;
    let scratch = tempfile::tempdir_in(sandbox.dir())?;
    let (copy, root) = (scratch.path().join("copy"), scratch.path().join("root"));
    fs::create_dir(&root)?;
    let mut skopeo = sandbox.command("skopeo");
    skopeo.args([
        "copy",
        "--quiet",
        "--src-tls-verify=false",
        &format!("docker://{reference}"),
        &format!("dir:{}", copy.display()),
    ]);
    let mut total = timed(skopeo).await?;
    let manifest: Value = serde_json::from_slice(&fs::read(copy.join("manifest.json"))?)?;
    for layer in manifest["layers"].as_array().into_iter().flatten() {
        let file = layer["digest"].as_str().and_then(|digest| digest.strip_prefix("sha256:")).context("no digest")?;
        let mut tar = sandbox.command("tar");
        tar.args(["--extract", "--gzip", "--no-same-owner", "--file"])
            .arg(copy.join(file))
            .arg("--directory")
            .arg(&root);
        total += timed(tar).await?;
    }
    ensure!(Path::exists(&root.join(KERNEL)), "the baseline unpacked no kernel");
    Ok(total)
}

fn combinations() -> Result<()> {
    let binary = |pe: Pe| Binary::parse(&pe.build())?.map(Into::into).context("no binary");
    for (loaders, what) in [(10, "10 loaders"), (100, "100 loaders, the worst case")] {
        let mut images = Vec::new();
        for index in 0..100 {
            let grub = binary(Pe::grub("debian", "2.12").with(".text", (index % loaders).to_string()))?;
            let rest = Rest::Grub { grub, kernel: binary(Pe::new(&index.to_string()))? };
            let binaries = Binaries { shim: Some(binary(Pe::shim("16.1", &[], &[]))?), rest };
            let boot = predict(&binaries, &Machine::default(), &[], &Overrides::default())?;
            let mut image = object("ApprovedImage", &index.to_string(), json!({"image": ""}));
            let (handoff, platform) = (Some(boot.handoff), Some("default".to_owned()));
            image["status"] = json!(Prediction { pcrs: boot.pcrs, handoff, platform, ..Prediction::default() });
            images.push(serde_json::from_value::<ApprovedImage>(image)?);
        }
        let (approved, limit) = (
            Approved { images, platforms: ["default".to_owned()].into(), ..Approved::default() },
            DEFAULT_REQUEST_LIMIT as usize,
        );
        let trustee: Trustee = serde_json::from_value(object("Trustee", "main", json!({"managed": {}})))?;
        let began = Instant::now();
        let desired = desired(&approved, &trustee, &Inherited::default(), Default::default());
        println!(
            "  100 images with {what}: {} combinations in {:.0?} (target 1 s), {}% of Trustee's limit",
            desired.combinations,
            began.elapsed(),
            desired.needed_bytes * 100 / limit
        );
    }
    Ok(())
}
