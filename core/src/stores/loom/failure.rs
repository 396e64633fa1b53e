//! What a failed check returns, and how that gets from loom's OS thread to the caller.
//!
//! Loom cannot stop in mid-schedule: unwinding drops the engine, which calls loom again and may abort
//! the process. So the thread that finds a failure reports it, and then blocks for ever.

use std::cell::OnceCell;
use std::fmt;
use std::sync::mpsc::SyncSender;

use super::race::{ON_PANIC, numbered, print_schedule};
use crate::partition::Unavailable;
use crate::store_api::{BoxError, with_causes};
use crate::sync::halt_at_next_call;

/// A schedule in which the host broke a rule. `Debug` prints the same text as `Display`, so that
/// `unwrap` does.
#[derive(Clone, thiserror::Error)]
#[error(
    "{rule}.\nBut in the race of {race}, {finding}. The schedule:{}",
    numbered(schedule)
)]
#[non_exhaustive]
pub struct RaceFailure {
    /// The rule that was broken.
    pub rule: CommitRule,
    /// Who raced.
    pub race: &'static str,
    /// What the check saw.
    pub finding: String,
    /// What each thread did, in order.
    pub schedule: Vec<String>,
}

impl fmt::Debug for RaceFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Gives each rule one sentence, as both its documentation and its message.
macro_rules! rules {
    ($($name:ident: $sentence:literal,)*) => {
        /// Something that a host must do in every schedule. It displays as a sentence that says what.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum CommitRule {
            $(#[doc = concat!($sentence, ".")] $name,)*
        }

        impl fmt::Display for CommitRule {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$name => $sentence,)*
                })
            }
        }
    };
}

rules! {
    CommitBeforePublish: "Commit before `publish`, so that every later view or snapshot has the change",
    HoldTheLock: "Hold one lock from `begin` until `publish` returns, and take it in `Store::writer` too",
    SyncBeforeDurable: "Take the sync point before the sync, and publish as `Synced` only after one",
    ReportEverything: "Publish every commit, and report every sync with `mark_durable`",
    FixedView: "A view or a snapshot has each commit as it was staged, and later ones do not change it",
    NoDeadlock: "Take locks in one order, and none that the calling thread may hold already",
    LoomLocks: "A lock that is held across a call to the engine, or by a view or a snapshot, must be loom's",
    NoFailure: "The host's calls neither fail nor panic",
}

/// What loom's OS thread tells the caller.
pub(super) enum CheckProgress {
    /// A schedule of this race has begun.
    Schedule(&'static str),
    Failed(CommitRule, String),
    Passed(u64),
}

thread_local!(static CALLER: OnceCell<SyncSender<CheckProgress>> = const { OnceCell::new() });

/// Sends this OS thread's reports to `caller`.
pub(super) fn report_to(caller: SyncSender<CheckProgress>) {
    CALLER.with(|cell| _ = cell.set(caller));
}

/// Returns whether the caller was still waiting.
pub(super) fn report(progress: CheckProgress) -> bool {
    CALLER.with(|caller| {
        caller
            .get()
            .is_some_and(|caller| caller.send(progress).is_ok())
    })
}

pub(super) fn fail(rule: CommitRule, finding: String) -> ! {
    report(CheckProgress::Failed(rule, finding));
    block_for_ever()
}

pub(super) fn block_for_ever() -> ! {
    loop {
        std::thread::park();
    }
}

/// Returns the value, or fails the check because `what` has failed.
pub(super) fn or_fail<T>(what: &str, result: Result<T, impl Into<BoxError>>) -> T {
    result.unwrap_or_else(|error| {
        let cause = with_causes(&*error.into());
        // The host may have wrapped the engine's error in any way, so only its text is compared.
        let partition = super::PARTITION;
        if cause.contains(&Unavailable::Busy { partition }.to_string()) {
            let finding = format!("{what} got the lock while another transaction was unpublished");
            fail(CommitRule::HoldTheLock, finding);
        }
        fail(CommitRule::NoFailure, format!("{what} failed: {cause}"))
    })
}

/// A panic hook that blocked would keep the test harness from exiting, so the unwinding is halted
/// instead.
pub(super) fn fail_on_panic(message: &str) {
    halt_at_next_call();
    // A destructor of the host's may still call loom, and abort the process before the caller prints.
    ON_PANIC.set(Some(print_schedule));
    report(if message.starts_with("deadlock; threads") {
        let finding = "each thread that has not finished waits for a lock";
        CheckProgress::Failed(CommitRule::NoDeadlock, finding.to_owned())
    } else {
        let finding = format!("a thread panicked: {message}");
        CheckProgress::Failed(CommitRule::NoFailure, finding)
    });
}
