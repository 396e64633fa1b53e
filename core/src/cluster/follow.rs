//! Whether a copy may be told to follow a source.

use super::compare::{are_related, held};
use super::error::RoleError;
use super::report::Report;
use super::role::Role;
use super::state::Consent;
use super::step::{Step, require};
use super::stream::check_source;
use super::survey::{Copy, Planned};

/// What is asked of the copies on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "net", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "net", serde(rename_all = "snake_case"))]
pub enum Follow {
    /// Replicas change their source, which is not asked. Any other copy is refused.
    Replicas,
    /// Replicas change their source, and a copy that was active becomes a replica if the source has
    /// replaced it. It is refused if that is not so, or cannot be asked.
    Rejoin,
    /// As `Rejoin`, but a copy is left as it is where the source is not active.
    WhereActive,
    /// As `WhereActive`, and whatever the source lacks is given up.
    AcceptingLoss,
    /// The source that a node is given at every start. It must not undo a move or a promotion, so
    /// it is only for replicas that have no source, and for copies that it has replaced.
    ByDefault,
}

/// `source` is the report from `address`, or why there is none. `None` leaves the copy as it is.
pub(super) fn follow(
    copy: &Copy<'_>,
    address: &str,
    source: Result<&Report, &RoleError>,
    mode: Follow,
) -> Result<Option<Planned>, RoleError> {
    let report = copy.report;
    let planned = Some(copy.plan_to_follow(Some(address)));
    match (mode, source) {
        (Follow::ByDefault, _) if !report.is_open => Ok(None),
        _ if !report.is_open => Err(RoleError::OutOfService),
        (Follow::Replicas, _) => {
            require(report.follows(), RoleError::NotAReplica).map(|()| planned)
        }
        (Follow::ByDefault, _) if report.follows() => {
            Ok(planned.filter(|_| report.source().is_none()))
        }
        (Follow::ByDefault, source) => {
            yields_by_default(report, source).map(|it| planned.filter(|_| it))
        }
        // A replica judges its source again before it gives anything up.
        (Follow::Rejoin, _) if report.follows() => Ok(planned),
        (Follow::Rejoin, Err(_)) if report.is_unused() => Ok(planned),
        (_, Err(silence)) => Err(silence.clone()),
        (_, Ok(source)) if !report.follows() && !source.is_active() => {
            // The source of a move is left for that to finish.
            let may_stay = mode != Follow::Rejoin || report.state.moving_to.is_some();
            require(may_stay, RoleError::NotReplaced).map(|()| None)
        }
        (_, Ok(source)) => match check_source(report, source) {
            Ok(()) => Ok(planned),
            Err(_) if mode == Follow::AcceptingLoss && source.is_open => {
                Ok(Some(accept_loss(copy, address, source)))
            }
            Err(RoleError::SourceBehind) => Ok(planned),
            Err(refusal) => Err(refusal),
        },
    }
}

/// Whether a copy that is not a replica becomes one, for the source that its node is always given.
fn yields_by_default(
    copy: &Report,
    source: Result<&Report, &RoleError>,
) -> Result<bool, RoleError> {
    let is_related = source.is_ok_and(|source| are_related(copy, source));
    let has_no_past = copy.state.history_term == 0 && !copy.membership.has_other_copies();
    if copy.is_active() && has_no_past && !is_related {
        // It was created active, and would be a second active copy beside its source.
        let refusal = source.map_or_else(Clone::clone, |_| RoleError::Unrelated);
        return require(copy.is_unused(), refusal).map(|()| true);
    }
    let Some(source) = source.ok().filter(|source| source.is_active()) else {
        return Ok(false);
    };
    // Both were active in one term, as after a promotion under format 1, which had none. They may
    // not know each other, so nothing else would stop either.
    if is_related && copy.state.role == Role::Active && source.state.term == copy.state.term {
        return check_source(copy, source).map(|()| true);
    }
    Ok(source.state.term > copy.state.history_term && check_source(copy, source).is_ok())
}

/// The consent is recorded only if there is a loss now, and covers no more than that.
fn accept_loss(copy: &Copy<'_>, address: &str, source: &Report) -> Planned {
    let consent = Consent {
        branch: source.state.failover.newest_uuid(),
        keeps: held(source, copy.report).min(copy.report.high),
    };
    copy.plan(Step::Follow {
        source: Some(address.to_owned()),
        high: copy.report.high,
        consent: Some((consent, source.state.history_term)),
    })
}
