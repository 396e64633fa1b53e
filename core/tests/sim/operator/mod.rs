//! A deterministic simulation of a careless operator, who runs the real commands of `cluster`.
//!
//! Any command runs on any node at any time, twice or overlapping, and may be dropped between two
//! of its requests. Meanwhile nodes crash, are restored from backups, wiped or cloned, and links
//! are cut. [`rules`] checks what must hold throughout, and [`convergence`] what must hold at the
//! end. Reordering the random draws changes what each seed does.

mod actions;
mod commands;
mod convergence;
mod decisions;
mod links;
mod named;
mod node;
mod rules;
mod scenarios;
mod schedule;
mod tracer;
mod transport;
mod writes;

use std::collections::{BTreeMap, BTreeSet};
use std::slice::IterMut;
use std::time::Instant;

use seqfeed::{Background, Topology};

use crate::common::disk::WriteIds;
use crate::common::links::Links;
use crate::common::writes::Waiter;
use crate::simulation::SimRng;
use commands::Command;
use node::{NODES, Node};
use tracer::Tracer;
use transport::SimRequest;
use writes::ClientWrite;

const MAX_STARTS: usize = 64;

/// The whole simulated cluster. Each module adds the methods for its own part.
struct World<'a> {
    rng: SimRng<'static>,
    tracer: &'a mut Tracer,
    now: Instant,
    partitions: u16,
    /// The hosts acknowledge nothing before it is synced, as the `seqfeed` command does.
    syncs_first: bool,

    nodes: [Node<'a>; NODES],
    /// Storage for the `Background` of each engine start, which that engine's stepper borrows.
    backgrounds: IterMut<'a, Option<Background>>,
    starts: u64,
    /// The network cuts: in each pair, the first node cannot connect to the second.
    cuts: BTreeSet<(usize, usize)>,
    links: Links,
    commands: Vec<Command>,
    requests: Vec<SimRequest>,
    /// Requests that `Action::Delay` holds back until `Action::Release`.
    delayed: Vec<SimRequest>,

    /// Every write so far, indexed by its id.
    writes: Vec<ClientWrite>,
    waiters: Vec<Waiter>,
    /// The partition and uuid of each branch that has been active.
    active_branches: BTreeSet<(u16, u64)>,
    /// The term in which each of those branches took writes.
    active_terms: BTreeMap<u64, u64>,
    /// Each topology that was set, with the writes that had been acknowledged before.
    chains: Vec<(Topology, WriteIds)>,
    exemptions: rules::Exemptions,
    named: named::NamedReaders,
}

pub fn run(mut rng: SimRng<'static>, tracer: &mut Tracer) {
    let mut backgrounds = [const { None }; MAX_STARTS];
    let mut world = World {
        partitions: rng.pick(&[1, 1, 1, 2]),
        syncs_first: rng.one_in(2),
        rng,
        tracer,
        now: Instant::now(),
        nodes: std::array::from_fn(Node::new),
        backgrounds: backgrounds.iter_mut(),
        starts: 0,
        cuts: BTreeSet::new(),
        links: BTreeMap::new(),
        commands: Vec::new(),
        requests: Vec::new(),
        delayed: Vec::new(),
        writes: Vec::new(),
        waiters: Vec::new(),
        active_branches: BTreeSet::new(),
        active_terms: BTreeMap::new(),
        chains: Vec::new(),
        exemptions: rules::Exemptions::default(),
        named: named::NamedReaders::default(),
    };
    world.set_up();
    let mix = actions::draw_mix(&mut world.rng);
    let actions = world.rng.pick(&[3, 15, 30, 60, 120]);
    world.run_actions(&mix, actions);
    world.converge();
}
