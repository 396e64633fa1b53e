//! The requests of commands. Each waits until the simulation serves it, even if its command has
//! been dropped by then.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use seqfeed::cluster::Step;
use seqfeed::cluster::commands::{Answer, Failure, Steps, Transport};
use seqfeed::{PartitionId, PartitionInfo, RoleError};

use super::World;
use super::commands::Kind;
use super::disk::Ids;
use super::node::{ADDRESSES, node_at};
use super::report::{Path, trace};

/// Where the answer to a request goes.
pub(super) struct Slot<T>(Rc<RefCell<Option<T>>>);

impl<T> Slot<T> {
    fn pair() -> (Self, impl Future<Output = T>) {
        let place = Rc::new(RefCell::new(None));
        let slot = Self(Rc::clone(&place));
        (
            slot,
            poll_fn(move |_| place.take().map_or(Poll::Pending, Poll::Ready)),
        )
    }

    pub fn fill(self, value: T) {
        self.0.replace(Some(value));
    }
}

type Outcomes = Result<Vec<Result<(), RoleError>>, Failure>;

enum Call {
    Reports(Vec<PartitionId>, Slot<Result<Answer, Failure>>),
    Apply(Steps, Slot<Outcomes>),
    TakeOver(PartitionId, Slot<Option<String>>),
}

/// What one of a command's requests found a copy to be.
pub(super) struct Seen {
    pub node: usize,
    pub name: &'static str,
    pub partition: PartitionId,
    pub info: PartitionInfo,
    pub held: Ids,
}

/// What a command and its requests share.
pub(super) struct Context {
    pub node: usize,
    pub kind: Kind,
    /// The last report of each copy.
    pub seen: RefCell<Vec<Seen>>,
    outbox: RefCell<Vec<(usize, Call)>>,
}

pub(super) struct Request {
    pub context: Rc<Context>,
    pub target: usize,
    call: Call,
}

impl Request {
    pub fn has_steps(&self) -> bool {
        matches!(&self.call, Call::Apply(steps, _) if !steps.is_empty())
    }
}

impl Context {
    pub fn new(node: usize, kind: Kind) -> Rc<Self> {
        let (seen, outbox) = Default::default();
        Rc::new(Self {
            node,
            kind,
            seen,
            outbox,
        })
    }

    pub fn take_requests(self: &Rc<Self>) -> impl Iterator<Item = Request> {
        self.outbox
            .take()
            .into_iter()
            .map(|(target, call)| Request {
                context: Rc::clone(self),
                target,
                call,
            })
    }

    fn send<T>(
        &self,
        node: Option<&str>,
        call: impl FnOnce(Slot<T>) -> Call,
    ) -> impl Future<Output = T> {
        let (slot, answer) = Slot::pair();
        (self.outbox.borrow_mut()).push((node.map_or(self.node, node_at), call(slot)));
        answer
    }
}

impl Transport for Context {
    fn own_address(&self) -> Option<&str> {
        Some(ADDRESSES[self.node])
    }

    async fn reports(
        &self,
        nodes: &[Option<&str>],
        partitions: &[PartitionId],
    ) -> Vec<Result<Answer, Failure>> {
        let ask = |&node| self.send(node, |slot| Call::Reports(partitions.to_vec(), slot));
        let mut answers = Vec::new();
        for answer in Vec::from_iter(nodes.iter().map(ask)) {
            answers.push(answer.await);
        }
        answers
    }

    async fn apply(&self, node: Option<&str>, steps: Steps) -> Outcomes {
        self.send(node, |slot| Call::Apply(steps, slot)).await
    }

    async fn take_over(&self, partitions: &[PartitionId]) -> Option<String> {
        let start = |&partition| self.send(None, move |slot| Call::TakeOver(partition, slot));
        let mut problem = None;
        for outcome in Vec::from_iter(partitions.iter().map(start)) {
            problem = problem.or(outcome.await);
        }
        problem
    }
}

impl World<'_> {
    pub(super) fn serve(
        &mut self,
        Request {
            context,
            target,
            call,
        }: Request,
    ) {
        let is_up = self.nodes[target].process.is_some();
        let is_reached = is_up && (target == context.node || self.can_reach(context.node, target));
        let silence = || Failure::Silent(format!("n{target} is silent"));
        match call {
            Call::Reports(_, slot) if !is_reached => {
                context.seen.borrow_mut().retain(|it| it.node != target);
                slot.fill(Err(silence()));
            }
            Call::Reports(partitions, slot) => {
                slot.fill(Ok(self.report_to(&context, target, &partitions)))
            }
            // The link may have been cut only after the steps went over it.
            Call::Apply(_, slot) if !is_up || (!is_reached && self.dice.one_in(2)) => {
                slot.fill(Err(silence()))
            }
            Call::Apply(steps, slot) => {
                let outcomes = self.apply(&context, target, steps);
                let is_heard = is_reached && self.nodes[target].process.is_some();
                slot.fill(is_heard.then_some(outcomes).ok_or_else(silence));
            }
            Call::TakeOver(partition, slot) => {
                self.check_takeover(&context, partition);
                self.ask_for_stream(target, partition, Some(slot));
            }
        }
    }

    fn report_to(&self, context: &Context, node: usize, partitions: &[PartitionId]) -> Answer {
        let (folder, process) = (
            &self.nodes[node].folder,
            self.nodes[node].process.as_ref().unwrap(),
        );
        let mut seen = context.seen.borrow_mut();
        seen.retain(|it| it.node != node || !partitions.contains(&it.partition));
        seen.extend(partitions.iter().map(|&partition| Seen {
            node,
            name: folder.name,
            partition,
            info: process.infos[usize::from(partition)].clone(),
            // Reviews are many, and no check asks what they have seen held.
            held: match context.kind {
                Kind::Watch => Ids::new(),
                _ => folder.disk.held(partition).all(),
            },
        }));
        Answer {
            name: folder.name.to_owned(),
            reports: partitions
                .iter()
                .map(|&it| process.engine.report(it))
                .collect(),
        }
    }

    fn apply(
        &mut self,
        context: &Context,
        node: usize,
        steps: Steps,
    ) -> Vec<Result<(), RoleError>> {
        let engine = &self.nodes[node].process.as_ref().unwrap().engine;
        let outcomes = engine.take_steps(steps.clone());
        for ((partition, _, step), outcome) in steps.iter().zip(&outcomes) {
            trace!(
                self.report,
                "n{node} p{partition} takes {step:?} from n{}: {outcome:?}", context.node
            );
            (self.report).count_if(Path::StepWasStale, *outcome == Err(RoleError::Changed));
            // A step that the power cut may have been saved all the same.
            if matches!(outcome, Ok(()) | Err(RoleError::Node(_))) {
                self.check_step(context, (node, *partition), step, outcome.is_ok());
            }
        }
        self.observe(node, Some(&context.kind));
        if steps
            .iter()
            .any(|(.., step)| matches!(step, Step::Follow { .. }))
        {
            self.ask_for_streams(node);
        }
        outcomes
    }
}
