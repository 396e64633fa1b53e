//! The reports that a consumer exchanges with a seqfeed producer. A `Report` describes one copy of
//! a partition: its role, term, history and membership.
//!
//! The consumer sends its replica's report before each stream request. The producer sends its own
//! before its reply, and again whenever its role, term, chain or peers change.

use std::collections::VecDeque;

use super::Consumer;
use super::commands::Completion;
use super::event::StreamFailure;
use crate::change::{PartitionId, Seqno};
use crate::cluster::stream::{add_source_as_peer, check_source};
use crate::cluster::{Report, RoleError};
use crate::dcp::connection::parse_report;
use crate::dcp::error::Disconnect;
use crate::dcp::wire::Status;
use crate::partition::replica::ReplicaAction;
use crate::partition::subscribers::NamedPlaces;

/// The two reports of one stream, and the named subscribers that come with them.
#[derive(Debug, Default)]
pub(super) struct StreamReports {
    /// The replica's report, as of its stream request.
    pub(super) own: Option<Box<Report>>,
    /// The source's latest report since that request.
    pub(super) source: Option<Box<Report>>,
    /// The source's places, until it has accepted the request.
    pub(super) places: NamedPlaces,
    /// How many later messages with places have yet to be answered.
    pub(super) unsaved_places: u8,
    /// The answers to some of those, each with the seqno that must be durable first.
    pub(super) unsynced_answers: VecDeque<(Seqno, Status)>,
}

impl StreamReports {
    /// Returns why the producer has refused the stream with `status`.
    pub(super) fn explain(&self, status: Status, has_reports: bool) -> StreamFailure {
        let guard = match (&self.own, &self.source) {
            (Some(own), Some(source)) if source.is_open => check_source(own, source).err(),
            // This is the only refusal that comes without a report.
            (_, None) if has_reports && status == Status::KEY_EEXISTS => Some(RoleError::NameInUse),
            _ => None,
        };
        guard.map_or(StreamFailure::Refused(status), StreamFailure::Guard)
    }
}

impl Consumer {
    pub(super) fn send_report(&mut self, partition: PartitionId) {
        let nodes = self.config.between_nodes.as_ref();
        let address = nodes.and_then(|nodes| nodes.own_address.as_deref());
        if let Some(stream) = self.streams[usize::from(partition)].as_ref()
            && let Some(report) = stream.reports.own.as_ref().filter(|_| self.has_reports)
        {
            let address = address.unwrap_or_default();
            self.connection
                .send_report(partition, stream.opaque, address, report);
        }
    }

    pub(super) fn on_report(
        &mut self,
        partition: PartitionId,
        opaque: u32,
        report: &[u8],
    ) -> Result<(), Disconnect> {
        let mut report = Box::new(parse_report(report)?);
        if let Some(nodes) = &self.config.between_nodes {
            add_source_as_peer(&mut report, nodes.source.clone());
        }
        let Some(stream) = self.live_stream(partition, opaque) else {
            return Ok(());
        };
        let earlier = stream.reports.source.replace(report.clone());
        let has_changed =
            |old: Box<Report>| old.membership != report.membership || old.role() != report.role();
        if stream.is_receiving() && earlier.is_some_and(has_changed) {
            self.queue_update(partition, report);
        }
        Ok(())
    }

    /// Queues the source's new report, or replaces a queued one, so that no peer can grow the
    /// queue.
    fn queue_update(&mut self, partition: PartitionId, report: Box<Report>) {
        let generation = self.stream(partition).map(|stream| stream.generation);
        for (command, _) in self.queued.iter_mut().rev() {
            if let ReplicaAction::Update(waiting) = &mut command.action
                && command.partition == partition
            {
                if Some(command.generation) != generation {
                    break;
                }
                *waiting = report;
                return;
            }
        }
        self.queue_command(
            partition,
            ReplicaAction::Update(report),
            0,
            Completion::Nothing,
        );
    }
}
