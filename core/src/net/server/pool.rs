//! A semaphore of bytes, from which `budget` gives connections their permits. The size of a batch
//! or a reply is known only once it is made, so a pool never refuses a charge. Instead it makes
//! connections wait, in order, while it is full.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::sync::oneshot;

use crate::sync::{Arc, Counter, Mutex};

pub(super) struct BytePool {
    limit_bytes: u64,
    /// This changes only while `waiters` is locked.
    used_bytes: Counter,
    /// The waiters, with the bytes that each asks for. A connection has at most one, and there are
    /// none unless the pool is full.
    waiters: Mutex<VecDeque<(usize, oneshot::Sender<BytePermit>)>>,
}

impl BytePool {
    pub(super) fn new(limit_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            limit_bytes: limit_bytes.max(1) as u64,
            used_bytes: Counter::default(),
            waiters: Mutex::default(),
        })
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.used_bytes.get()
    }

    pub(super) fn is_full(&self) -> bool {
        self.used_bytes() >= self.limit_bytes
    }

    fn is_awaited(&self) -> bool {
        self.is_full() && self.waiters.lock().iter().any(|(_, to)| !to.is_closed())
    }

    /// Returns a permit for `bytes`, which the caller has counted as used.
    fn permit(self: &Arc<Self>, bytes: usize) -> BytePermit {
        BytePermit {
            pool: Arc::clone(self),
            bytes,
        }
    }

    /// Resizes a charge, and grants permits to waiters for as long as there is room.
    fn change(self: &Arc<Self>, from_bytes: usize, to_bytes: usize) {
        let mut waiters = self.waiters.lock();
        self.used_bytes
            .set(self.used_bytes() - from_bytes as u64 + to_bytes as u64);
        let mut served = Vec::new();
        while !self.is_full()
            && let Some((bytes, to)) = waiters.pop_front()
        {
            if !to.is_closed() {
                self.used_bytes.add(bytes as u64);
                served.push((to, self.permit(bytes)));
            }
        }
        // A permit that nobody receives is dropped, which needs the lock.
        drop(waiters);
        for (to, permit) in served {
            let _ = to.send(permit);
        }
    }
}

/// Bytes taken from a pool. Dropping the permit returns them.
pub(super) struct BytePermit {
    pool: Arc<BytePool>,
    bytes: usize,
}

impl BytePermit {
    pub(super) fn empty(pool: &Arc<BytePool>) -> Self {
        pool.permit(0)
    }

    pub(super) fn resize(&mut self, bytes: usize) {
        if bytes != self.bytes {
            self.pool
                .change(std::mem::replace(&mut self.bytes, bytes), bytes);
        }
    }

    /// Returns whether the permit holds bytes that a connection is waiting for.
    pub(super) fn blocks_others(&self) -> bool {
        self.bytes > 0 && self.pool.is_awaited()
    }
}

impl Drop for BytePermit {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// A connection's place in the queue for a pool, if it has one.
#[derive(Default)]
pub(super) struct PermitWaiter(Option<oneshot::Receiver<BytePermit>>);

impl PermitWaiter {
    pub(super) fn is_queued(&self) -> bool {
        self.0.is_some()
    }

    /// Is ready once the pool has had room, and `bytes` have been taken from it.
    pub(super) fn poll(
        &mut self,
        context: &mut Context<'_>,
        pool: &Arc<BytePool>,
        bytes: usize,
    ) -> Poll<BytePermit> {
        let receiver = match &mut self.0 {
            Some(receiver) => receiver,
            None => {
                let mut waiters = pool.waiters.lock();
                if !pool.is_full() {
                    pool.used_bytes.add(bytes as u64);
                    return Poll::Ready(pool.permit(bytes));
                }
                let (sender, receiver) = oneshot::channel();
                waiters.retain(|(_, to)| !to.is_closed());
                waiters.push_back((bytes, sender));
                self.0.insert(receiver)
            }
        };
        let permit = ready!(Pin::new(receiver).poll(context));
        self.0 = None;
        Poll::Ready(permit.expect("a pool answers every waiter that is still there"))
    }
}
