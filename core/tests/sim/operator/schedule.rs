//! The scheduler of the operator's simulation. Its tasks are the commands' requests, the two ends
//! of each link, and each engine's background work.

use super::World;
use super::node::NODES;
use crate::common::links::Network;

/// This limit is far above what a correct run needs. It turns a livelock into a failure.
const MAX_TURNS: usize = 2000;

impl World<'_> {
    /// Runs tasks until `is_done` holds, or for 200 turns at most.
    pub(super) fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        for _ in 0..200 {
            if !is_done(self) {
                self.run_one_task();
            }
        }
    }

    /// Runs one random task: a request, an engine, or one end of a link.
    pub(super) fn run_one_task(&mut self) {
        let (requests, links) = (2 * self.requests.len(), 2 * self.links.len());
        let busy =
            (0..NODES).filter(|&id| (self.nodes[id].process.as_ref()).is_some_and(|p| !p.is_idle));
        let busy = Vec::from_iter(busy);
        match self.rng.below((requests + links + busy.len()).max(1)) {
            turn if turn < requests => {
                let request = self.requests.remove(turn / 2);
                self.serve(request);
            }
            turn if turn < requests + links => {
                let route = self.links.keys().nth((turn - requests) / 2);
                self.run_link(*route.unwrap(), turn % 2 == 0);
            }
            _ if busy.is_empty() => {}
            turn => _ = self.step(busy[turn - requests - links]),
        }
        self.poll_commands();
    }

    /// Runs every task until all are idle.
    pub(super) fn settle(&mut self) {
        for _ in 0..MAX_TURNS {
            let mut has_worked = !self.requests.is_empty();
            while !self.requests.is_empty() {
                let request = self.requests.remove(self.rng.below(self.requests.len()));
                self.serve(request);
                self.poll_commands();
            }
            for route in Vec::from_iter(self.links.keys().copied()) {
                has_worked |= self.run_link(route, false) | self.run_link(route, true);
            }
            for id in 0..NODES {
                while self.step(id) {
                    has_worked = true;
                }
            }
            self.poll_commands();
            if !has_worked && self.requests.is_empty() {
                let stuck = Vec::from_iter(self.commands.iter().map(|c| &c.context.kind));
                let may_wait = !self.delayed.is_empty();
                return assert!(stuck.is_empty() || may_wait, "rule 6: {stuck:?} never ends");
            }
        }
        panic!("rule 6: the work never ends");
    }
}
