//! A deterministic simulation of a hurried operator, on the shipped commands of `cluster`.
//!
//! Any command runs on any node at any time, twice or overlapping, and may be dropped between two
//! of its requests. Meanwhile nodes crash, come back from old copies or empty, and are cloned, and
//! links are cut. [`rules`] says what must hold throughout, and [`healing`] what must at the end.

mod chaos;
mod commands;
mod decisions;
mod disk;
mod healing;
mod links;
mod node;
mod report;
mod rules;
mod stories;
mod transport;
mod writes;

use std::collections::{BTreeMap, BTreeSet};
use std::slice::IterMut;
use std::time::Instant;

use seqfeed::{Background, Topology};

use crate::simulation::Dice;
use commands::Command;
use links::{Link, Route};
use node::{NODES, Node};
use report::Report;
use transport::Request;
use writes::{Waiter, Write};

const MAX_STARTS: usize = 64;

struct World<'a> {
    dice: Dice<'static>,
    report: &'a mut Report,
    now: Instant,
    partitions: u16,
    /// The hosts acknowledge nothing before it is synced, as the `seqfeed` command does.
    syncs_first: bool,

    nodes: [Node<'a>; NODES],
    /// A place for the background work of each start, which its stepper borrows.
    backgrounds: IterMut<'a, Option<Background>>,
    starts: u64,
    /// The pairs of nodes of which the first cannot connect to the second.
    cuts: BTreeSet<(usize, usize)>,
    links: BTreeMap<Route, Link>,
    commands: Vec<Command>,
    requests: Vec<Request>,
    delayed: Vec<Request>,

    /// Indexed by their ids.
    writes: Vec<Write>,
    waiters: Vec<Waiter>,
    active_branches: BTreeSet<(u16, u64)>,
    /// The term in which each of those branches took writes.
    active_terms: BTreeMap<u64, u64>,
    /// Each topology that was set, with the writes that had been acknowledged before.
    chains: Vec<(Topology, disk::Ids)>,
    excuses: rules::Excuses,
}

pub fn run(mut dice: Dice<'static>, report: &mut Report) {
    let mut backgrounds = [const { None }; MAX_STARTS];
    let mut world = World {
        partitions: dice.pick(&[1, 1, 1, 2]),
        syncs_first: dice.one_in(2),
        dice,
        report,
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
        excuses: rules::Excuses::default(),
    };
    world.set_up();
    let menu = chaos::draw_menu(&mut world.dice);
    let actions = world.dice.pick(&[3, 15, 30, 60, 120]);
    world.run_chaos(&menu, actions);
    world.heal();
}
