//! Tables whose keys and values are not just any bytes, as redb's can be.
//!
//! The history keeps their encoded bytes, like any others. But such a table takes only encodings of
//! its types, and has the order of its key type. So a scan of it starts at the empty key, which is no
//! bound, or at a key that it has had. The catalog has the names of each table's types.

use std::collections::BTreeMap;

use super::error::{InvalidRow, TableError};
use crate::partition::{BYTE_TYPES, KeyOrder};

/// The typed tables that the host has declared. Any other table holds bytes.
#[allow(unnameable_types, reason = "only this crate's adapters have them")]
#[allow(missing_docs, clippy::missing_errors_doc)]
pub trait TypedTables {
    /// The names of each table's types, by the table's name.
    fn all(&self) -> BTreeMap<String, String>;

    fn types_of(&self, table: &str) -> Option<String>;

    /// The order of the table's keys, if it may take different bytes for equal.
    fn key_order(&self, table: &str) -> Option<KeyOrder>;

    /// A deletion has no value.
    fn check_row(&self, table: &str, key: &[u8], value: Option<&[u8]>) -> Result<(), InvalidRow>;
}

/// Fails unless a table is declared with the types that it has. `None` stands for bytes.
pub(crate) fn check_types(
    table: &str,
    stored: Option<&str>,
    declared: Option<&str>,
) -> Result<(), TableError> {
    if stored == declared {
        return Ok(());
    }
    let [stored, declared] = [stored, declared].map(|types| types.unwrap_or(BYTE_TYPES));
    Err(TableError::Type {
        table: table.to_owned(),
        cause: format!("it has the types {stored:?}, and not {declared:?}").into(),
    })
}
