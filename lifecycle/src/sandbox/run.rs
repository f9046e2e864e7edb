//! One boot of a sandbox, and the wait for its ports.
//!
//! Dials to a port take turns. The first in line is then the only prober of an app that is starting, and a crowd
//! enters no faster than the app accepts, however short its listen queue.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use wakegate_agent::protocol::{CommandState, Status};

use super::RunId;
use crate::backend::{BackendError, Dialled, Instance, Stream};
use crate::{Port, Problem};

/// Tokio's timer rounds this up to its next millisecond.
const PROBE_EVERY: Duration = Duration::from_micros(200);
/// Once a wait has lasted this long, nobody notices a few milliseconds more.
const RELAXED_AFTER: Duration = Duration::from_secs(3);
const RELAXED_PROBE_EVERY: Duration = Duration::from_millis(10);
/// Vite and others open their port once only to see that it is free. The first connection must outlast that.
const CONFIRM_FOR: Duration = Duration::from_millis(2);
const DIAGNOSE_EVERY: Duration = Duration::from_millis(100);
/// How long a request is held for an app that has had its time to start, and so is at best restarting.
const RESTART_GRACE: Duration = Duration::from_secs(5);
/// An app that has another port open and has been idle this long is taken to have finished starting.
const SETTLED_AFTER: Duration = Duration::from_secs(4);
/// Less CPU time than this in that period counts as idle.
const SETTLED_CPU: Duration = Duration::from_millis(200);

pub(super) struct Run {
    pub(super) id: RunId,
    pub(super) instance: Arc<dyn Instance>,
    /// What its jobs had used when it was last found idle.
    pub(super) job_cpu_time: Mutex<Duration>,
    awake_since: Mutex<Option<Instant>>,
    probes: Mutex<HashMap<Port, Arc<tokio::sync::Mutex<Probe>>>>,
}

pub(super) enum Missed {
    FellAsleep,
    /// The way into the sandbox is broken. It may have died.
    Lost(BackendError),
    App(Problem),
}

/// What is known about one port.
struct Probe {
    /// Where the app may be bound, likeliest first.
    addresses: Vec<IpAddr>,
    finding: Finding,
    next_diagnosis: Instant,
    /// Since when another port has been open, and the sandbox's CPU time then.
    elsewhere_since: Option<(Instant, Duration)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Finding {
    /// If a dial fails, the app's listen queue is full.
    Listening,
    Starting,
    Broken(Problem),
}

impl Run {
    pub(super) fn new(id: RunId, instance: Arc<dyn Instance>) -> Arc<Self> {
        Arc::new(Self {
            id,
            instance,
            job_cpu_time: Mutex::default(),
            awake_since: Mutex::new(None),
            probes: Mutex::default(),
        })
    }

    pub(super) fn wake_up(&self) {
        self.awake_since.lock().get_or_insert_with(Instant::now);
    }

    pub(super) fn fall_asleep(&self) {
        *self.awake_since.lock() = None;
    }

    pub(super) fn is_awake(&self) -> bool {
        self.awake_since.lock().is_some()
    }

    /// A stream to the port, and whether the app had to be waited for. May be cancelled.
    pub(super) async fn dial(
        &self,
        port: Port,
        declared: &[Port],
        startup: Duration,
    ) -> Result<(Stream, bool), Missed> {
        let began = Instant::now();
        let probe = self.probe(port);
        let mut probe = probe.lock().await;
        let mut waited = false;
        loop {
            let awake_since = (*self.awake_since.lock()).ok_or(Missed::FellAsleep)?;
            match probe.try_addresses(&*self.instance, port).await.map_err(Missed::Lost)? {
                Dialled::Open(stream) => return Ok((stream, waited)),
                Dialled::Foreign => return Err(Missed::App(Problem::PortTaken(port))),
                Dialled::NotListening => waited = true,
            }
            if Instant::now() >= probe.next_diagnosis {
                let status = self.instance.agent().status().await.map_err(|error| Missed::Lost(error.into()))?;
                probe.diagnose(&status, port, declared, Instant::now());
            }
            match probe.finding {
                Finding::Broken(problem) => return Err(Missed::App(problem)),
                Finding::Starting if awake_since.elapsed() > startup && began.elapsed() > RESTART_GRACE => {
                    return Err(Missed::App(Problem::TooSlow(port)));
                }
                _ if began.elapsed() > RELAXED_AFTER => sleep(RELAXED_PROBE_EVERY).await,
                _ => sleep(PROBE_EVERY).await,
            }
        }
    }

    pub(super) async fn dial_once(&self, port: Port) -> Option<Stream> {
        match self.probe(port).lock().await.try_addresses(&*self.instance, port).await {
            Ok(Dialled::Open(stream)) => Some(stream),
            _ => None,
        }
    }

    fn probe(&self, port: Port) -> Arc<tokio::sync::Mutex<Probe>> {
        self.probes.lock().entry(port).or_insert_with(|| Arc::new(Probe::new().into())).clone()
    }
}

impl Probe {
    const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

    fn new() -> Self {
        let next_diagnosis = Instant::now() + DIAGNOSE_EVERY;
        Self { addresses: Self::LOOPBACK.into(), finding: Finding::Starting, next_diagnosis, elsewhere_since: None }
    }

    async fn try_addresses(&mut self, instance: &dyn Instance, port: Port) -> Result<Dialled, BackendError> {
        let mut outcome = Dialled::NotListening;
        for index in 0..self.addresses.len() {
            match instance.dial(SocketAddr::new(self.addresses[index], port.get())).await? {
                Dialled::NotListening => {}
                Dialled::Foreign => outcome = Dialled::Foreign,
                Dialled::Open(stream)
                    if self.finding != Finding::Listening && timeout(CONFIRM_FOR, stream.closed()).await.is_ok() => {}
                open => {
                    self.addresses.swap(0, index);
                    (self.finding, self.elsewhere_since) = (Finding::Listening, None);
                    self.next_diagnosis = Instant::now() + DIAGNOSE_EVERY;
                    return Ok(open);
                }
            }
        }
        Ok(outcome)
    }

    /// Works out from the agent's report whether waiting longer can help.
    fn diagnose(&mut self, status: &Status, port: Port, declared: &[Port], now: Instant) {
        self.next_diagnosis = now + DIAGNOSE_EVERY;
        if let Some(listener) = status.listeners.iter().find(|listener| listener.address.port() == port.get()) {
            // Some servers bind only the address of the sandbox's host name.
            let address = listener.address.ip().to_canonical();
            if !address.is_unspecified() && !self.addresses.contains(&address) {
                self.addresses = [address].into_iter().chain(Self::LOOPBACK).collect();
            }
            self.finding = Finding::Listening;
            return;
        }
        let is_declared = |open: u16| declared.iter().any(|port| port.get() == open);
        let elsewhere = status.listeners.iter().any(|listener| !is_declared(listener.address.port()));
        let settling =
            self.elsewhere_since.filter(|(_, cpu_time)| status.cpu_time.saturating_sub(*cpu_time) < SETTLED_CPU);
        self.elsewhere_since = elsewhere.then(|| settling.unwrap_or((now, status.cpu_time)));

        self.finding = match status.command {
            CommandState::Absent if status.processes == 0 => Finding::Broken(Problem::NoCommand(port)),
            // One failure may be a crash that the restart mends.
            CommandState::Restarting { exit_code, failures: 2.. } => Finding::Broken(Problem::Exited(exit_code)),
            CommandState::Exited { exit_code } if status.processes == 0 => Finding::Broken(Problem::Exited(exit_code)),
            _ if self.elsewhere_since.is_some_and(|(since, _)| now - since >= SETTLED_AFTER) => {
                Finding::Broken(Problem::OtherPort(port))
            }
            _ => Finding::Starting,
        };
    }
}

#[cfg(test)]
mod tests {
    use wakegate_agent::protocol::Listener;

    use super::*;

    const PORT: Port = Port::new(3000).unwrap();

    fn running(listening: &str, cpu_seconds: u64) -> Status {
        let listeners = vec![Listener { address: listening.parse().unwrap(), pid: 2, fd: 3, inode: 4 }];
        let cpu_time = Duration::from_secs(cpu_seconds);
        Status {
            command: CommandState::Running,
            frozen: false,
            processes: 1,
            guests: 0,
            job_cpu_time: Duration::ZERO,
            cpu_time,
            listeners,
            log_tail: String::new(),
        }
    }

    #[test]
    fn another_open_port_is_blamed_only_once_the_app_has_gone_idle() {
        let (mut probe, start) = (Probe::new(), Instant::now());
        for (second, cpu_seconds, expected) in [
            (0, 0, Finding::Starting),
            (10, 9, Finding::Starting),
            (13, 9, Finding::Starting),
            (14, 9, Finding::Broken(Problem::OtherPort(PORT))),
        ] {
            probe.diagnose(&running("127.0.0.1:6379", cpu_seconds), PORT, &[PORT], start + Duration::from_secs(second));
            assert_eq!(probe.finding, expected, "at {second} s");
        }
    }

    #[test]
    fn a_declared_port_that_opens_first_is_never_blamed() {
        let (mut probe, start) = (Probe::new(), Instant::now());
        for now in [start, start + Duration::from_secs(60)] {
            probe.diagnose(&running("0.0.0.0:8000", 0), PORT, &[PORT, Port::new(8000).unwrap()], now);
            assert_eq!(probe.finding, Finding::Starting);
        }
    }
}
