//! What a sandbox is, and how it moves between its states.
//!
//! [`Sandboxes`] is the way in. The store holds intent and the backend holds fact; start-up and the backend's hints
//! reconcile the two. `state` has the rules, with no I/O, and `sandbox::transition` carries them out.

pub mod backend;
mod descent;
mod error;
mod id;
mod preview;
mod record;
mod registry;
mod sandbox;
mod sandboxes;
mod site;
mod spec;
mod state;
mod store;
mod stream;

pub use descent::Descent;
pub use error::{Error, Problem};
pub use id::{Port, SandboxId};
pub use preview::{Access, Gate, HostHeader, PathPattern, PreviewRules, ShareLink};
pub use record::{Record, Rest, Timestamp};
pub use sandbox::{Connection, Habits, HostHabit, Lease, NewLink, Revision, RunId, Sandbox, Unreachable};
pub use sandboxes::{Notice, Sandboxes, Settings};
pub use site::{Domain, PreviewHost, Scheme, Site};
pub use spec::{Blueprint, Class, Env, Limits, Spec};
pub use state::{Action, Depth, State};
pub use store::{Store, StoreError};
