//! Which encoding the plugin writes, and how it corrects a wrong guess.
//!
//! A starting apiserver has its seed wrapped before it reads anything, so without a flag or a keyring we must guess. It
//! keeps that seed until `Status` gives another key id. If the data then shows that the guess was wrong, `Status` gives
//! the interim id for a moment, and the true one again. Decryptions wait meanwhile, which keeps the apiserver unready.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::Mutex,
    time::Duration,
};

use handover_runtime::{clock, lock, output::causes};
use jiff::{SignedDuration, Timestamp};
use prometheus::{IntCounter, IntGaugeVec, Registry};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tracing::{info, warn};

use crate::{
    encoding::Encoding,
    files,
    key::Key,
    keyring::Keyring,
    metrics,
    report::{EncodingMismatch, EncodingReport},
};

/// How long after an apiserver's start its decryptions may be delayed. It polls within 60 s, and again 10 s later.
const LONGEST_DELAY: SignedDuration = SignedDuration::from_mins(2);
/// An apiserver caches a failed health check for this long. All its providers on this socket poll within it.
const RESEED_STEP: Duration = Duration::from_secs(3);
/// A time in the record is no finer, so that a burst of calls writes the file once.
const TIME_STEP: SignedDuration = SignedDuration::from_secs(10);

pub(super) struct Encodings {
    flag: Option<Encoding>,
    file: PathBuf,
    state: Mutex<EncodingState>,
    shown: IntGaugeVec,
    mismatches: IntCounter,
}

/// What must outlast a restart under a running apiserver, which will not ask for the same data again.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct EncodingFile {
    openshift: bool,
    seed: Option<Seed>,
    strays: Vec<EncodingMismatch>,
}

/// The last KMS v2 seed that was wrapped.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Seed {
    key_id: String,
    encoding: Encoding,
    /// Absent if it was for a rotation: that apiserver is serving, so its reads must not be delayed.
    started_at: Option<Timestamp>,
    /// Whether it has been counted as a mismatch.
    noted: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Source {
    Keyring,
    Flag,
    Found,
    Assumed,
}

/// Which key id `Status` gives, and since when, to make an apiserver wrap a new seed.
#[derive(Debug, Clone, Copy)]
enum Reseed {
    InterimId(Instant),
    TrueId(Instant),
}

#[derive(Default)]
struct EncodingState {
    record: EncodingFile,
    announced: Option<(Encoding, Source)>,
    /// The key id at this process's first `Status`. A seed under any other is for a rotation.
    first_id: Option<String>,
    reseed: Option<Reseed>,
    /// Whether stored data has been met, or a write without that has been warned of.
    needs_no_warning: bool,
}

/// How to wrap a seed.
pub(super) struct SeedWrapping {
    pub key_id: String,
    pub encoding: Encoding,
}

impl Encodings {
    /// The record is kept beside the socket: that folder is writable, and lasts as long as the apiserver does.
    pub(super) fn new(flag: Option<Encoding>, socket: &Path, registry: &Registry) -> prometheus::Result<Self> {
        let file = socket.with_added_extension("encoding");
        Ok(Self {
            state: Mutex::new(EncodingState { record: load(&file), ..EncodingState::default() }),
            shown: metrics::CIPHERTEXT_ENCODING.register(registry)?,
            mismatches: metrics::OTHER_ENCODING.register(registry)?,
            flag,
            file,
        })
    }

    /// The encoding to write.
    pub(super) fn current(&self, keyring: &Keyring) -> Encoding {
        self.with(keyring, |_, encoding| encoding)
    }

    /// Takes in a client's `Status`, and returns the key id to give it in place of the true one.
    pub(super) fn polled(&self, keyring: &Keyring, now: Instant) -> Option<String> {
        self.with(keyring, |state, encoding| {
            state.first_id.get_or_insert_with(|| keyring.write_id());
            state.reseed = state.wrong_seed(keyring, encoding).is_some().then(|| Reseed::next(state.reseed, now));
            state.interim_id(keyring, encoding)
        })
    }

    /// `Encrypt` must give the key id that `Status` gave.
    pub(super) fn wrapping(&self, keyring: &Keyring) -> SeedWrapping {
        self.with(keyring, |state, encoding| SeedWrapping {
            key_id: state.interim_id(keyring, encoding).unwrap_or_else(|| keyring.write_id()),
            encoding,
        })
    }

    /// Notes a seed before its client has it. One under the interim id does not count: its reply may be lost.
    pub(super) fn wrapped(&self, keyring: &Keyring, how: &SeedWrapping) {
        if how.key_id != keyring.write_id() {
            return;
        }
        self.with(keyring, |state, _| {
            let before = state.record.seed.take().filter(|seed| seed.key_id == how.key_id);
            let is_start = state.first_id.as_ref() == Some(&how.key_id);
            let started_at = is_start.then(|| coarse_now(before.and_then(|seed| seed.started_at)));
            let (key_id, encoding) = (how.key_id.clone(), how.encoding);
            state.record.seed = Some(Seed { key_id, encoding, started_at, noted: false });
            state.reseed = None;
        });
    }

    /// Warns once of a KMS v1 write on a guess. A running apiserver shows us no data, and looks like a new cluster's.
    pub(super) fn writing_v1(&self, keyring: &Keyring) {
        self.with(keyring, |state, encoding| {
            let is_assumed = matches!(state.announced, Some((_, Source::Assumed)));
            if is_assumed && !std::mem::replace(&mut state.needs_no_warning, true) {
                warn!(
                    %encoding,
                    "writing KMS v1 data before any stored data has shown its encoding; OpenShift's plugin from 4.19 \
                     cannot read this, so in its place pass --ciphertext-encoding=openshift"
                );
            }
        });
    }

    /// Takes in a stored data key that `key` has decrypted.
    pub(super) fn learn(&self, keyring: &Keyring, key: &Key, stored: Encoding) {
        self.with(keyring, |state, encoding| match state.announced {
            _ if stored == encoding => state.needs_no_warning = true,
            // Only OpenShift's fork writes that unasked. Azure's may be our own guess, so it decides nothing.
            Some((_, Source::Assumed)) => state.record.openshift = true,
            _ => self.note_mismatch(state, keyring, key, stored),
        });
    }

    /// Whether an apiserver that has just started would write with a seed in the wrong encoding.
    pub(super) fn delays_reads(&self, keyring: &Keyring) -> bool {
        self.with(keyring, |state, encoding| {
            let started_at = state.wrong_seed(keyring, encoding).and_then(|seed| seed.started_at);
            started_at.is_some_and(|at| clock::local().duration_since(at).abs() < LONGEST_DELAY)
        })
    }

    pub(super) fn report(&self, keyring: Option<&Keyring>) -> EncodingReport {
        let writes = keyring.map(|keyring| self.current(keyring));
        EncodingReport { writes, flag: self.flag, strays: lock(&self.state).record.strays.clone() }
    }

    /// Does `work` with the encoding in force, and stores what has changed.
    fn with<T>(&self, keyring: &Keyring, work: impl FnOnce(&mut EncodingState, Encoding) -> T) -> T {
        let mut state = lock(&self.state);
        let before = state.record.clone();
        let encoding = self.choose(&mut state, keyring);
        let result = work(&mut state, encoding);
        self.choose(&mut state, keyring);
        if state.record != before {
            let bytes = serde_json::to_vec(&state.record).map_err(Into::into);
            if let Err(error) = bytes.and_then(|bytes| files::replace(&self.file, &bytes)) {
                warn!(error = causes(error.as_ref()), "a restart will forget the encoding; pass --ciphertext-encoding");
            }
        }
        result
    }

    fn choose(&self, state: &mut EncodingState, keyring: &Keyring) -> Encoding {
        let (encoding, source) = match (keyring.encoding, self.flag) {
            (Some(encoding), _) => (encoding, Source::Keyring),
            (None, Some(encoding)) => (encoding, Source::Flag),
            (None, None) if state.record.openshift => (Encoding::Openshift, Source::Found),
            (None, None) => (Encoding::Azure, Source::Assumed),
        };
        state.record.openshift = encoding == Encoding::Openshift;
        if state.announced.replace((encoding, source)) != Some((encoding, source)) {
            self.announce(encoding, source);
        }
        if let Some(seed) = state.wrong_seed(keyring, encoding).filter(|seed| !seed.noted).cloned() {
            warn!(wrapped = %seed.encoding, "the apiserver's seed is in the other encoding; having it wrap a new one");
            self.note_mismatch(state, keyring, &keyring.write, seed.encoding);
            state.record.seed = Some(Seed { noted: true, ..seed });
        }
        encoding
    }

    fn announce(&self, encoding: Encoding, source: Source) {
        self.shown.reset();
        self.shown.with_label_values(&[encoding.to_string(), format!("{source:?}")]).set(1);
        match (source, self.flag) {
            (Source::Assumed, _) => info!(
                %encoding,
                "assuming the encoding until stored data shows another; in place of OpenShift's plugin from 4.19, \
                 pass --ciphertext-encoding=openshift"
            ),
            (Source::Found, _) => warn!(
                %encoding,
                "the stored data is in OpenShift's encoding, so that is written; --ciphertext-encoding overrides this"
            ),
            (Source::Keyring, Some(flag)) if flag != encoding => {
                warn!(%encoding, %flag, "the keyring's encoding is written, and not that of --ciphertext-encoding");
            }
            _ => info!(%encoding, ?source, "writing this encoding"),
        }
    }

    /// Data in the other encoding is expected while the controller rewrites it.
    fn note_mismatch(&self, state: &mut EncodingState, keyring: &Keyring, key: &Key, stored: Encoding) {
        if keyring.interim {
            return;
        }
        self.mismatches.inc();
        let strays = &mut state.record.strays;
        let before = strays.iter().position(|known| known.key == *key);
        let before_at = before.and_then(|index| strays.get(index)).map(|known| known.at);
        let at = coarse_now(before_at);
        if before_at != Some(at) {
            warn!(
                %key, %stored, flag = self.flag.map(tracing::field::display),
                "data is stored in another encoding than is written, and no other plugin reads both; check \
                 --ciphertext-encoding, or have the controller rewrite the data"
            );
            strays.retain(|known| known.key != *key);
            strays.push(EncodingMismatch { key: key.clone(), at });
        }
    }
}

impl EncodingState {
    /// A seed under another key id is replaced anyway.
    fn wrong_seed(&self, keyring: &Keyring, encoding: Encoding) -> Option<&Seed> {
        self.record.seed.as_ref().filter(|seed| seed.encoding != encoding && seed.key_id == keyring.write_id())
    }

    fn interim_id(&self, keyring: &Keyring, encoding: Encoding) -> Option<String> {
        let is_interim =
            matches!(self.reseed, Some(Reseed::InterimId(_))) && self.wrong_seed(keyring, encoding).is_some();
        is_interim.then(|| keyring.write.interim_id(encoding))
    }
}

impl Reseed {
    /// It begins again if the true id has brought no new seed, as when the apiserver never took the interim one.
    fn next(last: Option<Self>, now: Instant) -> Self {
        match last {
            Some(step @ (Self::InterimId(since) | Self::TrueId(since))) if now.duration_since(since) < RESEED_STEP => {
                step
            }
            Some(Self::InterimId(_)) => Self::TrueId(now),
            Some(Self::TrueId(_)) | None => Self::InterimId(now),
        }
    }
}

fn coarse_now(before: Option<Timestamp>) -> Timestamp {
    let now = clock::local();
    before.filter(|before| now.duration_since(*before).abs() < TIME_STEP).unwrap_or(now)
}

fn load(file: &Path) -> EncodingFile {
    let record = match fs_err::read(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return EncodingFile::default(),
        read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
    };
    record
        .inspect_err(|error| warn!(%error, file = %file.display(), "the recorded encoding is lost"))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::example;

    struct TestNode {
        folder: tempfile::TempDir,
        keyring: Keyring,
    }

    impl TestNode {
        fn new() -> Self {
            Self { folder: tempfile::tempdir().unwrap(), keyring: Keyring::new(0, example("1")) }
        }

        fn start(&self) -> Encodings {
            Encodings::new(None, &self.folder.path().join("socket"), &Registry::new()).unwrap()
        }

        /// An apiserver's poll, which has a seed wrapped if it holds none under the key id that it is given.
        fn poll(&self, plugin: &Encodings, seed: &mut Option<SeedWrapping>, now: Instant) {
            let id = plugin.polled(&self.keyring, now).unwrap_or_else(|| self.keyring.write_id());
            if seed.as_ref().is_none_or(|seed| seed.key_id != id) {
                let how = plugin.wrapping(&self.keyring);
                assert_eq!(how.key_id, id);
                plugin.wrapped(&self.keyring, &how);
                *seed = Some(how);
            }
        }
    }

    #[test]
    fn a_wrong_seed_is_replaced_whenever_the_plugin_restarts_or_a_reply_is_lost() {
        for (restart_at, lost_at) in (0..4).flat_map(|restart| (0..4).map(move |lost| (restart, lost))) {
            let (node, mut seed, mut now) = (TestNode::new(), None, Instant::now());
            let mut plugin = node.start();
            node.poll(&plugin, &mut seed, now);
            plugin.learn(&node.keyring, &example("1"), Encoding::Openshift);
            for poll in 0..8 {
                let is_wrong = seed.as_ref().is_some_and(|seed| seed.encoding == Encoding::Azure);
                assert!(!is_wrong || plugin.delays_reads(&node.keyring), "{restart_at} {lost_at} {poll}");
                if poll == restart_at {
                    plugin = node.start();
                }
                now += RESEED_STEP;
                if poll == lost_at {
                    plugin.polled(&node.keyring, now);
                } else {
                    node.poll(&plugin, &mut seed, now);
                }
            }
            let seed = seed.unwrap();
            assert_eq!((seed.key_id, seed.encoding), (example("1").id(), Encoding::Openshift));
            assert!(!plugin.delays_reads(&node.keyring));
        }
    }

    #[test]
    fn reads_are_delayed_neither_for_long_nor_after_a_rotation() {
        let (mut node, mut seed) = (TestNode::new(), None);
        let plugin = node.start();
        node.poll(&plugin, &mut seed, Instant::now());
        plugin.learn(&node.keyring, &example("1"), Encoding::Openshift);
        assert!(plugin.delays_reads(&node.keyring));
        lock(&plugin.state).record.seed.as_mut().unwrap().started_at = Some(clock::local() - LONGEST_DELAY);
        assert!(!plugin.delays_reads(&node.keyring));

        (node, seed) = (TestNode::new(), None);
        let plugin = node.start();
        node.poll(&plugin, &mut seed, Instant::now());
        node.keyring.promote(&example("2"));
        node.poll(&plugin, &mut seed, Instant::now());
        plugin.learn(&node.keyring, &example("1"), Encoding::Openshift);
        assert!(!plugin.delays_reads(&node.keyring) && plugin.polled(&node.keyring, Instant::now()).is_some());
    }
}
