//! What a coordinator is given in place of the network and etcd. Each call becomes a [`Request`],
//! which stays queued until the scheduler serves it, even if its caller has been dropped by then.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use seqfeed::PartitionId;
use seqfeed::cluster::Peer;
use seqfeed::cluster::commands::{NodeReports, RoleSteps, Transport, TransportError};
use seqfeed::cluster::coordinator::{
    ClusterMap, Coordinator, HandOver, Registry, RegistryError, Snapshot,
};

use super::jobs::JobKind;
use crate::common::transport::{Call, Outbox, ReplySender, StepResults};

/// What the jobs of one process share.
pub(super) struct Shared {
    pub coordinator: Coordinator,
    pub latest: RefCell<Arc<Snapshot>>,
}

/// A read of etcd, after a swap if there is one.
pub(super) struct EtcdCall {
    pub swap: Option<Box<(Snapshot, ClusterMap)>>,
    pub reply: ReplySender<Result<bool, RegistryError>>,
}

/// One job's access to the nodes and to etcd.
pub(super) struct Caller {
    pub node: usize,
    pub kind: JobKind,
    pub shared: Rc<Shared>,
    pub outbox: Outbox,
    etcd_calls: RefCell<Vec<EtcdCall>>,
    /// The takeovers that the local engine is to permit: each partition, term and destination.
    pub permits: RefCell<Vec<(PartitionId, u64, String)>>,
    /// The job waits for a takeover. Clearing this makes it give up.
    pub awaits_takeover: Cell<bool>,
}

pub(super) enum Message {
    Node(usize, Call),
    Etcd(EtcdCall),
}

pub(super) struct Request {
    pub caller: Rc<Caller>,
    pub message: Message,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RequestKind {
    Reports,
    Steps,
    TakeOver,
    Swap,
    /// A call that changes nothing, and asks no other node for its reports.
    Other,
}

impl Request {
    pub fn kind(&self) -> RequestKind {
        match &self.message {
            Message::Node(_, Call::Reports(..)) if !self.is_local() => RequestKind::Reports,
            Message::Node(_, Call::Apply(steps, _)) if !steps.is_empty() => RequestKind::Steps,
            Message::Node(_, Call::TakeOver(..)) => RequestKind::TakeOver,
            Message::Etcd(call) if call.swap.is_some() => RequestKind::Swap,
            _ => RequestKind::Other,
        }
    }

    pub fn is_local(&self) -> bool {
        matches!(self.message, Message::Node(target, _) if target == self.caller.node)
    }

    /// Tells the caller that the request has failed. It can still be served.
    pub fn time_out(&mut self) {
        let (text, silence) = (|| "no answer".to_owned(), TransportError::Silent);
        match &mut self.message {
            Message::Node(_, Call::Reports(_, it)) => std::mem::take(it).send(Err(silence(text()))),
            Message::Node(_, Call::Apply(_, it)) => std::mem::take(it).send(Err(silence(text()))),
            Message::Node(_, Call::TakeOver(_, it)) => std::mem::take(it).send(Some(text())),
            Message::Etcd(call) => std::mem::take(&mut call.reply).send(Err(RegistryError(text()))),
        }
    }
}

impl Caller {
    pub fn new(node: usize, kind: JobKind, shared: &Rc<Shared>) -> Rc<Self> {
        Rc::new(Self {
            node,
            kind,
            shared: Rc::clone(shared),
            outbox: Outbox::new(node),
            etcd_calls: RefCell::default(),
            permits: RefCell::default(),
            awaits_takeover: Cell::new(false),
        })
    }

    pub fn take_requests(self: &Rc<Self>) -> impl Iterator<Item = Request> {
        let to_nodes = self.outbox.take().into_iter();
        let to_nodes = to_nodes.map(|(target, call)| Message::Node(target, call));
        let messages = to_nodes.chain(self.etcd_calls.take().into_iter().map(Message::Etcd));
        messages.map(|message| Request {
            caller: Rc::clone(self),
            message,
        })
    }

    async fn call_etcd(
        &self,
        swap: Option<Box<(Snapshot, ClusterMap)>>,
    ) -> Result<bool, RegistryError> {
        let (reply, answer) = self.outbox.expect_reply();
        self.etcd_calls.borrow_mut().push(EtcdCall { swap, reply });
        answer.await
    }

    async fn move_to(
        &self,
        partitions: &[(PartitionId, u64)],
        to: &Peer,
    ) -> Result<NodeReports, TransportError> {
        let address = Some(to.address.as_str());
        // A real node connects before it permits anything.
        self.apply(address, Vec::new()).await?;
        let permits = partitions
            .iter()
            .map(|&(id, term)| (id, term, to.name.clone()));
        self.permits.borrow_mut().extend(permits);
        let ids = Vec::from_iter(partitions.iter().map(|&(id, _)| id));
        let mut taken = pin!(self.outbox.take_over_on(address, &ids));
        self.awaits_takeover.set(true);
        let in_time = poll_fn(|context| match self.awaits_takeover.get() {
            true => taken.as_mut().poll(context).map(Ok),
            false => Poll::Ready(Err(TransportError::Silent(
                "the takeover is late".to_owned(),
            ))),
        });
        in_time.await?;
        self.awaits_takeover.set(false);
        self.reports(&[address], &ids).await.swap_remove(0)
    }
}

impl Transport for Caller {
    fn own_address(&self) -> Option<&str> {
        self.outbox.own_address()
    }

    async fn reports(
        &self,
        nodes: &[Option<&str>],
        partitions: &[PartitionId],
    ) -> Vec<Result<NodeReports, TransportError>> {
        self.outbox.reports(nodes, partitions).await
    }

    async fn apply(&self, node: Option<&str>, steps: RoleSteps) -> StepResults {
        self.outbox.apply(node, steps).await
    }

    async fn take_over(&self, partitions: &[PartitionId]) -> Option<String> {
        self.outbox.take_over(partitions).await
    }
}

impl HandOver for Caller {
    /// The clients are never paused, since no durable write may depend on that.
    type Pause = ();

    async fn hand_over(
        &self,
        partitions: &[(PartitionId, u64)],
        to: &Peer,
    ) -> (Result<NodeReports, TransportError>, ()) {
        (self.move_to(partitions, to).await, ())
    }
}

impl Registry for Caller {
    fn latest(&self) -> Arc<Snapshot> {
        Arc::clone(&self.shared.latest.borrow())
    }

    async fn refresh(&self) -> Result<(), RegistryError> {
        self.call_etcd(None).await.map(drop)
    }

    async fn swap(&self, read: &Snapshot, map: &ClusterMap) -> Result<bool, RegistryError> {
        self.call_etcd(Some(Box::new((read.clone(), map.clone()))))
            .await
    }
}
