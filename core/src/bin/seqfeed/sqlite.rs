//! Attaches a feed to a SQLite database, for `watch` and `serve --sqlite`, and says what that adds.

use std::path::Path;

use anyhow::{Context, Result, bail};
use seqfeed::stores::map::AttachError;
use seqfeed::stores::sqlite::{Error, Options, SqliteFeed};
use seqfeed::{Config, Positions, SubscribeError};

use crate::output::{counted, note};

pub struct Attachment<'a> {
    pub path: &'a Path,
    /// Empty for all of them.
    pub tables: &'a [String],
    pub config: Config,
    /// `None` takes the count that the feed has, or 1 for a new feed.
    pub partitions: Option<u16>,
    pub verify: bool,
    /// A position file, and what it holds. If that does not suit the feed, no table is added.
    pub resumed: Option<(&'a Path, Positions)>,
}

impl Attachment<'_> {
    pub fn attach(&self) -> Result<SqliteFeed> {
        let attach = |partitions| {
            let options = Options::new(self.config.clone().partitions(partitions));
            let mut options = self.tables.iter().fold(options, Options::table);
            if let Some((_, positions)) = &self.resumed {
                options = options.check_positions(positions.clone());
            }
            SqliteFeed::attach(self.path, options.verify(self.verify))
        };
        let feed = match attach(self.partitions.unwrap_or(1)) {
            Err(Error::Attach(AttachError::PartitionCount { stored, .. }))
                if self.partitions.is_none() =>
            {
                attach(stored)
            }
            attached => attached,
        };
        if let (Err(Error::Positions(cause)), Some((file, _))) = (&feed, &self.resumed) {
            let reason = match cause {
                SubscribeError::WiderFilter(_) => "a run with other tables; name those, or use",
                _ => "a feed with more partitions; use",
            };
            let file = file.display();
            bail!("the position file {file} is from {reason} a new file");
        }
        let path = self.path.display();
        let feed = feed.with_context(|| format!("cannot watch {path}"))?;
        if !feed.added().is_empty() {
            note(&format!(
                "added {} to {path}. The history is in {}, and `seqfeed watch {path} --detach` removes it all",
                describe(feed.added()),
                feed.folder().display()
            ));
        }
        Ok(feed)
    }
}

/// Sums up the names of a feed's own tables and triggers.
pub fn describe(names: &[String]) -> String {
    let is_table = |name: &&str| ["seqfeed.log", "seqfeed.limit"].contains(name);
    let tables = Vec::from_iter(names.iter().map(String::as_str).filter(is_table));
    let triggers = counted(names.len() - tables.len(), "trigger") + " named seqfeed.*";
    match tables[..] {
        [] => triggers,
        [table] => format!("the table {table} and {triggers}"),
        _ => format!("the tables {}, and {triggers}", tables.join(" and ")),
    }
}
