//! The outside programs that the lab runs: pinned conda-forge packages, verified and kept in the user's cache folder.

use std::{
    env,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use etcetera::BaseStrategy;
use fs_err as fs;
use indicatif::{ProgressBar, ProgressStyle};
use rattler_conda_types::{Channel, ChannelConfig, Subdir};
use sha2::{Digest, Sha256};

const CHANNEL: &str = "conda-forge";

/// A package for Linux on x86-64 whose programs run from any folder.
#[derive(Debug, Clone, Copy)]
pub struct Package {
    /// Its file in the channel.
    pub file: &'static str,
    /// The SHA-256 of that file.
    pub sha256: &'static str,
    /// The programs that we use of it.
    pub programs: &'static [&'static str],
}

/// The control plane of each minor version of Kubernetes that `K8S_VERSION` can name. The last is the default.
const CONTROL_PLANES: [(&str, &str, &str); 6] = [
    (
        "1.29",
        "kubernetes-server-1.29.4-hca7a7c1_0.conda",
        "5faca8d0481bde579f00d1fda0b4a97e0b33f36526a9ea1188a75a0fbfe381d3",
    ),
    (
        "1.30",
        "kubernetes-server-1.30.3-haa56f51_0.conda",
        "f56586392571c56af013cdf364167ae8dc7d7ab93acc06bab90d5133f62a60f6",
    ),
    (
        "1.31",
        "kubernetes-server-1.31.4-h6d84b8b_0.conda",
        "ff4ff75dcfa1b8642d89129c31eca5b10898364553d1e4a8815766a5e8a636f8",
    ),
    (
        "1.32",
        "kubernetes-server-1.32.3-h6d84b8b_0.conda",
        "2eef4c59ad4505b7b42c3e5aff72bb62fffa1d1c58f8ed8c90a339ff5f58cf6d",
    ),
    (
        "1.33",
        "kubernetes-server-1.33.4-hc050d84_0.conda",
        "a961963d4f91b4763933e3ca79fe67572a9a3a3826b1dfea4e159d0aca2f4cb9",
    ),
    (
        "1.34",
        "kubernetes-server-1.34.3-h6950dcc_0.conda",
        "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
    ),
];

const PACKAGES: [Package; 3] = [
    Package {
        file: "kubernetes-client-1.34.3-h6950dcc_0.conda",
        sha256: "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
        programs: &["kubectl"],
    },
    Package {
        file: "kubernetes-helm-4.2.0-h519d9b9_0.conda",
        sha256: "3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b",
        programs: &["helm"],
    },
    Package {
        file: "etcd-3.4.16-ha8f183a_0.tar.bz2",
        sha256: "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
        programs: &["etcd", "etcdctl"],
    },
];

/// The former major version of Helm, which the charts must suit too.
pub const HELM_3: Package = Package {
    file: "kubernetes-helm-3.19.0-h519d9b9_0.conda",
    sha256: "fe3c66055645592d83f85603ad03392cb1df5fa205786f6b3dd5e8548009a899",
    programs: &["helm"],
};

/// A library that gives a process another time of day.
const FAKETIME: Package = Package {
    file: "libfaketime-0.9.8-h516909a_0.tar.bz2",
    sha256: "9b076cb09e518f170612d4bbb7603aa3f64b0946a826198cf54d967df707e65f",
    programs: &["faketime"],
};

/// The variables with which a dynamically linked program's clock is ahead by `seconds`, or behind if they are negative.
pub async fn wrong_clock(seconds: i64) -> Result<[(String, String); 3]> {
    let library = FAKETIME.install().await?.with_file_name("lib/faketime/libfaketimeMT.so.1");
    // The loader would only warn, and leave the clock right.
    ensure!(library.is_file(), "{} is missing", library.display());
    let (library, offset) = (library.display().to_string(), format!("{seconds:+}"));
    let variables = [("LD_PRELOAD", library), ("FAKETIME", offset), ("DONT_FAKE_MONOTONIC", "1".to_owned())];
    Ok(variables.map(|(name, value)| (name.to_owned(), value)))
}

/// The lab's folder in the user's cache.
pub fn cache_dir() -> Result<PathBuf> {
    let base = etcetera::base_strategy::choose_native_strategy().context("cannot find the user's cache folder")?;
    let dir = base.cache_dir().join("handover");
    fs::create_dir_all(&dir).context("set XDG_CACHE_HOME to a folder that you can write")?;
    Ok(dir)
}

/// The path of a program: from the folder that `K8S_BIN` names if it is there, else from its pinned package.
pub async fn path(program: &str) -> Result<PathBuf> {
    if let Some(dir) = env::var_os("K8S_BIN").filter(|dir| !dir.is_empty()) {
        let dir = std::path::absolute(dir)?;
        ensure!(dir.is_dir(), "K8S_BIN names {}, which is not a folder", dir.display());
        if dir.join(program).is_file() {
            return Ok(dir.join(program));
        }
    }
    let control_plane = control_plane(&kubernetes_version())?;
    let package = PACKAGES.into_iter().chain([control_plane]).find(|package| package.programs.contains(&program));
    Ok(package.with_context(|| format!("no pinned package holds {program}"))?.install().await?.join(program))
}

/// The minor version that `K8S_VERSION` names, or nothing for the default.
fn kubernetes_version() -> String {
    env::var("K8S_VERSION").unwrap_or_default().trim_start_matches('v').to_owned()
}

/// Whether `K8S_VERSION` names a version before this minor one, such as `1.34`.
pub fn kubernetes_is_before(minor: &str) -> bool {
    let mut earlier = CONTROL_PLANES.into_iter().take_while(|(known, ..)| *known != minor);
    earlier.any(|(known, ..)| known == kubernetes_version())
}

fn control_plane(version: &str) -> Result<Package> {
    let found = CONTROL_PLANES.into_iter().rfind(|(minor, ..)| version.is_empty() || version == *minor);
    let known = CONTROL_PLANES.map(|(minor, ..)| minor).join(", ");
    let (_, file, sha256) = found.with_context(|| {
        format!("the lab has no Kubernetes {version}, only {known}; K8S_BIN can name a folder with your own")
    })?;
    Ok(Package { file, sha256, programs: &["kube-apiserver", "kube-controller-manager"] })
}

impl Package {
    /// Downloads and unpacks the package unless it is cached, and returns the folder of its programs.
    pub async fn install(self) -> Result<PathBuf> {
        supported(env::consts::OS, env::consts::ARCH, self.programs)?;
        let cache = cache_dir()?;
        let target = cache.join(self.file.trim_end_matches(".conda").trim_end_matches(".tar.bz2"));
        let _guard = exclusive(&cache.join(format!("{}.lock", self.file))).await?;
        if !target.exists() {
            // Only a whole, verified package ever has its final name. What an interrupted run left is overwritten.
            let scratch = cache.join(format!("{}.partial", self.file));
            fs::create_dir_all(&scratch)?;
            let (archive, unpacked) = (scratch.join(self.file), scratch.join("unpacked"));
            let channel = Channel::from_name(CHANNEL, &ChannelConfig::default_with_root_dir(cache));
            let url = channel.platform_url(Subdir::Linux64).join(self.file)?;
            self.download(url.as_str(), &archive).await.with_context(|| {
                format!("cannot download {} from {CHANNEL}; K8S_BIN can name a folder with your own copy", self.file)
            })?;
            let destination = unpacked.clone();
            tokio::task::spawn_blocking(move || rattler_package_streaming::fs::extract(&archive, &destination))
                .await?
                .with_context(|| format!("cannot unpack {}", self.file))?;
            fs::rename(unpacked, &target)?;
            fs::remove_dir_all(scratch)?;
        }
        Ok(target.join("bin"))
    }

    async fn download(self, url: &str, to: &Path) -> Result<()> {
        let timeout = Duration::from_secs(180);
        let client = reqwest::Client::builder().connect_timeout(timeout).read_timeout(timeout).build()?;
        let mut response = client.get(url).send().await?.error_for_status()?;
        let style = ProgressStyle::with_template("{msg:45} {wide_bar} {bytes:>11}/{total_bytes:11}")?;
        let bar = ProgressBar::new(response.content_length().unwrap_or(0)).with_style(style).with_message(self.file);
        if bar.is_hidden() {
            eprintln!("Downloading {}", self.file);
        }
        let (mut file, mut hasher) = (fs::File::create(to)?, Sha256::new());
        while let Some(chunk) = response.chunk().await? {
            hasher.update(&chunk);
            file.write_all(&chunk)?;
            bar.inc(chunk.len() as u64);
        }
        bar.finish();
        let found = hex::encode(hasher.finalize());
        ensure!(found == self.sha256, "its SHA-256 is {found}, not the pinned {}", self.sha256);
        Ok(())
    }
}

/// Waits for a lock that other threads and processes respect, and holds it until the file is dropped.
pub async fn exclusive(path: &Path) -> Result<std::fs::File> {
    let file = fs::File::create(path)?.into_file();
    Ok(tokio::task::spawn_blocking(move || file.lock().map(|()| file)).await??)
}

fn supported(os: &str, arch: &str, programs: &[&str]) -> Result<()> {
    ensure!(
        (os, arch) == ("linux", "x86_64"),
        "the lab downloads its programs for Linux on x86-64 only, and this is {os} on {arch}: \
         put your own {} in a folder and name it in K8S_BIN",
        programs.join(" and "),
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncWriteExt, net::TcpListener};

    use super::*;

    #[test]
    fn another_platform_is_told_what_to_do() {
        let message = supported("macos", "aarch64", &["etcd"]).unwrap_err().to_string();
        assert!(message.contains("macos on aarch64") && message.contains("etcd") && message.contains("K8S_BIN"));
    }

    #[test]
    fn a_version_is_one_that_is_pinned_and_the_default_is_the_newest() {
        assert!(
            control_plane("1.29").unwrap().file.contains("-1.29.")
                && control_plane("").unwrap().file.contains("-1.34.")
        );
        assert!(control_plane("1.2").unwrap_err().to_string().contains("only 1.29, 1.30"));
    }

    #[tokio::test]
    async fn a_download_with_another_checksum_is_refused() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/etcd", listener.local_addr().unwrap());
        let dir = tempfile::tempdir().unwrap();
        let serve = async {
            let (mut socket, _) = listener.accept().await.unwrap();
            socket.readable().await.unwrap();
            socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\nabc").await.unwrap();
            socket
        };
        let file = dir.path().join("etcd");
        let (_socket, result) = tokio::join!(serve, PACKAGES[2].download(&url, &file));
        assert!(result.unwrap_err().to_string().starts_with("its SHA-256 is ba7816bf"));
    }
}
