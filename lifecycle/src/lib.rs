//! What a sandbox is, and how it moves between its states.
//!
//! [`Sandboxes`] is the way in. The store holds intent and the backend holds fact; start-up and the backend's hints
//! reconcile the two. `state` has the rules, with no I/O, and `sandbox::transition` carries them out.

mod accounts;
pub mod backend;
mod creation;
mod descent;
mod error;
mod events;
mod id;
mod preview;
mod record;
mod registry;
mod sandbox;
mod sandboxes;
mod site;
mod snapshots;
mod spec;
mod state;
mod store;
mod stream;

pub use accounts::{Account, Accounts, Owner, Project, ProjectId, Repository, Scope, Token};
pub use descent::Descent;
pub use error::{Error, Problem};
pub use events::{Event, Events};
pub use id::{Port, SandboxId, SnapshotId};
pub use preview::{Access, Gate, HostHeader, PathPattern, PreviewRules, ShareLink};
pub use record::{Checkpoint, Labels, Recipe, Record, Rest, Timestamp};
pub use registry::{Page, Position, Selection};
pub use sandbox::{
    Connection, Habits, HostHabit, Job, JobLog, Lease, Logged, NewLink, Outcome, Phase, Revision, RunId, Sandbox,
    Unreachable, Update, Visit,
};
pub use sandboxes::{Notice, Sandboxes, Settings};
pub use site::{Domain, PreviewHost, Scheme, Site};
pub use snapshots::{Pinned, Snapshot, SnapshotStatus, Snapshots};
pub use spec::{Blueprint, Class, Env, Limits, Retry, Spec};
pub use state::{Action, Depth, State};
pub use store::{Receipt, Store, StoreError};
