//! What a partition needs in order to move here, judged by how it stands on both nodes.

use crate::change::Seqno;
use crate::dcp::MoveStep;
use crate::partition::{PartitionInfo, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Plan {
    Take,
    /// The source has restarted, and nothing has taken its place as far as this copy knows.
    ConfirmSourceAndTake,
    /// This copy was created active, and has never been written to.
    StepDownAndTake,
    /// This copy has restarted since it took over.
    Confirm,
    Nothing,
}

pub(super) fn is_empty(info: &PartitionInfo) -> bool {
    info.high_seqno == Seqno::ZERO && info.consistent
}

/// Whether `info` knows of every restart and promotion that `other` does.
fn is_as_recent_as(info: &PartitionInfo, other: &PartitionInfo) -> bool {
    other
        .failover_log
        .first()
        .is_some_and(|newest| info.failover_log.contains(newest))
}

/// Active only because it was created so.
pub(super) fn is_unused(source: &PartitionInfo, here: &PartitionInfo) -> bool {
    here.role == Some(Role::Active) && is_empty(here) && !here.is_related_to(source)
}

/// Or else why it cannot move.
pub(super) fn plan(
    source: &PartitionInfo,
    here: &PartitionInfo,
    name: &str,
) -> Result<Plan, String> {
    let with_role = |info: &PartitionInfo, role| PartitionInfo {
        role: Some(role),
        ..info.clone()
    };
    let has_arrived = || {
        let fenced = PartitionInfo {
            moving_to: Some(name.to_owned()),
            ..with_role(source, Role::Dead)
        };
        let has_yielded =
            source.moving_to == fenced.moving_to || source.role == Some(Role::Replica);
        has_yielded
            && MoveStep::of(&fenced, &with_role(here, Role::Active), name) == MoveStep::Arrived
    };
    let plan = match MoveStep::of(source, here, name) {
        MoveStep::NotStarted | MoveStep::DestinationPending | MoveStep::SourceFenced => Plan::Take,
        MoveStep::Arrived => Plan::Nothing,
        MoveStep::Finished if is_as_recent_as(here, source) => Plan::Nothing,
        _ if source.unconfirmed && here.role.is_some_and(Role::follows) => {
            Plan::ConfirmSourceAndTake
        }
        _ if is_unused(source, here) && source.role == Some(Role::Active) => Plan::StepDownAndTake,
        _ if here.unconfirmed && has_arrived() => Plan::Confirm,
        _ => return Err(standings(source, here)),
    };
    // The source may be an old active node, whose replica has gone on with its successor.
    let takes = matches!(plan, Plan::Take | Plan::ConfirmSourceAndTake);
    if takes && !is_empty(here) && !is_as_recent_as(source, here) {
        return Err(
            "the destination has followed a history that the source lacks, and would lose it"
                .to_owned(),
        );
    }
    Ok(plan)
}

pub(super) fn standings(source: &PartitionInfo, here: &PartitionInfo) -> String {
    let describe = |info: &PartitionInfo| match (info.role, &info.moving_to) {
        _ if info.unconfirmed => "waiting to be confirmed as active".to_owned(),
        (Some(_), Some(node)) => format!("moving to {node:?}"),
        (Some(role), None) => role.to_string(),
        (None, _) => "out of service".to_owned(),
    };
    format!(
        "it is {} at the source and {} at the destination",
        describe(source),
        describe(here)
    )
}
