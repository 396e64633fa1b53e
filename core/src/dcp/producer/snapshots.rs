//! Encodes a stream's batches as DCP snapshots: a marker with a seqno range, and then the messages
//! in that range that the peer can receive. `stream` calls it, and the frames go to the outbox.
//!
//! A batch from memory becomes one or more complete snapshots. A batch from a backfill is one chunk
//! of a snapshot from disk, which is read from one or more views (consistent reads) of the store.
//!
//! On a change stream, a marker's history flags say that no version is left out of the messages that
//! follow it. Where a view has some versions and lacks others, its marker is sent again with other
//! flags. The range stays the same, because the peer is consistent only at the view's end.

use super::DEFAULT_SCOPE;
use super::outbox::{StreamIdentity, StreamOutbox};
use super::settings::PeerSettings;
use super::values::EncodeBuffers;
use crate::backfill::ViewSummary;
use crate::batch::{Batch, Entries};
use crate::change::{Entry, EntryKind, Op, Seqno};
use crate::dcp::error::require;
use crate::dcp::wire::{
    Body, DcpDocument, DeletionVersion, EncodeError, ManifestChange, Marker, MarkerFlags,
    MarkerVersion, OpenFlags, Resolution, SystemEvent,
};
use crate::history::{Filter, Position};
use crate::sync::Arc;

#[derive(Debug, thiserror::Error)]
pub(super) enum SnapshotError {
    #[error(transparent)]
    Encode(#[from] EncodeError),
    #[error(
        "seqno {0} needs collections, synchronous writes or transactions, and a takeover may leave nothing out"
    )]
    Withheld(Seqno),
}

/// What the encoder remembers about one stream between batches.
#[derive(Debug)]
pub(super) struct SnapshotState {
    filter: Option<Arc<Filter>>,
    takeover: bool,
    /// The start of the next marker. An unfinished snapshot keeps its own.
    next_start: Seqno,
    has_sent_marker: bool,
    marker_end: Seqno,
    /// The purge seqno in the last marker.
    marker_purge: Seqno,
    /// Whether the last marker had the history flags.
    marker_has_history: bool,
    /// The seqno at the end of the last batch.
    read_through: Seqno,
    /// The last seqno whose message has been put in the outbox.
    staged: Seqno,
    /// How many markers have asked for an ack, and not had it yet.
    pub(super) unanswered: u64,
}

struct SnapshotEncoder<'a> {
    state: &'a mut SnapshotState,
    stream: StreamIdentity,
    /// Whether the batch's marker has the history flags, which promise every version.
    has_history: bool,
    settings: &'a PeerSettings,
    buffers: &'a mut EncodeBuffers,
    outbox: &'a mut StreamOutbox,
}

impl SnapshotState {
    pub(super) fn new(from: &Position, takeover: bool) -> Self {
        Self {
            filter: from.filter().cloned(),
            takeover,
            next_start: from.reader_state().snapshot_start,
            has_sent_marker: false,
            marker_end: from.seqno(),
            marker_purge: Seqno::ZERO,
            marker_has_history: false,
            read_through: from.seqno(),
            staged: from.seqno(),
            unanswered: 0,
        }
    }

    fn is_wanted(&self, settings: &PeerSettings, entry: &Entry<'_>) -> bool {
        let is_understood = match entry.kind {
            EntryKind::Plain | EntryKind::Commit(..) => true,
            EntryKind::Prepare(..) | EntryKind::Abort(..) => settings.takes_part_in(entry.kind),
            EntryKind::Created(_) | EntryKind::Dropped(_) => settings.features.collections,
            EntryKind::Advance | EntryKind::OldValue => false,
        };
        let filter = self.filter.as_ref();
        is_understood && filter.is_none_or(|filter| filter.passes(entry))
    }

    pub(super) fn encode(
        &mut self,
        batch: &Batch,
        stream: StreamIdentity,
        settings: &PeerSettings,
        buffers: &mut EncodeBuffers,
        outbox: &mut StreamOutbox,
    ) -> Result<(), SnapshotError> {
        let mut encoder = SnapshotEncoder {
            state: self,
            stream,
            has_history: settings.change_streams && !batch.is_compacted(),
            settings,
            buffers,
            outbox,
        };
        match &batch.view {
            Some(view) => encoder.encode_chunk(batch, view),
            None => encoder.encode_transactions(batch.entries()),
        }?;
        self.read_through = batch.position().seqno();
        Ok(())
    }
}

impl SnapshotEncoder<'_> {
    /// Whether the peer accepts seqno-advanced messages. If not, a marker must end at a change.
    fn can_advance(&self) -> bool {
        self.settings.takes_seqno_advanced() || self.state.takeover
    }

    /// Returns the purge seqno for a marker. A peer gives it back when it resumes, to show that it
    /// holds no purged key. A change stream may send versions of such keys, so it states no purge.
    fn stated_purge(&self, view: &ViewSummary) -> Seqno {
        match self.settings.change_streams {
            true => Seqno::ZERO,
            false => view.progress.purged,
        }
    }

    fn encode_chunk(&mut self, batch: &Batch, view: &ViewSummary) -> Result<(), SnapshotError> {
        // A marker precedes the first chunk that has a message. A later view may need another.
        // But a change stream is told of missing versions even if their keys come later in the view.
        let lacks_versions = self.settings.change_streams
            && !self.has_history
            && view.last > self.state.read_through;
        let needs_a_marker = self.can_advance()
            || lacks_versions
            || batch
                .entries()
                .any(|entry| self.state.is_wanted(self.settings, &entry));
        // A later view with the same end may lack more tombstones. A replica that did not know
        // would let its own readers miss those deletions.
        let has_purged_more =
            self.settings.purge_in_markers && self.stated_purge(view) > self.state.marker_purge;
        let has_other_flags = self.has_history != self.state.marker_has_history;
        if needs_a_marker
            && (view.last > self.state.marker_end || has_other_flags || has_purged_more)
        {
            self.encode_marker(view.last, view.last, Some(view));
        }
        let before = self.state.staged;
        batch
            .entries()
            .try_for_each(|entry| self.encode_entry(&entry))?;
        // A replica is also advanced past a chunk that has no message for it. A client is not, since
        // Couchbase's clients take any advance for the snapshot's end, and so for a consistent point.
        let is_replica = self.settings.replica_name().is_some() || self.state.takeover;
        if batch.is_consistent() || (is_replica && self.state.staged == before) {
            self.advance_to(batch.position().seqno());
        }
        // A marker that ends at the peer's last change is complete before its view is.
        self.finish(match batch.is_consistent() {
            true => view.high,
            false => self.state.staged,
        });
        Ok(())
    }

    /// Splits a batch from memory into snapshots. A snapshot has each key once, and the steps of a
    /// synchronous write may not be dropped. So a transaction with such a step is a snapshot by
    /// itself, and each run of other transactions is another.
    fn encode_transactions(&mut self, mut rest: Entries<'_>) -> Result<(), SnapshotError> {
        if !self.settings.sync_writes {
            return self.encode_memory_snapshot(rest);
        }
        let (mut run, mut run_len) = (rest.clone(), 0);
        let (mut transaction, mut len, mut is_synchronous) = (rest.clone(), 0, false);
        while let Some(entry) = rest.next() {
            (len, is_synchronous) = (len + 1, is_synchronous || entry.kind.is_synchronous());
            if !entry.ends_transaction {
                continue;
            }
            if is_synchronous {
                self.encode_memory_snapshot(run.take(run_len))?;
                self.encode_memory_snapshot(transaction.take(len))?;
                (run, run_len) = (rest.clone(), 0);
            } else {
                run_len += len;
            }
            (transaction, len, is_synchronous) = (rest.clone(), 0, false);
        }
        self.encode_memory_snapshot(run)
    }

    /// Encodes one snapshot, without the changes that a later change to the same key supersedes,
    /// unless the stream is a change stream.
    fn encode_memory_snapshot<'e>(
        &mut self,
        entries: impl Iterator<Item = Entry<'e>> + Clone,
    ) -> Result<(), SnapshotError> {
        let (mut last, mut last_wanted, mut max_visible) = (None, None, Seqno::ZERO);
        let may_be_dropped = entries.clone().filter_map(|entry| {
            last = Some(entry.seqno());
            if !self.state.is_wanted(self.settings, &entry) {
                return None;
            }
            last_wanted = last;
            if !matches!(entry.kind, EntryKind::Prepare(..) | EntryKind::Abort(..)) {
                max_visible = entry.seqno();
            }
            let can_drop = entry.kind == EntryKind::Plain
                || (entry.kind.is_change() && !self.settings.takes_part_in(entry.kind));
            (can_drop && !self.has_history).then_some(entry.change)
        });
        self.buffers.superseded.search(may_be_dropped);
        let Some(last) = last else {
            return Ok(());
        };
        if let Some(end) = self.can_advance().then_some(last).or(last_wanted) {
            self.encode_marker(end, max_visible, None);
        }
        for entry in entries {
            if !self.buffers.superseded.take(entry.seqno()) {
                self.encode_entry(&entry)?;
            }
        }
        self.advance_to(last);
        self.finish(last);
        Ok(())
    }

    fn encode_marker(&mut self, end: Seqno, max_visible: Seqno, view: Option<&ViewSummary>) {
        let replicates = self.settings.replica_name().is_some();
        let mut marker = Marker {
            version: match (view.is_some() && self.settings.purge_in_markers, replicates) {
                (true, _) if self.settings.has_reports => MarkerVersion::Seqfeed,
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
        marker.purge = view.map_or(Seqno::ZERO, |view| self.stated_purge(view));
        self.state.marker_purge = marker.purge;
        if replicates {
            let progress = view.map(|view| view.progress).unwrap_or_default();
            marker.max_visible = max_visible;
            (marker.high_completed, marker.high_prepared) =
                (progress.high_completed, progress.high_prepared);
            marker.high_committed = progress.high_committed;
        }
        let history = MarkerFlags::HISTORY | MarkerFlags::MAY_DUPLICATE_KEYS;
        marker.flags.set(history, self.has_history);
        self.state.marker_has_history = self.has_history;
        if self.state.takeover {
            marker.flags |= MarkerFlags::ACK;
            self.state.unanswered += 1;
        }
        (self.state.marker_end, self.state.has_sent_marker) = (end, true);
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

    /// Makes the next marker start after `seqno`, if the last snapshot is complete. Otherwise the
    /// next marker extends that snapshot. The first marker always keeps the request's start.
    fn finish(&mut self, seqno: Seqno) {
        if self.state.has_sent_marker && self.state.staged >= self.state.marker_end {
            self.state.next_start = Seqno(seqno.0 + 1);
        }
    }

    #[inline]
    fn encode_entry(&mut self, entry: &Entry<'_>) -> Result<(), SnapshotError> {
        let seqno = entry.seqno();
        if !self.state.is_wanted(self.settings, entry) {
            let is_lost = self.state.takeover && entry.kind != EntryKind::Advance;
            return require(!is_lost, SnapshotError::Withheld(seqno));
        }
        let body = message(entry, self.settings, self.buffers);
        self.outbox
            .stage(self.stream, seqno, body, self.settings.features.collections)?;
        self.state.staged = seqno;
        Ok(())
    }
}

#[inline]
fn message<'a>(
    entry: &Entry<'a>,
    settings: &PeerSettings,
    buffers: &'a mut EncodeBuffers,
) -> Body<'a> {
    let (seqno, collection) = (entry.seqno(), entry.collection());
    let (key, edit) = (entry.key(), entry.change.edit());
    let resolution = |prepared| Resolution {
        prepared,
        seqno,
        collection,
        key,
    };
    let event = |change| Body::SystemEvent(SystemEvent { seqno, change });
    let scope = DEFAULT_SCOPE;
    let level = match entry.kind {
        EntryKind::Commit(prepared, _) if settings.takes_part_in(entry.kind) => {
            return Body::Commit(resolution(prepared));
        }
        EntryKind::Abort(prepared, _) => return Body::Abort(resolution(prepared)),
        EntryKind::Created(manifest_uid) => {
            return event(ManifestChange::BeginCollection {
                manifest_uid,
                scope,
                collection,
                name: key,
                max_ttl: None,
            });
        }
        EntryKind::Dropped(manifest_uid) => {
            return event(ManifestChange::EndCollection {
                manifest_uid,
                scope,
                collection,
            });
        }
        EntryKind::Advance | EntryKind::OldValue => return Body::SeqnoAdvanced(seqno),
        EntryKind::Prepare(level, _) => Some(level),
        EntryKind::Plain | EntryKind::Commit(..) => None,
    };
    let (datatype, value) = buffers.value_for(&edit, settings);
    let document = DcpDocument {
        seqno,
        revision: edit.metadata.revision,
        cas: edit.metadata.cas,
        flags: edit.metadata.flags,
        expiry: edit.metadata.expiry,
        datatype,
        collection,
        key,
        value,
        ..DcpDocument::default()
    };
    let version = match settings.flags.contains(OpenFlags::INCLUDE_DELETE_TIMES) {
        true => DeletionVersion::V2,
        false => DeletionVersion::V1,
    };
    match (level, edit.op) {
        (Some(level), op) => Body::Prepare {
            document: DcpDocument {
                lock_time: entry.kind.part() as u32,
                ..document
            },
            deleted: op.is_tombstone(),
            level,
        },
        (None, Op::Put) => Body::Mutation(document),
        (None, Op::Expire) if settings.expirations => Body::Expiration(document),
        (None, Op::Delete | Op::Expire) => Body::Deletion { document, version },
    }
}
