//! The channels, rings and servers that `versus` compares seqfeed with. Each runs one round of a
//! workload, checks what was read, and returns the time taken.

pub mod broadcast;
pub mod crossbeam;
pub mod etcd;
pub mod mutex;
pub mod nats;
pub mod redis;
pub mod rings;

use crate::workload::Size;

const SMALL: usize = Size::Small.change_bytes();
const LARGE: usize = Size::Large.change_bytes();
