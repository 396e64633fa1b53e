//! Bytes that a server's connections draw on together.
//!
//! The size of a batch or a reply is known only once it is made, so a pool does not refuse a charge.
//! It makes connections wait, in order, while it is full.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::sync::oneshot;

use crate::sync::{Arc, Counter, Mutex};

pub(super) struct Pool {
    limit_bytes: u64,
    /// It changes only while `waiters` is locked.
    used_bytes: Counter,
    /// Each with what it asks for. There is at most one for each connection, and none unless the
    /// pool is full.
    waiters: Mutex<VecDeque<(usize, oneshot::Sender<Lease>)>>,
}

impl Pool {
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

    /// The caller has counted `bytes` as used.
    fn lease(self: &Arc<Self>, bytes: usize) -> Lease {
        Lease {
            pool: Arc::clone(self),
            bytes,
        }
    }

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
                served.push((to, self.lease(bytes)));
            }
        }
        // A lease that nobody takes is dropped, which needs the lock.
        drop(waiters);
        for (to, lease) in served {
            let _ = to.send(lease);
        }
    }
}

/// Bytes of a pool. Dropping it gives them back.
pub(super) struct Lease {
    pool: Arc<Pool>,
    bytes: usize,
}

impl Lease {
    pub(super) fn empty(pool: &Arc<Pool>) -> Self {
        pool.lease(0)
    }

    pub(super) fn resize(&mut self, bytes: usize) {
        if bytes != self.bytes {
            self.pool
                .change(std::mem::replace(&mut self.bytes, bytes), bytes);
        }
    }

    /// Whether it holds bytes that a connection is waiting for.
    pub(super) fn is_in_the_way(&self) -> bool {
        self.bytes > 0 && self.pool.is_awaited()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// A connection's place in the queue for a pool, if it has one.
#[derive(Default)]
pub(super) struct Turn(Option<oneshot::Receiver<Lease>>);

impl Turn {
    pub(super) fn is_queued(&self) -> bool {
        self.0.is_some()
    }

    /// Ready once the pool has had room, and `bytes` have been taken from it.
    pub(super) fn poll(
        &mut self,
        context: &mut Context<'_>,
        pool: &Arc<Pool>,
        bytes: usize,
    ) -> Poll<Lease> {
        let receiver = match &mut self.0 {
            Some(receiver) => receiver,
            None => {
                let mut waiters = pool.waiters.lock();
                if !pool.is_full() {
                    pool.used_bytes.add(bytes as u64);
                    return Poll::Ready(pool.lease(bytes));
                }
                let (sender, receiver) = oneshot::channel();
                waiters.retain(|(_, to)| !to.is_closed());
                waiters.push_back((bytes, sender));
                self.0.insert(receiver)
            }
        };
        let lease = ready!(Pin::new(receiver).poll(context));
        self.0 = None;
        Poll::Ready(lease.expect("a pool answers every waiter that is still there"))
    }
}
