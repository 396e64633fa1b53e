//! The peers' rounds.

pub mod broadcast;
pub mod crossbeam;
pub mod mutex;
pub mod redis;
pub mod rings;

use crate::work::Size;

const SMALL: usize = Size::Small.change_bytes();
const LARGE: usize = Size::Large.change_bytes();
