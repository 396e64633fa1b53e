//! The conformance suite, on the store that a feed keeps to itself.

use std::path::Path;

use super::attach::prepare;
use super::options::Options;
use super::store::FjallStore;
use crate::engine::Config;
use crate::store_api::BoxError;
use crate::stores::adapter::harness::InFolder;
use crate::stores::conformance::{PARTITIONS, check_replica, check_store};
use crate::sync::Arc;

/// Commits stay in fjall's own buffer until it is full or synced, so a copy lacks the last.
fn open(folder: &Path) -> Result<Arc<FjallStore>, BoxError> {
    let db = fjall::Database::builder(folder).manual_journal_persist(true);
    let options = Options::new(Config::new().partitions(PARTITIONS));
    Ok(prepare(db.open()?, &options)?)
}

#[test]
fn fjall_is_a_store() {
    check_store(&mut InFolder::new(open)).unwrap();
}

#[test]
fn fjall_is_a_replica() {
    check_replica(&mut InFolder::new(open)).unwrap();
}
