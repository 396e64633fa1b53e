//! Reads and writes the files under `fixtures/`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::archive;

/// Saved bytes by name. In a file, each is a line: the name, a space, and the bytes in hex.
pub type NamedBytes = BTreeMap<String, Vec<u8>>;

pub fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn from_hex(hex: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    (0..hex.len()).step_by(2).map(byte).collect()
}

/// The fixtures of one format.
#[derive(Clone, Copy)]
pub struct Fixtures(pub u8);

impl Fixtures {
    fn folder(self) -> PathBuf {
        let all = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/compatibility/fixtures");
        all.join(self.0.to_string())
    }

    pub fn read(self, name: &str) -> NamedBytes {
        let text = fs::read_to_string(self.folder().join(name)).unwrap();
        let parse = |line: &str| {
            let (name, hex) = line.rsplit_once(' ').unwrap();
            (name.into(), from_hex(hex))
        };
        text.lines().map(parse).collect()
    }

    /// Unpacks a database into a temporary folder.
    pub fn unpack(self, name: &str) -> TempDir {
        let copy = TempDir::new().unwrap();
        archive::unpack(&fs::read(self.folder().join(name)).unwrap(), copy.path()).unwrap();
        copy
    }

    pub fn create(self) {
        fs::create_dir(self.folder()).expect("a format's fixtures are written only once");
    }

    pub fn write(self, name: &str, named: &NamedBytes) {
        let line = |(name, bytes): (&String, &Vec<u8>)| format!("{name} {}\n", to_hex(bytes));
        let text = String::from_iter(named.iter().map(line));
        fs::write(self.folder().join(name), text).unwrap();
    }

    pub fn pack(self, name: &str, database: &Path) {
        fs::write(self.folder().join(name), archive::pack(database).unwrap()).unwrap();
    }
}
