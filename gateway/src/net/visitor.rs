//! One connection from outside, and what its requests tell it about their progress.

use std::cell::Cell;
use std::net::IpAddr;
use std::rc::Rc;

use hyper::header::HeaderValue;
use tokio::time::Instant;
use wakegate_lifecycle::Scheme;

use super::capacity::Slot;
use super::{Role, Worker};
use crate::Gateway;
use crate::gate::Memo;
use crate::limits::CANCEL_WINDOW;

pub(crate) struct Visitor {
    pub(crate) worker: Rc<Worker>,
    pub(crate) role: Role,
    pub(crate) address: IpAddr,
    /// The address as `X-Forwarded-For` has it.
    pub(crate) address_header: HeaderValue,
    pub(crate) memo: Memo,
    in_flight: Cell<usize>,
    /// How many requests have begun.
    begun: Cell<u64>,
    /// Whether the last of them had a body.
    pub(super) had_body: Cell<bool>,
    idle_deadline: Cell<Instant>,
    /// Since when cancelled requests have been counted, and how many.
    cancels: Cell<(Instant, u32)>,
    /// Set by the body that was polled last, for the task that polled it.
    waiting_on: Cell<Option<WaitingOn>>,
    _slot: Slot,
}

/// Whose turn it is, after a response body has been polled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WaitingOn {
    App,
    Visitor,
}

/// A request or a tunnel. It keeps its connection from being closed as idle.
pub(crate) struct Busy {
    visitor: Rc<Visitor>,
    answered: bool,
}

impl Visitor {
    pub(super) fn new(worker: Rc<Worker>, address: IpAddr, role: Role, slot: Slot) -> Rc<Self> {
        let (address, now) = (address.to_canonical(), Instant::now());
        Rc::new(Self {
            role,
            address,
            address_header: HeaderValue::try_from(address.to_string()).expect("an address is ASCII"),
            memo: Memo::default(),
            in_flight: Cell::new(0),
            begun: Cell::new(0),
            had_body: Cell::new(false),
            idle_deadline: Cell::new(now + worker.gateway.limits.head),
            cancels: Cell::new((now, 0)),
            waiting_on: Cell::new(None),
            worker,
            _slot: slot,
        })
    }

    pub(crate) fn gateway(&self) -> &Gateway {
        &self.worker.gateway
    }

    pub(crate) fn scheme(&self) -> Scheme {
        if self.role == Role::Https { Scheme::Https } else { Scheme::Http }
    }

    pub(crate) fn busy(self: &Rc<Self>) -> Busy {
        self.in_flight.update(|count| count + 1);
        self.begun.update(|count| count + 1);
        Busy { visitor: self.clone(), answered: false }
    }

    /// Changes whenever a request begins. `None` while one is in flight.
    pub(super) fn idle_period(&self) -> Option<u64> {
        (self.in_flight.get() == 0).then(|| self.begun.get())
    }

    /// The earliest moment at which the connection may turn out to have been idle for too long.
    pub(super) fn idle_deadline(&self) -> Instant {
        match self.idle_period() {
            Some(_) => self.idle_deadline.get(),
            None => Instant::now() + self.gateway().limits.keep_alive,
        }
    }

    /// The h2 crate counts only the resets of streams that it has not handed out yet (CVE-2023-44487).
    pub(super) fn cancels_too_much(&self) -> bool {
        self.cancels.get().1 > self.gateway().limits.h2_cancels
    }

    pub(super) fn take_waiting_on(&self) -> Option<WaitingOn> {
        self.waiting_on.take()
    }
}

impl Busy {
    pub(crate) fn answered(mut self) -> Self {
        self.answered = true;
        self
    }

    pub(crate) fn note(&self, waiting_on: WaitingOn) {
        self.visitor.waiting_on.set(Some(waiting_on));
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let visitor = &self.visitor;
        visitor.in_flight.update(|count| count - 1);
        if visitor.in_flight.get() == 0 {
            visitor.idle_deadline.set(Instant::now() + visitor.gateway().limits.keep_alive);
        }
        if !self.answered {
            visitor.cancels.update(|(since, count)| {
                if since.elapsed() < CANCEL_WINDOW { (since, count + 1) } else { (Instant::now(), 1) }
            });
        }
    }
}
