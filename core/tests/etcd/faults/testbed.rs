//! The processes of a run, the proxies between them, and their load.

use fastrand::Rng;

use super::history::History;
use super::load::Load;
use crate::cluster::*;
use crate::etcd::Etcd;
use crate::operator::{Documents, free_address};
use crate::proxy::Proxy;
use crate::support::*;
use crate::waiting::*;

pub struct Member {
    pub node: Node,
    /// The other nodes and `tail` reach the node through this. The load does not.
    pub front: Proxy,
    pub to_etcd: Proxy,
    options: Cluster,
}

impl Member {
    fn start(name: &str, etcd: &Etcd) -> Self {
        let mut node = Node::new();
        node.address = free_address();
        let (front, to_etcd) = (Proxy::to(&node.address), Proxy::to(&etcd.address));
        let options = Cluster::at(&format!("http://{}", to_etcd.address), SHORT_LEASE);
        let options = options.with(&["--advertise", &front.address]);
        options.start(&mut node, name);
        Self {
            node,
            front,
            to_etcd,
            options,
        }
    }

    pub fn restart(&mut self) {
        self.options.restart(&mut self.node);
    }
}

pub struct Testbed {
    pub load: Load,
    pub members: [Member; 3],
    pub etcd: Etcd,
}

impl Testbed {
    pub fn start(history: &History, random: &mut Rng) -> Self {
        let etcd = Etcd::started();
        let members = ["n0", "n1", "n2"].map(|name| Member::start(name, &etcd));
        let addresses = members.iter().map(|it| it.node.address.clone());
        let testbed = Self {
            load: Load::start(history, addresses.collect(), random),
            members,
            etcd,
        };
        testbed.until_healed();
        testbed
    }

    fn nodes(&self) -> [&Node; 3] {
        self.members.each_ref().map(|it| &it.node)
    }

    /// Returns the advertised addresses, as a command takes them.
    pub fn addresses(&self) -> String {
        (self.members.each_ref().map(|it| &*it.front.address)).join(",")
    }

    #[track_caller]
    pub fn until_healed(&self) {
        until_healthy(&self.nodes());
        self.load.until_written_without(None);
    }

    /// Stops the load, waits until every copy has synced the same seqnos, and returns the documents.
    pub fn settle(&mut self) -> Documents {
        self.load.stop();
        eventually(|| {
            let copies = self.nodes().map(|node| {
                let statuses = block_on(node.client().status(0..PARTITIONS)).unwrap();
                let infos = statuses.into_iter().map(|it| it.info);
                Vec::from_iter(infos.map(|it| (it.high_seqno, it.durable_seqno, it.open_prepares)))
            });
            let is_idle =
                (copies[0].iter()).all(|&(high, synced, open)| high == synced && open == 0);
            require(is_idle && copies.iter().all(|it| *it == copies[0]), &copies)
        });
        let lines = ok(&["tail", &self.addresses(), "--to-now", "--retry"]);
        Mirror::default().apply(&lines).documents()
    }
}
