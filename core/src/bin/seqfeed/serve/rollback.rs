//! The files in which a node saves the changes that a rollback discards, as lines of `tail`.
//!
//! The engine calls `save` before it discards anything, and keeps the changes if that fails. An
//! operator can apply the files with `load --from-tail`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use seqfeed::Discarded;

use super::folder;
use crate::files::create_private;
use crate::output::{counted, warn};
use crate::tail::lines::print_change;

pub const FOLDER_NAME: &str = "rollback";
const EXTENSION: &str = "jsonl";

#[derive(Clone)]
pub struct RollbackFolder(PathBuf);

impl RollbackFolder {
    pub fn of(data: &Path) -> Self {
        let path = data.join(FOLDER_NAME);
        folder::make_private(&path);
        Self(path)
    }

    /// Writes the changes to a file, which gets its name only once it is synced. The name
    /// identifies the changes, so a rollback that is interrupted and repeated writes the same file.
    pub fn save(&self, discarded: Discarded<'_>) -> Result<()> {
        let (partition, branch) = (discarded.partition(), discarded.branch());
        let (first, last) = (discarded.bound().0 + 1, discarded.high_seqno());
        let name = format!("{partition:04}-{branch:016x}-{first}-{last}.{EXTENSION}");
        let path = self.0.join(name);
        let count = self
            .write(discarded, &path)
            .with_context(|| format!("cannot write {}", path.display()))?;
        warn(&format!(
            "partition {partition} gives up {} that its source lacks, saved in {}",
            counted(count, "change"),
            path.display()
        ));
        Ok(())
    }

    fn write(&self, discarded: Discarded<'_>, path: &Path) -> Result<u64> {
        folder::create(&self.0)?;
        // Every save uses this temporary name, so that crashes leave at most one such file.
        let unfinished = self.0.join("unfinished");
        let file = create_private(&unfinished)?;
        folder::make_private(&unfinished);
        let (partition, mut out, mut count) = (discarded.partition(), BufWriter::new(&file), 0);
        let names = discarded
            .collections()
            .map(|(id, name)| (id, name.to_owned()));
        let names = BTreeMap::from_iter(names);
        let written = discarded.for_each(|change| {
            count += 1;
            let id = change.metadata().collection;
            let name = names.get(&id).filter(|_| id != 0).map(String::as_str);
            Ok(print_change(partition, change, name, &mut out)?)
        });
        written.map_err(|cause| anyhow!(cause))?;
        out.flush()?;
        file.sync_all()?;
        fs::rename(&unfinished, path)?;
        folder::sync(&self.0)?;
        Ok(count)
    }

    /// Returns how many files wait for the operator to load or delete them.
    pub fn count(&self) -> usize {
        saved_files(&self.0).count()
    }
}

/// Returns the finished files in a folder of rollbacks.
pub fn saved_files(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    (entries.map(|entry| entry.path())).filter(|path| path.extension() == Some(EXTENSION.as_ref()))
}
