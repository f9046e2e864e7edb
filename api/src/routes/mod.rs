//! Every call. `/v1` serves Temps' clients and Vercel's older SDK; `/v2` and `/v3` serve Vercel's newer ones.

mod accounts;
mod commands;
mod creation;
mod events;
mod files;
mod jobs;
mod lists;
mod previews;
mod projects;
mod sandboxes;
mod sessions;
mod snapshots;
pub(crate) mod terminal;

use crate::route::Route;

/// The two paths under which a sandbox has commands and files.
const SANDBOX: &str = "/v1/sandboxes/{id}";
const SESSION: &str = "/v2/sandboxes/sessions/{id}";

pub(crate) fn all() -> Vec<Route> {
    let groups = [
        creation::routes(),
        lists::routes(),
        sandboxes::routes(),
        previews::routes(),
        jobs::routes(),
        commands::routes(),
        terminal::routes(),
        files::routes(),
        snapshots::routes(),
        sessions::routes(),
        events::routes(),
        projects::routes(),
        accounts::routes(),
    ];
    groups.into_iter().flatten().collect()
}
