//! The simulated [`Transport`]. It only queues each call, for a scheduler to serve when it chooses.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use seqfeed::cluster::commands::{NodeReports, RoleSteps, Transport, TransportError};
use seqfeed::{PartitionId, RoleError};

use super::nodes::{address_of, node_at};

/// The one-shot sender for the reply to a call. The default one has no receiver.
pub struct ReplySender<T> {
    place: Rc<Cell<Option<T>>>,
    has_reply: Rc<Cell<bool>>,
}

impl<T> Default for ReplySender<T> {
    fn default() -> Self {
        Self {
            place: Rc::default(),
            has_reply: Rc::default(),
        }
    }
}

impl<T> ReplySender<T> {
    pub fn send(self, value: T) {
        self.place.set(Some(value));
        self.has_reply.set(true);
    }
}

pub type StepResults = Result<Vec<Result<(), RoleError>>, TransportError>;

pub enum Call {
    Reports(
        Vec<PartitionId>,
        ReplySender<Result<NodeReports, TransportError>>,
    ),
    Apply(RoleSteps, ReplySender<StepResults>),
    TakeOver(PartitionId, ReplySender<Option<String>>),
}

/// The calls that one future on `node` has made, each with the node that it is for.
pub struct Outbox {
    node: usize,
    calls: RefCell<Vec<(usize, Call)>>,
    /// Set by each reply, so that the scheduler knows to poll the future.
    pub has_reply: Rc<Cell<bool>>,
}

impl Outbox {
    pub fn new(node: usize) -> Self {
        Self {
            node,
            calls: RefCell::default(),
            has_reply: Rc::default(),
        }
    }

    pub fn take(&self) -> Vec<(usize, Call)> {
        self.calls.take()
    }

    /// Returns a sender, and the future of what it sends.
    pub fn expect_reply<T>(&self) -> (ReplySender<T>, impl Future<Output = T> + use<T>) {
        let (place, has_reply) = (Rc::new(Cell::new(None)), Rc::clone(&self.has_reply));
        let sender = ReplySender {
            place: Rc::clone(&place),
            has_reply,
        };
        (
            sender,
            poll_fn(move |_| place.take().map_or(Poll::Pending, Poll::Ready)),
        )
    }

    fn send<T>(
        &self,
        node: Option<&str>,
        call: impl FnOnce(ReplySender<T>) -> Call,
    ) -> impl Future<Output = T> {
        let (sender, reply) = self.expect_reply();
        (self.calls.borrow_mut()).push((node.map_or(self.node, node_at), call(sender)));
        reply
    }

    /// Has `node` take `partitions` over. Returns the error of the first that failed.
    pub async fn take_over_on(
        &self,
        node: Option<&str>,
        partitions: &[PartitionId],
    ) -> Option<String> {
        let start = |&partition| self.send(node, move |sender| Call::TakeOver(partition, sender));
        let mut problem = None;
        for outcome in Vec::from_iter(partitions.iter().map(start)) {
            problem = problem.or(outcome.await);
        }
        problem
    }
}

impl Transport for Outbox {
    fn own_address(&self) -> Option<&str> {
        Some(address_of(self.node))
    }

    async fn reports(
        &self,
        nodes: &[Option<&str>],
        partitions: &[PartitionId],
    ) -> Vec<Result<NodeReports, TransportError>> {
        let ask = |&node| self.send(node, |sender| Call::Reports(partitions.to_vec(), sender));
        let mut answers = Vec::new();
        for answer in Vec::from_iter(nodes.iter().map(ask)) {
            answers.push(answer.await);
        }
        answers
    }

    async fn apply(&self, node: Option<&str>, steps: RoleSteps) -> StepResults {
        self.send(node, |sender| Call::Apply(steps, sender)).await
    }

    async fn take_over(&self, partitions: &[PartitionId]) -> Option<String> {
        self.take_over_on(None, partitions).await
    }
}
