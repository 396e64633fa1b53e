//! Keeps a second feed off a shared database, where both would hand out the same seqnos.

use std::collections::BTreeSet;
use std::ops::Deref;

use crate::sync::{Mutex, OnceLock};

/// The addresses of the databases that have a feed.
fn claimed() -> &'static Mutex<BTreeSet<usize>> {
    static CLAIMED: OnceLock<Mutex<BTreeSet<usize>>> = OnceLock::new();
    CLAIMED.get_or_init(Mutex::default)
}

/// Holds a shared pointer to the database, so that no other can take its address meanwhile.
pub(crate) struct Claim<D: Deref>(D);

fn address(db: &impl Deref) -> usize {
    std::ptr::from_ref(&**db).addr()
}

impl<D: Deref> Claim<D> {
    /// `None` if the database has a feed already.
    pub(crate) fn new(db: D) -> Option<Self> {
        let is_free = claimed().lock().insert(address(&db));
        is_free.then(|| Self(db))
    }
}

impl<D: Deref> Drop for Claim<D> {
    fn drop(&mut self) {
        claimed().lock().remove(&address(&self.0));
    }
}
