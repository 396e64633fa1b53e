//! The reports that a consumer exchanges with a producer of our own.
//!
//! The consumer sends its replica's before each stream request. The producer sends its own before
//! its answer, and again whenever its role, its term, its chain or its peers change.

use super::Consumer;
use super::event::StreamFailure;
use super::tasks::Then;
use crate::change::PartitionId;
use crate::cluster::stream::{add_source_as_peer, check_source};
use crate::cluster::{Report, RoleError};
use crate::dcp::error::Disconnect;
use crate::dcp::link::parse_report;
use crate::dcp::wire::Status;
use crate::partition::replica::ReplicaAction;

/// The two reports of one stream.
#[derive(Debug, Default)]
pub(super) struct Reports {
    /// The replica's, as of its stream request.
    pub(super) own: Option<Box<Report>>,
    /// The source's latest, since that request.
    pub(super) source: Option<Box<Report>>,
}

impl Reports {
    /// Why the producer has refused the stream with `status`.
    pub(super) fn explain(&self, status: Status, has_reports: bool) -> StreamFailure {
        let guard = match (&self.own, &self.source) {
            (Some(own), Some(source)) if source.is_open => check_source(own, source).err(),
            // The one refusal that comes without a report.
            (_, None) if has_reports && status == Status::KEY_EEXISTS => Some(RoleError::NameInUse),
            _ => None,
        };
        guard.map_or(StreamFailure::Refused(status), StreamFailure::Guard)
    }
}

impl Consumer {
    pub(super) fn send_report(&mut self, partition: PartitionId) {
        let address = (self.config.between_nodes.as_ref()).and_then(|it| it.own_address.as_deref());
        if let Some(stream) = self.streams[usize::from(partition)].as_ref()
            && let Some(report) = stream.reports.own.as_ref().filter(|_| self.has_reports)
        {
            (self.link).send_report(
                partition,
                stream.opaque,
                address.unwrap_or_default(),
                report,
            );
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
        let stream = self.stream(partition);
        let Some(stream) = stream.filter(|it| it.opaque == opaque && it.is_live()) else {
            return Ok(());
        };
        let earlier = stream.reports.source.replace(report.clone());
        let has_changed =
            |it: Box<Report>| it.membership != report.membership || it.role() != report.role();
        if stream.is_reading() && earlier.is_some_and(has_changed) {
            self.queue_update(partition, report);
        }
        Ok(())
    }

    /// An update replaces one that still waits, so that no peer can make the queue grow with them.
    fn queue_update(&mut self, partition: PartitionId, report: Box<Report>) {
        let waiting =
            (self.queued.iter_mut().rev()).find_map(|(order, _)| match &mut order.action {
                ReplicaAction::Update(waiting) if order.partition == partition => {
                    Some((order.generation, waiting))
                }
                _ => None,
            });
        let generation = self.streams[usize::from(partition)]
            .as_ref()
            .map(|it| it.generation);
        match waiting {
            Some((of, waiting)) if Some(of) == generation => *waiting = report,
            _ => self.order(partition, ReplicaAction::Update(report), 0, Then::Nothing),
        }
    }
}
