//! The threads that run Argon2. Their number bounds its memory and CPU, whatever arrives.

use std::sync::Arc;

use tokio::sync::{Semaphore, oneshot};

/// About five seconds of work for one thread. Past that, a quick refusal serves a visitor better than a wait.
const MAX_WAITING: usize = 256;
/// On a core that it shares with a busy worker, a hash gets a tenth of the time.
const NICENESS: i32 = 10;

pub(crate) struct Pool {
    places: Semaphore,
    threads: Arc<Semaphore>,
}

impl Pool {
    pub(crate) fn new(threads: usize) -> Self {
        Self { places: Semaphore::new(threads + MAX_WAITING), threads: Arc::new(Semaphore::new(threads)) }
    }

    /// `None` if too many are waiting. Cancelling drops a job that has not begun; one that has keeps its thread.
    pub(crate) async fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let _place = self.places.try_acquire().ok()?;
        let thread = self.threads.clone().acquire_owned().await.ok()?;
        let (done, outcome) = oneshot::channel();
        // A thread of its own, because on Linux niceness is a thread's, and cannot be taken back.
        let work = move || {
            let _thread = thread;
            let _ = rustix::process::nice(NICENESS);
            let _ = done.send(job());
        };
        std::thread::Builder::new().name("argon2".to_owned()).spawn(work).ok()?;
        outcome.await.ok()
    }
}
