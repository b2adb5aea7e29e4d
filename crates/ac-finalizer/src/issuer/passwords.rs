//! What the reconciles share of each password. Its lock makes their logins run one at a time.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use handover_runtime::{clock, lock};
use tokio::sync::OnceCell;

use super::plan::Password;

const REMEMBERED: usize = 4096;

#[derive(Default)]
pub struct Passwords {
    by_account: Mutex<BTreeMap<[u8; 32], Arc<tokio::sync::Mutex<Password>>>>,
    pub recalled: OnceCell<()>,
}

impl Passwords {
    pub fn of(&self, account: [u8; 32]) -> Arc<tokio::sync::Mutex<Password>> {
        let mut all = lock(&self.by_account);
        if all.len() >= REMEMBERED {
            let matters = |known: &Password| known.refusal.as_ref().is_some_and(|it| it.retry_at > clock::now());
            all.retain(|_, known| Arc::strong_count(known) > 1 || known.try_lock().is_ok_and(|known| matters(&known)));
        }
        all.entry(account).or_default().clone()
    }
}
