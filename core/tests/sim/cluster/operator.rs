//! What the operator does to a cluster, and the few things that the manual forbids.

use seqfeed::cluster::coordinator::MemberState;

use super::World;
use super::jobs::JobKind;
use super::tracer::trace;
use super::transport::{Caller, EtcdCall, Message};
use crate::common::disk::Disk;
use crate::common::nodes::name_of;

impl World<'_> {
    /// Sends a request to `node`, if it is up.
    pub(super) fn request(&mut self, node: usize, kind: JobKind) {
        if self.is_up(node) {
            self.launch(node, kind);
        }
    }

    pub(super) fn adopt(&mut self, node: usize, accepts_loss: bool) {
        if self.exemptions.awaits_adoption {
            self.request(node, JobKind::Adopt { accepts_loss });
        }
    }

    /// Returns the node's state, if it is a member.
    pub(super) fn state_of(&self, node: usize) -> Option<MemberState> {
        let map = self.etcd.map()?;
        Some(map.members[&map.find(name_of(node))?].state)
    }

    /// Whether `call` shows that the operator has not followed the manual. It is then lost.
    ///
    /// No node can know of data on a node that is down. So the operator starts one with data before
    /// the empty ones can form a cluster, and adopts only once all run, but for a manual replica.
    pub(super) fn is_against_the_manual(&self, caller: &Caller, call: &EtcdCall) -> bool {
        let is_missing = |node: usize| {
            let is_manual_replica = self.nodes[node].is_manual && node != 0;
            self.nodes[node].exists && !is_manual_replica && !self.is_registered(node)
        };
        self.exemptions.awaits_adoption
            && match (caller.kind, &call.swap) {
                (JobKind::Adopt { .. }, None) => (0..self.nodes.len()).any(is_missing),
                (JobKind::Adopt { .. }, Some(_)) | (_, None) => false,
                (_, Some(_)) => !self.etcd.now.live.values().any(|node| node.has_data),
            }
    }

    /// Replaces the node's store. No store is lost while it may be the only record of a term.
    pub(super) fn wipe(&mut self, node: usize, disk: Disk) -> bool {
        let may_wipe = self.nodes[node].exists && !self.exemptions.awaits_adoption;
        if may_wipe {
            self.replace_disk(node, disk);
        }
        may_wipe
    }

    /// Loses the node and its store. A node of that name may join later.
    pub(super) fn lose(&mut self, node: usize) {
        if self.wipe(node, Disk::default()) {
            self.nodes[node].exists = false;
        }
    }

    /// Makes etcd lose its data, once every partition has begun and some node shows that.
    pub(super) fn lose_etcd(&mut self) {
        let has_begun = self.histories.iter().all(|it| it.has_begun());
        if !has_begun || self.nodes_where(|node| self.has_data(node)).is_empty() {
            return;
        }
        let is_replaced = self.rng.one_in(2);
        trace!(self.tracer, "etcd loses its data, replaced: {is_replaced}");
        self.etcd.lose_data(is_replaced);
        if is_replaced {
            // The calls that were on their way went to the old one.
            for requests in [&mut self.requests, &mut self.delayed] {
                let lost = requests.extract_if(.., |it| matches!(it.message, Message::Etcd(_)));
                lost.for_each(|mut request| request.time_out());
            }
        }
        let exemptions = &mut self.exemptions;
        (exemptions.has_lost_etcd, exemptions.awaits_adoption) = (true, true);
        exemptions.has_lost_terms |= exemptions.has_lost_a_store;
    }
}
