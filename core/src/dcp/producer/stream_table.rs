//! A producer's streams, and the subscriptions that read for them.
//!
//! A subscription reads a partition only once, but a peer with stream ids can have several streams
//! of one partition. So the table has layers. Each is a subscription with one slot for each
//! partition, and a new stream takes the lowest free slot. Without stream ids there is one layer.

use std::task::{Poll, Waker};

use super::stream::ProducerStream;
use crate::change::{PartitionId, Seqno};
use crate::dcp::error::{SetupError, require};
use crate::dcp::wire::Status;
use crate::event::{Event, RecvError};
use crate::stream::{BatchMode, EngineInternals};
use crate::subscription::StreamSet;
use crate::sync::Arc;

const MAX_STREAMS_OF_A_PARTITION: u8 = 64;
/// The outbox has room for the ends of this many streams, so a peer can close them all at once.
const MAX_STREAMS: usize = 16_384;

/// Where a stream is in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slot {
    pub(super) partition: PartitionId,
    pub(super) layer: u8,
}

/// Replicas, takeovers and repairs have no stream ids, so a partition is enough to name their slot.
impl From<PartitionId> for Slot {
    fn from(partition: PartitionId) -> Self {
        Self {
            partition,
            layer: 0,
        }
    }
}

struct Layer {
    subscription: StreamSet,
    /// Indexed by partition.
    streams: Box<[Option<Box<ProducerStream>>]>,
    /// How many of `streams` are in use.
    len: usize,
}

impl Layer {
    fn new(internals: &Arc<EngineInternals>) -> Result<Self, SetupError> {
        let table = &internals.table;
        Ok(Self {
            subscription: StreamSet::new(internals, table.replica_visibility(), BatchMode::Raw)?,
            streams: (0..table.count()).map(|_| None).collect(),
            len: 0,
        })
    }

    fn live(&self, partition: PartitionId) -> Option<&ProducerStream> {
        let stream = self.streams.get(usize::from(partition))?.as_deref();
        stream.filter(|stream| !stream.ended)
    }
}

pub(super) struct StreamTable {
    internals: Arc<EngineInternals>,
    /// There is always at least one.
    layers: Vec<Layer>,
    /// The layer whose turn it is.
    turn: usize,
}

impl StreamTable {
    pub(super) fn new(internals: &Arc<EngineInternals>) -> Result<Self, SetupError> {
        Ok(Self {
            internals: Arc::clone(internals),
            layers: vec![Layer::new(internals)?],
            turn: 0,
        })
    }

    /// Counts the streams, including those whose end has yet to be sent.
    pub(super) fn len(&self) -> usize {
        self.layers.iter().map(|layer| layer.len).sum()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &ProducerStream> {
        let slots = self.layers.iter().flat_map(|layer| &layer.streams);
        slots.filter_map(Option::as_deref)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, slot: Slot) -> Option<&mut ProducerStream> {
        let layer = self.layers.get_mut(usize::from(slot.layer))?;
        (layer.streams.get_mut(usize::from(slot.partition))?).as_deref_mut()
    }

    /// Returns the slot of the live stream that has this stream id.
    pub(super) fn find(&self, partition: PartitionId, stream_id: Option<u16>) -> Option<Slot> {
        let live = self.layers.iter().filter_map(|layer| layer.live(partition));
        let found = live.map(|it| it.id).find(|id| id.stream_id == stream_id);
        found.map(|id| id.slot)
    }

    /// Returns a slot that has no live stream, and adds a layer if that needs one.
    pub(super) fn make_room(&mut self, partition: PartitionId) -> Result<Slot, Status> {
        require(self.len() < MAX_STREAMS, Status::ENOMEM)?;
        let is_taken = |layer: &u8| {
            (self.layers.get(usize::from(*layer))).is_some_and(|it| it.live(partition).is_some())
        };
        let free = (0..MAX_STREAMS_OF_A_PARTITION).find(|layer| !is_taken(layer));
        let layer = free.ok_or(Status::ENOMEM)?;
        if usize::from(layer) == self.layers.len() {
            let added = Layer::new(&self.internals).map_err(|_| Status::ETMPFAIL)?;
            self.layers.push(added);
        }
        Ok(Slot { partition, layer })
    }

    /// Puts a stream in the slot that `make_room` has just returned.
    pub(super) fn insert(&mut self, stream: ProducerStream) {
        let slot = stream.id.slot;
        let layer = &mut self.layers[usize::from(slot.layer)];
        let ended = layer.streams[usize::from(slot.partition)].replace(Box::new(stream));
        layer.len += usize::from(ended.is_none());
    }

    /// Removes the stream in `slot`, and drops the empty layers above the last that is in use.
    pub(super) fn remove(&mut self, slot: Slot) {
        let layer = &mut self.layers[usize::from(slot.layer)];
        layer.len -= usize::from(layer.streams[usize::from(slot.partition)].take().is_some());
        let top = self.layers.iter().rposition(|layer| layer.len > 0);
        self.layers.truncate(top.unwrap_or(0) + 1);
        self.turn %= self.layers.len();
    }

    /// Returns the subscription that reads for a slot in use, or for any slot of the first layer.
    pub(super) fn subscription(&mut self, slot: impl Into<Slot>) -> &mut StreamSet {
        &mut self.layers[usize::from(slot.into().layer)].subscription
    }

    /// Returns the seqno through which the partition's slowest live stream has been sent. With
    /// `all_read_is_sent`, that includes the changes that were filtered out, which have no message.
    pub(super) fn sent(&self, partition: PartitionId, all_read_is_sent: bool) -> Option<Seqno> {
        let sent = self.layers.iter().filter_map(|layer| {
            let sent = layer.live(partition)?.sent;
            Some(match layer.subscription.get(partition) {
                Some(reader) if all_read_is_sent => sent.max(reader.position().seqno()),
                _ => sent,
            })
        });
        sent.min()
    }

    /// Returns the next event and its layer. After `Pending`, `waker` is called when there may be one.
    ///
    /// A layer keeps its turn for one round of its subscription, in which each of its streams gets
    /// one step. So every stream gets as many turns as any other, whichever layer it is in.
    pub(super) fn poll(&mut self, waker: &Waker) -> Poll<(u8, Result<Event, RecvError>)> {
        for _ in 0..self.layers.len() {
            let (layer, mut has_new_round) = (self.turn, false);
            let subscription = &mut self.layers[layer].subscription;
            let event = match subscription.poll_or_sleep(waker, |_, _| has_new_round = true) {
                // `None` means that there is no stream, so only the peer can cause more work.
                Poll::Ready(event) => event.transpose(),
                Poll::Pending => None,
            };
            if has_new_round || event.is_none() {
                self.turn = (layer + 1) % self.layers.len();
            }
            if let Some(event) = event {
                return Poll::Ready((layer as u8, event));
            }
        }
        Poll::Pending
    }
}
