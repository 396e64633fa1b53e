//! Counts the requests for documents that are under way, and holds new ones back during a handover.
//!
//! A handover would interrupt an open durable write, whose client could not tell if it had happened.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::change::PartitionId;
use crate::sync::Arc;

#[derive(Debug)]
pub(in crate::net) struct Gate(watch::Sender<GateState>);

#[derive(Debug)]
struct GateState {
    paused: BTreeSet<PartitionId>,
    /// How many requests each partition has under way.
    under_way: Vec<u32>,
    /// How many requests have ever been admitted.
    admitted: u64,
}

/// One request is under way until this is dropped.
#[derive(Debug)]
pub(in crate::net) struct Admission(Arc<Gate>, PartitionId);

/// Some partitions admit no request until this is dropped.
#[derive(Debug)]
pub(in crate::net) struct Pause(Arc<Gate>);

impl Gate {
    pub(in crate::net) fn new(partitions: u16) -> Arc<Self> {
        Arc::new(Self(watch::Sender::new(GateState {
            paused: BTreeSet::new(),
            under_way: vec![0; partitions.into()],
            admitted: 0,
        })))
    }

    /// Waits until `partition` is not paused. The future is safe to cancel.
    pub(in crate::net) async fn admit(self: &Arc<Self>, partition: PartitionId) -> Admission {
        loop {
            let mut is_admitted = false;
            self.0.send_if_modified(|state| {
                is_admitted = !state.paused.contains(&partition);
                state.under_way[usize::from(partition)] += u32::from(is_admitted);
                state.admitted += u64::from(is_admitted);
                false
            });
            if is_admitted {
                return Admission(Arc::clone(self), partition);
            }
            let mut states = self.0.subscribe();
            let _ = states.wait_for(|it| !it.paused.contains(&partition)).await;
        }
    }

    /// Pauses `partitions`, and waits for their requests to end. A client that reads no replies can
    /// keep one under way, so it waits no longer than `limit`. There is one pause at a time.
    pub(in crate::net) async fn pause(
        self: &Arc<Self>,
        partitions: BTreeSet<PartitionId>,
        limit: Duration,
    ) -> Pause {
        self.0.send_modify(|state| state.paused = partitions);
        let (pause, mut states) = (Pause(Arc::clone(self)), self.0.subscribe());
        let is_idle = |it: &GateState| {
            it.paused
                .iter()
                .all(|&id| it.under_way[usize::from(id)] == 0)
        };
        let _ = tokio::time::timeout(limit, states.wait_for(is_idle)).await;
        pause
    }

    /// Waits until no request has come for `quiet`, or else for `limit`.
    pub(in crate::net) async fn wait_until_quiet(&self, quiet: Duration, limit: Duration) {
        let (deadline, mut seen) = (Instant::now() + limit, 0);
        while Instant::now() < deadline {
            let admitted = self.0.borrow().admitted;
            if std::mem::replace(&mut seen, admitted) == admitted {
                return;
            }
            tokio::time::sleep(quiet).await;
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.0.0.send_if_modified(|state| {
            let count = &mut state.under_way[usize::from(self.1)];
            *count -= 1;
            *count == 0 && state.paused.contains(&self.1)
        });
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        self.0.0.send_modify(|state| state.paused.clear());
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_pause_waits_for_its_own_partitions_and_holds_only_those_back() {
        let gate = Gate::new(2);
        let (first, _other) = (gate.admit(0).await, gate.admit(1).await);
        let mut pausing = pin!(gate.pause([0].into(), Duration::from_secs(1)));
        assert!(pausing.as_mut().now_or_never().is_none());
        let mut held = pin!(gate.admit(0));
        assert!(held.as_mut().now_or_never().is_none());
        assert!(gate.admit(1).now_or_never().is_some());

        drop(first);
        let pause = pausing.now_or_never().unwrap();
        assert!(held.as_mut().now_or_never().is_none());
        drop(pause);
        assert!(held.now_or_never().is_some());
    }
}
