//! Replays the committed seeds of every fuzz target, with no sanitizer.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap_or_else(|error| panic!("{folder:?}: {error}"));
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// This runs the targets' own programs, which abort on a panic even if the engine would catch it.
#[test]
fn every_target_passes_its_seeds() {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let programs = Path::new(env!("CARGO_BIN_EXE_log")).parent().unwrap();
    for source in files_in(&package.join("fuzz_targets")) {
        let target = source.file_stem().unwrap();
        let seeds = files_in(&package.join("seeds").join(target));
        // Given no file, libFuzzer would start to fuzz.
        assert!(!seeds.is_empty(), "{target:?} has no seeds");
        let mut command = Command::new(programs.join(target));
        let output = command.args(&seeds).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{log}");
        assert_eq!(log.matches("Executed ").count(), seeds.len(), "{log}");
    }
}
