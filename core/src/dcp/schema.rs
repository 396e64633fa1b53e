//! Both ends of the DCP `CONTROL` message in which a replica gives its partition rule and its
//! tables' types.
//!
//! The producer compares them with its own when the control comes, and again before the next batch
//! whenever its tables have changed. So a replica gets no change that it would keep in another
//! partition than its rule says, or as another type. A replica that has no schema
//! partitions by the whole key and keeps any bytes. A source that has none is not compared, and its
//! replica checks each change.
//!
//! ```text
//! control: [rule, {table: types, ...}] or [rule, null]
//! refusal: [rule, null] or [rule, [table, types]]
//! ```

use std::collections::BTreeMap;

use super::wire::Status;
use crate::partition::{BYTE_TYPES, PartitionRule, Schema, TableTypes};
use crate::sync::Arc;

pub(super) const SCHEMA_CONTROL: &str = "seqfeed_schema";
/// This is enough for the most tables that a feed can have.
const MAX_CONTROL_BYTES: usize = 2 << 20;
/// The most characters that an error keeps of a name from the peer.
const MAX_NAME_CHARS: usize = 256;

type Declared = BTreeMap<String, String>;

/// A replica's feed is not declared as its source's is. The replica keeps what it has.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SchemaMismatch {
    /// After a promotion, the replica would look for keys in other partitions than those that have them.
    #[error(
        "the source partitions by {theirs}, and this replica by {ours}; \
         start the replica again from an empty database, on an adapter or a map with the source's rule"
    )]
    #[non_exhaustive]
    PartitionRule {
        /// The replica's rule.
        ours: PartitionRule,
        /// The source's rule.
        theirs: PartitionRule,
    },
    /// The replica has not declared one of its source's tables with the source's types.
    #[error(
        "table {table:?} has the types {theirs:?} at the source, and {ours:?} in this replica; \
         attach the replica with the source's definition of it, or start from an empty database if it has held the table"
    )]
    #[non_exhaustive]
    Types {
        /// The table's name.
        table: String,
        /// The names of its types in the replica.
        ours: String,
        /// The names of its types at the source.
        theirs: String,
    },
}

impl SchemaMismatch {
    /// Reads a producer's refusal of `schema`. `None` if it is malformed.
    pub(super) fn parse(schema: Option<&Schema>, refusal: &[u8]) -> Option<Self> {
        let (rule, table): (_, Option<(String, String)>) = serde_json::from_slice(refusal).ok()?;
        let shortened = |name: &str| name.chars().take(MAX_NAME_CHARS).collect();
        Some(match table {
            None => Self::PartitionRule {
                ours: rule_of(schema),
                theirs: PartitionRule::from_code(rule)?,
            },
            Some((table, types)) => Self::Types {
                ours: types_in(&schema?.tables.load().declared, &table).to_owned(),
                table: shortened(&table),
                theirs: shortened(&types),
            },
        })
    }
}

fn rule_of(schema: Option<&Schema>) -> PartitionRule {
    schema.map_or(PartitionRule::WholeKey, |schema| schema.rule)
}

fn types_in<'a>(declared: &'a Declared, table: &str) -> &'a str {
    declared.get(table).map_or(BYTE_TYPES, String::as_str)
}

/// The value of a replica's control.
pub(super) fn setting_of(schema: Option<&Schema>) -> String {
    let tables = schema.map(|schema| schema.tables.load_full());
    let declared = tables.as_ref().map(|tables| &tables.declared);
    serde_json::json!([rule_of(schema).to_code(), declared]).to_string()
}

/// What a producer keeps of its replica's control.
#[derive(Debug)]
pub(super) struct ReplicaSchema {
    source: Arc<Schema>,
    /// `None` if the replica keeps any bytes.
    declared: Option<Declared>,
    /// The source's tables, as they were last compared.
    compared: Arc<TableTypes>,
}

impl ReplicaSchema {
    /// A refusal has the status and the value of the reply.
    pub(super) fn accept(source: &Arc<Schema>, setting: &[u8]) -> Result<Self, (Status, String)> {
        if setting.len() > MAX_CONTROL_BYTES {
            return Err((Status::E2BIG, String::new()));
        }
        let (rule, declared): (u32, _) =
            serde_json::from_slice(setting).map_err(|_| (Status::EINVAL, String::new()))?;
        let replica = Self {
            source: Arc::clone(source),
            declared,
            compared: source.tables.load_full(),
        };
        let is_same_rule = rule == source.rule.to_code();
        let table = replica.other_table().filter(|_| is_same_rule);
        if is_same_rule && table.is_none() {
            return Ok(replica);
        }
        let refusal = serde_json::json!([source.rule.to_code(), table]);
        Err((Status::KEY_EEXISTS, refusal.to_string()))
    }

    /// Whether the replica has the types of every table that the source has now.
    pub(super) fn still_agrees(&mut self) -> bool {
        if Arc::ptr_eq(&self.compared, &self.source.tables.load()) {
            return true;
        }
        self.compared = self.source.tables.load_full();
        self.other_table().is_none()
    }

    /// A table that the replica would give other types, and its types at the source.
    fn other_table(&self) -> Option<(&str, &str)> {
        let (TableTypes { declared, fed, .. }, replica) =
            (&*self.compared, self.declared.as_ref()?);
        let mut tables = fed
            .iter()
            .map(|table| (&**table, types_in(declared, table)));
        tables.find(|(table, types)| types_in(replica, table) != *types)
    }
}
