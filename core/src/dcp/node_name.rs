//! Validates node names, by which a topology identifies its members. Configs and peers supply them.

use super::error::{SetupError, require};
use crate::durability::MAX_NODE_NAME_BYTES;

pub(crate) fn check_node_name(name: &str) -> Result<(), SetupError> {
    require(
        (1..=MAX_NODE_NAME_BYTES).contains(&name.len()),
        SetupError::Config("a node's name must have 1 to 250 bytes"),
    )
}

/// Returns a name that a peer has sent, if it is valid.
pub(super) fn node_name(name: &[u8]) -> Option<String> {
    let name = str::from_utf8(name).ok()?;
    check_node_name(name).ok().map(|()| name.to_owned())
}
