//! A deterministic simulation of a cluster on etcd: real engines, real links and the real
//! coordinator, against a model of [etcd].
//!
//! Nodes crash, freeze, lose their leases and their stores, and are cut off from each other and from
//! etcd. Calls fail, or take effect late. Meanwhile an operator adds, drains and retires nodes.
//! [`rules`] checks what must hold throughout, and [`convergence`] what must hold at the end.
//! Reordering the random draws changes what each seed does.

mod actions;
mod convergence;
mod etcd;
mod idle;
mod jobs;
mod lease;
mod links;
mod node;
mod operator;
mod rules;
mod scenarios;
mod schedule;
mod serve;
mod set_up;
mod tracer;
mod transport;
mod writes;

use std::collections::BTreeSet;
use std::slice::IterMut;
use std::time::Instant;

use seqfeed::Background;
use seqfeed::cluster::coordinator::Layout;

use crate::common::links::Links;
use crate::common::writes::Waiter;
use crate::simulation::SimRng;
use etcd::Etcd;
use jobs::Job;
use node::Node;
use rules::{Exemptions, History};
use tracer::Tracer;
use transport::{Request, RequestKind};
use writes::ClientWrite;

const MAX_STARTS: usize = 96;

/// The whole simulated cluster. Each module adds the methods for its own part.
struct World<'a> {
    rng: SimRng<'static>,
    tracer: &'a mut Tracer,
    now: Instant,
    layout: Layout,
    /// The hosts acknowledge nothing before it is synced, as the `seqfeed` command does.
    syncs_first: bool,
    /// A node that starts follows its saved sources at once, before it has read the map.
    follows_at_start: bool,
    rewinds_to_zero: bool,
    /// The nodes start with no coordinator.
    is_manual: bool,

    nodes: Vec<Node<'a>>,
    /// Storage for the `Background` of each engine start, which that engine's stepper borrows.
    backgrounds: IterMut<'a, Option<Background>>,
    starts: u64,
    etcd: Etcd,
    /// The network cuts: in each pair, the first node cannot connect to the second.
    cuts: BTreeSet<(usize, usize)>,
    links: Links,
    jobs: Vec<Job>,
    requests: Vec<Request>,
    /// The next request of each of these nodes and kinds is delayed.
    delays: Vec<(usize, RequestKind)>,
    /// The requests that are held back until `Action::Release`.
    delayed: Vec<Request>,
    /// Rises whenever a copy, a stream or etcd changes.
    changes: u64,
    /// How many calls the coordinators have made to etcd and to other nodes.
    remote_calls: u64,

    /// Every write so far, indexed by its id.
    writes: Vec<ClientWrite>,
    waiters: Vec<Waiter>,
    /// One for each partition.
    histories: Vec<History>,
    exemptions: Exemptions,
}

impl<'a> World<'a> {
    fn new(
        mut rng: SimRng<'static>,
        tracer: &'a mut Tracer,
        backgrounds: &'a mut [Option<Background>],
        (nodes, partitions, copies): (usize, u16, u8),
    ) -> Self {
        Self {
            layout: Layout {
                partitions,
                rule: 0,
                copies,
            },
            syncs_first: rng.one_in(2),
            follows_at_start: rng.one_in(2),
            rewinds_to_zero: rng.one_in(3),
            is_manual: false,
            rng,
            tracer,
            now: Instant::now(),
            nodes: (0..nodes).map(|_| Node::default()).collect(),
            backgrounds: backgrounds.iter_mut(),
            starts: 0,
            etcd: Etcd::default(),
            cuts: BTreeSet::new(),
            links: Links::new(),
            jobs: Vec::new(),
            requests: Vec::new(),
            delays: Vec::new(),
            delayed: Vec::new(),
            changes: 0,
            remote_calls: 0,
            writes: Vec::new(),
            waiters: Vec::new(),
            histories: vec![History::default(); partitions.into()],
            exemptions: Exemptions::default(),
        }
    }
}

pub fn run(mut rng: SimRng<'static>, tracer: &mut Tracer) {
    let mut backgrounds = [const { None }; MAX_STARTS];
    let copies = rng.pick(&[1, 2, 3, 3, 3, 3, 3, 4]);
    let nodes = (usize::from(copies) + rng.pick(&[0, 0, 1, 1, 1, 2, 4])).min(5);
    let partitions = rng.pick(&[1, 1, 1, 1, 2, 3]);
    let mut world = World::new(rng, tracer, &mut backgrounds, (nodes, partitions, copies));
    world.set_up();
    let mix = actions::draw_mix(&mut world.rng);
    let actions = world.rng.pick(&[1, 3, 10, 20, 40]);
    world.run_actions(&mix, actions);
    world.converge();
}
