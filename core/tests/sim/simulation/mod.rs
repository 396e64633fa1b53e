//! A deterministic simulation of three engines, their connections and their subscribers.
//!
//! A run alternates between [chaos] and [healing], on one thread and a simulated
//! clock. All the while it holds the engines to the [invariants](invariant::Invariant), against a
//! [model] that remembers every state of every branch.
//!
//! It needs only `seqfeed` and `fastrand`, so that a fuzz target can include it by `#[path]`.

mod audit;
mod bell;
mod chaos;
mod client;
mod consent;
mod coordinator;
mod dice;
mod disk;
mod healing;
mod host;
mod invariant;
mod link;
mod mirror;
mod model;
mod network;
mod node;
mod reader;
pub mod report;
mod schedule;
mod session;
mod state;
mod store;
mod sync_writes;
mod tap;

pub use dice::Dice;
pub use report::Report;

use std::collections::BTreeMap;
use std::slice::IterMut;
use std::time::Instant;

use seqfeed::{Background, Branch};

use client::Client;
use coordinator::Plan;
use link::Link;
use model::Model;
use network::Route;
use node::{NODES, Node};
use reader::Reader;
use schedule::Party;
use sync_writes::SyncWrites;

const MAX_STARTS: usize = 48;
const READERS: usize = 3;
const ROUNDS: usize = 2;

struct World<'a, 'bytes> {
    dice: &'a mut Dice<'bytes>,
    report: &'a mut Report,
    /// Only differences from its first value matter.
    now: Instant,
    partitions: u16,
    is_healing: bool,

    nodes: [Node<'a>; NODES],
    /// A place for the background work of each start, which its stepper borrows.
    backgrounds: IterMut<'a, Option<Background>>,
    /// Attempts to open an engine, each of which gets its own seed.
    opens: u64,
    links: BTreeMap<Route, Link>,
    readers: Vec<Reader>,
    client: Client,
    plans: Vec<Plan>,
    /// For each partition, the failover log that its active copy last showed the coordinator.
    active_logs: Vec<Vec<Branch>>,
    /// Parties that are not run, and for how many more actions.
    stalls: Vec<(Party, usize)>,
    /// Kept only for its capacity.
    ready: Vec<Party>,

    model: Model,
    sync_writes: SyncWrites,
    last_write_id: u32,
}

/// Runs one simulation, and adds what it reached to `report`.
///
/// # Panics
///
/// If an invariant is broken.
pub fn run(mut dice: Dice<'_>, report: &mut Report) {
    let mut backgrounds = [const { None }; MAX_STARTS];
    let partitions = dice.pick(&[1, 1, 2, 3]);
    let menu = chaos::draw_menu(&mut dice);
    let plan = |_| Plan {
        active: dice.below(NODES),
        ..Plan::default()
    };
    let mut world = World {
        plans: (0..partitions).map(plan).collect(),
        nodes: std::array::from_fn(|_| Node::draw(partitions, &mut dice)),
        readers: (0..READERS)
            .map(|_| Reader::draw(partitions, &mut dice))
            .collect(),
        client: Client::draw(partitions, &mut dice),
        dice: &mut dice,
        report,
        now: Instant::now(),
        partitions,
        is_healing: false,
        backgrounds: backgrounds.iter_mut(),
        opens: 0,
        active_logs: vec![Vec::new(); partitions.into()],
        links: BTreeMap::new(),
        stalls: Vec::new(),
        ready: Vec::new(),
        model: Model::new(partitions),
        sync_writes: SyncWrites::default(),
        last_write_id: 0,
    };
    (0..NODES).for_each(|id| world.start(id));
    (0..partitions).for_each(|partition| _ = world.repair(partition));
    for _ in 0..ROUNDS {
        let is_long = world.dice.one_in(32);
        let actions = if is_long {
            500
        } else {
            world.dice.pick(&[20, 50, 80, 140])
        };
        world.run_chaos(&menu, actions);
        world.heal();
    }
    (0..NODES).for_each(|id| world.shut_down(id));
}
