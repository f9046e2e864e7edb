//! Who gets in: passwords, session cookies, share links, API tokens, and the throttle on guessing. No I/O.

mod keys;
mod link;
mod login;
mod password;
mod pool;
mod queue;
mod redirect;
mod session;
mod throttle;
mod token;
mod verifier;

pub use keys::{Keys, KeysError, Sealed, ServerSecret, random_bytes, same_secret};
pub use link::{LinkDigest, LinkId, LinkToken};
pub use login::Login;
pub use password::{Password, PasswordError, PasswordHash};
pub use redirect::is_local_path;
pub use session::{Audience, Credential, Fingerprint, Session, Voucher};
pub use throttle::network_of;
pub use token::{AdminToken, ApiToken};
pub use verifier::{Attempt, Busy, Denied, Verifier};
