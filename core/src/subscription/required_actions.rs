//! Tracks what a subscriber must do before it may read on. Local and remote subscriptions both
//! enforce this, so that a loop which ignores an event gets an error, and never a wrong result.

use crate::event::{Event, MissingVersions, RecvError, Rollback};
use crate::history::Position;
use crate::notice::UnreadNotice;

use super::ResumeError;

#[derive(Debug, Default)]
pub(crate) struct RequiredActions {
    /// The rollback that the subscriber has yet to answer.
    rollback: Option<Rollback>,
    /// The missing versions that the subscriber has yet to accept.
    missing: Option<MissingVersions>,
    unread: UnreadNotice,
}

impl RequiredActions {
    /// Fails if the subscriber has ignored an event. Call this before each read.
    #[inline]
    pub(crate) fn check(&mut self) -> Result<(), RecvError> {
        if let Some(rollback) = self.rollback {
            return Err(RecvError::MustResume(rollback));
        }
        if let Some(missing) = self.missing {
            return Err(RecvError::MissingVersions(missing));
        }
        match self.unread.take() {
            None => Ok(()),
            Some((partition, None)) => Err(RecvError::Deleted { partition }),
            Some((partition, Some(collection))) => Err(RecvError::IgnoredDrop {
                partition,
                collection,
            }),
        }
    }

    /// Records what `event` requires. Call this with each event that the subscriber gets.
    #[inline]
    pub(crate) fn note(&mut self, event: &mut Event) {
        match event {
            Event::Batch(batch) => batch.report_to(&self.unread),
            Event::Rollback(rollback) => self.rollback = Some(*rollback),
            Event::MissingVersions(missing) => self.missing = Some(*missing),
            Event::End(end) => end.report_to(&self.unread),
        }
    }

    pub(crate) fn accept_missing_versions(&mut self) {
        self.missing = None;
    }

    /// Accepts `position` as the answer to the rollback. `current` is its stream's position.
    pub(crate) fn resume(
        &mut self,
        current: Option<&Position>,
        position: &Position,
    ) -> Result<(), ResumeError> {
        let partition = position.partition();
        let (rollback, current) = match (self.rollback, current) {
            (Some(rollback), Some(current)) if rollback.partition == partition => {
                (rollback, current)
            }
            _ => return Err(ResumeError::NotRolledBack(partition)),
        };
        if !position.covers(current.filter()) {
            return Err(ResumeError::WiderFilter(partition));
        }
        if !rollback.allows(position) {
            return Err(ResumeError::NotAllowed(rollback));
        }
        self.rollback = None;
        Ok(())
    }
}
