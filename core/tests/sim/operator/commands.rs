//! Running the shipped commands, each on a node, and a little at a time.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll, Waker};

use seqfeed::cluster::Finding;
use seqfeed::cluster::commands::{self, Follow, Refused};
use seqfeed::{PartitionId, RoleError};

use super::World;
use super::node::ADDRESSES;
use super::report::{Path, trace};
use super::transport::Context;

#[derive(Clone, Debug)]
pub(super) enum Kind {
    Start(Option<(usize, Follow)>),
    Watch,
    Promote {
        others: Vec<usize>,
        accepts_loss: bool,
    },
    Confirm,
    Follow(usize, Follow),
    MoveFrom(usize),
}

type Outcome = Result<Vec<(PartitionId, Finding)>, Refused>;
/// Says how a command has ended, once it has.
pub(super) type Ending = Rc<Cell<Option<Result<(), RoleError>>>>;

pub(super) struct Command {
    pub context: Rc<Context>,
    future: Pin<Box<dyn Future<Output = Outcome>>>,
    answers_peers: Rc<Cell<bool>>,
    ending: Ending,
}

async fn run(
    context: Rc<Context>,
    chosen: Vec<PartitionId>,
    all: Vec<PartitionId>,
    answers_peers: Rc<Cell<bool>>,
) -> Outcome {
    let node = &*context;
    match &context.kind {
        Kind::Watch => return Ok(commands::watch(node, &all).await),
        Kind::Start(source) => {
            let source = source.map(|(source, mode)| (ADDRESSES[source], mode));
            commands::start(node, source, &all, || answers_peers.set(true)).await?;
        }
        Kind::Promote {
            others,
            accepts_loss,
        } => {
            let others = Vec::from_iter(others.iter().map(|&other| ADDRESSES[other].to_owned()));
            commands::promote(node, &others, &chosen, *accepts_loss).await?;
        }
        Kind::Confirm => drop(commands::confirm(node, &chosen).await?),
        &Kind::Follow(source, mode) => {
            drop(commands::follow(node, ADDRESSES[source], &chosen, mode).await?)
        }
        &Kind::MoveFrom(source) => {
            let own_address = Some(ADDRESSES[context.node]);
            commands::take_over(node, ADDRESSES[source], (&chosen, &all), own_address).await?;
        }
    }
    Ok(Vec::new())
}

impl World<'_> {
    /// Starts a command for one partition, or for all.
    pub(super) fn launch(&mut self, node: usize, kind: Kind, only: Option<PartitionId>) -> Ending {
        if !matches!(kind, Kind::Watch) {
            trace!(self.report, "n{node} runs {kind:?} for {only:?}");
            let overlaps = self.operator_commands().next().is_some();
            self.report.count_if(Path::CommandsOverlapped, overlaps);
        }
        let all = Vec::from_iter(0..self.partitions);
        let chosen = only.map_or(all.clone(), |partition| vec![partition]);
        let (context, answers_peers, ending) =
            (Context::new(node, kind), Rc::default(), Ending::default());
        self.commands.push(Command {
            future: Box::pin(run(
                Rc::clone(&context),
                chosen,
                all,
                Rc::clone(&answers_peers),
            )),
            context,
            answers_peers,
            ending: Rc::clone(&ending),
        });
        self.poll_commands();
        ending
    }

    /// The places of the commands that the operator has typed.
    pub(super) fn operator_commands(&self) -> impl Iterator<Item = usize> {
        let is_typed =
            |&it: &usize| !matches!(self.commands[it].context.kind, Kind::Start(_) | Kind::Watch);
        (0..self.commands.len()).filter(is_typed)
    }

    /// Lets each command go on as far as the answers to its requests allow.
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
            ended.push((
                Rc::clone(&command.context),
                Rc::clone(&command.ending),
                outcome,
            ));
            false
        });
        for (context, ending, outcome) in ended {
            ending.set(Some(
                outcome.as_ref().map(drop).map_err(|it| it.cause.clone()),
            ));
            self.on_ending(&context, outcome);
        }
    }

    fn on_ending(&mut self, Context { node, kind, .. }: &Context, outcome: Outcome) {
        let Some(process) = &mut self.nodes[*node].process else {
            return;
        };
        if let Kind::Watch = kind {
            process.findings = outcome.unwrap().into_iter().collect();
            return;
        }
        trace!(
            self.report,
            "n{node} ends {kind:?}: {:?}",
            outcome.as_ref().err()
        );
        match (kind, outcome.map_err(|refused| refused.cause)) {
            (Kind::Start(source), Ok(_)) => {
                process.has_started = true;
                let replica_of = &mut self.nodes[*node].replica_of;
                *replica_of = source.map(|(source, _)| source).or(*replica_of);
                (0..self.partitions).for_each(|partition| self.check_one_active(partition));
                self.ask_for_streams(*node);
            }
            (Kind::Start(_), Err(_)) => self.crash(*node),
            (_, Err(RoleError::Behind(_))) => self.report.count(Path::RefusedAsBehind),
            (_, Err(RoleError::Incomplete)) => self.report.count(Path::RefusedAsIncomplete),
            (_, Err(RoleError::TooFewCopies(_))) => self.report.count(Path::RefusedAsTooFew),
            (_, Err(RoleError::ActiveElsewhere(_))) => self.report.count(Path::RefusedAsActive),
            _ => {}
        }
    }

    /// What it has sent to other nodes is still on its way.
    pub(super) fn drop_commands_of(&mut self, node: usize) {
        self.commands.retain(|command| command.context.node != node);
        for requests in [&mut self.requests, &mut self.delayed] {
            requests.retain(|request| request.context.node != node || request.target != node);
        }
    }

    /// As a node does once a second.
    pub(super) fn watch(&mut self, node: usize) {
        let is_watching =
            |it: &Command| it.context.node == node && matches!(it.context.kind, Kind::Watch);
        if self.is_serving(node) && !self.commands.iter().any(is_watching) {
            self.launch(node, Kind::Watch, None);
        }
    }
}
