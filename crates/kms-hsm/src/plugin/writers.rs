//! Which key wrote a KMS v1 value in Azure's encoding, when its content cannot say.
//!
//! A vault may answer a wrong key with noise, and about one answer in 250 then has the 32 bytes of a data key. The
//! other 249 leave no doubt, so they show which keys hold data, and that decides the rare tie.
//!
//! We never store a value that another key of the keyring could pass for, so a tie with an older key is never ours.
//! Those values are [marked](is_marked). A value without the mark shows that its key was also used without that care.

use crate::{key::Key, keyring::Keyring};

/// Three in four ciphertexts bear the mark by chance, so it costs few tries and no reader notices it.
pub(super) fn is_marked(ciphertext: &[u8]) -> bool {
    ciphertext.last().is_some_and(|byte| byte % 4 != 0)
}

/// What this process has learnt from the values that it has read.
#[derive(Default)]
pub(super) struct Writers {
    /// The key in the flags: the only one that the plugin before us had.
    flagged: Option<Key>,
    /// The user's answer to every tie.
    chosen: Option<Key>,
    with_data: Vec<Key>,
    unchecked: Vec<Key>,
    /// Whether a value was met that no key opened, and that drew noise.
    saw_unreadable: bool,
    /// The last answer since then that had the length of a data key.
    last_candidate: Option<(Key, Vec<u8>)>,
}

impl Writers {
    pub(super) fn new(flagged: Option<Key>, chosen: Option<Key>) -> Self {
        Self { flagged, chosen, ..Self::default() }
    }

    /// Every key that may have written a value, oldest first.
    pub(super) fn keys(&self, keyring: &Keyring) -> Vec<Key> {
        let earlier = self.flagged.iter().filter(|key| **key != keyring.write && !keyring.superseded.contains(key));
        let later = keyring.read.iter().filter(|key| Some(*key) != self.flagged.as_ref());
        keyring.superseded.iter().chain(earlier).chain([&keyring.write]).chain(later).cloned().collect()
    }

    /// The writer among `tied`, which are oldest first, unless more than one may be.
    pub(super) fn break_tie<'a>(&self, keyring: &Keyring, tied: &'a [Key]) -> Option<&'a Key> {
        if let Some(chosen) = tied.iter().find(|key| self.chosen.as_ref() == Some(key)) {
            return Some(chosen);
        }
        // A key that only reads is either staged or a former one, so its place says nothing of its age.
        let contests =
            |key: &Key| self.unchecked.contains(key) || (self.with_data.contains(key) && keyring.read.contains(key));
        let presumed = self.flagged.as_ref().filter(|_| !tied.iter().any(contests));
        let mut with_data = tied.iter().filter(|key| self.with_data.contains(key) || presumed == Some(key));
        with_data.next().filter(|_| !with_data.any(contests))
    }

    /// The key that would win any tie, so that a data key from it is taken without asking the others.
    pub(super) fn preferred(&self, keyring: &Keyring) -> Option<Key> {
        self.break_tie(keyring, &self.keys(keyring)).filter(|key| self.is_known(key)).cloned()
    }

    fn is_known(&self, key: &Key) -> bool {
        self.with_data.contains(key) || self.chosen.as_ref() == Some(key)
    }

    /// Whether to take 32 bytes that only `key` gave for a data key, and learns from it.
    ///
    /// Where a key is missing or disabled, another's noise may be the only answer. So after an unreadable value, a key that is
    /// not known to hold data must open two values in a row.
    pub(super) fn accepts(&mut self, key: &Key, ciphertext: &[u8]) -> bool {
        if self.saw_unreadable && !self.is_known(key) {
            let before = self.last_candidate.replace((key.clone(), ciphertext.to_vec()));
            if !before.is_some_and(|(same, other)| same == *key && other != ciphertext) {
                return false;
            }
        }
        for (list, belongs) in [(&mut self.with_data, true), (&mut self.unchecked, !is_marked(ciphertext))] {
            if belongs && !list.contains(key) {
                list.push(key.clone());
            }
        }
        true
    }

    /// Notes a value that drew only noise.
    pub(super) fn note_unreadable(&mut self) {
        (self.saw_unreadable, self.last_candidate) = (true, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::example;

    const MARKED: u8 = 1;
    const PLAIN: u8 = 0;

    #[test]
    fn a_tie_goes_to_the_only_key_that_can_have_written_it() {
        let rotated = Keyring { superseded: vec![example("old")], ..Keyring::new(1, example("new")) };
        let backup = Keyring { read: vec![example("old")], ..Keyring::new(1, example("new")) };
        for (case, keyring, flagged, met, expected) in [
            ("only the flags tell", &rotated, Some("new"), &[][..], Some("new")),
            ("nothing tells", &rotated, None, &[], None),
            ("our own writes contest nothing", &rotated, Some("old"), &[("new", MARKED)], Some("old")),
            ("nor beside the peer's", &rotated, None, &[("old", PLAIN), ("new", MARKED)], Some("old")),
            ("data outweighs stale flags", &rotated, Some("old"), &[("new", PLAIN)], Some("new")),
            ("and new flags", &rotated, Some("new"), &[("old", MARKED)], Some("old")),
            ("both were written without care", &rotated, Some("old"), &[("old", MARKED), ("new", PLAIN)], None),
            ("the peer's key only reads", &backup, Some("old"), &[("new", MARKED)], Some("old")),
            ("a backup key holds data", &backup, Some("new"), &[("old", MARKED)], Some("old")),
            ("and so does the write key", &backup, Some("new"), &[("old", MARKED), ("new", MARKED)], None),
        ] {
            let mut writers = Writers::new(flagged.map(example), None);
            met.iter().for_each(|(key, last)| assert!(writers.accepts(&example(key), &[*last])));
            assert_eq!(writers.break_tie(keyring, &writers.keys(keyring)), expected.map(example).as_ref(), "{case}");
        }
    }
}
