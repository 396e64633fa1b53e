//! The convergence phase, which ends each round. All faults are removed, and every replica, reader
//! and client must then catch up. The clock stands still until the last check, so that no timer can
//! hide a lost wake-up.

use std::time::Duration;

use seqfeed::{PartitionId, Role, Topology};

use super::World;
use super::audit::Cause;
use super::invariant::{broken, check};
use super::link::LinkTask;
use super::node::{NAMES, NODES};
use super::state::KvState;
use super::tracer::trace;

/// These limits are far above what a correct run needs. They turn a livelock into a failure.
const MAX_TURNS: usize = 100_000;
const MAX_ATTEMPTS: usize = 32;
/// The longest that a consumer delays returning a small amount of flow-control credit.
const CREDIT_DELAY: Duration = Duration::from_secs(5);

impl World<'_, '_> {
    pub(super) fn converge(&mut self) {
        trace!(self.tracer, "== convergence");
        self.is_converging = true;
        self.stalls.clear();
        // The named reader is not scheduled, so its backfill would stay open.
        (0..NODES).for_each(|id| self.named.leave(id));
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
        self.check_no_lost_wakeups();
        self.check_all_released();
        self.check_names_converged();
        self.is_converging = false;
    }

    pub(super) fn settle(&mut self) {
        let is_endless = (0..MAX_TURNS).all(|_| self.run_one_task());
        check!(Liveness, !is_endless, "the work never ends");
    }

    /// The coordinator adds a stream again only after an event has reported the end of the last
    /// one.
    fn converge_replicas(&mut self) {
        for _ in 0..MAX_ATTEMPTS {
            self.settle();
            let mut has_acted = false;
            for partition in 0..self.partitions {
                has_acted |= self.reconcile(partition) || self.restore_majority(partition);
            }
            if !has_acted {
                return;
            }
        }
        broken!(History, "the replicas never settle on their source");
    }

    /// Sets the full topology, but only if open prepares may lack a majority without it. A new
    /// topology makes the engine recheck its prepares, which could hide a lost wake-up.
    fn restore_majority(&mut self, partition: PartitionId) -> bool {
        let active = self.plan(partition).active;
        let info = self.nodes[active].info(partition).expect("all are up");
        let is_short = |chain: &[Option<String>]| chain.len() == 2 || chain.contains(&None);
        let chains = || info.topology.iter().flat_map(|topology| topology.chains());
        let must = info.open_prepares > 0 && chains().any(is_short);
        if must {
            self.set_topology(partition, active, false);
        }
        must || self.give_up_on_replicas(partition)
    }

    /// A transaction counts no replica that has got past its prepares through another replica, and then
    /// waits for another topology. This sets one of the active node alone.
    fn give_up_on_replicas(&mut self, partition: PartitionId) -> bool {
        let plan = *self.plan(partition);
        let state = &self.nodes[plan.active].store.image(partition).state;
        let must = plan.chained.is_some() && self.sync_writes.waits_for_a_transaction(state);
        if must {
            let alone = Topology::new([NAMES[plan.active]]).expect("the chain is valid");
            self.call(plan.active, Cause::Admin, |engine| {
                engine.set_topology(partition, alone)
            });
        }
        must
    }

    /// Subscriptions are first checked as they are, so that a lost wake-up shows.
    fn converge_readers(&mut self) {
        (0..self.readers.len()).for_each(|index| self.check_reader(index));
        for index in 0..self.readers.len() {
            let feed = self.readers[index].feed.as_ref();
            if feed.is_none_or(|feed| !feed.ended.is_empty()) {
                let node = self.rng.below(NODES);
                self.subscribe(index, node);
                self.settle();
                self.check_reader(index);
            }
        }
        // The next round's faults can still affect these feeds in the next convergence phase.
        for feed in self.readers.iter_mut().flat_map(|reader| &mut reader.feed) {
            feed.is_fault_free = false;
        }
    }

    pub(super) fn expected(&self, partition: PartitionId) -> &KvState {
        let newest = self.active_logs[usize::from(partition)][0];
        &self.model.tip(newest.uuid).state
    }

    fn check_reader(&self, index: usize) {
        let reader = &self.readers[index];
        let Some(feed) = &reader.feed else {
            return;
        };
        let open = || (0..self.partitions).filter(|partition| !feed.ended.contains(partition));
        let is_behind = |&partition: &PartitionId| {
            let at = &reader.caches[usize::from(partition)].position;
            !at.is_consistent()
                || (feed.until.is_none_or(|end| at.seqno() < end)
                    && !reader.filter.is_empty_at(at, &self.model))
        };
        // A subscription reports its ends only once every stream has reached its own.
        check!(
            Liveness,
            open().count() == 0 || open().any(|id| is_behind(&id)),
            "r{index} has not received its stream ends"
        );
        for partition in open().filter(is_behind) {
            let cache = &reader.caches[usize::from(partition)];
            let expected = self.expected(partition);
            check!(
                Liveness,
                cache.position.seqno() == expected.high
                    && feed.until.is_none_or(|end| expected.high < end),
                "r{index} has stopped at {:?}, of {}, until {:?}",
                cache.position,
                expected.high,
                feed.until
            );
            cache.check_equals(expected, reader.filter);
        }
    }

    fn converge_client(&mut self) {
        for _ in 0..MAX_ATTEMPTS {
            if self.client.connection.is_some() {
                break;
            }
            let node = self.rng.below(NODES);
            self.connect_client(node);
            self.settle();
        }
        let client = &self.client;
        check!(
            Snapshots,
            client.connection.is_some(),
            "{:?} cannot be resumed",
            client.progress
        );
        let (copy, expected) = (&client.progress.state, self.expected(client.partition));
        check!(
            Liveness,
            client.filter.matches(copy, expected)
                && (copy.high == expected.high || !client.has_collections),
            "the client has stopped at {copy:?}, short of {expected:?}"
        );
    }

    fn check_copies(&self, partition: PartitionId) {
        let plan = self.plans[usize::from(partition)];
        let info_of = |id: usize| self.nodes[id].info(partition).expect("all are up");
        let active = info_of(plan.active);
        check!(
            Liveness,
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
                Liveness,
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

    /// No task has been woken, so a forced poll of each must find no work.
    fn check_no_lost_wakeups(&mut self) {
        check!(
            Liveness,
            self.sync_writes.waiters.is_empty(),
            "a writer never got its outcome"
        );
        for route in self.routes() {
            for end in [LinkTask::Producer, LinkTask::Consumer] {
                let had_work = self.run_link(route, end);
                check!(Liveness, !had_work, "{route:?}: the {end:?} slept on work");
            }
        }
        for index in 0..self.readers.len() {
            let had_event = self.poll_reader(index);
            check!(Liveness, !had_event, "r{index} slept on an event");
        }
        if let Some(connection) = &self.client.connection {
            connection.waker.wake();
        }
        check!(Liveness, !self.run_client(), "the client slept on work");
        for id in 0..NODES {
            check!(Liveness, !self.step(id), "n{id} slept on work");
        }
    }

    fn check_all_released(&mut self) {
        for (id, node) in self.nodes.iter().enumerate() {
            let views = node.store.device().open_views;
            check!(Budgets, views == 0, "idle n{id} holds {views} views");
        }
        self.advance_clock(CREDIT_DELAY);
        self.settle();
        for (route, link) in &self.links {
            let bytes = link.checker.uncredited_bytes();
            check!(Budgets, bytes == 0, "{route:?} owes {bytes} B of credit");
        }
    }
}
