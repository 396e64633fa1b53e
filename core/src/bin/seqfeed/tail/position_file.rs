//! The file of `--position`, which one `tail` holds at a time.
//!
//! The lock is on the file itself, so nothing is left beside it. Each new version is locked before
//! it takes the place of the last.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::progress::Saved;

const MAX_POSITION_BYTES: u64 = 64 << 20;
const IN_USE: &str = "another `tail` is using it; stop that one, or give each its own file";

pub struct PositionFile {
    path: PathBuf,
    /// The locked file. `None` until there is one.
    held: Option<File>,
    contents: Vec<u8>,
}

impl PositionFile {
    pub fn open(path: &Path) -> Result<(Self, Saved)> {
        let open = || {
            let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
            let (held, mut contents) = (lock(&path)?, Vec::new());
            if let Some(mut file) = held.as_ref() {
                file.read_to_end(&mut contents)?;
            }
            // An empty one is what `mktemp` and `touch` leave. We never do.
            let saved = match contents.is_empty() {
                true => Saved::default(),
                false => Saved::from_bytes(&contents)?,
            };
            // The first save is never skipped, since it shows whether the file can be written.
            let contents = Vec::new();
            anyhow::Ok((
                Self {
                    path,
                    held,
                    contents,
                },
                saved,
            ))
        };
        open().with_context(|| format!("cannot resume from {}", path.display()))
    }

    #[cfg(unix)]
    pub fn is_same_file(&self, other: &File) -> bool {
        use std::os::unix::fs::MetadataExt;
        let identity = |file: &File| file.metadata().ok().map(|it| (it.dev(), it.ino()));
        (self.held.as_ref().and_then(identity)).is_some_and(|it| Some(it) == identity(other))
    }

    /// After a crash the file is the old one or the new. On return it is the new one for good.
    pub fn save(&mut self, saved: &Saved) -> Result<()> {
        let contents = saved.to_bytes();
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
        // It is made private, and stays so unless its owner has chosen otherwise.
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

/// `None` if there is no such file.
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
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        // Its holder may have replaced it, and let the old one go, since it was opened here.
        ensure!(file.metadata()?.ino() == fs::metadata(path)?.ino(), IN_USE);
    }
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
