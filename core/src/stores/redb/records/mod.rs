//! The feed's own tables. `docs/redb.md` gives their byte layout.
//!
//! A commit adds one row to the *journal*. Now and then a *fold* empties the journal into each
//! partition's *blocks*, which hold changes in seqno order. The *index* tells it which older
//! versions those replace, and it notes them in the blocks' *marks*.
//!
//! Nothing here is cached between redb transactions, so an abort or a crash needs no repair.

pub(super) mod blocks;
mod fold;
pub(super) mod head;
mod index;
pub(super) mod journal;
pub(super) mod ledger;
mod marks;
mod members;
pub(super) mod newest;
mod recorder;
mod schema;
pub(super) mod states;
mod tip;

pub(super) use fold::{Folded, Retention};
pub(super) use members::Members;
pub(super) use recorder::Recorder;
pub(super) use schema::{
    BLOCKS, Bytes, HEADS, JOURNAL, MARKS, META, TIPS, check_tables, open_existing, reset,
};
pub(super) use tip::Tip;
