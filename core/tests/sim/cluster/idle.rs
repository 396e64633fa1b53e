//! Shows that a settled cluster puts no load on etcd or on its nodes, beyond keeping the leases.

use super::World;
use super::tracer::Tracer;
use crate::simulation::SimRng;

const NODES: usize = 32;

#[test]
fn a_settled_cluster_calls_nobody_whatever_its_partitions_and_writes() {
    for partitions in [4, 40] {
        let (mut tracer, mut backgrounds) = (Tracer::default(), [const { None }; NODES]);
        let rng = SimRng::from_seed(0);
        let mut world = World::new(rng, &mut tracer, &mut backgrounds, (NODES, partitions, 3));
        (0..NODES).for_each(|node| world.start(node));
        world.settle();
        world.check_settled();
        assert_ne!(std::mem::take(&mut world.remote_calls), 0);
        let revision = world.etcd.now.revision;
        for writes in [0, 1, 5] {
            for partition in 0..partitions {
                (0..writes).for_each(|count| world.write(partition, count % 2 == 0));
            }
            // Every duty runs while the writes are under way, and again after them.
            (0..NODES).for_each(|node| world.fire_timers(node, true));
            world.settle();
            assert_eq!((world.remote_calls, world.etcd.now.revision), (0, revision));
        }
        world.check_settled();
    }
}
