//! The conformance suite, on the store that a feed keeps to itself.

use std::path::Path;

use super::attach::prepare;
use super::options::Options;
use super::store::RedbStore;
use crate::engine::Config;
use crate::store_api::BoxError;
use crate::stores::adapter::harness::InFolder;
use crate::stores::conformance::{PARTITIONS, check_replica, check_store};
use crate::sync::Arc;

fn open(folder: &Path) -> Result<Arc<RedbStore>, BoxError> {
    let db = redb::Database::create(folder.join("feed.redb"))?;
    let options = Options::new(Config::new().partitions(PARTITIONS));
    Ok(prepare(db.into(), &options)?)
}

#[test]
fn redb_is_a_store() {
    check_store(&mut InFolder::new(open)).unwrap();
}

#[test]
fn redb_is_a_replica() {
    check_replica(&mut InFolder::new(open)).unwrap();
}
