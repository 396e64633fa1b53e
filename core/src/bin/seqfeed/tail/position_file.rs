//! The file of `--position`, which is read once and then replaced atomically at each save.
//!
//! One process holds it at a time. The lock is on the file itself, so nothing is left beside it, and
//! each new version is locked before it replaces the last.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use seqfeed::DecodeError;

use crate::files::identity;

const MAX_POSITION_BYTES: u64 = 64 << 20;
const IN_USE: &str =
    "another `tail`, `watch` or `forward` is using it; stop that one, or give each its own file";

pub struct PositionFile {
    path: PathBuf,
    /// The locked file, or `None` until the first save creates it.
    held: Option<File>,
    /// The bytes of the last save in this run.
    contents: Vec<u8>,
}

impl PositionFile {
    /// Also returns what `decode` makes of the contents, or `None` if nothing has been saved yet.
    pub fn open<T>(
        path: &Path,
        decode: impl FnOnce(&[u8]) -> Result<T, DecodeError>,
    ) -> Result<(Self, Option<T>)> {
        let open = || {
            let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
            let (held, mut contents) = (lock(&path)?, Vec::new());
            if let Some(mut file) = held.as_ref() {
                file.read_to_end(&mut contents)?;
            }
            // `mktemp` and `touch` leave an empty file. A save never does.
            let saved = match contents.is_empty() {
                true => None,
                false => Some(decode(&contents).map_err(|cause| match cause {
                    DecodeError::Damaged(why) => {
                        anyhow!("it is not a position file, or is damaged: {why}")
                    }
                    cause => cause.into(),
                })?),
            };
            // The first save is never skipped, since it shows whether the file can be written.
            let contents = Vec::new();
            let file = Self {
                path,
                held,
                contents,
            };
            anyhow::Ok((file, saved))
        };
        open().with_context(|| format!("cannot resume from {}", path.display()))
    }

    #[cfg(unix)]
    pub fn is_same_file(&self, other: &File) -> bool {
        let id = |file: &File| identity(&file.metadata().ok()?);
        id(other).is_some() && self.held.as_ref().and_then(id) == id(other)
    }

    /// Saves durably. After a crash the file is either the old version or the new one.
    pub fn save(&mut self, contents: Vec<u8>) -> Result<()> {
        if contents != self.contents {
            self.replace(&contents)
                .with_context(|| format!("cannot save the position in {}", self.path.display()))?;
            self.contents = contents;
        }
        Ok(())
    }

    fn replace(&mut self, contents: &[u8]) -> Result<()> {
        let folder = self.path.parent().unwrap_or(&self.path);
        let mut name = OsString::from(".");
        name.push(self.path.file_name().unwrap_or_default());
        name.push(".new");
        let mut builder = tempfile::Builder::new();
        builder.prefix(&name);
        if self.held.is_some() {
            // The lock makes one name enough, so a run removes what a killed one has left.
            let _ = fs::remove_file(folder.join(&name));
            builder.rand_bytes(0);
        }
        // The file is created private, and stays so unless its owner has changed its mode.
        let mut new = builder.tempfile_in(folder)?;
        new.as_file().try_lock()?;
        if let Some(old) = &self.held {
            copy_access(old, new.as_file())?;
        }
        new.write_all(contents)?;
        new.as_file().sync_all()?;
        let placed = match self.held {
            Some(_) => new.persist(&self.path),
            None => new.persist_noclobber(&self.path),
        };
        self.held = Some(match placed.map_err(io::Error::from) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                ensure!(!self.path.is_symlink(), "it is a link to a missing file");
                bail!(IN_USE)
            }
            placed => placed?,
        });
        #[cfg(unix)]
        File::open(folder)?.sync_all()?;
        Ok(())
    }
}

/// Opens and locks the file. Returns `None` if there is no such file.
fn lock(path: &Path) -> Result<Option<File>> {
    let metadata = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        metadata => metadata?,
    };
    ensure!(
        metadata.is_file() && metadata.len() <= MAX_POSITION_BYTES,
        "it is not a position file"
    );
    let file = File::open(path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!(IN_USE),
        locked => locked?,
    }
    // Another process may have replaced the file, and unlocked this version, since it was opened.
    let is_current = identity(&file.metadata()?) == identity(&fs::metadata(path)?);
    ensure!(is_current, IN_USE);
    Ok(Some(file))
}

fn copy_access(old: &File, new: &File) -> io::Result<()> {
    let old = old.metadata()?;
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        // Only a member may give a file to a group, and only root to another owner.
        let _ = fchown(new, None, Some(old.gid()));
        let _ = fchown(new, Some(old.uid()), None);
    }
    new.set_permissions(old.permissions())
}
