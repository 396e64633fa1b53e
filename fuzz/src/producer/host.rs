//! The host of the engine in the `producer` target. It writes, purges and changes roles at random
//! while the producer streams, and shows the checker what the store holds.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use seqfeed::{
    Durability, Edit, Engine, Metadata, Op, PartitionId, PartitionInfo, Role, Seqno, Store,
    Topology,
};

use super::retaining::RetainingStore;
use crate::Choices;
use crate::node::{self, COLLECTIONS, KEYS, Keys, LEVELS, PARTITIONS};

pub struct Host<'a> {
    engine: &'a Engine,
    store: &'a RetainingStore,
    /// The collection of each change that the host has written, retained or not.
    written: RefCell<BTreeMap<(PartitionId, Seqno), u32>>,
    /// Each partition's term, just after the host last set its role.
    terms: [Cell<u64>; PARTITIONS as usize],
}

impl<'a> Host<'a> {
    pub fn new(engine: &'a Engine, store: &'a RetainingStore) -> Self {
        engine.create_collection(8, "eight").unwrap();
        for id in 0..PARTITIONS {
            let topology = Topology::new(["a", "b"]).unwrap();
            engine.set_topology(id, topology).unwrap();
        }
        Self {
            engine,
            store,
            written: RefCell::default(),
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
        node::keys_in(&self.store.data, id)
    }

    /// Returns the first change to one of `collections` that the host has written after `after`.
    pub fn next_written(
        &self,
        id: PartitionId,
        after: Seqno,
        collections: &[u32],
    ) -> Option<Seqno> {
        let written = self.written.borrow();
        let mut later = written.range((id, after)..=(id, Seqno::MAX));
        let next = later.find(|(at, collection)| at.1 > after && collections.contains(collection));
        next.map(|(at, _)| at.1)
    }

    fn write(&self, id: PartitionId, edits: &[Edit<'_>], durability: Durability) {
        let partition = self.engine.partition(id).unwrap();
        if let Ok(last) = self
            .store
            .data
            .write(&partition, edits.iter().copied(), durability)
        {
            self.store.retain(id, edits, last);
            for (seqno, edit) in (0..=last.0).rev().map(Seqno).zip(edits.iter().rev()) {
                let collection = edit.at(seqno).metadata().collection;
                self.written.borrow_mut().insert((id, seqno), collection);
            }
        }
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
            ..15 => self.write(id, &[edit], Durability::Synced),
            15 => self.store.forget(id),
            16..20 => {
                let edits = [Edit::put(choices.pick(&KEYS), b"first"), edit];
                self.write(id, &edits, Durability::Buffered);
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
