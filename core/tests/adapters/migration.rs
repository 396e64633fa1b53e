//! A feed of format 1 that takes many batches to migrate. The fixtures take one for each partition.

use seqfeed::Durability::Synced;
use seqfeed::{Positions, Request};

use super::history::{STATE, rows_of_kind};
use crate::format_1::{OLD_TABLE, write_format_1};
use crate::support::*;

/// What a feed of one partition held, and a position halfway through it.
pub struct OldFeed {
    changes: Vec<Seen>,
    halfway: Positions,
}

impl OldFeed {
    /// Leaves `count` rows of 1,000 bytes in `db`, with their history in format 1.
    pub fn write(db: &Shared, count: u32) -> Self {
        let feed = Attached::attach(db.clone(), options(1)).unwrap();
        put(&feed, &numbered(0..count / 2, &[1; 1000]), Synced);
        let (_, halfway) = read(&feed, Request::from_now());
        put(&feed, &numbered(count / 2..count, &[2; 1000]), Synced);
        let changes = read_all(&feed);
        feed.close().unwrap();

        let history = plain_rows(db, HISTORY);
        let (_, state) = rows_of_kind(&history, STATE).next().unwrap();
        plain_delete(db, HISTORY);
        set_format(db, &1_u32.to_le_bytes());
        let count = u64::from(count);
        let rows = OldRows {
            // One partition, and `users` as the adopted collection 0.
            catalog: with_crc(b"\x01\0\x05\0\0\0\0\x05\0\0\0users"),
            state: with_crc(&state[..state.len() - 4]),
            seqnos: with_crc(&[count, 0, count, 0].map(u64::to_le_bytes).concat()),
            entries: changes
                .iter()
                .map(|seen| format_1_entry(seen.seqno, 0, &seen.key, &seen.value))
                .collect(),
        };
        write_format_1(db, &rows);
        Self { changes, halfway }
    }

    /// Checks that the migrated `feed` has each change at its seqno, and that a reader resumes.
    pub fn check(&self, feed: &Attached) {
        assert!(read_all(feed) == self.changes);
        let (resumed, _) = read(feed, self.halfway.clone().into());
        assert!(resumed == self.changes[self.changes.len() / 2..]);
        assert!(plain_rows(feed.database(), USERS) == applied(&self.changes, 0));
        assert!(!has_table(feed.database(), OLD_TABLE));
    }
}

/// The rows that both adapters had. The entries are those of seqno 1 and up.
pub struct OldRows {
    pub catalog: Vec<u8>,
    pub state: Vec<u8>,
    pub seqnos: Vec<u8>,
    pub entries: Vec<Vec<u8>>,
}

#[test]
fn a_migration_of_many_batches_keeps_every_seqno() {
    let place = Place::default();
    let old = OldFeed::write(&share(place.open()), 4000);
    for _ in 0..2 {
        old.check(&Attached::attach(place.open(), options(1).verify(true)).unwrap());
    }
}
