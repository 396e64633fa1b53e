//! What the map is given for the engine's own writes.

use super::failing_map::FailingMap;
use crate::change::{Edit, Seqno};
use crate::engine::Config;
use crate::stores::map::{Feed, Options};
use crate::{DurabilityLevel, Topology};

#[test]
fn the_rows_of_a_commit_are_written_in_the_order_of_their_keys_and_keep_their_seqnos() {
    let (map, options) = (
        FailingMap::new(0),
        Options::new(Config::new()).table("rows"),
    );
    let (feed, mut background) = Feed::attach_unthreaded(map.clone(), options).unwrap();
    let engine = feed.engine();
    engine
        .set_topology(0, Topology::new(["a"]).unwrap())
        .unwrap();
    let mut prepares = engine.begin_prepares().unwrap();
    let mut writes = [b"z", b"x", b"y"].map(|key| {
        prepares
            .add(0, Edit::put(key, b"v"), DurabilityLevel::Majority)
            .unwrap()
    });
    prepares.commit().unwrap();
    let mut stepper = background.stepper();
    while writes[0].outcome().is_none() {
        assert!(stepper.step(std::time::Instant::now()));
    }
    assert_eq!(map.unsynced_keys("rows"), [b"x", b"y", b"z"]);
    assert_eq!(
        writes.map(|write| write.wait().unwrap()),
        [4, 5, 6].map(Seqno)
    );
}
