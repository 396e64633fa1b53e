//! When the tables cannot be adopted afresh.

use seqfeed::Durability::Synced;
use seqfeed::{Role, partition_of};

use crate::support::*;

/// It may have moved to another node, whose copy must stay the only active one.
#[test]
fn a_deleted_partition_does_not_come_back() {
    for stray_partition in [0, 1] {
        let rows_in = |partition, value: &[u8]| {
            let numbers = (0..20).filter(|&number| partition_of(&key(number), 2) == partition);
            numbered(numbers, value)
        };
        let place = Place::default();
        let feed = Attached::attach(place.open(), options(2)).unwrap();
        put(&feed, &numbered(0..20, b"fed"), Synced);
        feed.engine().delete_partition(1).unwrap();
        let strays = rows_in(stray_partition, b"around the feed");
        plain_put(feed.database(), USERS, &strays);
        feed.close().unwrap();

        let refused = Attached::attach(place.open(), options(2).verify(true));
        assert!(matches!(refused, Err(adapter::AttachError::Diverged(1))));

        let feed = Attached::attach(place.open(), options(2)).unwrap();
        let roles = [0, 1].map(|id| feed.engine().partition(id).unwrap().info().role);
        assert_eq!(roles, [Some(Role::Active), None]);
        assert_eq!(applied(&read_all(&feed), 0), rows_in(0, b"fed"));
    }
}
