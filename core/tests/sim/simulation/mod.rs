//! A deterministic simulation of three engines, their connections and their subscribers.
//!
//! A run alternates between random [actions], which include injected faults, and [convergence], on
//! one thread and a simulated clock. Throughout, it checks the [invariants](invariant::Invariant)
//! against a [model] that keeps every state of every branch.
//!
//! Every choice comes from one `SimRng`, so reordering the draws changes what each seed does. The
//! module needs only `seqfeed` and `fastrand`, so that a fuzz target can include it by `#[path]`.

mod actions;
mod audit;
mod cache;
mod checker;
mod client;
mod connection;
mod consent;
mod convergence;
mod coordinator;
mod disk;
mod filter;
mod host;
mod invariant;
mod link;
mod model;
mod named;
mod network;
mod node;
mod reader;
mod rng;
mod schedule;
mod state;
mod store;
mod sync_writes;
pub mod tracer;
pub mod waker;

pub use rng::SimRng;
pub use tracer::Tracer;

use std::collections::BTreeMap;
use std::slice::IterMut;
use std::time::Instant;

use seqfeed::{Background, Branch};

use client::Client;
use coordinator::Plan;
use link::Link;
use model::Model;
use named::NamedReader;
use network::Route;
use node::{NODES, Node};
use reader::Reader;
use schedule::Task;
use sync_writes::SyncWrites;

const MAX_STARTS: usize = 48;
const READERS: usize = 3;
const ROUNDS: usize = 2;

/// The whole simulated system. Each module adds the methods for its own part.
struct World<'a, 'bytes> {
    rng: &'a mut SimRng<'bytes>,
    tracer: &'a mut Tracer,
    /// The simulated clock. Only differences from its first value matter.
    now: Instant,
    partitions: u16,
    is_converging: bool,

    nodes: [Node<'a>; NODES],
    /// Storage for the `Background` of each engine start, which that engine's stepper borrows.
    backgrounds: IterMut<'a, Option<Background>>,
    /// Counts the attempts to open an engine, so that each gets its own seed.
    opens: u64,
    links: BTreeMap<Route, Link>,
    readers: Vec<Reader>,
    named: NamedReader,
    client: Client,
    plans: Vec<Plan>,
    /// For each partition, the failover log that its active copy last showed the coordinator.
    active_logs: Vec<Vec<Branch>>,
    /// The stalled tasks, each with the number of actions for which it will not be run.
    stalls: Vec<(Task, usize)>,
    /// The scheduler's scratch list, kept to reuse its allocation.
    ready: Vec<Task>,

    model: Model,
    sync_writes: SyncWrites,
    last_write_id: u32,
}

/// Runs one simulation, and adds what it reached to `tracer`.
///
/// # Panics
///
/// If an invariant is broken.
pub fn run(mut rng: SimRng<'_>, tracer: &mut Tracer) {
    let mut backgrounds = [const { None }; MAX_STARTS];
    let partitions = rng.pick(&[1, 1, 2, 3]);
    let mix = actions::draw_mix(&mut rng);
    let plan = |_| Plan {
        active: rng.below(NODES),
        ..Plan::default()
    };
    let mut world = World {
        plans: (0..partitions).map(plan).collect(),
        nodes: std::array::from_fn(|_| Node::draw(partitions, &mut rng)),
        readers: (0..READERS)
            .map(|_| Reader::draw(partitions, &mut rng))
            .collect(),
        client: Client::draw(partitions, &mut rng),
        named: NamedReader::default(),
        rng: &mut rng,
        tracer,
        now: Instant::now(),
        partitions,
        is_converging: false,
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
    (0..partitions).for_each(|partition| _ = world.reconcile(partition));
    for _ in 0..ROUNDS {
        let actions = match world.rng.one_in(32) {
            true => 500,
            false => world.rng.pick(&[20, 50, 80, 140]),
        };
        world.run_actions(&mix, actions);
        world.converge();
    }
    (0..NODES).for_each(|id| world.shut_down(id));
}
