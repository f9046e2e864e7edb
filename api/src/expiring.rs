//! Things that an account leaves with the server for a moment, under a name that cannot be guessed.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use wakegate_lifecycle::Account;

/// Holds each for `SECS` seconds, and drops an account's oldest past `EACH`.
pub(crate) struct Expiring<T, const SECS: u64, const EACH: usize>(Arc<Mutex<Vec<(String, Account, T)>>>);

impl<T, const SECS: u64, const EACH: usize> Default for Expiring<T, SECS, EACH> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone + Send + 'static, const SECS: u64, const EACH: usize> Expiring<T, SECS, EACH> {
    pub(crate) fn add(&self, prefix: &str, account: &Account, item: T) -> String {
        let name = format!("{prefix}_{:032x}", u128::from_be_bytes(wakegate_auth::random_bytes()));
        let mut all = self.0.lock();
        if let Some(oldest) = (0..all.len()).rev().filter(|index| all[*index].1 == *account).nth(EACH - 1) {
            all.remove(oldest);
        }
        all.push((name.clone(), account.clone(), item));
        let (this, expired) = (Self(self.0.clone()), name.clone());
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_secs(SECS)).await;
            this.take(&expired);
        });
        name
    }

    pub(crate) fn get(&self, name: &str) -> Option<T> {
        self.0.lock().iter().find(|(known, ..)| is_same(known, name)).map(|(.., item)| item.clone())
    }

    pub(crate) fn take(&self, name: &str) -> Option<T> {
        self.0.lock().extract_if(.., |(known, ..)| is_same(known, name)).next().map(|(.., item)| item)
    }
}

fn is_same(known: &str, presented: &str) -> bool {
    wakegate_auth::same_secret(known.as_bytes(), presented.as_bytes())
}
