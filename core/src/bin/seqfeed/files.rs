//! File operations that differ between Unix and other systems, for `serve`, `tail` and `demo`.

use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::path::Path;

/// Returns options to write a file with. Only its owner can read a file that they create.
pub fn private_options() -> OpenOptions {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true);
    options
}

/// Creates or empties a file. Only its owner can read a new one.
pub fn create_private(path: &Path) -> io::Result<File> {
    private_options().create(true).truncate(true).open(path)
}

/// Returns a file's device and inode. Only Unix lets an open file be replaced, and so needs them.
#[cfg_attr(not(unix), allow(unused_variables))]
pub fn identity(metadata: &Metadata) -> Option<(u64, u64)> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        Some((metadata.dev(), metadata.ino()))
    }
    #[cfg(not(unix))]
    None
}
