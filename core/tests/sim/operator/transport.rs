//! Serves the commands' requests. Each is queued until the scheduler serves it, even if its command
//! has been dropped by then.

use std::cell::RefCell;
use std::rc::Rc;

use seqfeed::cluster::RoleStep;
use seqfeed::cluster::commands::{NodeReports, RoleSteps, TransportError};
use seqfeed::{PartitionId, PartitionInfo, RoleError};

use super::World;
use super::commands::CommandKind;
use super::tracer::{RarePath, trace};
use crate::common::disk::WriteIds;
use crate::common::links::Network;
use crate::common::transport::{Call, Outbox};

/// The state of a copy at the moment when it sent a command its report.
pub(super) struct SeenCopy {
    pub node: usize,
    pub name: &'static str,
    pub partition: PartitionId,
    pub info: PartitionInfo,
    pub held: WriteIds,
}

/// The state that a command shares with its requests.
pub(super) struct CommandContext {
    pub node: usize,
    pub kind: CommandKind,
    /// The last report of each copy.
    pub seen: RefCell<Vec<SeenCopy>>,
    pub outbox: Outbox,
}

pub(super) struct SimRequest {
    pub context: Rc<CommandContext>,
    pub target: usize,
    call: Call,
}

impl SimRequest {
    pub fn has_steps(&self) -> bool {
        matches!(&self.call, Call::Apply(steps, _) if !steps.is_empty())
    }
}

impl CommandContext {
    pub fn new(node: usize, kind: CommandKind) -> Rc<Self> {
        Rc::new(Self {
            node,
            kind,
            seen: RefCell::default(),
            outbox: Outbox::new(node),
        })
    }

    pub fn take_requests(self: &Rc<Self>) -> impl Iterator<Item = SimRequest> {
        let calls = self.outbox.take().into_iter();
        calls.map(|(target, call)| SimRequest {
            context: Rc::clone(self),
            target,
            call,
        })
    }
}

impl World<'_> {
    /// Delivers a request, and sends the reply, or a failure if the target is cut off.
    pub(super) fn serve(&mut self, request: SimRequest) {
        let (context, target) = (request.context, request.target);
        let is_up = self.nodes[target].process.is_some();
        let is_reached = is_up && (target == context.node || self.can_reach(context.node, target));
        let silence = || TransportError::Silent(format!("n{target} is silent"));
        match request.call {
            Call::Reports(_, sender) if !is_reached => {
                context.seen.borrow_mut().retain(|copy| copy.node != target);
                sender.send(Err(silence()));
            }
            Call::Reports(partitions, sender) => {
                sender.send(Ok(self.report_to(&context, target, &partitions)))
            }
            // The link may have been cut only after the steps went over it.
            Call::Apply(_, sender) if !is_up || (!is_reached && self.rng.one_in(2)) => {
                sender.send(Err(silence()))
            }
            Call::Apply(steps, sender) => {
                let outcomes = self.apply(&context, target, steps);
                let is_delivered = is_reached && self.nodes[target].process.is_some();
                sender.send(is_delivered.then_some(outcomes).ok_or_else(silence));
            }
            Call::TakeOver(partition, sender) => {
                self.check_takeover(&context, partition);
                self.ask_for_stream(target, partition, Some(sender));
            }
        }
    }

    fn report_to(
        &self,
        context: &CommandContext,
        node: usize,
        partitions: &[PartitionId],
    ) -> NodeReports {
        let (dir, process) = (&self.nodes[node].dir, self.process(node));
        let mut seen = context.seen.borrow_mut();
        seen.retain(|copy| copy.node != node || !partitions.contains(&copy.partition));
        seen.extend(partitions.iter().map(|&partition| SeenCopy {
            node,
            name: dir.name,
            partition,
            info: process.infos[usize::from(partition)].clone(),
            // Watches are frequent, and no check needs the writes that they saw.
            held: match context.kind {
                CommandKind::Watch => WriteIds::new(),
                _ => dir.disk.held(partition).all(),
            },
        }));
        let reports = partitions.iter().map(|&id| process.engine.report(id));
        NodeReports {
            name: dir.name.to_owned(),
            reports: reports.collect(),
        }
    }

    fn apply(
        &mut self,
        context: &CommandContext,
        node: usize,
        steps: RoleSteps,
    ) -> Vec<Result<(), RoleError>> {
        let engine = &self.process(node).engine;
        let outcomes = engine.take_steps(steps.clone());
        for ((partition, _, step), outcome) in steps.iter().zip(&outcomes) {
            trace!(
                self.tracer,
                "n{node} p{partition} takes {step:?} from n{}: {outcome:?}", context.node
            );
            (self.tracer).count_if(RarePath::StepWasStale, *outcome == Err(RoleError::Changed));
            // A step that failed in a power cut may still have been saved.
            if matches!(outcome, Ok(()) | Err(RoleError::Node(_))) {
                self.check_step(context, (node, *partition), step, outcome.is_ok());
            }
        }
        self.observe(node, Some(&context.kind));
        let is_follow = |step: &RoleStep| matches!(step, RoleStep::Follow { .. });
        if steps.iter().any(|(.., step)| is_follow(step)) {
            self.ask_for_streams(node);
        }
        outcomes
    }
}
