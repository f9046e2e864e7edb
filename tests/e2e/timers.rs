//! The API allows no timeout under a minute, so these drive the lifecycle as a library, over real processes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use wakegate_agent::protocol::JobSpec;
use wakegate_auth::{Keys, ServerSecret, Verifier};
use wakegate_backends::Folders;
use wakegate_backends::process::{Options, Process};
use wakegate_lifecycle::{
    Class, Depth, Descent, Domain, Outcome, Owner, Sandbox, Sandboxes, Scheme, Settings, Site, Spec, State, Store,
};
use wakegate_sources::Fetcher;

use crate::support::eventually;

const IDLE: Duration = Duration::from_millis(300);

async fn open(ephemeral_max_runtime: Duration) -> (Sandboxes, TempDir) {
    let (folder, keys) = (tempfile::tempdir().unwrap(), Arc::new(Keys::new(&ServerSecret::generate())));
    let store = Store::open(&folder.path().join("db"), &keys).await.unwrap();
    let folders = Folders::install(folder.path()).unwrap();
    // Another test's fork can hold the new program open for writing, until it has called exec.
    eventually("the agent can be run", async || {
        std::process::Command::new(folder.path().join("wakegate-agent")).output().is_ok()
    })
    .await;
    let process = Process::new(folders, Options { work_dir: None, tethered: true });
    let settings = Settings {
        site: Site { scheme: Scheme::Https, domain: Domain::default(), port: 443 },
        default_backend: Process::NAME.to_owned(),
        wake_timeout: Duration::from_secs(60),
        stop_grace: Duration::ZERO,
        ephemeral_max_runtime,
        restart_on_failure: true,
        max_held_each: 1,
        max_held: 1,
        fetcher: Fetcher { allowed_networks: vec![], scratch: folder.path().into(), max_bytes: 0, timeout: IDLE },
        setup_timeout: IDLE,
        snapshot_quota: 0,
    };
    let verifier = Arc::new(Verifier::new(keys, 1));
    (Sandboxes::open(store, verifier, vec![(Process::NAME, Arc::new(process))], settings).await.unwrap(), folder)
}

async fn create(sandboxes: &Sandboxes, class: Class) -> Arc<Sandbox> {
    sandboxes.create(Spec { idle_timeout: IDLE, ..Spec::new(Owner::admin(), class) }).await.unwrap()
}

async fn reaches(sandbox: &Sandbox, state: State) {
    eventually(&format!("it is {state:?}"), async || sandbox.record().state == state).await;
}

#[tokio::test]
async fn the_idle_clock_starts_when_the_last_lease_ends() {
    let (sandboxes, _folder) = open(Duration::from_secs(3600)).await;
    let workspace = create(&sandboxes, Class::Workspace).await;
    let lease = workspace.lease().await.ok().unwrap();
    // Each of these outlasts one whole idle timeout.
    for _ in 0..2 {
        reaches(&*create(&sandboxes, Class::Ephemeral).await, State::Parked(Depth::Frozen)).await;
    }
    assert_eq!(workspace.record().state, State::Running);

    let released = Instant::now();
    drop(lease);
    reaches(&workspace, State::Sleeping(Depth::Frozen)).await;
    assert!(released.elapsed() >= IDLE);
    drop(workspace.lease().await.ok().unwrap());
    reaches(&workspace, State::Sleeping(Depth::Frozen)).await;
}

#[tokio::test]
async fn an_extension_holds_a_sandbox_awake_and_runs_out_by_itself() {
    let (sandboxes, _folder) = open(Duration::from_secs(3600)).await;
    let (workspace, began) = (create(&sandboxes, Class::Workspace).await, Instant::now());
    workspace.extend(IDLE * 4).await.unwrap();
    reaches(&workspace, State::Sleeping(Depth::Frozen)).await;
    assert!(began.elapsed() >= IDLE * 4);
}

#[tokio::test]
async fn only_an_ephemeral_sandbox_has_a_maximum_runtime() {
    let (sandboxes, _folder) = open(Duration::from_secs(1)).await;
    let (workspace, ephemeral) =
        (create(&sandboxes, Class::Workspace).await, create(&sandboxes, Class::Ephemeral).await);
    reaches(&ephemeral, State::Destroyed).await;
    assert_eq!(Vec::from_iter(sandboxes.all().iter().map(|sandbox| sandbox.record().id)), [workspace.record().id]);
}

#[tokio::test]
async fn a_shortage_stops_the_least_recently_used_and_no_more_than_it_must() {
    let (sandboxes, _folder) = open(Duration::from_secs(3600)).await;
    let mut all = Vec::new();
    for _ in 0..4 {
        all.push(create(&sandboxes, Class::Workspace).await);
    }
    for index in [2, 0, 3, 1] {
        drop(all[index].lease().await.ok().unwrap());
        reaches(&all[index], State::Sleeping(Depth::Frozen)).await;
    }
    let stopped = move || Vec::from_iter(all.iter().map(|one| one.record().state == State::Sleeping(Depth::Stopped)));
    let (looks, mut seen) = tokio::sync::watch::channel(0);
    let count = stopped.clone();
    let is_memory_short = Box::new(move || {
        let is_short = count().into_iter().filter(|stopped| *stopped).count() < 2;
        looks.send_modify(|with_enough| *with_enough += usize::from(!is_short));
        is_short
    });
    sandboxes.start_descent(Descent { page_out_after: None, stop_after: None, is_memory_short });
    seen.wait_for(|with_enough| *with_enough > 1).await.unwrap();
    assert_eq!(stopped(), [true, false, true, false]);
}

#[tokio::test]
async fn a_detached_job_keeps_its_sandbox_awake_only_while_it_works() {
    let (sandboxes, _folder) = open(Duration::from_secs(3600)).await;
    let workspace = create(&sandboxes, Class::Workspace).await;
    let argv = ["sh", "-c", "until [ -e rest ]; do :; done; exec sleep 1000"].map(String::from).into();
    let (job, _) = workspace.visit().await.unwrap().start_job(JobSpec { argv, ..JobSpec::default() }).await.unwrap();
    for _ in 0..3 {
        reaches(&*create(&sandboxes, Class::Ephemeral).await, State::Parked(Depth::Frozen)).await;
    }
    assert_eq!(workspace.record().state, State::Running);

    std::fs::write(format!("{}/rest", workspace.record().provision.work_dir), "").unwrap();
    reaches(&workspace, State::Sleeping(Depth::Frozen)).await;
    assert_eq!(workspace.job(&job.id).await.unwrap().outcome, Outcome::Running);
    assert!(workspace.record().rest.unwrap().keeps_processes);
}
