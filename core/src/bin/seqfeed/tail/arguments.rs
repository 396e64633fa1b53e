//! The options that `tail` and `forward` share: which changes to read, and how their lines look.

use std::collections::BTreeSet;
use std::ffi::OsString;

use anyhow::Result;

use super::lines::LineFormat;
use super::origin::Origin;
use super::source::{ChangeFilter, HistoryRequest, Source, SourceName};
use crate::access::{Access, NodeAddresses};
use crate::collections::DEFAULT_COLLECTION;
use crate::documents::collection_id;
use crate::selection::Selection;

#[derive(clap::Args)]
pub struct SourceArguments {
    #[command(flatten)]
    pub nodes: NodeAddresses,
    /// Stop once all that the node has now has been delivered
    #[arg(long)]
    to_now: bool,
    /// Keep going when a node is lost, and read each partition wherever it is active
    #[arg(long)]
    retry: bool,
    /// Only this collection. Can be given more than once. The default collection is _default [default: all]
    #[arg(long, value_name = "NAME")]
    collection: Vec<String>,
    /// Only the keys that start with this
    #[arg(long, value_name = "TEXT")]
    prefix: Option<OsString>,
    #[command(flatten)]
    selection: Selection,
    /// Give a value that is JSON as JSON, and not as a string. Its line then has "json":true
    #[arg(long)]
    json_values: bool,
    /// Add "collection_name" to the lines of each collection but the default one
    #[arg(long)]
    collection_names: bool,
    #[command(flatten)]
    history: HistoryRequest,
    #[command(flatten)]
    access: Access,
}

impl SourceArguments {
    /// Reads the password, and asks a node for the ids of any collections.
    pub async fn source(&self, name: Option<SourceName>) -> Result<Source> {
        let config = self.access.config()?;
        let mut collections = BTreeSet::new();
        if !self.collection.is_empty() {
            let mut target = self.nodes.connect(&config).await?;
            for name in &self.collection {
                let name = Some(name.as_str()).filter(|&name| name != DEFAULT_COLLECTION);
                collections.insert(collection_id(&mut target, name).await?);
            }
        }
        let mut origin = Origin::Nodes {
            routing: Box::new(self.nodes.routing(&config).reconnect(false)),
            config,
            retries: false,
        };
        if self.retry {
            origin.start_retrying();
        }
        Ok(Source {
            name,
            origin,
            partitions: self.selection.chosen(),
            filter: ChangeFilter {
                collections,
                key_prefix: self.prefix.clone().unwrap_or_default().into_encoded_bytes(),
            },
            to_now: self.to_now,
            history: self.history,
            format: LineFormat {
                json_values: self.json_values,
                collection_names: self.collection_names,
                marks_transactions: self.history.every_version,
            },
        })
    }
}
