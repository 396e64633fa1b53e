//! Creates, syncs and protects a node's folder, for `store` and `rollback`.
//!
//! The folder holds one redb file, and a subfolder of rollback files.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

/// Creates a folder that only its owner can read, unless it exists.
pub fn create(folder: &Path) -> Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder
        .recursive(true)
        .create(folder)
        .with_context(|| format!("cannot create {}", folder.display()))
}

/// Syncs the folder and its parent, so that a new file in a new folder survives a power cut.
pub fn sync(folder: &Path) -> Result<()> {
    if cfg!(unix) {
        let path = fs::canonicalize(folder)?;
        for folder in path.ancestors().take(2).flat_map(fs::File::open) {
            folder.sync_all()?;
        }
    }
    Ok(())
}

/// Removes other accounts' access, which an earlier release or a copy may have left open.
#[cfg_attr(not(unix), allow(unused_variables))]
pub fn make_private(path: &Path) {
    #[cfg(unix)]
    if let Ok(metadata) = fs::metadata(path) {
        use std::os::unix::fs::PermissionsExt;
        let mode = metadata.permissions().mode();
        // Some file systems have no modes, and a node must still be able to start on those.
        if mode & 0o077 != 0
            && let Err(cause) = fs::set_permissions(path, PermissionsExt::from_mode(mode & !0o077))
        {
            crate::output::warn(&format!(
                "other accounts can use {}, and its mode cannot be changed: {cause}",
                path.display()
            ));
        }
    }
}
