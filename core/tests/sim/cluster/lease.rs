//! What `net::etcd` does for a real node: it keeps a lease, a registration and a current snapshot.

use std::sync::Arc;

use super::World;
use super::schedule::Part;
use super::tracer::{RarePath, trace};
use crate::common::nodes::{address_of, name_of};

/// What a node believes of its lease.
#[derive(Clone, Copy)]
pub(super) struct Lease {
    pub id: u64,
    /// The node's own clock has not yet told it that the lease may have ended.
    pub is_current: bool,
}

impl World<'_> {
    pub(super) fn reaches_etcd(&self, node: usize) -> bool {
        !self.etcd.is_down && !self.nodes[node].is_cut_from_etcd
    }

    /// Whether the node's running process is registered.
    pub(super) fn is_registered(&self, node: usize) -> bool {
        let lease = self.nodes[node].process.as_ref().and_then(|it| it.lease);
        let found = self.etcd.now.live.get(name_of(node));
        lease.zip(found).is_some_and(|(own, it)| own.id == it.lease)
    }

    /// Whether [`keep_lease`](Self::keep_lease) has anything to do.
    pub(super) fn is_lease_due(&self, node: usize) -> bool {
        let process = self.process(node);
        let is_held = |it: &Lease| it.is_current && self.etcd.leases.contains_key(&it.id);
        let Some(lease) = process.lease.filter(is_held) else {
            return true;
        };
        (self.etcd.now.live.get(name_of(node)))
            .is_none_or(|it| it.lease == lease.id && it.is_stopping != process.is_stopping)
    }

    /// Makes one call: it takes a lease, renews it, or registers under it.
    pub(super) fn keep_lease(&mut self, node: usize) {
        let has_data = self.has_data(node);
        let process = self.nodes[node].process.as_mut().unwrap();
        self.changes += 1;
        match &mut process.lease {
            None => {
                let id = self.etcd.grant(node);
                process.lease = Some(Lease {
                    id,
                    is_current: true,
                });
            }
            Some(lease) if !self.etcd.leases.contains_key(&lease.id) => process.lease = None,
            Some(lease) if !lease.is_current => lease.is_current = true,
            Some(lease) => {
                let coordinator = &process.shared.coordinator;
                let mut own = coordinator.registration(lease.id, (address_of(node), 0), has_data);
                own.is_stopping = process.is_stopping;
                trace!(self.tracer, "n{node} registers {own:?}");
                self.etcd.register(name_of(node), own);
                self.take_snapshot(node);
            }
        }
        self.check_serving(node);
    }

    pub(super) fn is_snapshot_stale(&self, node: usize) -> bool {
        !Arc::ptr_eq(&self.process(node).shared.latest.borrow(), &self.etcd.now)
    }

    /// Gives the node what etcd holds now. Every duty runs after a change.
    pub(super) fn take_snapshot(&mut self, node: usize) {
        if self.is_snapshot_stale(node) {
            let process = self.nodes[node].process.as_mut().unwrap();
            process.shared.latest.replace(Arc::clone(&self.etcd.now));
            process.duties.iter_mut().for_each(|it| it.is_due = true);
        }
    }

    /// Ends the node's leases. Unless that `is_early`, the node has stopped relying on them.
    pub(super) fn end_lease(&mut self, node: usize, is_early: bool) {
        if !self.etcd.leases.values().any(|&owner| owner == node) {
            return;
        }
        trace!(self.tracer, "n{node} loses its lease, early: {is_early}");
        let process = self.nodes[node].process.as_mut();
        if let Some(lease) = process.and_then(|it| it.lease.as_mut()) {
            lease.is_current &= is_early;
            (self.tracer).count_if(RarePath::LeaseEndedEarly, lease.is_current);
        }
        self.etcd.end_leases(node, None);
        self.changes += 1;
    }

    /// Lets the time of a lease pass. One that is not renewed lapses, and ends if etcd is up.
    pub(super) fn expire_leases(&mut self) {
        for node in 0..self.nodes.len() {
            let can_renew = self.reaches_etcd(node) && !self.nodes[node].is_stalled(Part::Lease);
            let process = self.nodes[node].process.as_mut();
            let mut lease = process.and_then(|it| it.lease.as_mut());
            lease.iter_mut().for_each(|it| it.is_current &= can_renew);
            let (spared, before) = (
                lease.filter(|_| can_renew).map(|it| it.id),
                self.etcd.leases.len(),
            );
            if !self.etcd.is_down {
                self.etcd.end_leases(node, spared);
            }
            if self.etcd.leases.len() < before {
                trace!(self.tracer, "a lease of n{node} expires");
                self.changes += 1;
            }
        }
    }
}
