//! Counts wrong passwords for each visitor and sandbox.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use parking_lot::RwLock;
use tokio::time::Instant;

const MAX_FAILURES: u32 = 10;
const WINDOW: Duration = Duration::from_secs(60);
/// Past this many pairs the oldest is forgotten. Refusing new ones instead would let a flood lock everyone out.
const MAX_PAIRS: usize = 65_536;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Guesser {
    sandbox: [u8; 16],
    network: IpAddr,
}

#[derive(Default)]
pub(crate) struct Throttle(RwLock<Table>);

#[derive(Default)]
struct Table {
    windows: HashMap<Guesser, Window>,
    oldest_first: VecDeque<Guesser>,
}

struct Window {
    ends: Instant,
    failures: u32,
}

/// What counts as one visitor: an IPv4 address, or the /64 that an IPv6 visitor can pick addresses from.
pub fn network_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

impl Guesser {
    pub(crate) fn new(sandbox: [u8; 16], address: IpAddr) -> Self {
        Self { sandbox, network: network_of(address) }
    }
}

impl Throttle {
    /// The time left to wait, as the error, if this guesser has no tries left.
    pub(crate) fn check(&self, guesser: Guesser) -> Result<(), Duration> {
        let now = Instant::now();
        match self.0.read().windows.get(&guesser) {
            Some(window) if window.failures >= MAX_FAILURES && window.ends > now => Err(window.ends - now),
            _ => Ok(()),
        }
    }

    pub(crate) fn count_failure(&self, guesser: Guesser) {
        let now = Instant::now();
        let table = &mut *self.0.write();
        while let Some(oldest) = table.oldest_first.front()
            && (table.windows.len() >= MAX_PAIRS || table.windows.get(oldest).is_none_or(|window| window.ends <= now))
        {
            table.windows.remove(oldest);
            table.oldest_first.pop_front();
        }
        let window = table.windows.entry(guesser).or_insert_with(|| {
            table.oldest_first.push_back(guesser);
            Window { ends: now + WINDOW, failures: 0 }
        });
        window.failures += 1;
    }

    pub(crate) fn forgive(&self, guesser: Guesser) {
        if let Some(window) = self.0.write().windows.get_mut(&guesser) {
            window.failures = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guesser(sandbox: u8, address: &str) -> Guesser {
        Guesser::new([sandbox; 16], address.parse().unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn ten_failures_block_that_pair_alone_for_the_rest_of_the_minute() {
        let (throttle, culprit) = (Throttle::default(), guesser(1, "2001:db8::1"));
        for round in 0..2 {
            for _ in 0..MAX_FAILURES {
                assert_eq!(throttle.check(culprit), Ok(()), "round {round}");
                throttle.count_failure(culprit);
            }
            tokio::time::advance(Duration::from_secs(45)).await;
            assert_eq!(throttle.check(guesser(1, "2001:db8::2")), Err(Duration::from_secs(15)));
            assert_eq!(throttle.check(guesser(1, "2001:db8:0:1::1")), Ok(()));
            assert_eq!(throttle.check(guesser(2, "2001:db8::1")), Ok(()));
            tokio::time::advance(Duration::from_secs(15)).await;
        }
    }

    #[test]
    fn mapped_ipv4_visitors_do_not_share_a_count() {
        assert!(guesser(1, "::ffff:192.0.2.1") == guesser(1, "192.0.2.1"));
        assert!(guesser(1, "::ffff:192.0.2.1") != guesser(1, "::ffff:192.0.2.2"));
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_addresses_fills_a_bounded_table() {
        let throttle = Throttle::default();
        for address in 0..70_000_u32 {
            throttle.count_failure(Guesser::new([1; 16], IpAddr::from(address.to_be_bytes())));
        }
        let table = throttle.0.read();
        assert_eq!((table.windows.len(), table.oldest_first.len()), (MAX_PAIRS, MAX_PAIRS));
    }
}
