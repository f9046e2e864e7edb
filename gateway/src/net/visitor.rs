use std::cell::Cell;
use std::net::IpAddr;
use std::rc::Rc;

use hyper::header::HeaderValue;
use tokio::time::Instant;
use wakegate_lifecycle::Scheme;

use super::{Role, Worker};
use crate::limits::{FIRST_REQUEST_TIMEOUT, KEEP_ALIVE_TIMEOUT};

/// One connection from outside.
pub(crate) struct Visitor {
    pub(crate) worker: Rc<Worker>,
    pub(crate) role: Role,
    pub(crate) address: IpAddr,
    /// The address as `X-Forwarded-For` has it.
    pub(crate) address_header: HeaderValue,
    in_flight: Cell<usize>,
    idle_deadline: Cell<Instant>,
}

/// Keeps a connection from being closed as idle.
pub(crate) struct Busy(Rc<Visitor>);

impl Visitor {
    pub(super) fn new(worker: Rc<Worker>, address: IpAddr, role: Role) -> Rc<Self> {
        let address = address.to_canonical();
        Rc::new(Self {
            worker,
            role,
            address,
            address_header: HeaderValue::try_from(address.to_string()).expect("an address is ASCII"),
            in_flight: Cell::new(0),
            idle_deadline: Cell::new(Instant::now() + FIRST_REQUEST_TIMEOUT),
        })
    }

    pub(crate) fn scheme(&self) -> Scheme {
        if self.role == Role::Https { Scheme::Https } else { Scheme::Http }
    }

    pub(crate) fn busy(self: &Rc<Self>) -> Busy {
        self.in_flight.set(self.in_flight.get() + 1);
        Busy(self.clone())
    }

    /// The earliest moment at which the connection may turn out to have been idle for too long.
    pub(super) fn idle_deadline(&self) -> Instant {
        if self.in_flight.get() > 0 { Instant::now() + KEEP_ALIVE_TIMEOUT } else { self.idle_deadline.get() }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let left = self.0.in_flight.get() - 1;
        self.0.in_flight.set(left);
        if left == 0 {
            self.0.idle_deadline.set(Instant::now() + KEEP_ALIVE_TIMEOUT);
        }
    }
}
