//! Turns a source into a tree: manifests are checked against their digests, and layers are streamed side by side.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use fs_err as fs;
use futures::{StreamExt, TryStreamExt};
use handover_runtime::{backoff::Backoff, bounded, output::causes, text};
use indicatif::ProgressBar;
use sha2::{Digest as _, Sha256};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::{
    Error, Limits,
    cache::LayerCache,
    client::Repository,
    download::Download,
    layer::{self, Layer},
    manifest::{self, Content},
    tree::Tree,
};
use crate::{
    boot::{Refusal, event::Digest, refuse},
    concurrency::{Limiter, Reservation},
};

/// How many layers are read at once beyond the first of each image.
const SHARED_PERMITS: usize = 3;
/// A registry that sends a byte now and then is never silent, and would keep its permit for good.
const MANIFEST_DEADLINE: Duration = Duration::from_secs(60);
/// How deep indexes may nest.
const MAX_DEPTH: usize = 4;
const LAYER_ATTEMPTS: u32 = 3;

/// Where an image is.
pub enum Source {
    /// In a registry.
    Registry(Box<Repository>),
    /// In an OCI layout, under a tag if it holds several.
    Oci(PathBuf, Option<String>),
    /// Unpacked.
    Directory(PathBuf),
}

/// Reads images, and remembers their layers.
pub struct Loader {
    cache: LayerCache,
    limiter: Limiter,
    /// Counts the bytes of layers that are read.
    pub on_bytes: Arc<dyn Fn(u64) + Send + Sync>,
}

impl Loader {
    /// A loader that keeps summaries in `cache`.
    pub fn new(cache: LayerCache) -> Self {
        Self { cache, limiter: Limiter::new(SHARED_PERMITS, Semaphore::MAX_PERMITS), on_bytes: Arc::new(|_| {}) }
    }

    /// The file system of an image, which shares layers only with those of the same `scope`. The bar advances by the
    /// compressed size of its layers.
    pub async fn load(
        &self,
        source: &Source,
        scope: &str,
        limits: Limits,
        progress: &ProgressBar,
    ) -> Result<Tree, Error> {
        let (mut document, mut tag) = match source {
            Source::Directory(root) if root.is_dir() => return Ok(Tree::Directory(root.clone())),
            Source::Directory(root) => refuse!("{} is not a directory", root.display()),
            Source::Oci(root, tag) => (read_index(root)?, tag.as_deref()),
            Source::Registry(repository) => match repository.reference().digest() {
                Some(digest) => (source.document(manifest::parse_digest(digest)?).await?, None),
                None => (download(repository, repository.reference().tag().unwrap_or("latest")).await?, None),
            },
        };
        for _ in 0..=MAX_DEPTH {
            match manifest::read(&document, tag.take())? {
                Content::Manifest(digest) => document = source.document(digest).await?,
                Content::Layers(layers) => return self.layers(source, scope, limits, layers, progress).await,
            }
        }
        refuse!("indexes are nested over {MAX_DEPTH} deep")
    }

    async fn layers(
        &self,
        source: &Source,
        scope: &str,
        limits: Limits,
        layers: Vec<(Digest, u64)>,
        progress: &ProgressBar,
    ) -> Result<Tree, Error> {
        progress.set_length(layers.iter().fold(0, |total, (_, size)| total.saturating_add(*size)));
        let mut order: Vec<_> = layers.into_iter().enumerate().collect();
        // The largest first, so that none is left running alone at the end.
        order.sort_by_key(|(_, (_, size))| std::cmp::Reverse(*size));
        let (weight, own) = (&AtomicUsize::new(0), &Reservation::default());
        let one = |(index, (digest, size))| async move {
            // First the permit, or another image could be waiting for a download that has yet to get one.
            let _permit = self.limiter.take(own).await;
            let mut cached = true;
            let scan = async {
                cached = false;
                self.scan(source, Blob { digest, size, limits }, progress).await
            };
            let layer = self.cache.get(scope, digest, scan).await?;
            progress.inc(if cached { size } else { 0 });
            if weight.fetch_add(layer.weight(), Ordering::Relaxed) + layer.weight() > limits.image_weight {
                if !limits.is_largest() {
                    return Err(Error::Large);
                }
                refuse!("the image has too many files: listing them takes over {} bytes", limits.image_weight);
            }
            Ok::<(usize, Arc<Layer>), Error>((index, layer))
        };
        let mut done: Vec<_> =
            futures::stream::iter(order).map(one).buffer_unordered(limits.layers_at_once).try_collect().await?;
        done.sort_by_key(|(index, _)| *index);
        Ok(Tree::Layers(done.into_iter().map(|(_, layer)| layer).collect()))
    }

    async fn scan(&self, source: &Source, blob: Blob, progress: &ProgressBar) -> Result<Layer, Error> {
        let Blob { digest, size, .. } = blob;
        if size > layer::MAX_EXPANDED {
            refuse!("layer sha256:{digest} has {size} bytes, over the limit of {}", layer::MAX_EXPANDED);
        }
        let mut failures = 0;
        loop {
            // The scan cannot be cancelled from outside, so it stops by itself once nobody waits for it.
            let (progress, on_bytes, stop) = (progress.clone(), self.on_bytes.clone(), CancellationToken::new());
            let _stop_on_drop = stop.clone().drop_guard();
            let report = move |count| {
                progress.inc(count);
                on_bytes(count);
            };
            let attempt = async {
                let bytes = source.blob(digest, stop.clone()).await?;
                let scanned = tokio::task::spawn_blocking(move || blob.scan(bytes, &stop, report)).await;
                scanned.map_err(|error| Error::Transient(error.to_string()))?
            };
            match attempt.await {
                Err(Error::Transient(_)) if failures + 1 < LAYER_ATTEMPTS && matches!(source, Source::Registry(_)) => {}
                result => return result,
            }
            tokio::time::sleep(Backoff::quick(Duration::from_secs(2)).delay(failures)).await;
            failures += 1;
        }
    }
}

impl Source {
    async fn document(&self, digest: Digest) -> Result<Vec<u8>, Error> {
        let bytes = match self {
            Self::Registry(repository) => download(repository, &format!("sha256:{digest}")).await?,
            Self::Oci(root, _) | Self::Directory(root) => read_file(&blob_path(root, digest))?,
        };
        if Digest::of(&bytes) != digest {
            return Err(Error::Transient(format!("the manifest does not match its digest sha256:{digest}")));
        }
        Ok(bytes)
    }

    async fn blob(&self, digest: Digest, stop: CancellationToken) -> Result<Box<dyn Read + Send>, Error> {
        Ok(match self {
            Self::Registry(repository) => Box::new(Download::new(repository.blob(digest).await?, stop)),
            Self::Oci(root, _) | Self::Directory(root) => Box::new(open(&blob_path(root, digest))?),
        })
    }
}

fn blob_path(root: &Path, digest: Digest) -> PathBuf {
    root.join(format!("blobs/sha256/{digest}"))
}

fn open(path: &Path) -> Result<fs::File, Error> {
    fs::File::open(path).map_err(|error| Error::Unavailable(error.to_string()))
}

fn read_file(path: &Path) -> Result<Vec<u8>, Error> {
    let bytes = bounded::read(open(path)?, manifest::MAX_BYTES as usize);
    bytes.map_err(|error| Error::Unavailable(error.to_string()))?.ok_or_else(too_large)
}

/// The one file of a layout that has no digest, and that people edit.
fn read_index(root: &Path) -> Result<Vec<u8>, Error> {
    let bytes = read_file(&root.join("index.json"))?;
    let index = text::decode(&bytes).map_err(|why| Refusal(format!("the manifest cannot be read: {why}")))?;
    Ok(index.as_bytes().to_vec())
}

async fn download(repository: &Repository, name: &str) -> Result<Vec<u8>, Error> {
    read_body(repository.manifest(name).await?, MANIFEST_DEADLINE).await
}

async fn read_body(response: reqwest::Response, deadline: Duration) -> Result<Vec<u8>, Error> {
    let body = bounded::collect(response.bytes_stream(), manifest::MAX_BYTES as usize);
    let Ok(bytes) = tokio::time::timeout(deadline, body).await else {
        return Err(Error::Transient(format!("a manifest has not arrived within {deadline:?}")));
    };
    bytes.map_err(|error| Error::Transient(causes(&error.without_url())))?.ok_or_else(too_large)
}

fn too_large() -> Error {
    Refusal(format!("a manifest has over {} bytes", manifest::MAX_BYTES)).into()
}

/// A layer that is to be read.
#[derive(Clone, Copy)]
struct Blob {
    digest: Digest,
    size: u64,
    limits: Limits,
}

impl Blob {
    /// Hands out the result, good or bad, only if the bytes were those that the digest names.
    fn scan(self, bytes: impl Read, stop: &CancellationToken, report: impl Fn(u64)) -> Result<Layer, Error> {
        let Self { digest, size, limits } = self;
        let mut hashed =
            Hashed { inner: bytes.take(size + 1), hasher: Sha256::new(), count: 0, failure: None, stop, report };
        let scanned = Layer::scan_within(&mut hashed, limits, stop);
        if hashed.failure.is_none() {
            // zstd's errors have no types, so any failure may be one of the limits.
            if scanned.is_err() && !limits.is_largest() {
                return Err(Error::Large);
            }
            // A failure of this is recorded like any other.
            let _ = io::copy(&mut hashed, &mut io::sink());
        }
        if let Some(why) = hashed.failure {
            return Err(Error::Transient(format!("cannot read layer sha256:{digest}: {why}")));
        }
        if hashed.count != size || Digest::from(hashed.hasher) != digest {
            return Err(Error::Transient(format!("layer sha256:{digest} does not match its digest and size")));
        }
        scanned.map_err(|Refusal(why)| Refusal(format!("layer sha256:{digest} cannot be read: {why}")).into())
    }
}

struct Hashed<'a, R, F> {
    inner: R,
    hasher: Sha256,
    count: u64,
    /// Set when the transport fails, which says nothing about the layer.
    failure: Option<String>,
    stop: &'a CancellationToken,
    report: F,
}

impl<R: Read, F: Fn(u64)> Read for Hashed<'_, R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = if self.stop.is_cancelled() { Err(io::Error::other("stopped")) } else { self.inner.read(buffer) };
        let count = read.inspect_err(|error| self.failure = Some(causes(error)))?;
        (self.report)(count as u64);
        self.hasher.update(&buffer[..count]);
        self.count += count as u64;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_manifest_that_never_ends_is_given_up() {
        let body = reqwest::Body::wrap_stream(futures::stream::pending::<io::Result<Vec<u8>>>());
        let read = read_body(http::Response::new(body).into(), Duration::from_millis(1)).await;
        assert_eq!(read, Err(Error::Transient("a manifest has not arrived within 1ms".to_owned())));
    }

    #[test]
    fn a_scan_that_nobody_waits_for_stops_within_the_input_that_it_has() {
        let mut tar = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_size(1 << 20);
        tar.append_data(&mut header, "zeros", io::repeat(0).take(1 << 20)).unwrap();
        let bytes = zstd::encode_all(tar.into_inner().unwrap().as_slice(), 1).unwrap();
        let blob = Blob { digest: Digest::of(&bytes), size: bytes.len() as u64, limits: Limits::LARGEST };
        let stop = CancellationToken::new();
        assert!(blob.scan(bytes.as_slice(), &stop, drop).is_ok());
        stop.cancel();
        assert!(Layer::scan_within(bytes.as_slice(), blob.limits, &stop).is_err());
    }
}
