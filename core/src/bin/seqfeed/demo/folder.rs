//! The demo's folder, which is private, and is removed however the demo ends but by SIGKILL.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use tempfile::TempDir;

use crate::signals::Interruptions;

/// The demo may add a file while the folder is being emptied, but it has only this many.
const MAX_FILES: usize = 4;

pub fn create() -> io::Result<TempDir> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    // The signals are caught first, so that none can come between the folder and its removal.
    let mut interruptions = runtime.block_on(async { Interruptions::catch() })?;
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    let folder = builder.prefix("seqfeed-demo-").tempdir()?;
    let path = folder.path().to_owned();
    std::thread::Builder::new().spawn(move || {
        runtime.block_on(interruptions.next());
        let _ = (0..=MAX_FILES).any(|_| fs::remove_dir_all(&path).is_ok());
        let _ = writeln!(io::stderr(), "seqfeed: stopped before the end");
        std::process::exit(1);
    })?;
    Ok(folder)
}

/// Makes or empties a file that only its owner can read.
pub fn private_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create(true).truncate(true).open(path)
}
