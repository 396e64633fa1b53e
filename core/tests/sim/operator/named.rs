//! Readers that have only their names. Each reads partition 0 on whichever node is active, and keeps the
//! writes that it is given. At the end it must hold what the store does.

use std::collections::{BTreeMap, BTreeSet};

use seqfeed::{Event, Request, Subscription, TryRecvError};

use super::World;
use super::commands::CommandKind;
use super::rules::{branches, members};
use super::tracer::{RarePath, trace};
use crate::common::disk::WriteIds;
use crate::common::writes::id_in;

const NAMES: [&str; 2] = ["first", "second"];
/// This limit is far above what a correct run needs. It turns a reader that hangs into a failure.
const MAX_READS: usize = 500;

#[derive(Default)]
pub(super) struct NamedReaders {
    readers: [NamedReader; NAMES.len()],
}

#[derive(Default)]
struct NamedReader {
    feed: Option<(usize, Subscription)>,
    held: WriteIds,
    rollbacks: usize,
    /// The branches on which it has got events from a copy with no replica in its topology.
    lone_branches: BTreeSet<u64>,
    /// It has got events from a copy that had been replaced, and did not know.
    has_read_replaced: bool,
}

impl NamedReaders {
    pub fn leave(&mut self, id: usize) {
        for reader in &mut self.readers {
            reader.feed.take_if(|(node, _)| *node == id);
        }
    }
}

impl World<'_> {
    /// Has each reader connect, read or leave.
    pub(super) fn use_names(&mut self) {
        for index in 0..NAMES.len() {
            // The second name is often created late, while some replica is away.
            match self.rng.below(4 + 12 * index) {
                0 if self.named.readers[index].feed.is_none() => {
                    self.subscribe_by_name(index, Request::from_start())
                }
                0 if self.rng.one_in(4) => self.named.readers[index].feed = None,
                _ => {}
            }
            let acknowledges = self.rng.one_in(2);
            self.read_by_name(index, acknowledges);
        }
    }

    fn subscribe_by_name(&mut self, index: usize, request: Request) {
        let active = self.active_nodes(0);
        if active.is_empty() {
            return;
        }
        let node = self.rng.pick(&active);
        let request = request.partitions([0]);
        let feed = (self.process(node).engine).subscribe_as(NAMES[index], request);
        trace!(self.tracer, "{} subscribes on n{node}", NAMES[index]);
        self.named.readers[index].feed = feed.ok().map(|feed| (node, feed));
        self.observe(node, None);
    }

    /// Takes all that is ready.
    fn read_by_name(&mut self, index: usize, acknowledges: bool) {
        let Some(&(node, _)) = self.named.readers[index].feed.as_ref() else {
            return;
        };
        let info = self.info(node, 0).unwrap();
        let lone_branch = (members(info).len() < 2).then_some(info.failover_log[0].uuid);
        let is_rival = |&(partition, branch): &(u16, u64)| {
            partition == 0
                && self.active_terms[&branch] >= info.term
                && !branches(info).contains(&branch)
        };
        let is_replaced = self.active_branches.iter().any(is_rival);
        let reader = &mut self.named.readers[index];
        while let Some((_, feed)) = &mut reader.feed {
            let next = feed.try_recv();
            match &next {
                Err(TryRecvError::Empty) => break,
                _ => trace!(self.tracer, "{} gets {next:x?}", NAMES[index]),
            }
            if let Ok(Some(Event::Batch(_) | Event::Rollback(_))) = next {
                reader.lone_branches.extend(lone_branch);
                reader.has_read_replaced |= is_replaced;
            }
            match next {
                Ok(Some(Event::Batch(batch))) => {
                    (reader.held).extend(batch.changes().filter_map(|it| id_in(it.key())));
                    if acknowledges {
                        // The copy may have stopped being active, or lost its power.
                        _ = feed.acknowledge(batch.position().clone());
                    }
                }
                Ok(Some(Event::Rollback(rollback))) => {
                    let kept = self.nodes[node].dir.disk.held(0).values;
                    (self.tracer).count_if(RarePath::NameRolledBack, !reader.held.is_subset(&kept));
                    (reader.held, reader.rollbacks) = (WriteIds::new(), reader.rollbacks + 1);
                    feed.resume(rollback.start_over()).unwrap();
                }
                Ok(Some(Event::End(_))) => {
                    _ = feed.acknowledge(feed.positions());
                    drop(reader.feed.take().map(|(_, feed)| feed.close()));
                }
                _ => reader.feed = None,
            }
        }
        self.observe(node, None);
    }

    /// Has a reader resume on the one active copy, and read to the end. Returns whether it then holds
    /// what that copy does.
    fn catch_up_by_name(&mut self, index: usize) -> bool {
        self.named.readers[index].feed = None;
        self.subscribe_by_name(index, Request::from_start().until_now());
        for _ in 0..MAX_READS {
            self.read_by_name(index, true);
            self.settle();
            if self.named.readers[index].feed.is_none() {
                let active = self.active_nodes(0)[0];
                return self.named.readers[index].held == self.held(active, 0).values;
            }
        }
        panic!("names: {} never reaches its end", NAMES[index]);
    }

    /// Each reader ends with what the store has, unless a fault that no copy can see has misled it.
    pub(super) fn check_names_converged(&mut self, nodes: &[usize]) {
        let active = self.active_nodes(0)[0];
        self.set_topology(active, nodes);
        let known = branches(self.info(active, 0).unwrap());
        for (index, name) in NAMES.into_iter().enumerate() {
            let reader = &self.named.readers[index];
            let may_be_misled = self.exemptions.has_replaced_dir
                || self.exemptions.has_changed_chain
                || reader.has_read_replaced
                || !reader.lone_branches.is_subset(&known);
            let is_equal = self.catch_up_by_name(index);
            let (held, stored) = (
                &mut self.named.readers[index].held,
                self.nodes[active].dir.disk.held(0),
            );
            assert!(
                is_equal || may_be_misled,
                "names: {name} holds {held:?}, not {stored:?}"
            );
            *held = stored.values;
        }
    }

    /// With a topology, a reader resumes with no rollback after a move, and after a failover that may
    /// lose a write which the reader was waiting for.
    pub(super) fn check_names_resume(&mut self, nodes: &[usize]) {
        if self.exemptions.has_replaced_dir {
            return;
        }
        let (active, rollbacks) = (self.active_nodes(0)[0], self.named.readers[0].rollbacks);
        self.subscribe_by_name(0, Request::from_start());
        for _ in 0..self.rng.below(4) {
            self.write(0, false);
            for _ in 0..self.rng.below(40) {
                self.run_one_task();
                self.read_by_name(0, false);
            }
        }
        self.crash(active);
        self.settle();
        let mut others = Vec::from_iter(nodes.iter().copied().filter(|&id| id != active));
        // A replica that is left with part of a snapshot is ahead and not whole, so none can be promoted.
        if (others.iter()).any(|&id| !self.info(id, 0).unwrap().consistent) {
            return;
        }
        let report = |id: usize| (id, self.process(id).engine.report(0));
        let reports = BTreeMap::from_iter(others.iter().copied().map(report));
        let first = others.remove(0);
        let promoted = self.run_to_end(first, CommandKind::Promote(others), 0);
        assert_eq!(promoted, Ok(()), "rule 6: no replica can be promoted");
        self.run_periodic_work();
        assert!(
            self.catch_up_by_name(0),
            "names: a failover has misled a reader"
        );
        let has_resumed = self.named.readers[0].rollbacks == rollbacks;
        // The copy with the most changes wins, even if the latest names have reached only another.
        let winner = self.active_nodes(0)[0];
        let has_stale_names = (reports.iter())
            .any(|(&id, other)| id != winner && reports[&winner].lacks_names_of(other));
        assert!(
            has_resumed || has_stale_names,
            "names: a reader is rolled back for nothing"
        );
        self.tracer.count_if(RarePath::NameResumed, has_resumed);
    }
}
