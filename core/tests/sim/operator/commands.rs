//! Runs the real `cluster` commands as futures, each on one node. A command advances only when the
//! scheduler serves one of its requests, so commands interleave with each other and with faults.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll, Waker};

use seqfeed::cluster::PeerSummary;
use seqfeed::cluster::commands::{self, FollowMode, Refused};
use seqfeed::{PartitionId, RoleError};

use super::World;
use super::tracer::{RarePath, trace};
use super::transport::CommandContext;
use crate::common::links::Network;
use crate::common::nodes::address_of;

#[derive(Clone, Debug)]
pub(super) enum CommandKind {
    /// A node's own start-up, with the source that it is to follow.
    Start(Option<(usize, FollowMode)>),
    Watch,
    /// A promotion, with the other nodes that the operator names.
    Promote(Vec<usize>),
    /// A promotion that accepts loss.
    ForcePromote,
    Confirm,
    Follow(usize, FollowMode),
    MoveFrom(usize),
}

type CommandResult = Result<Vec<(PartitionId, PeerSummary)>, Refused>;
/// Holds a command's result once it has ended.
pub(super) type ExitStatus = Rc<Cell<Option<Result<(), RoleError>>>>;

pub(super) struct Command {
    pub context: Rc<CommandContext>,
    future: Pin<Box<dyn Future<Output = CommandResult>>>,
    answers_peers: Rc<Cell<bool>>,
    status: ExitStatus,
}

async fn run(
    context: Rc<CommandContext>,
    chosen: Vec<PartitionId>,
    all: Vec<PartitionId>,
    answers_peers: Rc<Cell<bool>>,
) -> CommandResult {
    let node = &context.outbox;
    match &context.kind {
        CommandKind::Watch => return Ok(commands::watch(node, &all).await),
        CommandKind::Start(source) => {
            let source = source.map(|(source, mode)| (address_of(source), mode));
            commands::start(node, source, &all, || answers_peers.set(true)).await?;
        }
        CommandKind::Promote(others) => {
            let others = Vec::from_iter(others.iter().map(|&other| address_of(other).to_owned()));
            commands::promote(node, &others, &chosen, false).await?;
        }
        CommandKind::ForcePromote => drop(commands::promote(node, &[], &chosen, true).await?),
        CommandKind::Confirm => drop(commands::confirm(node, &chosen).await?),
        &CommandKind::Follow(source, mode) => {
            drop(commands::follow(node, address_of(source), &chosen, mode).await?)
        }
        &CommandKind::MoveFrom(source) => {
            let own_address = Some(address_of(context.node));
            commands::take_over(node, address_of(source), (&chosen, &all), own_address).await?;
        }
    }
    Ok(Vec::new())
}

impl World<'_> {
    /// Starts a command for one partition, or for all.
    pub(super) fn launch(
        &mut self,
        node: usize,
        kind: CommandKind,
        only: Option<PartitionId>,
    ) -> ExitStatus {
        if !matches!(kind, CommandKind::Watch) {
            trace!(self.tracer, "n{node} runs {kind:?} for {only:?}");
            let overlaps = self.operator_commands().next().is_some();
            self.tracer.count_if(RarePath::CommandsOverlapped, overlaps);
        }
        let all = Vec::from_iter(0..self.partitions);
        let chosen = only.map_or(all.clone(), |partition| vec![partition]);
        let (context, answers_peers, status) = (
            CommandContext::new(node, kind),
            Rc::default(),
            ExitStatus::default(),
        );
        let future = run(Rc::clone(&context), chosen, all, Rc::clone(&answers_peers));
        self.commands.push(Command {
            future: Box::pin(future),
            context,
            answers_peers,
            status: Rc::clone(&status),
        });
        self.poll_commands();
        status
    }

    /// Returns the indexes of the operator's commands, as opposed to those that a node runs itself.
    pub(super) fn operator_commands(&self) -> impl Iterator<Item = usize> {
        let is_operators = |&index: &usize| {
            !matches!(
                self.commands[index].context.kind,
                CommandKind::Start(_) | CommandKind::Watch
            )
        };
        (0..self.commands.len()).filter(is_operators)
    }

    /// Polls every command, queues its new requests, and handles the commands that have ended.
    pub(super) fn poll_commands(&mut self) {
        let mut ended = Vec::new();
        self.commands.retain_mut(|command| {
            let polled =
                (command.future.as_mut()).poll(&mut task::Context::from_waker(Waker::noop()));
            self.requests.extend(command.context.take_requests());
            if command.answers_peers.take() {
                self.nodes[command.context.node].begin_to_answer();
            }
            let Poll::Ready(outcome) = polled else {
                return true;
            };
            let result = outcome.as_ref().map(drop).map_err(|e| e.cause.clone());
            command.status.set(Some(result));
            ended.push((Rc::clone(&command.context), outcome));
            false
        });
        for (context, outcome) in ended {
            self.on_exit(&context, outcome);
        }
    }

    fn on_exit(
        &mut self,
        CommandContext { node, kind, .. }: &CommandContext,
        outcome: CommandResult,
    ) {
        let Some(process) = &mut self.nodes[*node].process else {
            return;
        };
        if let CommandKind::Watch = kind {
            process.findings = outcome.unwrap().into_iter().collect();
            return;
        }
        let error = outcome.as_ref().err();
        trace!(self.tracer, "n{node} ends {kind:?}: {error:?}");
        match (kind, outcome.map_err(|refused| refused.cause)) {
            (CommandKind::Start(source), Ok(_)) => {
                process.has_started = true;
                let replica_of = &mut self.nodes[*node].replica_of;
                *replica_of = source.map(|(source, _)| source).or(*replica_of);
                (0..self.partitions).for_each(|partition| self.check_one_active(partition));
                self.ask_for_streams(*node);
            }
            (CommandKind::Start(_), Err(_)) => self.crash(*node),
            (_, Err(RoleError::Behind(_))) => self.tracer.count(RarePath::RefusedAsBehind),
            (_, Err(RoleError::Incomplete)) => self.tracer.count(RarePath::RefusedAsIncomplete),
            (_, Err(RoleError::TooFewCopies(_))) => self.tracer.count(RarePath::RefusedAsTooFew),
            (_, Err(RoleError::ActiveElsewhere(_))) => self.tracer.count(RarePath::RefusedAsActive),
            _ => {}
        }
    }

    /// Drops a crashed node's commands. Their requests to other nodes stay in flight.
    pub(super) fn drop_commands_of(&mut self, node: usize) {
        self.commands.retain(|command| command.context.node != node);
        for requests in [&mut self.requests, &mut self.delayed] {
            requests.retain(|request| request.context.node != node || request.target != node);
        }
    }

    /// Starts the check of its peers that a real node runs once a second.
    pub(super) fn watch(&mut self, node: usize) {
        let is_watching = |command: &Command| {
            command.context.node == node && matches!(command.context.kind, CommandKind::Watch)
        };
        if self.is_serving(node) && !self.commands.iter().any(is_watching) {
            self.launch(node, CommandKind::Watch, None);
        }
    }
}
