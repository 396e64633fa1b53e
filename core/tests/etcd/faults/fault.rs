//! The faults of a run: how each is chosen, begun and ended. `proxy` says what a failed link does.

use fastrand::Rng;

use super::testbed::Testbed;
use crate::proxy::{Caller, Failure};

const FAILURES: [Failure; 4] = [
    Failure::Cut,
    Failure::BlackHole,
    Failure::NoRequests,
    Failure::NoReplies,
];

/// Each number is that of a node.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill(usize),
    Terminate(usize),
    Pause(usize),
    /// Two nodes fail to call each other.
    Link(usize, usize, Failure),
    /// The first node fails to call the second, which can still call it.
    OneWayLink(usize, usize, Failure),
    EtcdLink(usize, Failure),
    /// Only the load can reach the node, and the node can reach nothing.
    Isolate(usize, Failure),
    KillEtcd,
    PauseEtcd,
}

impl Fault {
    pub const KINDS: u8 = 9;

    pub fn choose(kind: u8, random: &mut Rng) -> Self {
        let node = random.usize(..3);
        let other = (node + random.usize(1..3)) % 3;
        let failure = random.choice(FAILURES).unwrap();
        let all: [_; Self::KINDS as usize] = [
            Self::Kill(node),
            Self::Terminate(node),
            Self::Pause(node),
            Self::Link(node, other, failure),
            Self::OneWayLink(node, other, failure),
            Self::EtcdLink(node, failure),
            Self::Isolate(node, failure),
            Self::KillEtcd,
            Self::PauseEtcd,
        ];
        all[usize::from(kind)]
    }

    /// Returns the node that the others must go on without, if this is the only fault.
    pub fn lost_node(&self) -> Option<usize> {
        match *self {
            Self::Kill(node)
            | Self::Terminate(node)
            | Self::Pause(node)
            | Self::EtcdLink(node, _)
            | Self::Isolate(node, _) => Some(node),
            _ => None,
        }
    }

    /// A process can be stopped in only one way at a time.
    pub fn may_overlap(&self, other: &Self) -> bool {
        use Fault::*;
        match (self, other) {
            (Kill(a) | Terminate(a) | Pause(a), Kill(b) | Terminate(b) | Pause(b)) => a != b,
            (KillEtcd | PauseEtcd, KillEtcd | PauseEtcd) => false,
            _ => true,
        }
    }

    /// Returns each caller and callee whose connections fail.
    fn calls(&self) -> Vec<(usize, usize, Failure)> {
        match *self {
            Self::Link(a, b, failure) => vec![(a, b, failure), (b, a, failure)],
            Self::OneWayLink(a, b, failure) => vec![(a, b, failure)],
            Self::Isolate(a, failure) => [1, 2].map(|step| (a, (a + step) % 3, failure)).into(),
            _ => Vec::new(),
        }
    }

    pub fn begin(&self, testbed: &mut Testbed) {
        let Testbed {
            load,
            members,
            etcd,
        } = testbed;
        for (from, to, failure) in self.calls() {
            if members[from].node.is_running() {
                let caller = Caller::Process(members[from].node.process().0.id());
                members[to].front.fail(caller, failure);
            }
        }
        match *self {
            Self::Kill(node) => members[node].node.kill(),
            Self::Terminate(node) => members[node].node.process().signal("TERM"),
            Self::Pause(node) => {
                load.connect_readers(node);
                members[node].node.pause();
            }
            Self::Link(..) | Self::OneWayLink(..) => {}
            Self::EtcdLink(node, failure) => members[node].to_etcd.fail(Caller::Anyone, failure),
            Self::Isolate(node, failure) => {
                members[node].front.fail(Caller::Anyone, failure);
                members[node].to_etcd.fail(Caller::Anyone, failure);
            }
            Self::KillEtcd => etcd.kill(),
            Self::PauseEtcd => etcd.process().signal("STOP"),
        }
    }

    /// This also ends any other fault of the same proxies.
    pub fn end(&self, testbed: &mut Testbed) {
        let Testbed {
            load,
            members,
            etcd,
        } = testbed;
        (self.calls().into_iter()).for_each(|(_, to, _)| members[to].front.repair());
        match *self {
            Self::Kill(node) => members[node].restart(),
            Self::Terminate(node) => {
                assert_eq!(members[node].node.exit_code(), Some(0));
                members[node].restart();
            }
            Self::Pause(node) => {
                load.start_readers(node);
                members[node].node.process().signal("CONT");
            }
            Self::Link(..) | Self::OneWayLink(..) => {}
            Self::EtcdLink(node, _) => members[node].to_etcd.repair(),
            Self::Isolate(node, _) => {
                members[node].front.repair();
                members[node].to_etcd.repair();
            }
            Self::KillEtcd => etcd.spawn(),
            Self::PauseEtcd => etcd.process().signal("CONT"),
        }
    }
}
