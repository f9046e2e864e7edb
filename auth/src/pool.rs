//! The threads that run Argon2. Their number bounds its memory and CPU, whatever arrives.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::Semaphore;

/// About five seconds of work for one thread. Past that, a quick refusal serves a visitor better than a wait.
const MAX_WAITING: usize = 256;

pub(crate) struct Pool {
    runtime: Handle,
    places: Semaphore,
    threads: Arc<Semaphore>,
}

impl Pool {
    pub(crate) fn new(runtime: Handle, threads: usize) -> Self {
        Self { runtime, places: Semaphore::new(threads + MAX_WAITING), threads: Arc::new(Semaphore::new(threads)) }
    }

    /// `None` if too many are waiting. Cancelling drops a job that has not begun; one that has keeps its thread.
    pub(crate) async fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let _place = self.places.try_acquire().ok()?;
        let thread = self.threads.clone().acquire_owned().await.ok()?;
        let work = move || {
            let _thread = thread;
            job()
        };
        self.runtime.spawn_blocking(work).await.ok()
    }
}
