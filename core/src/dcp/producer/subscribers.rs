//! Sends a partition's named subscribers to a replica that exchanges reports. No stock peer does.
//!
//! The places go before the answer that starts a stream, unless there are none, and again when they
//! have changed. A message also goes behind the changes that a named reader waits for. The replica
//! answers each later message once it has saved it, and those changes. Only a takeover sends one before
//! the last is answered, so a slow replica gets fewer.

use std::collections::{BTreeMap, VecDeque};

use super::Producer;
use crate::change::PartitionId;
use crate::dcp::wire::{Body, Status, StreamEndReason};
use crate::partition::subscribers::{PlacesMessage, ReplicaProgress, SAME_PLACES, encode_places};

/// The messages that await an answer, by their stream's opaque and partition.
pub(super) type UnansweredPlaces = BTreeMap<(u32, PartitionId), VecDeque<PlacesMessage>>;

impl Producer {
    /// Call this just before the answer that starts a stream, whose newest branch is `branch`.
    pub(super) fn watch_subscribers(&mut self, partition: PartitionId, opaque: u32, branch: u64) {
        if let Some(listener) = &self.replica.listener {
            let replica = self.settings.node_name();
            let sent = (branch, self.replica.reported_names(partition));
            let places = (self.table.subscribers).watch(partition, replica, sent, listener);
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

    /// Sends a message if one is due, and the replica has answered the last.
    pub(super) fn update_subscribers(&mut self, partition: PartitionId) {
        let opaque = self.live_stream(partition).map(|stream| stream.id.opaque);
        if opaque.is_some_and(|opaque| !self.unanswered_places.contains_key(&(opaque, partition))) {
            self.send_message(partition, false);
        }
    }

    /// Sends the places at once if they have changed, even while an earlier message is unanswered.
    pub(super) fn send_subscribers(&mut self, partition: PartitionId) {
        self.send_message(partition, true);
    }

    fn send_message(&mut self, partition: PartitionId, is_urgent: bool) {
        let stream = self.streams.get_mut(partition.into());
        let stream = stream.filter(|stream| !stream.ended);
        let Some((stream, listener)) = stream.zip(self.replica.listener.as_ref()) else {
            return;
        };
        let sent = ReplicaProgress {
            version: self.replica.reported_names(partition),
            through: stream.sent_whole,
        };
        let message;
        (message, stream.is_awaited) =
            (self.table.subscribers).next_message(partition, listener, sent, is_urgent);
        if let Some(mut message) = message {
            let places = message.places.take().as_ref().map(encode_places);
            let body = Body::Subscribers(places.as_deref().unwrap_or(SAME_PLACES));
            self.connection.request(partition, stream.id.opaque, body);
            let unanswered = self.unanswered_places.entry((stream.id.opaque, partition));
            unanswered.or_default().push_back(message);
        }
    }

    /// Once the last batch has left the outbox, sends the message that a reader waits for behind it.
    pub(super) fn update_subscribers_after_batch(&mut self, out: &mut Vec<u8>) {
        if let Some((id, whole)) = self.staged_whole.take_if(|_| self.outbox.is_empty())
            && let Some(stream) = self.live_stream(id.slot).filter(|it| it.id == id)
        {
            stream.sent_whole = whole;
            if stream.is_awaited {
                self.update_subscribers(id.slot.partition);
                self.connection.flush(out);
            }
        }
    }

    /// A replica that cannot save the places keeps its stream, since its data matters more.
    pub(super) fn on_subscribers_answered(&mut self, opaque: u32, status: Status) {
        let streams = (opaque, 0)..=(opaque, PartitionId::MAX);
        let Some((&key, unanswered)) = self.unanswered_places.range_mut(streams).next() else {
            return;
        };
        let (partition, message) = (key.1, unanswered.pop_front());
        if unanswered.is_empty() {
            self.unanswered_places.remove(&key);
        }
        if !matches!(status, Status::SUCCESS | Status::ETMPFAIL) {
            return self.abort_stream(partition.into(), StreamEndReason::STATE_CHANGED);
        }
        if let Some((message, listener)) = message.zip(self.replica.listener.as_ref()) {
            let is_saved = status == Status::SUCCESS;
            (self.table.subscribers).note_answer(partition, listener, message, is_saved);
        }
        self.update_subscribers(partition);
    }
}
