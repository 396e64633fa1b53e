//! The file of `--position`, which holds `Positions::to_bytes` and nothing else.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use seqfeed::Positions;

const MAX_POSITION_BYTES: u64 = 64 << 20;

/// After a crash the file is the old one or the new. The old one only repeats some lines.
pub fn replace(path: &Path, positions: &Positions) -> io::Result<()> {
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    file.write_all(&positions.to_bytes())?;
    file.as_file().sync_data()?;
    Ok(file.persist(path).map(drop)?)
}

pub fn read(path: &Path) -> Result<Option<Positions>> {
    let read = || {
        let metadata = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            metadata => metadata?,
        };
        ensure!(
            metadata.is_file() && metadata.len() <= MAX_POSITION_BYTES,
            "it is not a position file"
        );
        // An empty one is what `mktemp` and `touch` leave. We never do.
        if metadata.len() == 0 {
            return Ok(None);
        }
        Ok(Some(Positions::from_bytes(&fs::read(path)?)?))
    };
    read().with_context(|| format!("cannot resume from {}", path.display()))
}
