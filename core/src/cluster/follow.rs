//! Decides whether a copy may be made to follow a source, for `commands::follow`.
//!
//! The step only sets the source. The replica checks that source again before it discards anything.

use super::compare::{are_related, held_through};
use super::copies::{NodeCopy, PlannedStep};
use super::error::RoleError;
use super::report::Report;
use super::role::Role;
use super::state::AcceptedLoss;
use super::step::{RoleStep, require};
use super::stream::check_source;

/// Which copies on a node a `follow` command changes, and what it checks first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "net", serde(rename_all = "snake_case"))]
pub enum FollowMode {
    /// Replicas change their source, without contacting it. Any other copy is refused.
    Replicas,
    /// Replicas change their source. A former active copy becomes a replica if the source has
    /// replaced it, and is refused if the source has not, or cannot be reached.
    Rejoin,
    /// As `Rejoin`, but a copy is left as it is where the source is not active.
    WhereActive,
    /// As `WhereActive`, and whatever the source lacks is discarded.
    AcceptingLoss,
    /// The source is the one that a node is given at every start. That must not undo a move or a
    /// promotion, so it applies only to replicas with no source, and to copies that it has
    /// replaced.
    ByDefault,
}

/// Returns the step that makes `copy` follow `address`, or `None` to leave the copy as it is.
/// `source` is the report from that address, or the reason why there is none.
pub(super) fn follow(
    copy: &NodeCopy<'_>,
    address: &str,
    source: Result<&Report, &RoleError>,
    mode: FollowMode,
) -> Result<Option<PlannedStep>, RoleError> {
    let report = copy.report;
    let planned = Some(copy.plan_to_follow(Some(address)));
    match (mode, source) {
        (FollowMode::ByDefault, _) if !report.is_open => Ok(None),
        _ if !report.is_open => Err(RoleError::OutOfService),
        (FollowMode::Replicas, _) => {
            require(report.follows(), RoleError::NotAReplica).map(|()| planned)
        }
        (FollowMode::ByDefault, _) if report.follows() => {
            Ok(planned.filter(|_| report.source().is_none()))
        }
        (FollowMode::ByDefault, source) => {
            must_follow_default(report, source).map(|must| planned.filter(|_| must))
        }
        // A replica checks its source again before it discards anything.
        (FollowMode::Rejoin, _) if report.follows() => Ok(planned),
        (FollowMode::Rejoin, Err(_)) if report.is_unused() => Ok(planned),
        (_, Err(error)) => Err(error.clone()),
        (_, Ok(source)) if !report.follows() && !source.is_active() => {
            // The source of a move is left alone, so that the move can finish.
            let may_stay = mode != FollowMode::Rejoin || report.state.moving_to.is_some();
            require(may_stay, RoleError::NotReplaced).map(|()| None)
        }
        (_, Ok(source)) => match check_source(report, source) {
            Ok(()) => Ok(planned),
            Err(_) if mode == FollowMode::AcceptingLoss && source.is_open => {
                Ok(Some(copy.plan(accept_loss(report, address, source))))
            }
            Err(RoleError::SourceBehind) => Ok(planned),
            Err(refusal) => Err(refusal),
        },
    }
}

/// Whether a copy that is not a replica must become one, to follow its node's default source.
fn must_follow_default(
    copy: &Report,
    source: Result<&Report, &RoleError>,
) -> Result<bool, RoleError> {
    let is_related = source.is_ok_and(|source| are_related(copy, source));
    let has_no_past = copy.state.history_term == 0 && !copy.membership.has_other_copies();
    if copy.is_active() && has_no_past && !is_related {
        // The copy was created active, and would be a second active copy beside its source.
        let refusal = source.map_or_else(Clone::clone, |_| RoleError::Unrelated);
        return require(copy.is_unused(), refusal).map(|()| true);
    }
    let Some(source) = source.ok().filter(|source| source.is_active()) else {
        return Ok(false);
    };
    // Both were active in one term, as after a promotion under format 1, which had no terms. They
    // may not be peers of each other, so nothing else would stop either.
    if is_related && copy.state.role == Role::Active && source.state.term == copy.state.term {
        return check_source(copy, source).map(|()| true);
    }
    Ok(source.state.term > copy.state.history_term && check_source(copy, source).is_ok())
}

/// Returns a step that accepts the loss of what `source` lacks now, and of no more than that.
pub(super) fn accept_loss(copy: &Report, address: &str, source: &Report) -> RoleStep {
    let consent = AcceptedLoss {
        branch: source.state.failover.newest_uuid(),
        keeps: held_through(source, copy).min(copy.high),
    };
    RoleStep::Follow {
        source: Some(address.to_owned()),
        high: copy.high,
        consent: Some((consent, source.state.history_term)),
    }
}
