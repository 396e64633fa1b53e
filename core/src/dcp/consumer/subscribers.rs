//! Takes the named subscribers that a seqfeed producer sends for a partition.
//!
//! They are applied as commands of the stream, behind the one that accepts the source's history. So
//! a source that the replica refuses changes none of them.

use super::Consumer;
use super::commands::Completion;
use crate::change::PartitionId;
use crate::dcp::error::{Disconnect, require};
use crate::partition::replica::ReplicaAction;
use crate::partition::subscribers::decode_places;

/// A producer has one message under way, and a takeover adds one before each of its two set-states.
const MAX_UNSAVED_MESSAGES: u8 = 3;

impl Consumer {
    pub(super) fn on_subscribers(
        &mut self,
        partition: PartitionId,
        opaque: u32,
        places: &[u8],
    ) -> Result<(), Disconnect> {
        let places = decode_places(places, partition)
            .map_err(|_| Disconnect::Protocol("its named subscribers are malformed"))?;
        let Some(stream) = self.live_stream(partition, opaque) else {
            return Ok(());
        };
        if !stream.is_receiving() {
            stream.reports.places = places;
            return Ok(());
        }
        stream.reports.unsaved_places += 1;
        require(
            stream.reports.unsaved_places <= MAX_UNSAVED_MESSAGES,
            Disconnect::Protocol("it sent named subscribers without waiting for an answer"),
        )?;
        let action = ReplicaAction::Subscribers(places);
        self.queue_command(partition, action, 0, Completion::AckSubscribers);
        Ok(())
    }

    /// Queues the places that came before the stream was accepted. If none came, the source has none.
    pub(super) fn adopt_subscribers(&mut self, partition: PartitionId) {
        let stream = self.stream(partition);
        let places = stream.map(|stream| std::mem::take(&mut stream.reports.places));
        let places = places.unwrap_or_default();
        if !places.is_empty() || self.table.subscribers.has_places_in(partition) {
            let action = ReplicaAction::Subscribers(places);
            self.queue_command(partition, action, 0, Completion::Nothing);
        }
    }
}
