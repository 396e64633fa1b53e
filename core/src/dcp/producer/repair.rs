//! Answers a replica's repair request: the entries that some keys have at or below a seqno.
//!
//! The answer comes from an ordinary backfill, which takes the place of the partition's stream in the
//! producer's subscription. So it has only what a stream could send. Every chunk is read in the epoch
//! that the request was checked in. After any refusal, the replica rewinds instead.

use std::collections::BTreeMap;

use super::Producer;
use crate::backfill::ScanOptions;
use crate::batch::Batch;
use crate::change::{Edit, Entry, EntryKind, KeySet, Metadata, PartitionId, Seqno};
use crate::cluster::Role;
use crate::dcp::error::require;
use crate::dcp::wire::{Opcode, ResponseBody, Status};
use crate::event::Event;
use crate::log::record;
use crate::partition::Epoch;
use crate::partition::repair::{RepairReply, RepairRequest};
use crate::stream::{Stream, StreamOptions};
use crate::sync::Arc;

/// The most that a connection holds of keys, and of entries that it has found for them.
const MAX_HELD_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub(super) struct RepairScans {
    running: BTreeMap<PartitionId, RepairScan>,
    held_bytes: usize,
}

#[derive(Debug)]
struct RepairScan {
    opaque: u32,
    epoch: Arc<Epoch>,
    bound: Seqno,
    keys: KeySet,
    reply: RepairReply,
    held_bytes: usize,
}

impl RepairScans {
    pub(super) fn has(&self, partition: PartitionId) -> bool {
        self.running.contains_key(&partition)
    }
}

impl Producer {
    pub(super) fn on_repair_request(
        &mut self,
        partition: PartitionId,
        opaque: u32,
        request: &[u8],
    ) -> Result<(), Status> {
        self.refuse_repair(partition, Status::ETMPFAIL);
        let request = RepairRequest::from_bytes(request)?;
        require(self.table.check(partition).is_ok(), Status::NOT_MY_VBUCKET)?;
        require(self.live_stream(partition).is_none(), Status::KEY_EEXISTS)?;
        let (epoch, high) = self.table.within_epoch(partition, |_, head| head.high());
        let serves = matches!(epoch.role(), Some(Role::Active | Role::Replica))
            || epoch.can_move_to(self.settings.node_name());
        require(serves, Status::NOT_MY_VBUCKET)?;
        let is_in_history = epoch.state.failover.newest_uuid() == request.branch
            && (Seqno(1)..=high).contains(&request.bound);
        require(is_in_history, Status::ERANGE)?;
        require(epoch.purged() <= request.bound, Status::ROLLBACK)?;
        let held_bytes = request.held_bytes();
        let has_room = self.repairs.held_bytes + held_bytes <= MAX_HELD_BYTES;
        require(has_room, Status::E2BIG)?;

        let options = StreamOptions {
            end: request.bound,
            outlives_partition: false,
            origin: Some(Arc::clone(&epoch)),
            scan: ScanOptions {
                prepares: true,
                transactions: self.settings.transactions,
                ..ScanOptions::default()
            },
        };
        self.streams
            .subscription(partition)
            .add(partition, |shared| {
                Stream::from_store(shared, partition, options)
            });
        let mut keys = KeySet::default();
        (request.keys.iter()).for_each(|(collection, key)| keys.insert(*collection, key));
        let scan = RepairScan {
            opaque,
            epoch,
            bound: request.bound,
            keys,
            reply: RepairReply::default(),
            held_bytes,
        };
        self.repairs.held_bytes += held_bytes;
        self.repairs.running.insert(partition, scan);
        Ok(())
    }

    /// Handles an event of a partition that has a repair request.
    pub(super) fn on_repair_event(&mut self, partition: PartitionId, event: &Event) {
        let is_complete = match event {
            Event::Batch(batch) => self.add_to_repair(batch),
            _ => Err(Status::ETMPFAIL),
        };
        match is_complete {
            Ok(false) => {}
            Ok(true) => {
                if let Some(RepairScan { opaque, reply, .. }) = self.end_repair(partition) {
                    let body = ResponseBody::Repair(&reply.to_bytes());
                    self.connection
                        .reply_with(Opcode::REPAIR, Status::SUCCESS, opaque, body);
                }
            }
            Err(status) => self.refuse_repair(partition, status),
        }
    }

    /// Takes the wanted entries of a chunk, and returns whether the scan has reached the bound.
    fn add_to_repair(&mut self, batch: &Batch) -> Result<bool, Status> {
        let (partition, repairs) = (batch.partition(), &mut self.repairs);
        let found = repairs.running.get_mut(&partition).zip(batch.view);
        let (scan, view) = found
            .filter(|(scan, _)| self.table.is_current(partition, &scan.epoch))
            .ok_or(Status::ETMPFAIL)?;
        require(view.progress.purged <= scan.bound, Status::ROLLBACK)?;
        (scan.reply.high, scan.reply.progress) = (view.high, view.progress);
        let is_wanted = |entry: &Entry<'_>| match entry.kind {
            EntryKind::Plain => scan.keys.contains(entry.collection(), entry.key()),
            kind => matches!(kind, EntryKind::Prepare(..)),
        };
        let below = batch.entries().take_while(|e| e.seqno() <= scan.bound);
        for entry in below.filter(is_wanted) {
            let edit = entry.change.edit();
            let (datatype, value) = self.buffers.value_for(&edit, &self.settings);
            let edit = Edit::new(edit.op, edit.key, value).with_metadata(Metadata {
                datatype: datatype.bits(),
                ..edit.metadata
            });
            require(edit.check_size().is_ok(), Status::E2BIG)?;
            let entry = Entry::new(edit.at(entry.seqno()), entry.kind);
            let len = record::encoded_len(&entry);
            require(repairs.held_bytes + len <= MAX_HELD_BYTES, Status::E2BIG)?;
            repairs.held_bytes += len;
            scan.held_bytes += len;
            record::append(&entry, &mut scan.reply.records);
        }
        Ok(batch.position().seqno() >= scan.bound)
    }

    /// Refuses the partition's repair request, if it has one.
    pub(super) fn refuse_repair(&mut self, partition: PartitionId, status: Status) {
        if let Some(scan) = self.end_repair(partition) {
            self.connection.reply(Opcode::REPAIR, status, scan.opaque);
        }
    }

    fn end_repair(&mut self, partition: PartitionId) -> Option<RepairScan> {
        let scan = self.repairs.running.remove(&partition)?;
        self.repairs.held_bytes -= scan.held_bytes;
        self.streams.subscription(partition).remove(partition);
        Some(scan)
    }
}
