//! Counts connections, in all and by address. One past a limit is closed before it costs a handshake.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dashmap::DashMap;
use wakegate_auth::network_of;

pub(super) struct Capacity {
    max_total: usize,
    max_each: usize,
    total: AtomicUsize,
    by_network: DashMap<IpAddr, usize>,
}

/// One connection's place.
pub(super) struct Slot {
    capacity: Arc<Capacity>,
    network: Option<IpAddr>,
}

impl Capacity {
    pub(super) fn new(max_total: usize, max_each: usize) -> Arc<Self> {
        Arc::new(Self { max_total, max_each, total: AtomicUsize::new(0), by_network: DashMap::new() })
    }

    /// Loopback has no limit of its own: it is the operator, or a proxy in front.
    pub(super) fn take(self: &Arc<Self>, address: IpAddr) -> Option<Slot> {
        let network = (!address.to_canonical().is_loopback()).then(|| network_of(address));
        let total = self.total.fetch_add(1, Ordering::Relaxed) + 1;
        let own =
            network.map_or(0, |network| *self.by_network.entry(network).and_modify(|count| *count += 1).or_insert(1));
        // Made for a refusal too, so that dropping it undoes the counts.
        let slot = Slot { capacity: self.clone(), network };
        (total <= self.max_total && own <= self.max_each).then_some(slot)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.capacity.total.fetch_sub(1, Ordering::Relaxed);
        if let Some(network) = self.network {
            self.capacity.by_network.remove_if_mut(&network, |_, count| {
                *count -= 1;
                *count == 0
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_network_has_its_share_and_loopback_only_the_total() {
        let capacity = Capacity::new(6, 2);
        let take = |address: &str| capacity.take(address.parse().unwrap());
        let mut held = vec![take("2001:db8::1").unwrap(), take("2001:db8::2").unwrap()];
        assert!(take("2001:db8::3").is_none());
        held.extend(["192.0.2.1", "127.0.0.1", "127.0.0.1", "::ffff:127.0.0.1"].map(|address| take(address).unwrap()));
        assert!(take("127.0.0.1").is_none());
        held.clear();
        assert_eq!((capacity.total.load(Ordering::Relaxed), capacity.by_network.len()), (0, 0));
    }
}
