//! The call that a host's test makes. It explores each race on an OS thread of its own, and waits.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::failure::{self, CheckProgress, CommitRule, RaceFailure, or_fail};
use super::race::RaceExplorer;
use super::races::RACES;
use super::{HostOpener, MapHost, StoreHost, map_host, store_host};
use crate::store_api::BoxError;
use crate::sync::{Arc, OnceLock, schedule};

const MIN_STACK_BYTES: usize = 64 << 10;

/// Runs a host's commit path in many schedules of a few small races.
///
/// A check blocks until it has tried them all, or one has failed. It installs a panic hook, ahead of
/// the one that is there, which acts only on the check's own OS thread. After a failure that thread
/// may stay blocked, and the host that it has may never be dropped.
#[derive(Clone, Debug)]
#[must_use]
pub struct RaceCheck {
    preemptions: u8,
    stack_bytes: usize,
    schedule_timeout: Duration,
}

impl Default for RaceCheck {
    fn default() -> Self {
        Self {
            preemptions: 2,
            stack_bytes: 1 << 20,
            schedule_timeout: Duration::from_secs(30),
        }
    }
}

impl RaceCheck {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many times in one schedule a thread that could go on is made to wait: 2 by default. Each
    /// one more takes several times as long. `LOOM_MAX_PREEMPTIONS` can raise it.
    pub fn preemptions(mut self, preemptions: u8) -> Self {
        self.preemptions = preemptions;
        self
    }

    /// The stack of each thread that calls the host: 1 MiB by default, and at least 64 KiB.
    pub fn stack_bytes(mut self, stack_bytes: usize) -> Self {
        self.stack_bytes = stack_bytes.max(MIN_STACK_BYTES);
        self
    }

    /// How long one schedule may take before it counts as blocked on a lock that loom does not
    /// know: 30 seconds by default.
    pub fn schedule_timeout(mut self, schedule_timeout: Duration) -> Self {
        self.schedule_timeout = schedule_timeout;
        self
    }

    /// Checks a host with a store of its own, and returns the number of schedules. `create` runs
    /// under loom, once for each.
    ///
    /// # Errors
    ///
    /// At the first schedule in which the host breaks a rule, fails, panics or blocks for ever.
    pub fn store<H: StoreHost>(
        &self,
        create: impl Fn() -> Result<H, BoxError> + Send + Sync + 'static,
    ) -> Result<u64, RaceFailure> {
        self.run(move || create().map(store_host::opener))
    }

    /// As [`store`](Self::store), for a host with a map. Open a real database once, outside `create`.
    ///
    /// # Errors
    ///
    /// As `store`, or if the map has rows.
    pub fn map<H: MapHost>(
        &self,
        create: impl Fn() -> Result<H, BoxError> + Send + Sync + 'static,
    ) -> Result<u64, RaceFailure> {
        self.run(move || map_host::opener(create()?))
    }

    fn run(
        &self,
        create: impl Fn() -> Result<HostOpener, BoxError> + Send + Sync + 'static,
    ) -> Result<u64, RaceFailure> {
        let explorer = RaceExplorer {
            preemptions: Some(self.preemptions.into()),
            stack_bytes: Some(self.stack_bytes),
            on_panic: failure::fail_on_panic,
        };
        let (caller, progress) = mpsc::sync_channel(1);
        let (create, steps) = (Arc::new(create), Arc::new(OnceLock::new()));
        let thread_steps = Arc::clone(&steps);
        let spawned = std::thread::Builder::new().spawn(move || {
            failure::report_to(caller);
            thread_steps.get_or_init(schedule::steps);
            let schedules = RACES.map(|(name, set_up)| {
                let create = Arc::clone(&create);
                explorer.explore(move |race| {
                    if !failure::report(CheckProgress::Schedule(name)) {
                        failure::block_for_ever();
                    }
                    set_up(race, &or_fail("creating the host", create()));
                    schedule::enable_switch_points();
                })
            });
            // The caller may go on to delete the files of a database that this holds.
            drop(create);
            failure::report(CheckProgress::Passed(schedules.iter().sum()));
        });
        let mut race = RACES[0].0;
        let (rule, finding) = loop {
            match progress.recv_timeout(self.schedule_timeout) {
                Ok(CheckProgress::Schedule(name)) => race = name,
                Ok(CheckProgress::Passed(schedules)) => return Ok(schedules),
                Ok(CheckProgress::Failed(rule, finding)) => break (rule, finding),
                Err(RecvTimeoutError::Timeout) => {
                    let timeout = self.schedule_timeout;
                    let finding = format!("a thread blocked outside loom for {timeout:?}");
                    break (CommitRule::LoomLocks, finding);
                }
                Err(RecvTimeoutError::Disconnected) => {
                    let finding = match spawned {
                        Ok(_) => "the check's thread panicked".to_owned(),
                        Err(error) => format!("the check's thread did not start: {error}"),
                    };
                    break (CommitRule::NoFailure, finding);
                }
            }
        };
        Err(RaceFailure {
            rule,
            race,
            finding,
            schedule: steps
                .get()
                .map_or_else(Vec::new, |steps| steps.lock().clone()),
        })
    }
}
