//! The end of every fault, after which all must converge with the clock standing still.

use std::time::Duration;

use seqfeed::{PartitionId, Role};

use super::World;
use super::invariant::{broken, check};
use super::link::Part;
use super::node::NODES;
use super::report::trace;
use super::state::State;

/// Far more than any sound run needs. These only turn a livelock into a failure.
const MAX_TURNS: usize = 100_000;
const MAX_REPAIRS: usize = 32;
/// The longest that a consumer keeps a little credit to itself.
const CREDIT_DELAY: Duration = Duration::from_secs(5);

impl World<'_, '_> {
    pub(super) fn heal(&mut self) {
        trace!(self.report, "== healing");
        self.is_healing = true;
        self.stalls.clear();
        for node in &self.nodes {
            node.store.device().fault = None;
        }
        for id in 0..NODES {
            match self.nodes[id].process {
                Some(_) => self.sync(id, false),
                None => self.start(id),
            }
        }
        self.converge_replicas();
        (0..self.partitions).for_each(|partition| self.check_copies(partition));
        self.converge_readers();
        self.converge_client();
        self.check_rightly_asleep();
        self.check_all_released();
        self.is_healing = false;
    }

    fn settle(&mut self) {
        let is_endless = (0..MAX_TURNS).all(|_| self.run_someone());
        check!(Waking, !is_endless, "the work never ends");
    }

    /// The coordinator adds a stream again only if it has been told that the last one is over.
    fn converge_replicas(&mut self) {
        for _ in 0..MAX_REPAIRS {
            self.settle();
            let mut has_acted = false;
            for partition in 0..self.partitions {
                has_acted |= self.repair(partition) || self.restore_majority(partition);
            }
            if !has_acted {
                return;
            }
        }
        broken!(History, "the replicas never settle on their source");
    }

    /// Only if it must, because a new topology also makes the engine look at its prepares.
    fn restore_majority(&mut self, partition: PartitionId) -> bool {
        let active = self.plan(partition).active;
        let info = self.nodes[active].info(partition).expect("all are up");
        let is_short = |chain: &[Option<String>]| chain.len() == 2 || chain.contains(&None);
        let may_lack_one = info
            .topology
            .as_ref()
            .is_some_and(|t| t.chains().any(is_short));
        let must = info.open_prepares > 0 && may_lack_one;
        if must {
            self.set_topology(partition, active, false);
        }
        must
    }

    /// Subscriptions are first checked as they are, so that a lost wake-up shows.
    fn converge_readers(&mut self) {
        (0..self.readers.len()).for_each(|index| self.check_reader(index));
        for index in 0..self.readers.len() {
            let feed = self.readers[index].feed.as_ref();
            if feed.is_none_or(|feed| !feed.ended.is_empty()) {
                let node = self.dice.below(NODES);
                self.subscribe(index, node);
                self.settle();
                self.check_reader(index);
            }
        }
        // Faults may follow, and their effects outlast the start of the next healing.
        for feed in self.readers.iter_mut().flat_map(|reader| &mut reader.feed) {
            feed.began_healed = false;
        }
    }

    fn truth(&self, partition: PartitionId) -> &State {
        let newest = self.active_logs[usize::from(partition)][0];
        &self.model.tip(newest.uuid).state
    }

    fn check_reader(&self, index: usize) {
        let reader = &self.readers[index];
        let Some(feed) = &reader.feed else {
            return;
        };
        let open = || (0..self.partitions).filter(|partition| !feed.ended.contains(partition));
        let is_short = |&partition: &PartitionId| {
            let at = &reader.mirrors[usize::from(partition)].position;
            let is_emptied = |ids: &[u32]| {
                let dropped = &self.model.point(at.uuid(), at.seqno()).state.dropped;
                ids.iter().all(|id| dropped.contains(id))
            };
            !at.is_consistent()
                || (feed.until.is_none_or(|end| at.seqno() < end)
                    && !reader.filter.collections.is_some_and(is_emptied))
        };
        // An end is told only once every stream has reached its own.
        check!(
            Waking,
            open().count() == 0 || open().any(|it| is_short(&it)),
            "r{index} has not been told of its ends"
        );
        for partition in open().filter(is_short) {
            let (mirror, truth) = (
                &reader.mirrors[usize::from(partition)],
                self.truth(partition),
            );
            check!(
                Waking,
                mirror.position.seqno() == truth.high
                    && feed.until.is_none_or(|end| truth.high < end),
                "r{index} has stopped at {:?}, of {}, until {:?}",
                mirror.position,
                truth.high,
                feed.until
            );
            mirror.check_equals(truth, reader.filter);
        }
    }

    fn converge_client(&mut self) {
        for _ in 0..MAX_REPAIRS {
            if self.client.session.is_some() {
                break;
            }
            let node = self.dice.below(NODES);
            self.connect_client(node);
            self.settle();
        }
        let client = &self.client;
        check!(
            Snapshots,
            client.session.is_some(),
            "{:?} cannot be resumed",
            client.progress
        );
        let (copy, truth) = (&client.progress.state, self.truth(client.partition));
        check!(
            Waking,
            client.filter.agrees(copy, truth)
                && (copy.high == truth.high || !client.has_collections),
            "the client has stopped at {copy:?}, short of {truth:?}"
        );
    }

    fn check_copies(&self, partition: PartitionId) {
        let plan = self.plans[usize::from(partition)];
        let info_of = |id: usize| self.nodes[id].info(partition).expect("all are up");
        let active = info_of(plan.active);
        check!(
            Waking,
            plan.moving_to.is_none(),
            "the move of p{partition} has stopped: {active:?}"
        );
        check!(
            Roles,
            active.role == Some(Role::Active),
            "p{partition} is left with {active:?}"
        );
        check!(
            SyncWrites,
            active.open_prepares == 0,
            "p{partition} is left with {active:?}"
        );
        for (id, info) in (0..NODES).map(|id| (id, info_of(id))) {
            check!(
                Waking,
                info.consistent
                    && info.failover_log == active.failover_log
                    && [info.high_seqno, info.durable_seqno] == [active.high_seqno; 2],
                "n{id} p{partition} has stopped at {info:?}, short of {active:?}"
            );
            check!(
                SyncWrites,
                info.high_prepared_seqno == active.high_prepared_seqno,
                "n{id} p{partition} reports {info:?} for {active:?}"
            );
        }
    }

    /// Nobody has been woken, so a forced step must find nothing.
    fn check_rightly_asleep(&mut self) {
        check!(
            Waking,
            self.sync_writes.waiters.is_empty(),
            "a writer was never told"
        );
        for route in self.routes() {
            for end in [Part::Producer, Part::Consumer] {
                check!(
                    Waking,
                    !self.run_link(route, end),
                    "the {end:?} of {route:?} slept on work"
                );
            }
        }
        for index in 0..self.readers.len() {
            check!(
                Waking,
                !self.poll_reader(index),
                "r{index} slept on an event"
            );
        }
        self.client
            .session
            .iter()
            .for_each(|session| session.bell.ring());
        check!(
            Waking,
            !self.run_client(),
            "the client's producer slept on work"
        );
        for id in 0..NODES {
            check!(Waking, !self.step(id), "n{id} slept on work");
        }
    }

    fn check_all_released(&mut self) {
        for (id, node) in self.nodes.iter().enumerate() {
            let views = node.store.device().open_views;
            check!(
                Budgets,
                views == 0,
                "n{id} is idle, and holds {views} views"
            );
        }
        self.pass(CREDIT_DELAY);
        self.settle();
        for (route, link) in &self.links {
            let bytes = link.tap.uncredited_bytes();
            check!(
                Budgets,
                bytes == 0,
                "{bytes} bytes on {route:?} were never credited"
            );
        }
    }
}
