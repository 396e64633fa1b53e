//! Sends a partition's named subscribers to a replica that exchanges reports. No stock peer does.
//!
//! The places go before the answer that starts a stream, unless there are none, and again when they
//! have changed. The replica answers each later message once it has saved it. Only a takeover sends
//! one before the last is answered, so a slow replica gets fewer.

use std::collections::{BTreeMap, VecDeque};

use super::Producer;
use crate::change::PartitionId;
use crate::dcp::wire::{Body, Status};
use crate::partition::subscribers::{Confirmation, encode_places};

/// The messages that await an answer, by their stream's opaque and partition. Each has the drops that
/// wait for it.
pub(super) type UnansweredPlaces = BTreeMap<(u32, PartitionId), VecDeque<Vec<Confirmation>>>;

impl Producer {
    /// Call this just before the answer that starts a stream.
    pub(super) fn watch_subscribers(&mut self, partition: PartitionId, opaque: u32) {
        if let Some(listener) = &self.replica.listener {
            let replica = self.settings.node_name();
            let places = self.table.subscribers.watch(partition, replica, listener);
            if !places.is_empty() {
                let body = Body::Subscribers(&encode_places(&places));
                self.connection.request(partition, opaque, body);
            }
        }
    }

    pub(super) fn unwatch_subscribers(&mut self, partition: PartitionId, opaque: u32) {
        if let Some(listener) = &self.replica.listener {
            self.table.subscribers.unwatch(partition, listener);
            self.unanswered_places.remove(&(opaque, partition));
        }
    }

    /// Sends the places if they have changed, and the replica has answered the last ones.
    pub(super) fn update_subscribers(&mut self, partition: PartitionId) {
        let opaque = self.live_stream(partition).map(|stream| stream.id.opaque);
        if opaque.is_some_and(|opaque| !self.unanswered_places.contains_key(&(opaque, partition))) {
            self.send_subscribers(partition);
        }
    }

    /// Sends the places if they have changed.
    pub(super) fn send_subscribers(&mut self, partition: PartitionId) {
        if let Some(opaque) = self.live_stream(partition).map(|stream| stream.id.opaque)
            && let Some(listener) = &self.replica.listener
            && let Some((places, drops)) = self.table.subscribers.take_changed(partition, listener)
        {
            let body = Body::Subscribers(&encode_places(&places));
            self.connection.request(partition, opaque, body);
            let unanswered = self.unanswered_places.entry((opaque, partition));
            unanswered.or_default().push_back(drops);
        }
    }

    /// A replica that cannot save the places keeps its stream, since its data matters more.
    pub(super) fn on_subscribers_answered(&mut self, opaque: u32, status: Status) {
        let streams = (opaque, 0)..=(opaque, PartitionId::MAX);
        let Some((&key, unanswered)) = self.unanswered_places.range_mut(streams).next() else {
            return;
        };
        for confirmation in unanswered.pop_front().unwrap_or_default() {
            if status == Status::SUCCESS {
                confirmation.send(Ok(()));
            }
        }
        if unanswered.is_empty() {
            self.unanswered_places.remove(&key);
            self.update_subscribers(key.1);
        }
    }
}
