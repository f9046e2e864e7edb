//! The jobs of this boot.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;

use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tokio::sync::oneshot;
use wakegate_agent::protocol::{JobId, JobSpec, Launch, Progress};

use crate::job::Job;

const MAX_RUNNING: usize = 256;
/// The jobs that have ended are forgotten, in the order of their ends, past this many or this much output.
const MAX_ENDED: usize = 100;
const MAX_ENDED_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct Jobs {
    all: RefCell<Vec<(JobId, Rc<Job>)>>,
    exits: RefCell<HashMap<Pid, oneshot::Sender<i32>>>,
}

impl Jobs {
    /// Also says whether the job was running already.
    pub(crate) fn run(&self, launch: &Launch, id: JobId, spec: &JobSpec) -> io::Result<(Rc<Job>, bool)> {
        if let Some(job) = self.get(&id).filter(|job| job.is_running()) {
            return Ok((job, true));
        }
        if self.exits.borrow().len() >= MAX_RUNNING {
            return Err(io::Error::other(format!("a sandbox runs at most {MAX_RUNNING} commands at once")));
        }
        self.make_room(&id);
        let job = Job::start(launch, spec, |leader| {
            let (sender, receiver) = oneshot::channel();
            self.exits.borrow_mut().insert(leader, sender);
            receiver
        });
        self.all.borrow_mut().push((id, job.clone()));
        Ok((job, false))
    }

    pub(crate) fn get(&self, id: &JobId) -> Option<Rc<Job>> {
        self.all.borrow().iter().find(|(known, _)| known == id).map(|(_, job)| job.clone())
    }

    pub(crate) fn progress(&self) -> Vec<(JobId, Progress)> {
        self.all.borrow().iter().map(|(id, job)| (id.clone(), job.log.progress())).collect()
    }

    pub(crate) fn sessions(&self) -> Vec<Pid> {
        self.all.borrow().iter().filter_map(|(_, job)| job.leader).collect()
    }

    pub(crate) fn reaped(&self, pid: Pid, code: i32) {
        if let Some(waiting) = self.exits.borrow_mut().remove(&pid) {
            let _ = waiting.send(code);
        }
    }

    /// From now on no job ends: what the stop does to one is not its result. Shells ignore SIGTERM, so they are hung up.
    pub(crate) fn abandon(&self) {
        self.exits.take();
        for (_, job) in self.all.borrow().iter().filter(|(_, job)| job.has_terminal()) {
            job.signal(Signal::SIGHUP);
        }
    }

    fn make_room(&self, replaced: &JobId) {
        let mut all = self.all.borrow_mut();
        all.sort_by_key(|(_, job)| job.last_news.get());
        let ended = || all.iter().filter(|(_, job)| !job.is_running());
        let (mut count, mut bytes) = (ended().count(), ended().map(|(_, job)| job.log.weight()).sum::<usize>());
        all.retain(|(id, job)| {
            let stays = job.is_running() || (id != replaced && count <= MAX_ENDED && bytes <= MAX_ENDED_BYTES);
            if !stays {
                (count, bytes) = (count - 1, bytes - job.log.weight());
            }
            stays
        });
    }
}
