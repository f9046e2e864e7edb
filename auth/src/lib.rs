//! Who gets in: passwords, session cookies, the admin token, and the throttle on guessing. No I/O.

mod keys;
mod password;
mod pool;
mod session;
mod throttle;
mod token;
mod verifier;

pub use keys::{Keys, KeysError, Sealed, ServerSecret, random_bytes};
pub use password::{Password, PasswordError, PasswordHash};
pub use session::{Audience, Fingerprint};
pub use token::AdminToken;
pub use verifier::{Attempt, Busy, Denied, Verifier};
