//! The host's memory and swap.

use procfs::{Current, Meminfo};

/// Whether less than this share of the memory could be had without swapping.
pub fn is_short(min_free_percent: u32) -> bool {
    Meminfo::current().is_ok_and(|memory| {
        memory.mem_available.is_some_and(|available| available * 100 < memory.mem_total * u64::from(min_free_percent))
    })
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoSwap {
    #[error("this host has no swap")]
    Absent,
    #[error("this host's swap is full")]
    Full,
    #[error("this host's vm.swappiness is 0, which keeps a sandbox's memory out of swap")]
    Unwanted,
}

/// In bytes.
pub fn free_swap() -> Result<u64, NoSwap> {
    let swappiness = std::fs::read_to_string("/proc/sys/vm/swappiness").unwrap_or_default();
    let memory = Meminfo::current().map_err(|_| NoSwap::Absent)?;
    judge(memory.swap_total, memory.swap_free, &swappiness)
}

/// Other programs get the last of it.
fn judge(total: u64, free: u64, swappiness: &str) -> Result<u64, NoSwap> {
    match (total, swappiness.trim()) {
        (0, _) => Err(NoSwap::Absent),
        (_, "0") => Err(NoSwap::Unwanted),
        _ if free < total / 20 => Err(NoSwap::Full),
        _ => Ok(free),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn swap_counts_only_if_it_is_there_wanted_and_not_full() {
        assert_eq!(judge(0, 0, "60\n"), Err(NoSwap::Absent));
        assert_eq!(judge(1000, 1000, "0\n"), Err(NoSwap::Unwanted));
        assert_eq!(judge(1000, 49, "60\n"), Err(NoSwap::Full));
        assert_eq!(judge(1000, 50, "1\n"), Ok(50));
    }
}
