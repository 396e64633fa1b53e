//! What adopting the tables afresh leaves as it was.

use seqfeed::Durability::Synced;
use seqfeed::{Role, partition_of};

use crate::support::*;

/// It may have moved to another node, whose copy must stay the only active one.
#[test]
fn a_deleted_partition_does_not_come_back() {
    let place = Place::default();
    let feed = Attached::attach(place.open(), options(2)).unwrap();
    put(&feed, &numbered(0..20, b"fed"), Synced);
    feed.engine().delete_partition(1).unwrap();
    let kept = (0..20).filter(|&number| partition_of(&key(number), 2) == 0);
    let rows = numbered(kept, b"around the feed");
    plain_put(feed.database(), USERS, &rows);
    feed.close().unwrap();

    let feed = Attached::attach(place.open(), options(2).verify(true)).unwrap();
    let roles = [0, 1].map(|id| feed.engine().partition(id).unwrap().info().role);
    assert_eq!(roles, [Some(Role::Active), None]);
    assert_eq!(applied(&read_all(&feed), 0), rows);
}
