//! The copies of one partition as a command sees them, and the checks of one against the rest.
//!
//! `commands` builds the list from the nodes' reports, and the planning functions read it.

use super::compare::{are_related, lacks};
use super::error::RoleError;
use super::report::Report;
use super::step::{Precondition, RoleStep};

/// The index of the node that runs the command.
pub(super) const OWN: usize = 0;

/// One node's copy of a partition.
#[derive(Clone, Copy, Debug)]
pub(super) struct NodeCopy<'a> {
    /// The node's index among those that have answered the command.
    pub(super) node: usize,
    pub(super) name: &'a str,
    /// The address by which the command reaches the node. The local node may not know its own.
    pub(super) address: Option<&'a str>,
    /// Every address at which the node has answered.
    pub(super) aliases: &'a [String],
    /// Whether the command was given this node, as opposed to finding it among the peers.
    pub(super) is_named: bool,
    pub(super) report: &'a Report,
}

/// A step, and the node that is to apply it.
#[derive(Clone, Debug)]
pub(super) struct PlannedStep {
    pub(super) node: usize,
    pub(super) expected: Precondition,
    pub(super) step: RoleStep,
}

impl<'a> NodeCopy<'a> {
    pub(super) fn plan(&self, step: RoleStep) -> PlannedStep {
        PlannedStep {
            node: self.node,
            expected: Precondition::of(self.report),
            step,
        }
    }

    /// Returns the step that makes this copy follow `source`, with no loss accepted.
    pub(super) fn plan_to_follow(&self, source: Option<&str>) -> PlannedStep {
        self.plan(RoleStep::Follow {
            source: source.map(String::from),
            high: self.report.high,
            consent: None,
        })
    }

    /// Returns the address at which this copy reaches `other`. The command may use another.
    pub(super) fn address_of(&self, other: &Self) -> Option<&'a str> {
        let known = self.report.membership.address_of(other.name);
        if self.node != OWN {
            return known.or(other.address);
        }
        // The saved addresses may be stale. The local node has just tried its own, so check them.
        let works = |address: &&str| other.aliases.iter().any(|alias| alias == address);
        let remembered = self.report.source().into_iter().chain(known).find(works);
        remembered.or(other.address)
    }

    /// Returns `copies` without this one.
    pub(super) fn others<'b>(&self, copies: &'b [Self]) -> impl Iterator<Item = &'b Self> {
        copies.iter().filter(|other| other.node != self.node)
    }

    /// Fails if `copies` has one with changes that this one lacks.
    pub(super) fn check_lacks_nothing(&self, copies: &[Self]) -> Result<(), RoleError> {
        let mut others = self.others(copies);
        match others.find(|other| lacks(self.report, other.report).is_some()) {
            Some(ahead) => Err(RoleError::Behind(ahead.name.to_owned())),
            None => Ok(()),
        }
    }

    /// Fails if another of `copies` is active, has granted a later term, or is ahead of this one.
    pub(super) fn check_may_be_active(&self, copies: &[Self]) -> Result<(), RoleError> {
        let others = || self.others(copies);
        if let Some(rival) = others().find(|other| other.report.is_active()) {
            return Err(RoleError::ActiveElsewhere(rival.name.to_owned()));
        }
        let is_later = |other: &Self| {
            other.report.state.term > self.report.state.term
                && are_related(self.report, other.report)
        };
        match others().any(is_later) {
            true => Err(RoleError::Superseded),
            false => self.check_lacks_nothing(copies),
        }
    }
}

/// Drops the peers that are out of service, or whose address now holds unrelated data.
///
/// An active copy is kept, because it may be a peer that has come back with an empty store.
pub(super) fn retain_relevant(mut copies: Vec<NodeCopy<'_>>) -> Vec<NodeCopy<'_>> {
    let named = copies.iter().filter(|copy| copy.is_named);
    let named = Vec::from_iter(named.map(|copy| copy.report));
    copies.retain(|copy| {
        let is_related = || named.iter().any(|named| are_related(named, copy.report));
        copy.is_named || (copy.report.is_open && (copy.report.is_active() || is_related()))
    });
    copies
}

/// Returns a named copy for each report.
#[cfg(test)]
pub(super) fn named(reports: &[Report]) -> Vec<NodeCopy<'_>> {
    let copy = |(node, report)| NodeCopy {
        node,
        name: ["a", "b", "c"][node],
        address: None,
        aliases: &[],
        is_named: true,
        report,
    };
    reports.iter().enumerate().map(copy).collect()
}
