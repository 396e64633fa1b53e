//! The host of the engine in the `producer` target. It writes, purges and changes roles at random
//! while the producer streams, and shows the checker what the store holds.

use std::cell::Cell;

use seqfeed::stores::memory::MemoryStore;
use seqfeed::{
    Durability, Edit, Engine, Metadata, Op, PartitionId, PartitionInfo, Role, Seqno, Store,
    Topology,
};

use crate::Choices;
use crate::node::{self, COLLECTIONS, KEYS, Keys, LEVELS, PARTITIONS};

pub struct Host<'a> {
    engine: &'a Engine,
    store: &'a MemoryStore,
    /// Each partition's term, just after the host last set its role.
    terms: [Cell<u64>; PARTITIONS as usize],
}

impl<'a> Host<'a> {
    pub fn new(engine: &'a Engine, store: &'a MemoryStore) -> Self {
        engine.create_collection(8, "eight").unwrap();
        for id in 0..PARTITIONS {
            let topology = Topology::new(["a", "b"]).unwrap();
            engine.set_topology(id, topology).unwrap();
        }
        Self {
            engine,
            store,
            terms: Default::default(),
        }
    }

    pub fn info(&self, id: PartitionId) -> PartitionInfo {
        self.engine.partition(id).unwrap().info()
    }

    /// Whether a peer's later term has stopped the partition since the host last set its role.
    pub fn is_sealed(&self, id: PartitionId) -> bool {
        let info = self.info(id);
        info.role == Some(Role::Dead)
            && info.moving_to.is_none()
            && info.term > self.terms[usize::from(id)].get()
    }

    pub fn purge_seqno(&self, id: PartitionId) -> Seqno {
        self.store.view(id).unwrap().purge_seqno()
    }

    pub fn keys_in(&self, id: PartitionId) -> Keys {
        node::keys_in(self.store, id)
    }

    /// Does one random operation. The engine may refuse it, because of a takeover or an open
    /// prepare.
    pub fn act(&self, choices: &mut Choices<'_>, id: PartitionId) {
        let (engine, partition) = (self.engine, self.engine.partition(id).unwrap());
        let (datatype, value) = node::value(choices);
        let mut metadata = Metadata::default();
        (metadata.collection, metadata.datatype) = (choices.pick(&COLLECTIONS), datatype.bits());
        let op = choices.pick(&[Op::Put, Op::Put, Op::Put, Op::Delete, Op::Expire]);
        let edit = Edit::new(op, choices.pick(&KEYS), &value).with_metadata(metadata);
        match choices.below(32) {
            ..16 => _ = self.store.write(&partition, [edit], Durability::Synced),
            16..20 => {
                let edits = [Edit::put(choices.pick(&KEYS), b"first"), edit];
                _ = self.store.write(&partition, edits, Durability::Buffered);
            }
            20..26 => _ = engine.prepare(id, edit, choices.pick(&LEVELS)),
            26..28 => _ = engine.purge(id, Seqno::MAX),
            28 => _ = engine.create_collection(9, "nine"),
            29 => _ = engine.drop_collection(choices.pick(&[8, 9])),
            30 => drop(partition.begin()),
            _ => self.set_role(id, choices.pick(&[Role::Active, Role::Replica, Role::Dead])),
        }
    }

    fn set_role(&self, id: PartitionId, role: Role) {
        let _ = match role {
            // A peer's later term would otherwise stop the partition for good.
            Role::Active => self.engine.promote_accepting_loss(id),
            _ => self.engine.set_role(id, role),
        };
        self.terms[usize::from(id)].set(self.info(id).term);
    }
}
