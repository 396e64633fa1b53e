//! Takes the named subscribers that a seqfeed producer sends for a partition.
//!
//! They are applied as commands of the stream, behind the one that accepts the source's history. So
//! a source that the replica refuses changes none of them. The answer waits until the changes that came
//! before are durable, for which the writer thread's own sync after each commit is enough.

use super::Consumer;
use super::commands::Completion;
use super::reports::StreamReports;
use crate::change::PartitionId;
use crate::cluster::Report;
use crate::dcp::error::{Disconnect, require};
use crate::dcp::wire::{Opcode, Status};
use crate::durability::NamesVersion;
use crate::partition::replica::ReplicaAction;
use crate::partition::subscribers::{SAME_PLACES, decode_places};

/// A producer has one message under way, and a takeover adds one before each of its two set-states.
const MAX_UNSAVED_MESSAGES: u8 = 3;

impl StreamReports {
    /// Returns the version to save with the source's places. They are at least as new as the report
    /// that came before them.
    fn names_version(&self) -> NamesVersion {
        (self.source.as_deref()).map_or_else(NamesVersion::default, Report::sent_names)
    }
}

impl Consumer {
    pub(super) fn on_subscribers(
        &mut self,
        partition: PartitionId,
        opaque: u32,
        message: &[u8],
    ) -> Result<(), Disconnect> {
        let places = (message != SAME_PLACES).then(|| decode_places(message, partition));
        let places = (places.transpose())
            .map_err(|_| Disconnect::Protocol("its named subscribers are malformed"))?;
        let Some(stream) = self.live_stream(partition, opaque) else {
            return Ok(());
        };
        if !stream.is_receiving() {
            stream.reports.places = places.unwrap_or_default();
            return Ok(());
        }
        stream.reports.unsaved_places += 1;
        require(
            stream.reports.unsaved_places <= MAX_UNSAVED_MESSAGES,
            Disconnect::Protocol("it sent named subscribers without waiting for an answer"),
        )?;
        stream.buffer.flush_whole();
        let action = match places {
            Some(places) => ReplicaAction::Subscribers(places, stream.reports.names_version()),
            None => ReplicaAction::Confirm,
        };
        self.queue_command(partition, action, 0, Completion::AckSubscribers);
        Ok(())
    }

    /// Queues the places that came before the stream was accepted. If none came, the source has none.
    pub(super) fn adopt_subscribers(&mut self, partition: PartitionId) {
        let Some(stream) = self.stream(partition) else {
            return;
        };
        let version = stream.reports.names_version();
        let places = std::mem::take(&mut stream.reports.places);
        if version != NamesVersion::default()
            || self.table.subscribers.would_replace(partition, &places)
        {
            let action = ReplicaAction::Subscribers(places, version);
            self.queue_command(partition, action, 0, Completion::Nothing);
        }
    }

    /// Prepares the answer to a message whose command has succeeded.
    pub(super) fn on_subscribers_applied(&mut self, partition: PartitionId, opaque: u32) {
        let status = match self.table.subscribers.has_failed() {
            true => Status::ETMPFAIL,
            false => Status::SUCCESS,
        };
        let high = self.table.head(partition).high();
        if let Some(stream) = self.live_stream(partition, opaque) {
            stream.reports.unsynced_answers.push_back((high, status));
            self.answer_subscribers(partition);
        }
    }

    /// Sends the answers whose changes are durable.
    pub(super) fn answer_subscribers(&mut self, partition: PartitionId) {
        let stream = self.streams[usize::from(partition)].as_mut();
        let Some(stream) = stream.filter(|stream| stream.is_live()) else {
            return;
        };
        while let Some(&(high, status)) = stream.reports.unsynced_answers.front()
            && self.table.watermark(partition).1 >= high
        {
            stream.reports.unsynced_answers.pop_front();
            stream.reports.unsaved_places = stream.reports.unsaved_places.saturating_sub(1);
            (self.connection).reply(Opcode::SUBSCRIBERS, status, stream.opaque);
        }
    }
}
