//! What the gateway has found out about the app on each port. It lasts through sleep, but is not stored.

use super::Sandbox;
use crate::Port;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Habits {
    pub host: HostHabit,
    /// How many refusals of the public name turned out to have another cause.
    pub doubts: u8,
    pub runs_webpack: bool,
}

/// The `Host` that an app wants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HostHabit {
    #[default]
    Unknown,
    /// It has taken the public name at least once.
    Public,
    Localhost,
}

impl Sandbox {
    pub fn habits(&self, port: Port) -> Habits {
        self.habits.load().iter().find(|(known, _)| *known == port).map(|(_, habits)| *habits).unwrap_or_default()
    }

    pub(super) fn forget_habits(&self) {
        self.habits.store(Default::default());
    }

    pub fn learn(&self, port: Port, change: impl Fn(&mut Habits)) {
        self.habits.rcu(|all| {
            let (own, mut others): (Vec<_>, Vec<_>) = all.iter().copied().partition(|(known, _)| *known == port);
            let mut habits = own.first().map(|(_, habits)| *habits).unwrap_or_default();
            change(&mut habits);
            others.push((port, habits));
            others
        });
    }
}
