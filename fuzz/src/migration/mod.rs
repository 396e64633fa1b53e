//! The `migration` target. It damages rows of the redb and fjall fixtures that format 1's release
//! wrote, with checksums that match, and migrates them in a real database. A feed is then used on
//! the result, as in the `history` target. With no damage, nothing may fail.

#[allow(dead_code, reason = "only the compatibility tests pack an archive")]
#[path = "../../../core/tests/compatibility/archive.rs"]
mod archive;
mod on_fjall;
pub mod on_redb;

use std::ops::ControlFlow;
use std::path::Path;

use seqfeed::Config;
use seqfeed::stores::map::MemoryTables;
use seqfeed::stores::map::{AttachError, Damage, FileError, HISTORY_TABLE};
use tempfile::TempDir;

use crate::history::{TABLES, use_feed};
use crate::{Choices, Milestones};

const PARTITIONS: u16 = 8;

pub fn run(input: &[u8]) -> Milestones {
    let mut choices = Choices::new(input);
    // A fjall database needs a folder, and takes far longer to make.
    let is_fjall = choices.one_in(8);
    let damages = choices.pick(&[0, 1, 1, 1, 1, 2, 2, 4]);
    let migrated = match is_fjall {
        true => on_fjall::migrate(&on_fjall::damaged(&mut choices, damages)),
        false => on_redb::migrate(&on_redb::damaged(&mut choices, damages)),
    };
    let mut reached = match migrated {
        Ok(tables) => use_feed(&mut choices, tables, PARTITIONS, damages == 0),
        Err(refusal) => {
            assert!(damages > 0, "{refusal:?}");
            return Milestones::from([match refusal {
                AttachError::File(FileError::Damaged(Damage::Catalog)) => "bad catalog",
                AttachError::File(FileError::Damaged(Damage::Segment(_))) => "bad entry",
                AttachError::File(FileError::Damaged(Damage::Journal)) => "bad journal",
                _ => "other refusal",
            }]);
        }
    };
    if damages > 0 {
        reached.insert(match is_fjall {
            true => "damaged fjall rows migrated",
            false => "damaged redb rows migrated",
        });
    }
    reached
}

fn config() -> Config {
    Config::new().partitions(PARTITIONS)
}

fn unpack(name: &str) -> TempDir {
    let fixtures = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../core/tests/compatibility/fixtures/1"
    );
    let (archive, folder) = (Path::new(fixtures).join(name), TempDir::new().unwrap());
    archive::unpack(&std::fs::read(archive).unwrap(), folder.path()).unwrap();
    folder
}

/// Copies a migrated database into memory, where a feed on it is quick and needs no thread.
fn copy(map: &dyn seqfeed::stores::map::Map) -> MemoryTables {
    let (snapshot, mut tables) = (map.snapshot().unwrap(), MemoryTables::default());
    for name in TABLES.into_iter().chain([HISTORY_TABLE]) {
        let rows = tables.rows_mut(name);
        let mut insert = |key: &[u8], value: &[u8]| {
            rows.insert(key.to_vec(), value.to_vec());
            ControlFlow::Continue(())
        };
        snapshot.scan(name, &[], None, &mut insert).unwrap();
    }
    tables
}
