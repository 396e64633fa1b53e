//! From batches to snapshots: markers, the messages under them, and what is left out.

use super::outbox::{Outbox, StreamId};
use super::settings::Settings;
use super::values::Scratch;
use crate::backfill::ViewFacts;
use crate::batch::{Batch, superseded};
use crate::change::{Entry, Kind, Op, Seqno};
use crate::dcp::wire::{
    Body, DeletionVersion, Document, EncodeError, ManifestChange, Marker, MarkerFlags,
    MarkerVersion, OpenFlags, Resolution, SystemEvent,
};
use crate::history::{Filter, Position};
use crate::sync::Arc;

const DEFAULT_SCOPE: u32 = 0;

#[derive(Debug, thiserror::Error)]
pub(super) enum Unsendable {
    #[error(transparent)]
    Encode(#[from] EncodeError),
    #[error(
        "seqno {0} needs collections or synchronous writes, and a takeover may leave nothing out"
    )]
    Withheld(Seqno),
}

#[derive(Debug)]
pub(super) struct Snapshots {
    filter: Option<Arc<Filter>>,
    takeover: bool,
    /// The start of the next marker. An unfinished snapshot keeps its own.
    next_start: Seqno,
    has_marked: bool,
    marker_end: Seqno,
    /// The purge seqno in the last marker.
    marker_purge: Seqno,
    /// The last seqno that has been given a message.
    staged: Seqno,
    /// Markers that asked for an answer, and have had none.
    pub(super) unanswered: u64,
}

struct Encoder<'a> {
    state: &'a mut Snapshots,
    stream: StreamId,
    settings: &'a Settings,
    scratch: &'a mut Scratch,
    outbox: &'a mut Outbox,
}

impl Snapshots {
    pub(super) fn new(from: &Position, takeover: bool) -> Self {
        Self {
            filter: from.filter().cloned(),
            takeover,
            next_start: from.claim().snapshot_start,
            has_marked: false,
            marker_end: from.seqno(),
            marker_purge: Seqno::ZERO,
            staged: from.seqno(),
            unanswered: 0,
        }
    }

    pub(super) fn encode(
        &mut self,
        batch: &Batch,
        stream: StreamId,
        settings: &Settings,
        scratch: &mut Scratch,
        outbox: &mut Outbox,
    ) -> Result<(), Unsendable> {
        let mut encoder = Encoder {
            state: self,
            stream,
            settings,
            scratch,
            outbox,
        };
        match &batch.view {
            Some(view) => encoder.chunk(batch, view),
            None => encoder.transactions(&Vec::from_iter(batch.entries())),
        }
    }
}

impl Encoder<'_> {
    fn is_wanted(&self, entry: &Entry<'_>) -> bool {
        let is_understood = match entry.kind {
            Kind::Plain | Kind::Commit(_) => true,
            Kind::Prepare(_) | Kind::Abort(_) => self.settings.sync_writes,
            Kind::Created(_) | Kind::Dropped(_) => self.settings.features.collections,
            Kind::Advance => false,
        };
        is_understood
            && self
                .state
                .filter
                .as_ref()
                .is_none_or(|filter| filter.passes(entry))
    }

    /// Whether the peer can be sent a bare seqno. If not, a marker must end at a change.
    fn can_advance(&self) -> bool {
        self.settings.takes_seqno_advanced() || self.state.takeover
    }

    fn chunk(&mut self, batch: &Batch, view: &ViewFacts) -> Result<(), Unsendable> {
        // The marker comes with the first chunk that has a message, and again if a later view goes on further.
        let has_a_message =
            self.can_advance() || batch.entries().any(|entry| self.is_wanted(&entry));
        // A later view with the same end may lack more tombstones. A replica that did not know
        // would let its own readers miss those deletions.
        let has_purged_more =
            self.settings.purge_in_markers && view.progress.purged > self.state.marker_purge;
        if has_a_message && (view.last > self.state.marker_end || has_purged_more) {
            self.marker(view.last, view.last, Some(view));
        }
        let before = self.state.staged;
        batch.entries().try_for_each(|entry| self.entry(&entry))?;
        // A long run of changes that are not for the peer should move its position too.
        if batch.is_consistent() || self.state.staged == before {
            self.advance_to(batch.position().seqno());
        }
        // A marker that ends at the peer's last change is complete before its view is.
        self.finish(match batch.is_consistent() {
            true => view.high,
            false => self.state.staged,
        });
        Ok(())
    }

    /// A snapshot has each key once. So a transaction with a step of a synchronous write, which
    /// may not be dropped, is a snapshot by itself, and each run of others is another.
    fn transactions(&mut self, entries: &[Entry<'_>]) -> Result<(), Unsendable> {
        let (mut run_start, mut end) = (0, 0);
        for transaction in entries.split_inclusive(|entry| entry.ends_transaction) {
            let start = end;
            end += transaction.len();
            if self.settings.sync_writes
                && transaction.iter().any(|entry| entry.kind.is_synchronous())
            {
                self.memory_snapshot(&entries[run_start..start])?;
                self.memory_snapshot(transaction)?;
                run_start = end;
            }
        }
        self.memory_snapshot(&entries[run_start..])
    }

    fn memory_snapshot(&mut self, entries: &[Entry<'_>]) -> Result<(), Unsendable> {
        let Some(last) = entries.last().map(Entry::seqno) else {
            return Ok(());
        };
        let wanted = || entries.iter().filter(|entry| self.is_wanted(entry));
        let end = if self.can_advance() {
            Some(last)
        } else {
            wanted().next_back().map(Entry::seqno)
        };
        let max_visible =
            wanted().rfind(|entry| !matches!(entry.kind, Kind::Prepare(_) | Kind::Abort(_)));
        let max_visible = max_visible.map_or(Seqno::ZERO, Entry::seqno);
        let can_drop = |entry: &&Entry<'_>| {
            entry.kind == Kind::Plain || (entry.kind.is_change() && !self.settings.sync_writes)
        };
        let mut dropped = superseded(wanted().filter(can_drop).map(|entry| entry.change))
            .into_iter()
            .peekable();
        if let Some(end) = end {
            self.marker(end, max_visible, None);
        }
        for entry in entries {
            if dropped.next_if_eq(&entry.seqno()).is_none() {
                self.entry(entry)?;
            }
        }
        self.advance_to(last);
        self.finish(last);
        Ok(())
    }

    fn marker(&mut self, end: Seqno, max_visible: Seqno, view: Option<&ViewFacts>) {
        let replicates = self.settings.replica_name().is_some();
        let mut marker = Marker {
            version: match (view.is_some() && self.settings.purge_in_markers, replicates) {
                (true, _) => MarkerVersion::V2_2,
                (false, true) => MarkerVersion::V2_0,
                (false, false) => MarkerVersion::V1,
            },
            start: self.state.next_start,
            end,
            flags: MarkerFlags::CHECKPOINT
                | view.map_or(MarkerFlags::MEMORY, |_| MarkerFlags::DISK),
            ..Marker::default()
        };
        let progress = view.map(|view| view.progress).unwrap_or_default();
        (marker.purge, self.state.marker_purge) = (progress.purged, progress.purged);
        if replicates {
            marker.max_visible = max_visible;
            (marker.high_completed, marker.high_prepared) =
                (progress.high_completed, progress.high_prepared);
        }
        if self.state.takeover {
            marker.flags |= MarkerFlags::ACK;
            self.state.unanswered += 1;
        }
        (self.state.marker_end, self.state.has_marked) = (end, true);
        self.outbox
            .stage_bare(self.stream, Seqno::ZERO, Body::Marker(marker));
    }

    fn advance_to(&mut self, seqno: Seqno) {
        if self.can_advance() && self.state.staged < seqno {
            self.state.staged = seqno;
            self.outbox
                .stage_bare(self.stream, seqno, Body::SeqnoAdvanced(seqno));
        }
    }

    /// Has the next marker start after `seqno`, if the last one has been completed. Otherwise the
    /// next extends it. Until there has been one, the request's start stands.
    fn finish(&mut self, seqno: Seqno) {
        if self.state.has_marked && self.state.staged >= self.state.marker_end {
            self.state.next_start = Seqno(seqno.0 + 1);
        }
    }

    #[inline]
    fn entry(&mut self, entry: &Entry<'_>) -> Result<(), Unsendable> {
        let seqno = entry.seqno();
        if !self.is_wanted(entry) {
            let is_lost = self.state.takeover && entry.kind != Kind::Advance;
            return if is_lost {
                Err(Unsendable::Withheld(seqno))
            } else {
                Ok(())
            };
        }
        let body = message(entry, self.settings, self.scratch);
        self.outbox
            .stage(self.stream, seqno, body, self.settings.features.collections)?;
        self.state.staged = seqno;
        Ok(())
    }
}

#[inline]
fn message<'a>(entry: &Entry<'a>, settings: &Settings, scratch: &'a mut Scratch) -> Body<'a> {
    let (seqno, collection, key, edit) = (
        entry.seqno(),
        entry.collection(),
        entry.key(),
        entry.change.edit(),
    );
    let resolution = |prepared| Resolution {
        prepared,
        seqno,
        collection,
        key,
    };
    let event = |change| Body::SystemEvent(SystemEvent { seqno, change });
    let scope = DEFAULT_SCOPE;
    let level = match entry.kind {
        Kind::Commit(prepared) if settings.sync_writes => {
            return Body::Commit(resolution(prepared));
        }
        Kind::Abort(prepared) => return Body::Abort(resolution(prepared)),
        Kind::Created(manifest_uid) => {
            return event(ManifestChange::BeginCollection {
                manifest_uid,
                scope,
                collection,
                name: key,
                max_ttl: None,
            });
        }
        Kind::Dropped(manifest_uid) => {
            return event(ManifestChange::EndCollection {
                manifest_uid,
                scope,
                collection,
            });
        }
        Kind::Advance => return Body::SeqnoAdvanced(seqno),
        Kind::Prepare(level) => Some(level),
        Kind::Plain | Kind::Commit(_) => None,
    };
    let (datatype, value) = scratch.value_for(&edit, settings);
    let document = Document {
        seqno,
        revision: edit.metadata.revision,
        cas: edit.metadata.cas,
        flags: edit.metadata.flags,
        expiry: edit.metadata.expiry,
        datatype,
        collection,
        key,
        value,
        ..Document::default()
    };
    let version = match settings.flags.contains(OpenFlags::INCLUDE_DELETE_TIMES) {
        true => DeletionVersion::V2,
        false => DeletionVersion::V1,
    };
    match (level, edit.op) {
        (Some(level), op) => Body::Prepare {
            document,
            deleted: op.is_tombstone(),
            level,
        },
        (None, Op::Put) => Body::Mutation(document),
        (None, Op::Expire) if settings.expirations => Body::Expiration(document),
        (None, Op::Delete | Op::Expire) => Body::Deletion { document, version },
    }
}
