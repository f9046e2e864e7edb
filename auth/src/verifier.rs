//! Checks passwords: the throttle first, then Argon2, or the memo once Argon2 has passed one.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use secrecy::ExposeSecret;

use crate::keys::{Keys, mac, same_secret};
use crate::password::{Password, PasswordHash};
use crate::pool::Pool;
use crate::throttle::{Guesser, Throttle};

pub struct Verifier {
    keys: Arc<Keys>,
    pool: Pool,
    throttle: Throttle,
}

/// One visitor's try at one sandbox's password.
pub struct Attempt<'a> {
    pub sandbox: [u8; 16],
    pub visitor: IpAddr,
    pub text: &'a str,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Denied {
    Wrong,
    /// The password was not looked at. The visitor may try again after this long.
    Throttled(Duration),
    Busy,
}

#[derive(Debug, thiserror::Error)]
#[error("too many passwords are waiting to be hashed; try again in a moment")]
pub struct Busy;

impl Verifier {
    /// Hashes run on at most `threads` threads at once.
    pub fn new(keys: Arc<Keys>, threads: usize) -> Self {
        Self { keys, pool: Pool::new(threads), throttle: Throttle::default() }
    }

    pub fn keys(&self) -> &Keys {
        &self.keys
    }

    pub async fn hash(&self, password: Password) -> Result<PasswordHash, Busy> {
        let keys = self.keys.clone();
        self.pool.run(move || password.hash(&keys)).await.ok_or(Busy)
    }

    /// For an owner, who is not throttled.
    pub async fn is_same(&self, hash: Arc<PasswordHash>, password: Password) -> Result<bool, Busy> {
        let keys = self.keys.clone();
        self.pool.run(move || hash.matches(&password, &keys)).await.ok_or(Busy)
    }

    /// For the form: a right password also clears the visitor's count.
    pub async fn sign_in(&self, hash: &Arc<PasswordHash>, attempt: &Attempt<'_>) -> Result<(), Denied> {
        self.verify(hash, attempt).await?;
        self.throttle.forgive(attempt.guesser());
        Ok(())
    }

    /// For a password that comes with every request. It leaves the count alone, or a script would keep clearing it
    /// for a guesser at the same address. May be cancelled.
    pub async fn verify(&self, hash: &Arc<PasswordHash>, attempt: &Attempt<'_>) -> Result<(), Denied> {
        let guesser = attempt.guesser();
        self.throttle.check(guesser).map_err(Denied::Throttled)?;
        let Ok(password) = Password::new(attempt.text) else {
            self.throttle.count_failure(guesser);
            return Err(Denied::Wrong);
        };
        let digest = mac(&self.keys.memo, &[&attempt.sandbox, password.expose_secret().as_bytes()]);
        let mut is_counted = false;
        let is_right = match hash.memo.get() {
            Some(memo) => same_secret(memo, &digest),
            None => {
                let verdict = hash.queue.join(digest).ok_or(Denied::Busy)?;
                let check = async || {
                    is_counted = true;
                    self.check_slowly(hash, password, digest, guesser).await
                };
                *verdict.get_or_try_init(check).await?
            }
        };
        if !is_right && !is_counted {
            self.throttle.check(guesser).map_err(Denied::Throttled)?;
            self.throttle.count_failure(guesser);
        }
        if is_right { Ok(()) } else { Err(Denied::Wrong) }
    }

    async fn check_slowly(
        &self,
        hash: &Arc<PasswordHash>,
        password: Password,
        digest: [u8; 32],
        guesser: Guesser,
    ) -> Result<bool, Denied> {
        let _turn = hash.queue.turn.lock().await;
        self.throttle.check(guesser).map_err(Denied::Throttled)?;
        // Counted beforehand, so that hanging up early buys no free hashing.
        self.throttle.count_failure(guesser);
        let (keys, stored) = (self.keys.clone(), hash.clone());
        let is_right = self.pool.run(move || stored.matches(&password, &keys)).await.ok_or(Denied::Busy)?;
        if is_right {
            self.throttle.forgive(guesser);
            hash.memo.get_or_init(|| digest);
        }
        Ok(is_right)
    }
}

impl Attempt<'_> {
    fn guesser(&self) -> Guesser {
        Guesser::new(self.sandbox, self.visitor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ServerSecret;

    async fn gate() -> (Arc<Verifier>, Arc<PasswordHash>) {
        let verifier = Verifier::new(Arc::new(Keys::new(&ServerSecret::generate())), 1);
        let hash = verifier.hash(Password::new("right-password").unwrap()).await.unwrap();
        (Arc::new(verifier), Arc::new(hash))
    }

    async fn crowd(verifier: &Arc<Verifier>, hash: &Arc<PasswordHash>, text: &'static str) -> Vec<Result<(), Denied>> {
        let mut tries = tokio::task::JoinSet::new();
        for _ in 0..1000 {
            let (verifier, hash) = (verifier.clone(), hash.clone());
            let attempt = Attempt { sandbox: [1; 16], visitor: [192, 0, 2, 1].into(), text };
            tries.spawn(async move { verifier.verify(&hash, &attempt).await });
        }
        tries.join_all().await
    }

    #[tokio::test]
    async fn a_crowd_with_the_right_password_all_pass() {
        let (verifier, hash) = gate().await;
        assert!(crowd(&verifier, &hash, "right-password").await.iter().all(Result::is_ok));
    }

    #[tokio::test]
    async fn guesses_from_many_addresses_wait_in_a_short_queue() {
        let (verifier, hash) = gate().await;
        let mut tries = tokio::task::JoinSet::new();
        for number in 0..200 {
            let (verifier, hash, text) = (verifier.clone(), hash.clone(), format!("guess number {number}"));
            let visitor = [192, 0, 2, number].into();
            tries.spawn(
                async move { verifier.verify(&hash, &Attempt { sandbox: [1; 16], visitor, text: &text }).await },
            );
        }
        let outcomes = tries.join_all().await;
        assert!(outcomes.iter().filter(|outcome| **outcome == Err(Denied::Busy)).count() >= 160);
        assert!(crowd(&verifier, &hash, "right-password").await.iter().all(Result::is_ok));
    }

    #[tokio::test]
    async fn guessing_in_parallel_gets_no_more_tries() {
        for remembered in [false, true] {
            let (verifier, hash) = gate().await;
            if remembered {
                crowd(&verifier, &hash, "right-password").await;
            }
            let outcomes = crowd(&verifier, &hash, "wrong-password").await;
            assert_eq!(outcomes.iter().filter(|outcome| **outcome == Err(Denied::Wrong)).count(), 10);
            let afterwards = crowd(&verifier, &hash, "right-password").await;
            assert!(afterwards.iter().all(|outcome| matches!(outcome, Err(Denied::Throttled(_)))));
        }
    }
}
