//! The transition table: a pure function from a state and an event to the next state and the effects that lead there.

use crate::Class;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Creating,
    Running,
    /// Traffic wakes it.
    Sleeping(Depth),
    /// Only `resume` wakes it.
    Parked(Depth),
    /// Its creation failed, or it is ephemeral and its processes were lost.
    Failed,
    Destroying,
    Destroyed,
}

/// How much a sleeping sandbox has released, shallowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Depth {
    Frozen,
    /// Frozen, with its memory in swap.
    PagedOut,
    Stopped,
}

/// What an owner can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// What the idle timeout does.
    Sleep(Depth),
    /// A sleep that never sinks to where its processes would end.
    Pause,
    Park,
    Resume,
    Restart,
    Stop,
    Destroy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// Its first boot has started the command.
    Provisioned,
    /// Its first boot has failed.
    GivenUp,
    Traffic,
    Owner(Action),
    /// It has slept for long enough, or its memory is needed.
    Sink(Depth),
    /// The backend says that this is so, whatever the state claims.
    Observed(Power),
}

/// What the sandbox's processes are doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Power {
    On,
    Frozen,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Boot,
    Freeze,
    PageOut,
    Thaw,
    Stop,
    Destroy,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    pub(crate) next: State,
    pub(crate) effects: &'static [Effect],
}

/// `None` if the state does not allow the event.
pub(crate) fn plan(class: Class, state: State, event: Event) -> Option<Plan> {
    use {Action as A, State::*};

    let next = match (state, event) {
        (Destroyed, _) => return None,
        (_, Event::Owner(A::Destroy)) => Destroyed,
        (_, Event::Owner(A::Stop)) if class == Class::Ephemeral => Destroyed,
        // A crash cut these short. Nobody was told that the sandbox exists, or that it still does.
        (Creating | Destroying, Event::Observed(_)) => Destroyed,
        (Creating, Event::Provisioned) => return Some(Plan { next: Running, effects: &[] }),
        (Creating, Event::GivenUp) => return Some(Plan { next: Failed, effects: &[Effect::Destroy] }),
        (Failed, Event::Observed(_)) => Failed,
        (Creating | Destroying | Failed, _) | (_, Event::Provisioned | Event::GivenUp) => return None,

        (Running | Sleeping(_), Event::Traffic) | (_, Event::Owner(A::Resume)) => Running,
        (Parked(_), Event::Traffic) => return None,
        (Running, Event::Owner(A::Restart)) => {
            return Some(Plan { next: Running, effects: &[Effect::Stop, Effect::Boot] });
        }
        (_, Event::Owner(A::Restart)) => return None,

        (_, Event::Owner(A::Pause)) => return plan(class, state, Event::Owner(A::Sleep(Depth::Frozen))),
        (Running, Event::Owner(A::Sleep(depth))) => resting(class, depth),
        (Running, Event::Sink(_)) => Running,
        (Sleeping(now), Event::Owner(A::Sleep(depth)) | Event::Sink(depth)) => Sleeping(now.max(depth)),
        (Parked(now), Event::Owner(A::Sleep(depth)) | Event::Sink(depth)) => Parked(now.max(depth)),
        (Running, Event::Owner(A::Park)) => Parked(Depth::Frozen),
        (Sleeping(depth) | Parked(depth), Event::Owner(A::Park)) => Parked(depth),
        (_, Event::Owner(A::Stop)) => Parked(Depth::Stopped),

        // Parking is the owner's word, so the fact is made to follow it. Otherwise the state follows the fact.
        (Parked(Depth::Stopped), Event::Observed(_)) => state,
        (_, Event::Observed(Power::Off)) if class == Class::Ephemeral => Failed,
        (Parked(_), Event::Observed(Power::Off)) => Parked(Depth::Stopped),
        (Parked(_), Event::Observed(Power::On)) => Parked(Depth::Frozen),
        (Parked(_) | Sleeping(Depth::PagedOut), Event::Observed(Power::Frozen)) => state,
        (_, Event::Observed(Power::On)) => Running,
        (_, Event::Observed(Power::Frozen)) => resting(class, Depth::Frozen),
        (_, Event::Observed(Power::Off)) => Sleeping(Depth::Stopped),
    };

    let now = if let Event::Observed(fact) = event { fact } else { state.power() };
    let pages_out = next.depth() == Some(Depth::PagedOut) && state.depth() != next.depth();
    let effects: &[Effect] = match (now, next.power()) {
        _ if next == Destroyed => &[Effect::Destroy],
        (Power::On, Power::Frozen) if pages_out => &[Effect::Freeze, Effect::PageOut],
        (Power::Frozen, Power::Frozen) if pages_out => &[Effect::PageOut],
        (Power::On, Power::Frozen) => &[Effect::Freeze],
        (Power::Frozen, Power::On) => &[Effect::Thaw],
        (Power::On | Power::Frozen, Power::Off) => &[Effect::Stop],
        (Power::Off, Power::On) => &[Effect::Boot],
        _ => &[],
    };
    Some(Plan { next, effects })
}

/// Where idleness leads.
pub(crate) fn resting(class: Class, depth: Depth) -> State {
    if class == Class::Workspace { State::Sleeping(depth) } else { State::Parked(depth) }
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Creating => "creating",
            Self::Running => "running",
            Self::Sleeping(_) => "sleeping",
            Self::Parked(_) => "parked",
            Self::Failed => "failed",
            Self::Destroying => "destroying",
            Self::Destroyed => "destroyed",
        }
    }

    pub fn depth(self) -> Option<Depth> {
        match self {
            Self::Sleeping(depth) | Self::Parked(depth) => Some(depth),
            _ => None,
        }
    }

    pub fn is_doomed(self) -> bool {
        matches!(self, Self::Destroying | Self::Destroyed)
    }

    pub(crate) fn has_files(self) -> bool {
        matches!(self, Self::Running | Self::Sleeping(_) | Self::Parked(_))
    }

    /// The same kind of rest, at another depth.
    pub(crate) fn at(self, depth: Depth) -> Self {
        if matches!(self, Self::Parked(_)) { Self::Parked(depth) } else { Self::Sleeping(depth) }
    }

    /// The inverse of `name` and `depth`.
    pub(crate) fn parse(name: &str, depth: Option<Depth>) -> Option<Self> {
        let candidates = match depth {
            Some(depth) => &[Self::Sleeping(depth), Self::Parked(depth)][..],
            None => &[Self::Creating, Self::Running, Self::Failed, Self::Destroying, Self::Destroyed],
        };
        candidates.iter().copied().find(|state| state.name() == name)
    }

    pub(crate) fn power(self) -> Power {
        match (self, self.depth()) {
            (Self::Running, _) => Power::On,
            (_, Some(Depth::Frozen | Depth::PagedOut)) => Power::Frozen,
            _ => Power::Off,
        }
    }
}

impl Depth {
    pub fn parse(text: &str) -> Option<Self> {
        [Self::Frozen, Self::PagedOut, Self::Stopped].into_iter().find(|depth| depth.as_str() == text)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Frozen => "frozen",
            Self::PagedOut => "paged_out",
            Self::Stopped => "stopped",
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::Depth::{Frozen, PagedOut, Stopped};
    use super::Event::{Observed, Owner, Traffic};
    use super::State::*;
    use super::*;

    #[test]
    fn the_two_classes_differ_as_documented() {
        let next = |class, state, event| plan(class, state, event).map(|plan| plan.next);
        for (state, event, ephemeral, workspace) in [
            (Running, Owner(Action::Sleep(Frozen)), Some(Parked(Frozen)), Some(Sleeping(Frozen))),
            (Running, Owner(Action::Pause), Some(Parked(Frozen)), Some(Sleeping(Frozen))),
            (Parked(PagedOut), Observed(Power::Frozen), Some(Parked(PagedOut)), Some(Parked(PagedOut))),
            (Running, Owner(Action::Park), Some(Parked(Frozen)), Some(Parked(Frozen))),
            (Running, Owner(Action::Stop), Some(Destroyed), Some(Parked(Stopped))),
            (Running, Observed(Power::Off), Some(Failed), Some(Sleeping(Stopped))),
            (Parked(Frozen), Observed(Power::Off), Some(Failed), Some(Parked(Stopped))),
            (Parked(Stopped), Observed(Power::Off), Some(Parked(Stopped)), Some(Parked(Stopped))),
            (Parked(Frozen), Traffic, None, None),
            (Parked(Stopped), Owner(Action::Resume), Some(Running), Some(Running)),
            (Parked(Frozen), Owner(Action::Restart), None, None),
            (Creating, Observed(Power::On), Some(Destroyed), Some(Destroyed)),
        ] {
            assert_eq!(next(Class::Ephemeral, state, event), ephemeral, "ephemeral {state:?} {event:?}");
            assert_eq!(next(Class::Workspace, state, event), workspace, "workspace {state:?} {event:?}");
        }
    }

    fn events() -> impl Strategy<Value = Vec<Event>> {
        use Action::{Park, Pause, Restart, Resume, Sleep, Stop};
        let mut all =
            [Sleep(Frozen), Sleep(PagedOut), Sleep(Stopped), Pause, Park, Resume, Restart, Stop].map(Owner).to_vec();
        all.extend([PagedOut, Stopped].map(Event::Sink));
        all.extend([Traffic, Observed(Power::On), Observed(Power::Frozen), Observed(Power::Off)]);
        prop::collection::vec(prop::sample::select(all), 0..30)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn effects_are_possible_and_leave_the_processes_as_the_state_says(workspace: bool, events in events()) {
            let class = if workspace { Class::Workspace } else { Class::Ephemeral };
            let (mut state, mut power) = (Running, Power::On);
            for event in events {
                let Some(Plan { next, effects }) = plan(class, state, event) else { continue };
                if let Observed(fact) = event {
                    power = fact;
                }
                for effect in effects {
                    power = match (power, effect) {
                        (Power::Off, Effect::Boot) | (Power::Frozen, Effect::Thaw) => Power::On,
                        (Power::On, Effect::Freeze) | (Power::Frozen, Effect::PageOut) => Power::Frozen,
                        (Power::On | Power::Frozen, Effect::Stop) | (_, Effect::Destroy) => Power::Off,
                        impossible => panic!("{impossible:?} from {state:?} on {event:?}"),
                    };
                }
                prop_assert_eq!(power, next.power());
                if next.depth() == Some(PagedOut) {
                    let stayed_out = state.depth() == Some(PagedOut) && effects.is_empty();
                    prop_assert!(stayed_out || effects.ends_with(&[Effect::PageOut]));
                }
                prop_assert_eq!(State::parse(next.name(), next.depth()), Some(next));
                if workspace {
                    prop_assert!(!matches!(next, Failed | Destroyed), "only destroy ends a workspace");
                } else {
                    prop_assert!(!matches!(next, Sleeping(_)), "traffic never wakes an ephemeral sandbox");
                }
                if matches!((state, next), (Parked(_), Running | Sleeping(_))) {
                    prop_assert_eq!(event, Owner(Action::Resume));
                }
                state = next;
            }
        }
    }
}
