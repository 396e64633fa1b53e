//! What a producer does for a peer that is a replica: it reserves the peer's name, saves its
//! address, and exchanges reports with it. A `Report` describes one copy of a partition: its role,
//! term, history and membership. Every stream request passes through here on its way to `stream`.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::Instant;

use super::Producer;
use super::state_changes::ChangePurpose;
use crate::change::PartitionId;
use crate::cluster::stream::{check_source, later_term};
use crate::cluster::{MAX_ADDRESS_BYTES, Membership, Peer, Report, Role, RoleStep};
use crate::dcp::connection::parse_report;
use crate::dcp::error::{Disconnect, require};
use crate::dcp::wire::{Opcode, Status, StreamRequest};
use crate::durability::NamesVersion;
use crate::partition::{Listener, NameClaim, Visibility};
use crate::sync::Arc;

#[derive(Debug, Default)]
pub(super) struct ReplicaPeer {
    /// Reserves the peer's name, so that no other process streams under it.
    claim: Option<NameClaim>,
    /// The last report received, which belongs to the stream request that follows it.
    received: Option<ReceivedReport>,
    /// Requests that wait until the replica's address is saved.
    deferred: BTreeMap<PartitionId, DeferredRequest>,
    /// The listener is never armed for writes, so only a change of state, membership or named
    /// subscribers wakes it.
    pub(super) listener: Option<Arc<Listener>>,
    /// What was last reported for each partition that `listener` watches.
    reported: BTreeMap<PartitionId, ReportSummary>,
}

#[derive(Debug)]
struct ReceivedReport {
    partition: PartitionId,
    address: Option<String>,
    report: Report,
}

#[derive(Debug)]
struct DeferredRequest {
    opaque: u32,
    /// The request, whose JSON is kept in `json`.
    request: StreamRequest<'static>,
    json: Vec<u8>,
    report: Report,
}

impl ReplicaPeer {
    /// Returns the version that the replica gives to the next places that it is sent.
    pub(super) fn reported_names(&self, partition: PartitionId) -> NamesVersion {
        let reported = self.reported.get(&partition);
        reported.map_or_else(NamesVersion::default, |&(.., version)| version)
    }
}

/// The role, term, membership and names' version in a report. A replica is sent every change to these.
type ReportSummary = (Option<Role>, u64, Membership, NamesVersion);

fn summary(report: &Report) -> ReportSummary {
    let (membership, names) = (report.membership.clone(), report.sent_names());
    (report.role(), report.state.term, membership, names)
}

/// A seqfeed consumer's stream request never has more JSON than this.
const MAX_DEFERRED_JSON_BYTES: usize = 256;

impl Producer {
    pub(super) fn on_report(
        &mut self,
        partition: PartitionId,
        address: &[u8],
        report: &[u8],
    ) -> Result<(), Disconnect> {
        let address = match str::from_utf8(address) {
            Ok(address) if address.len() <= MAX_ADDRESS_BYTES => address,
            _ => return Err(Disconnect::Protocol("its address is malformed")),
        };
        self.replica.received = Some(ReceivedReport {
            partition,
            address: Some(address.to_owned()).filter(|address| !address.is_empty()),
            report: parse_report(report)?,
        });
        Ok(())
    }

    pub(super) fn on_stream_request(
        &mut self,
        partition: PartitionId,
        opaque: u32,
        request: &StreamRequest<'_>,
        now: Instant,
    ) -> Result<(), Disconnect> {
        let received = self.replica.received.take();
        let received = received.filter(|received| received.partition == partition);
        require(
            received.is_some() == self.settings.has_reports,
            Disconnect::Protocol("it asked for a stream without its report"),
        )?;
        self.refuse_deferred(partition);
        let instance = received
            .as_ref()
            .map_or(0, |received| received.report.instance);
        if !self.claim_name(instance) {
            self.connection
                .reply(Opcode::STREAM_REQUEST, Status::KEY_EEXISTS, opaque);
            return Ok(());
        }
        let Some(ReceivedReport {
            address, report, ..
        }) = received.filter(|_| self.table.check(partition).is_ok())
        else {
            self.answer_stream_request(partition, opaque, request, None, now);
            return Ok(());
        };
        let own = Report::read(&self.table, partition);
        let name = self.settings.node_name().to_owned();
        let is_new = |address: &String| {
            own.membership.address_of(&name) != Some(address) && check_source(&report, &own).is_ok()
        };
        match address.filter(|address| self.remembers_peers && is_new(address)) {
            // If this node restarts, it must know whom to ask whether it has been replaced.
            Some(address) if request.json.len() <= MAX_DEFERRED_JSON_BYTES => {
                let add = RoleStep::AddPeer(Peer { name, address }).into_change(None);
                self.state_changes
                    .push(partition, ChangePurpose::AddPeer, add);
                let deferred = DeferredRequest {
                    opaque,
                    request: StreamRequest {
                        json: &[],
                        ..*request
                    },
                    json: request.json.to_vec(),
                    report,
                };
                self.replica.deferred.insert(partition, deferred);
            }
            _ => self.answer_stream_request(partition, opaque, request, Some(&report), now),
        }
        Ok(())
    }

    /// Reserves the peer's name, if it has one, and returns whether the peer may stream.
    fn claim_name(&mut self, instance: u64) -> bool {
        let Some(name) = self.settings.replica_name() else {
            return true;
        };
        // A peer that has no stream can change its name.
        let held = &mut self.replica.claim;
        held.take_if(|claim| !claim.is_for(name));
        if held.as_ref().is_some_and(|claim| !claim.is_refused()) {
            return true;
        }
        let is_first_try = held.is_none();
        let claim = held.insert(self.table.names.claim(name, instance));
        if claim.is_refused() && is_first_try {
            tracing::warn!(?name, "a second replica of this name is refused");
        }
        !claim.is_refused()
    }

    pub(super) fn on_peer_saved(&mut self, partition: PartitionId, is_saved: bool, now: Instant) {
        if !is_saved {
            self.refuse_deferred(partition);
        } else if let Some(deferred) = self.replica.deferred.remove(&partition) {
            let (opaque, mut request) = (deferred.opaque, deferred.request);
            request.json = &deferred.json;
            self.answer_stream_request(partition, opaque, &request, Some(&deferred.report), now);
        }
    }

    /// Refuses the deferred requests with this opaque, whose stream the peer has abandoned.
    pub(super) fn refuse_deferred_with(&mut self, opaque: u32) {
        let deferred = self.replica.deferred.iter();
        let given_up = deferred.filter(|(_, request)| request.opaque == opaque);
        for partition in Vec::from_iter(given_up.map(|(&partition, _)| partition)) {
            self.refuse_deferred(partition);
        }
    }

    pub(super) fn refuse_deferred(&mut self, partition: PartitionId) {
        if let Some(DeferredRequest { opaque, .. }) = self.replica.deferred.remove(&partition) {
            self.connection
                .reply(Opcode::STREAM_REQUEST, Status::ETMPFAIL, opaque);
        }
    }

    /// Sends the report that precedes the reply to a stream request, and returns whether `replica`
    /// may follow this copy. The replica checks that too, but a refusal here saves sending it data.
    pub(super) fn exchange_reports(
        &mut self,
        partition: PartitionId,
        opaque: u32,
        replica: &Report,
    ) -> bool {
        let (table, peer) = (&self.table, &mut self.replica);
        if !peer.reported.contains_key(&partition) {
            let listener = peer
                .listener
                .get_or_insert_with(|| Listener::new(table.count(), Visibility::Published));
            table.listeners.add(partition, listener);
        }
        let own = Report::read(table, partition);
        let accepts_later_terms = self.accepts_later_terms && !table.is_coordinated();
        if let Some(term) = later_term(&own, replica).filter(|_| accepts_later_terms) {
            tracing::warn!(
                partition,
                term,
                "a replica has a later term, so this copy stops"
            );
            let seal = RoleStep::Seal(term).into_change(None);
            self.state_changes
                .push(partition, ChangePurpose::Seal, seal);
        }
        let may_follow = check_source(replica, &own).is_ok();
        self.send_report(partition, opaque, own);
        may_follow
    }

    fn send_report(&mut self, partition: PartitionId, opaque: u32, report: Report) {
        self.connection.send_report(partition, opaque, "", &report);
        (self.replica.reported).insert(partition, summary(&report));
    }

    /// Sends a new report if the role, term or membership of a streamed partition has changed.
    pub(super) fn update_report(&mut self, partition: PartitionId) {
        let opaque = self.live_stream(partition).map(|stream| stream.id.opaque);
        if let Some((opaque, reported)) = opaque.zip(self.replica.reported.get(&partition)) {
            let report = Report::read(&self.table, partition);
            if report.is_open && summary(&report) != *reported {
                self.send_report(partition, opaque, report);
            }
        }
    }

    /// Sends every report that has changed. Call it between reading a batch and sending it, so that
    /// a replica has a new chain before any write that was made under that chain.
    pub(super) fn update_reports(&mut self) {
        for _ in 0..self.table.count() {
            let listener = self.replica.listener.as_ref();
            let Some(partition) = listener.and_then(|listener| listener.ready.pop()) else {
                return;
            };
            self.update_report(partition);
            self.update_subscribers(partition);
        }
    }

    pub(super) fn wait_for_updates(&self, waker: &Waker) {
        if let Some(listener) = &self.replica.listener {
            // WAKE: the next change of state wakes this task. Models: `topology_vs_producer`.
            listener.ready.waker_slot.prepare_to_sleep(waker);
        }
    }

    pub(super) fn stop_listening(&mut self) {
        if let Some(listener) = self.replica.listener.take() {
            for &partition in self.replica.reported.keys() {
                self.table.listeners.remove(partition, &listener);
            }
            listener.ready.waker_slot.forget_waker();
        }
    }
}
