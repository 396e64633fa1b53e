//! The demo's temporary folder. Only its owner can read it, and it is removed however the demo
//! ends, except by SIGKILL.

use std::fs;
use std::io::{self, Write};

use tempfile::TempDir;

use crate::signals::StopSignals;

/// The demo may add a file while the folder is being removed, which makes the removal fail.
const REMOVAL_RETRIES: usize = 4;

/// At a signal, `stop_children` is called before the folder is removed and the process exits.
pub fn create(stop_children: impl FnOnce() + Send + 'static) -> io::Result<TempDir> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    // The signals are caught first, so that none can come between the folder and its removal.
    let mut stop_signals = runtime.block_on(async { StopSignals::catch() })?;
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    let folder = builder.prefix("seqfeed-demo-").tempdir()?;
    let path = folder.path().to_owned();
    std::thread::Builder::new().spawn(move || {
        runtime.block_on(stop_signals.next());
        stop_children();
        let _ = (0..=REMOVAL_RETRIES).any(|_| fs::remove_dir_all(&path).is_ok());
        let _ = writeln!(io::stderr(), "seqfeed: stopped before the end");
        std::process::exit(1);
    })?;
    Ok(folder)
}
