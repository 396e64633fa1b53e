//! The controller's part in moving a partition: finding how far the move has got, and finishing or
//! undoing it. The takeover itself runs between a producer and a consumer. To fence a copy is to
//! stop it from accepting writes, or a handover.

use crate::change::PartitionId;
use crate::cluster::compare::held_through_log;
use crate::cluster::{Precondition, Report, Role, RoleStep, step};
use crate::engine::Engine;
use crate::history::FailoverLog;
use crate::partition::{AdminError, ConsumerAction, PartitionInfo, StateChange};

/// How far a move has got. No step has two active copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MoveStep {
    /// The source is active, and the destination is a replica.
    NotStarted,
    /// The source is still active, and the destination is pending. Take over again, or undo.
    DestinationPending,
    /// Neither is active. Take over again, from a consumer of the same name, or undo.
    SourceFenced,
    /// The destination is active, with all that the source had. Finish the move.
    Arrived,
    /// The destination is active, and the source is a replica.
    Finished,
    /// The two are in roles, or on histories, that no move between them leads to.
    Unrelated,
}

impl MoveStep {
    /// Works out the step from each side's state, because a takeover stream can end well without
    /// having had any effect: a consumer accepts, and ignores, all that follows a close. `name` is
    /// the name of the destination's consumer. Never blocks.
    pub fn of(source: &PartitionInfo, destination: &PartitionInfo, name: &str) -> Self {
        let follows = destination.role.is_some_and(Role::follows);
        match (
            source.role,
            source.moving_to.as_deref() == Some(name),
            destination.role,
        ) {
            (Some(Role::Active), _, Some(Role::Replica)) => Self::NotStarted,
            (Some(Role::Active), _, Some(Role::Pending)) => Self::DestinationPending,
            (Some(Role::Dead), true, _) if follows => Self::SourceFenced,
            (Some(Role::Dead), true, Some(Role::Active)) if has_all_of(destination, source) => {
                Self::Arrived
            }
            (Some(Role::Replica), _, Some(Role::Active)) => Self::Finished,
            _ => Self::Unrelated,
        }
    }
}

fn has_all_of(destination: &PartitionInfo, source: &PartitionInfo) -> bool {
    let [ours, theirs] = [destination, source]
        .map(|info| FailoverLog::from_branches(info.failover_log.iter().copied()));
    ours.zip(theirs).is_some_and(|(ours, theirs)| {
        ours.has_branch(theirs.newest_uuid())
            && held_through_log((&ours, destination.high_seqno), &theirs) >= source.high_seqno
    })
}

/// A move could not be finished or undone.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MoveError {
    /// The move is at a step that does not allow it. Nothing has changed.
    #[error("the move is at the step {0:?}, and {advice}", advice = advice(*.0))]
    WrongStep(MoveStep),
    /// One of the engines refused. It is safe to try again.
    #[error(transparent)]
    Admin(#[from] AdminError),
}

fn advice(step: MoveStep) -> &'static str {
    match step {
        MoveStep::NotStarted | MoveStep::DestinationPending | MoveStep::SourceFenced => {
            "cannot be finished; take over again, or undo it"
        }
        MoveStep::Arrived | MoveStep::Finished => "cannot be undone; finish it, and then move back",
        MoveStep::Unrelated => "is not one between these two; check their roles, and the name",
    }
}

/// Returns the step, and a precondition that holds while the source stays as it was just before.
fn read_step(
    source: &Engine,
    destination: &Engine,
    name: &str,
    partition: PartitionId,
) -> Result<(MoveStep, Precondition), AdminError> {
    let (from, to) = (
        source.partition(partition)?,
        destination.partition(partition)?,
    );
    let expected = Precondition::of(&Report::read(&source.internals.table, partition));
    Ok((MoveStep::of(&from.info(), &to.info(), name), expected))
}

/// Once the takeover by the consumer `name` has [arrived](MoveStep::Arrived), makes the source a
/// replica. The destination has had the source's topology since it arrived, with the two changing
/// places. Blocks on the source's store.
///
/// # Errors
///
/// If the move has not arrived, or a store fails.
pub fn finish_move(
    source: &Engine,
    destination: &Engine,
    name: &str,
    partition: PartitionId,
) -> Result<(), MoveError> {
    match read_step(source, destination, name, partition)? {
        (MoveStep::Finished, _) => Ok(()),
        (MoveStep::Arrived, expected) => {
            let (role, accepts_loss) = (Role::Replica, false);
            let change = RoleStep::SetRole { role, accepts_loss }.into_change(Some(expected));
            Ok(source.change_state(partition, change, ConsumerAction::DismissIfChanged)?)
        }
        (step, _) => Err(MoveError::WrongStep(step)),
    }
}

/// Cancels a takeover by the consumer `name` that has not arrived.
///
/// The destination is fenced first, so that no message still on its way can make it active, and
/// only then does the source start a branch and a term. Blocks on both stores.
///
/// # Errors
///
/// If the destination is active, even if it became so a moment ago, the source is moving to another
/// node, or a store fails.
pub fn undo_move(
    source: &Engine,
    destination: &Engine,
    name: &str,
    partition: PartitionId,
) -> Result<(), MoveError> {
    match read_step(source, destination, name, partition)?.0 {
        MoveStep::NotStarted | MoveStep::DestinationPending | MoveStep::SourceFenced => {
            let fence: StateChange = Box::new(|copy, _| step::cancel_takeover(copy));
            destination
                .change_state(partition, fence, ConsumerAction::Dismiss)
                .map_err(|error| match error {
                    AdminError::Refused { .. } => AdminError::Active(partition),
                    other => other,
                })?;
            let name = name.to_owned();
            let resume: StateChange =
                Box::new(move |copy, random| step::reactivate_source(copy, &name, random));
            Ok(source.change_state(partition, resume, ConsumerAction::DismissIfChanged)?)
        }
        step => Err(MoveError::WrongStep(step)),
    }
}
