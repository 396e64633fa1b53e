//! Fits a node's connections within the limit on open files. `serve` calls this once, at its start.

use anyhow::{Context, Result, ensure};

use super::http;
use crate::output::warn;

const DEFAULT_CONNECTIONS: u64 = 1024;
/// The files kept for HTTP, and 64 more: for the store, the runtime, connections to other nodes,
/// and the 32 connections that are being refused for the limit.
const RESERVED_FILES: u64 = http::MAX_CONNECTIONS as u64 + 64;

/// Raises the limit as far as is needed and allowed. Returns how many connections to take.
pub fn max_connections(asked: Option<u32>) -> Result<usize> {
    let wanted = asked.map_or(DEFAULT_CONNECTIONS, u64::from);
    let needed = wanted + RESERVED_FILES;
    let limit =
        rlimit::increase_nofile_limit(needed).context("cannot raise the limit on open files")?;
    let possible = limit.saturating_sub(RESERVED_FILES).min(wanted);
    if possible < wanted {
        let shortage = format!(
            "{wanted} connections need {needed} open files, and the limit is {limit}, which allows {possible}"
        );
        ensure!(
            asked.is_none() && possible > 0,
            "{shortage}; raise `ulimit -n`, or lower --max-connections"
        );
        warn(&format!("{shortage}; raise `ulimit -n` to take more"));
    }
    Ok(possible as usize)
}
