//! The copies of one partition that a command has heard from.

use super::compare::{are_related, lacks};
use super::error::RoleError;
use super::report::Report;
use super::step::{Expected, Step};

/// The place of the node that runs the command.
pub(super) const OWN: usize = 0;

/// One node's copy of a partition.
#[derive(Clone, Copy, Debug)]
pub(super) struct Copy<'a> {
    /// The node's place among those that the command has heard from.
    pub(super) node: usize,
    pub(super) name: &'a str,
    /// How the node that runs the command reaches it. That node may not know its own.
    pub(super) address: Option<&'a str>,
    /// Every address at which it has answered.
    pub(super) aliases: &'a [String],
    /// The command was given this node. Otherwise it has found it among the peers.
    pub(super) is_named: bool,
    pub(super) report: &'a Report,
}

/// A step, and the copy that is to take it.
#[derive(Clone, Debug)]
pub(super) struct Planned {
    pub(super) node: usize,
    pub(super) expected: Expected,
    pub(super) step: Step,
}

impl<'a> Copy<'a> {
    pub(super) fn plan(&self, step: Step) -> Planned {
        Planned {
            node: self.node,
            expected: Expected::of(self.report),
            step,
        }
    }

    /// Has this copy follow `source`, with no loss accepted.
    pub(super) fn plan_to_follow(&self, source: Option<&str>) -> Planned {
        self.plan(Step::Follow {
            source: source.map(String::from),
            high: self.report.high,
            consent: None,
        })
    }

    /// The address at which this copy reaches `other`, which need not be the one that we use.
    pub(super) fn address_of(&self, other: &Self) -> Option<&'a str> {
        let known = self.report.membership.address_of(other.name);
        if self.node != OWN {
            return known.or(other.address);
        }
        // The node that runs the command has tried what it remembers, which may be out of date.
        let works = |address: &&str| other.aliases.iter().any(|it| it == address);
        let remembered = self.report.source().into_iter().chain(known).find(works);
        remembered.or(other.address)
    }

    /// Fails if `copies` has one with changes that this one lacks.
    pub(super) fn check_covers(&self, copies: &[Self]) -> Result<(), RoleError> {
        let mut others = copies.iter().filter(|other| other.node != self.node);
        match others.find(|other| lacks(self.report, other.report).is_some()) {
            Some(ahead) => Err(RoleError::Behind(ahead.name.to_owned())),
            None => Ok(()),
        }
    }

    /// Fails if another of `copies` is active, or has granted a later term than this one.
    pub(super) fn check_leads(&self, copies: &[Self]) -> Result<(), RoleError> {
        let others = || copies.iter().filter(|other| other.node != self.node);
        if let Some(rival) = others().find(|other| other.report.is_active()) {
            return Err(RoleError::ActiveElsewhere(rival.name.to_owned()));
        }
        let is_later = |other: &Self| {
            other.report.state.term > self.report.state.term
                && are_related(self.report, other.report)
        };
        match others().any(is_later) {
            true => Err(RoleError::Superseded),
            false => self.check_covers(copies),
        }
    }
}

/// Leaves out the copies that have gone on to hold other data, at an address that is remembered.
///
/// One that is active stays in: it may be a peer that has come back with an empty store.
pub(super) fn relevant(mut copies: Vec<Copy<'_>>) -> Vec<Copy<'_>> {
    let named = Vec::from_iter(copies.iter().filter(|it| it.is_named).map(|it| it.report));
    copies.retain(
        |Copy {
             report, is_named, ..
         }| {
            let is_related = || named.iter().any(|named| are_related(named, report));
            *is_named || (report.is_open && (report.is_active() || is_related()))
        },
    );
    copies
}

/// Takes each report for that of a node which the command was given.
#[cfg(test)]
pub(super) fn named(reports: &[Report]) -> Vec<Copy<'_>> {
    let copy = |(node, report)| Copy {
        node,
        name: ["a", "b", "c"][node],
        address: None,
        aliases: &[],
        is_named: true,
        report,
    };
    reports.iter().enumerate().map(copy).collect()
}
