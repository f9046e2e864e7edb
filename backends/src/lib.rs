//! The drivers that run sandboxes. Each implements `wakegate_lifecycle::backend::Backend`, and passes the contract
//! suite in `tests/e2e/contract`.

mod cgroup;
pub mod docker;
mod folders;
pub mod memory;
pub mod process;
mod shelf;

pub use folders::Folders;
