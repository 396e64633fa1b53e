//! The nodes' names and addresses, and how a node opens its engine. A node is known by its index.

use std::slice::IterMut;
use std::sync::LazyLock;

use seqfeed::{Background, Config, Engine, PartitionInfo, Stepper};

use super::disk::Disk;
use super::writes::id_in;

static NAMES_AND_ADDRESSES: LazyLock<[(String, String); 32]> =
    LazyLock::new(|| std::array::from_fn(|node| (format!("n{node}"), format!("h:{node}"))));

pub fn name_of(node: usize) -> &'static str {
    &NAMES_AND_ADDRESSES[node].0
}

pub fn address_of(node: usize) -> &'static str {
    &NAMES_AND_ADDRESSES[node].1
}

pub fn node_at(address: &str) -> usize {
    address["h:".len()..].parse().unwrap()
}

/// Opens an engine on `disk`. Its stepper borrows the next of `backgrounds`.
pub fn open_engine<'a>(
    disk: Disk,
    config: Config,
    backgrounds: &mut IterMut<'a, Option<Background>>,
) -> (Engine, Stepper<'a>) {
    let (engine, background) = Engine::open_unthreaded(disk.clone(), config).unwrap();
    for partition in 0..engine.partition_count() {
        let held = disk.held(partition).all();
        disk.monitor().ever_held.extend(held);
    }
    engine.on_discard(move |discarded| {
        if disk.monitor().is_full {
            return Err("the disk is full".into());
        }
        discarded.for_each(|change| {
            disk.monitor().handed_over.extend(id_in(change.key()));
            Ok(())
        })
    });
    let place = backgrounds.next().expect("starts are rationed");
    (engine, place.insert(background).stepper())
}

pub fn infos_of(engine: &Engine) -> Vec<PartitionInfo> {
    let partitions = 0..engine.partition_count();
    Vec::from_iter(partitions.map(|id| engine.partition(id).unwrap().info()))
}
