//! What a subscriber must do before it may go on. Local and remote subscriptions both insist on it,
//! so that a loop which ignores an event gets an error, and never a wrong result.

use crate::event::{Event, RecvError, Rollback};
use crate::history::Position;
use crate::notice::Unread;

use super::ResumeError;

#[derive(Debug, Default)]
pub(crate) struct RequiredActions {
    /// The rollback that it has yet to answer.
    rollback: Option<Rollback>,
    unread: Unread,
}

impl RequiredActions {
    /// Call before each read.
    #[inline]
    pub(crate) fn check(&mut self) -> Result<(), RecvError> {
        if let Some(rollback) = self.rollback {
            return Err(RecvError::MustResume(rollback));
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

    /// Call with each event that is handed out.
    #[inline]
    pub(crate) fn note(&mut self, event: &mut Event) {
        match event {
            Event::Batch(batch) => batch.report_to(&self.unread),
            Event::Rollback(rollback) => self.rollback = Some(*rollback),
            Event::End(end) => end.report_to(&self.unread),
        }
    }

    /// Takes `position` as the answer to the rollback. `current` is where its stream stands.
    pub(crate) fn resume(
        &mut self,
        current: Option<&Position>,
        position: &Position,
    ) -> Result<(), ResumeError> {
        let partition = position.partition();
        let pending = self.rollback.filter(|it| it.partition == partition);
        let (rollback, current) =
            (pending.zip(current)).ok_or(ResumeError::NotRolledBack(partition))?;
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
