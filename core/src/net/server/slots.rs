//! The limit on a server's connections. Each accepted connection takes a slot. Until it has logged
//! in or sent a request, a newer connection may evict it, so silent clients lock nobody out. This
//! also tracks the connections of each writer, which is a `ClusterClient`, since only its newest
//! may write.

use std::collections::BTreeMap;
use std::future::{pending, poll_fn};
use std::time::Duration;

use tokio::sync::oneshot;

use super::replies::Responder;
use crate::dcp::wire::{Opcode, Status};
use crate::net::error::Error;
use crate::net::hello::HelloFeatures;
use crate::net::protocol::connection_limit_json;
use crate::net::socket::{FrameReader, FrameWriter};
use crate::sync::{Arc, Mutex};

/// How many connections past the limit may wait for their refusal, and for how long.
pub(super) const MAX_REFUSALS: usize = 32;
pub(super) const REFUSAL_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct ConnectionSlots {
    /// The connections that have yet to log in, or to send a request, oldest first. Dropping a
    /// sender evicts its connection.
    evictable: BTreeMap<u64, oneshot::Sender<()>>,
    established: usize,
    next_number: u64,
    /// The number of each writer's newest connection. Each of its connections shares this.
    writers: BTreeMap<u128, Arc<Mutex<u64>>>,
}

impl ConnectionSlots {
    pub(super) fn taken(&self) -> usize {
        self.evictable.len() + self.established
    }
}

/// Makes connection `number` one of the writer `id`. Returns the number of that writer's newest
/// connection, which must stay locked while a write is passed to the host.
pub(super) fn join_writer(
    slots: &Mutex<ConnectionSlots>,
    id: u128,
    number: u64,
) -> Arc<Mutex<u64>> {
    let mut slots = slots.lock();
    (slots.writers).retain(|_, newest| Arc::strong_count(newest) > 1);
    let shared = Arc::clone(slots.writers.entry(id).or_default());
    drop(slots);
    let mut newest = shared.lock();
    *newest = number.max(*newest);
    drop(newest);
    shared
}

/// One connection's slot, which is freed when it is dropped.
pub(super) struct ConnectionSlot {
    slots: Arc<Mutex<ConnectionSlots>>,
    pub(super) number: u64,
    /// This is `None` once the connection is established.
    eviction: Option<oneshot::Receiver<()>>,
}

impl ConnectionSlot {
    /// Takes a slot, evicting the oldest evictable connection if need be. `None` if there is none.
    pub(super) fn take(slot_table: &Arc<Mutex<ConnectionSlots>>, limit: usize) -> Option<Self> {
        let mut slots = slot_table.lock();
        if slots.taken() >= limit {
            slots.evictable.pop_first()?;
        }
        let (number, (sender, eviction)) = (slots.next_number, oneshot::channel());
        slots.next_number += 1;
        slots.evictable.insert(number, sender);
        Some(Self {
            slots: Arc::clone(slot_table),
            number,
            eviction: Some(eviction),
        })
    }

    /// Returns once the connection has been evicted. It must not be called again after that.
    pub(super) async fn evicted(&mut self) {
        match &mut self.eviction {
            Some(eviction) => drop(eviction.await),
            None => pending().await,
        }
    }

    /// Protects the connection from eviction. Returns `false` if it has been evicted already.
    #[must_use]
    pub(super) fn establish(&mut self) -> bool {
        let mut slots = self.slots.lock();
        let is_kept = slots.evictable.remove(&self.number).is_some();
        if is_kept {
            slots.established += 1;
            self.eviction = None;
        }
        is_kept
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        let mut slots = self.slots.lock();
        match self.eviction {
            Some(_) => drop(slots.evictable.remove(&self.number)),
            None => slots.established -= 1,
        }
    }
}

/// Appends the error reply that names the limit.
pub(super) fn reply_limit(opcode: Opcode, opaque: u32, limit: usize, out: &mut Vec<u8>) {
    let responder = Responder {
        opcode,
        opaque,
        features: HelloFeatures::default(),
    };
    responder.reply_json(Status::EBUSY, &connection_limit_json(limit), out);
}

/// Refuses the first request of a connection that has no slot.
pub(super) async fn refuse(
    mut input: FrameReader,
    mut output: FrameWriter,
    limit: usize,
) -> Result<(), Error> {
    poll_fn(|context| input.poll_wait(context)).await?;
    if let Some(frame) = input.take()? {
        reply_limit(frame.opcode, frame.opaque, limit, &mut output.bytes);
    }
    output.finish().await
}
