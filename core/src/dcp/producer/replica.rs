//! What a producer does for a peer that is a replica: its name, its reports and its address.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::Instant;

use super::Producer;
use super::changes::Reason;
use crate::change::PartitionId;
use crate::cluster::stream::{check_source, later_term};
use crate::cluster::{MAX_ADDRESS_BYTES, Membership, Peer, Report, Role, RoleStep};
use crate::dcp::error::{Disconnect, require};
use crate::dcp::link::parse_report;
use crate::dcp::wire::{Opcode, Status, StreamRequest};
use crate::partition::{Listener, NameClaim, Visibility};
use crate::sync::Arc;

#[derive(Debug, Default)]
pub(super) struct Replica {
    claim: Option<NameClaim>,
    /// The report that came last, which is for the stream request that follows it.
    announced: Option<Announced>,
    /// Requests that wait until the replica's address is saved.
    deferred: BTreeMap<PartitionId, Deferred>,
    /// It hears of each change to a state or a membership, since it is never armed.
    listener: Option<Arc<Listener>>,
    /// What was last reported, for each partition that it listens to.
    reported: BTreeMap<PartitionId, Summary>,
}

#[derive(Debug)]
struct Announced {
    partition: PartitionId,
    address: Option<String>,
    report: Report,
}

#[derive(Debug)]
struct Deferred {
    opaque: u32,
    /// Its JSON is beside it.
    request: StreamRequest<'static>,
    json: Vec<u8>,
    report: Report,
}

/// The part of a report whose changes a replica must hear of.
type Summary = (Option<Role>, u64, Membership);

fn summary(report: &Report) -> Summary {
    (report.role(), report.state.term, report.membership.clone())
}

/// No stream request of ours has more JSON than this.
const MAX_DEFERRED_JSON_BYTES: usize = 256;

impl Producer {
    pub(super) fn on_report(
        &mut self,
        partition: PartitionId,
        address: &[u8],
        report: &[u8],
    ) -> Result<(), Disconnect> {
        let address = str::from_utf8(address)
            .ok()
            .filter(|it| it.len() <= MAX_ADDRESS_BYTES);
        let address = address.ok_or(Disconnect::Protocol("its address is malformed"))?;
        self.replica.announced = Some(Announced {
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
        let announced = self
            .replica
            .announced
            .take()
            .filter(|it| it.partition == partition);
        require(
            announced.is_some() == self.settings.has_reports,
            Disconnect::Protocol("it asked for a stream without its report"),
        )?;
        self.refuse_deferred(partition);
        let instance = announced.as_ref().map_or(0, |it| it.report.instance);
        if !self.claim_name(instance) {
            self.link
                .reply(Opcode::STREAM_REQUEST, Status::KEY_EEXISTS, opaque);
            return Ok(());
        }
        let Some(Announced {
            address, report, ..
        }) = announced.filter(|_| self.table.check(partition).is_ok())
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
                self.changes.push(partition, Reason::AddPeer, add);
                let deferred = Deferred {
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

    /// Whether the peer may stream under its name. One without a name needs none.
    fn claim_name(&mut self, instance: u64) -> bool {
        let Some(name) = self.settings.replica_name() else {
            return true;
        };
        // A peer that has no stream can change its name.
        self.replica.claim.take_if(|claim| !claim.is_for(name));
        let was_refused = self.replica.claim.as_ref().map(NameClaim::is_refused);
        if was_refused != Some(false) {
            let claim = self
                .replica
                .claim
                .insert(self.table.names.claim(name, instance));
            if claim.is_refused() && was_refused.is_none() {
                tracing::warn!(?name, "a second replica of this name is refused");
            }
        }
        self.replica
            .claim
            .as_ref()
            .is_some_and(|claim| !claim.is_refused())
    }

    pub(super) fn on_peer_saved(&mut self, partition: PartitionId, is_saved: bool, now: Instant) {
        if !is_saved {
            self.refuse_deferred(partition);
        } else if let Some(Deferred {
            opaque,
            request,
            json,
            report,
        }) = self.replica.deferred.remove(&partition)
        {
            let request = StreamRequest {
                json: &json,
                ..request
            };
            self.answer_stream_request(partition, opaque, &request, Some(&report), now);
        }
    }

    /// The peer has given up the stream with this opaque, which may not have been accepted yet.
    pub(super) fn refuse_deferred_with(&mut self, opaque: u32) {
        let deferred = self.replica.deferred.iter();
        let given_up = deferred.filter(|(_, request)| request.opaque == opaque);
        for partition in Vec::from_iter(given_up.map(|(&partition, _)| partition)) {
            self.refuse_deferred(partition);
        }
    }

    pub(super) fn refuse_deferred(&mut self, partition: PartitionId) {
        if let Some(Deferred { opaque, .. }) = self.replica.deferred.remove(&partition) {
            self.link
                .reply(Opcode::STREAM_REQUEST, Status::ETMPFAIL, opaque);
        }
    }

    /// Sends the report that goes before the answer to a stream request, and says whether `replica`
    /// may follow this copy. The replica judges that again, but need not be sent anything.
    pub(super) fn exchange_reports(
        &mut self,
        partition: PartitionId,
        opaque: u32,
        replica: &Report,
    ) -> bool {
        let (
            table,
            Replica {
                listener, reported, ..
            },
        ) = (&self.table, &mut self.replica);
        if !reported.contains_key(&partition) {
            let listener =
                listener.get_or_insert_with(|| Listener::new(table.count(), Visibility::Published));
            table.listeners.add(partition, listener);
        }
        let own = Report::read(table, partition);
        if let Some(term) = later_term(&own, replica).filter(|_| self.takes_terms) {
            tracing::warn!(
                partition,
                term,
                "a replica has a later term, so this copy stops"
            );
            self.changes.push(
                partition,
                Reason::Seal,
                RoleStep::Seal(term).into_change(None),
            );
        }
        let may_follow = check_source(replica, &own).is_ok();
        self.send_report(partition, opaque, own);
        may_follow
    }

    fn send_report(&mut self, partition: PartitionId, opaque: u32, report: Report) {
        self.link.send_report(partition, opaque, "", &report);
        (self.replica.reported).insert(partition, summary(&report));
    }

    /// Tells the replica if the role, the term or the membership of a partition that it streams has changed.
    pub(super) fn update_report(&mut self, partition: PartitionId) {
        let opaque = self.live(partition).map(|served| served.id.opaque);
        if let Some((opaque, reported)) = opaque.zip(self.replica.reported.get(&partition)) {
            let report = Report::read(&self.table, partition);
            if report.is_open && summary(&report) != *reported {
                self.send_report(partition, opaque, report);
            }
        }
    }

    /// Call it after reading a batch and before sending that, so that a replica has a new chain
    /// before any write that was made under it.
    pub(super) fn update_reports(&mut self) {
        for _ in 0..self.table.count() {
            let Some(partition) = self.replica.listener.as_ref().and_then(|it| it.ready.pop())
            else {
                return;
            };
            self.update_report(partition);
        }
    }

    pub(super) fn wait_for_updates(&self, waker: &Waker) {
        if let Some(listener) = &self.replica.listener {
            // WAKE: asks to hear of the next change. Models: `topology_vs_producer`.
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
