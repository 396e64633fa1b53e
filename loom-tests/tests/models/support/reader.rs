//! A subscriber to one partition, which checks every byte that it gets against the store.

use std::time::Instant;

use seqfeed_loom::{Background, EndReason, Event, RecvError, Seqno, Subscription, TryRecvError};

use super::Host;
use super::store::Row;

pub struct Reader {
    pub feed: Subscription,
    host: Host,
    received: Vec<Row>,
    pub end: Option<EndReason>,
}

impl Reader {
    pub(super) fn new(host: &Host, feed: Subscription) -> Self {
        Self {
            feed,
            host: host.clone(),
            received: Vec::new(),
            end: None,
        }
    }

    /// Returns how many changes the reader has received.
    pub fn count(&self) -> usize {
        self.received.len()
    }

    /// Checks an event. A batch must follow the last one with no gap and no repeat, and an end must
    /// be where the last batch left off.
    pub fn accept(&mut self, event: Event) {
        match event {
            Event::Batch(batch) => {
                self.received.extend(batch.changes().map(Row::from));
                let stored = self.host.stored_rows();
                assert_eq!(Some(&self.received[..]), stored.get(..self.count()));
                assert_eq!(batch.position().seqno(), self.last_seqno());
            }
            Event::End(end) => {
                assert_eq!(end.position().seqno(), self.last_seqno());
                assert_eq!(self.end.replace(end.reason()), None);
            }
            other => panic!("unexpected {other:?}"),
        }
    }

    /// Blocks until the reader has `count` changes in all.
    pub fn read(&mut self, count: usize) {
        while self.count() < count {
            self.read_event();
        }
        assert_eq!(self.count(), count);
    }

    /// Blocks until the stream ends.
    pub fn read_to_end(&mut self) -> EndReason {
        loop {
            match self.end {
                Some(reason) => return reason,
                None => self.read_event(),
            }
        }
    }

    fn read_event(&mut self) {
        match self.feed.recv() {
            Err(RecvError::Closed { .. }) => {
                assert!(self.count() < self.host.stored_rows().len());
                self.end = Some(EndReason::Closed);
            }
            event => self.accept(event.unwrap().expect("the stream is open")),
        }
    }

    /// Takes an event if one is ready.
    pub fn try_read(&mut self) -> bool {
        match self.feed.try_recv() {
            Ok(Some(event)) => self.accept(event),
            Ok(None) | Err(TryRecvError::Empty) => return false,
            Err(error) => panic!("{error}"),
        }
        true
    }

    pub fn read_until_idle(&mut self) {
        while self.try_read() {}
    }

    /// Reads all that the store holds, doing the engine's work on this thread.
    pub fn catch_up(&mut self, background: &mut Background) {
        let mut stepper = background.stepper();
        while self.try_read() || stepper.step(Instant::now()) {}
        assert_eq!(self.received, self.host.stored_rows());
    }

    fn last_seqno(&self) -> Seqno {
        self.received.last().map_or(Seqno::ZERO, |row| row.seqno)
    }
}
