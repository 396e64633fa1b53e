//! The filter of a reader or of the client. The same value narrows the request and the model's
//! state, so that the checks know what should have been delivered.

use seqfeed::{Position, Request};

use super::SimRng;
use super::model::Model;
use super::state::{COLLECTIONS, KvState, SimKey};

#[derive(Clone, Copy, Debug)]
pub(super) struct Filter {
    pub collections: Option<&'static [u32]>,
    pub key_prefix: &'static str,
}

impl Filter {
    pub fn draw(rng: &mut SimRng<'_>) -> Self {
        let some: [&[u32]; 3] = [&[0], &[COLLECTIONS[0]], &[0, COLLECTIONS[1]]];
        Self {
            collections: rng.one_in(3).then(|| rng.pick(&some)),
            key_prefix: rng.pick(&["", "", "", "a"]),
        }
    }

    pub fn passes(self, key: SimKey) -> bool {
        self.collections
            .is_none_or(|ids| ids.contains(&key.collection))
            && key.name().starts_with(self.key_prefix)
    }

    pub fn narrow(self, request: Request) -> Request {
        match self.collections {
            Some(ids) => request.collections(ids.iter().copied()),
            None => request,
        }
        .key_prefix(self.key_prefix)
    }

    /// Returns whether `copy` holds exactly the values of `expected` that pass the filter.
    pub fn matches(self, copy: &KvState, expected: &KvState) -> bool {
        let passing = expected.values().filter(|v| self.passes(v.write.key));
        passing.eq(copy.values())
    }

    /// Returns whether every collection of the filter has been dropped at `at`.
    pub fn is_empty_at(self, at: &Position, model: &Model) -> bool {
        self.collections.is_some_and(|ids| {
            let dropped = &model.point(at.uuid(), at.seqno()).state.dropped;
            ids.iter().all(|id| dropped.contains(id))
        })
    }
}
