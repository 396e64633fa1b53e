//! The changes that the demo writes: generated from a fixed seed, or read from the user's file.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::Contents;
use crate::jsonl::{self, DocumentReader};

/// The demo keeps several copies of its input in memory.
const MAX_INPUT_MIB: usize = 256;

/// A put, or the deletion of a key that exists.
pub struct DemoChange {
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
}

pub fn generate() -> Vec<DemoChange> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut existing = HashSet::new();
    let change = |number: u32| {
        let id = random.u32(..20_000);
        let deleted = random.u8(..5) == 0 && existing.remove(&id);
        let value = (!deleted).then(|| {
            existing.insert(id);
            let note = String::from_iter((0..random.usize(20..120)).map(|_| random.lowercase()));
            format!(r#"{{"id":{id},"change":{number},"note":"{note}"}}"#).into_bytes()
        });
        DemoChange {
            key: format!("order:{id}").into_bytes(),
            value,
        }
    };
    (0..60_000).map(change).collect()
}

/// Reads the whole file, so that a bad line stops the demo before anything is written.
pub fn read(path: &Path, key_field: &str) -> Result<Vec<DemoChange>> {
    let read = || {
        let input = jsonl::open(path)?.0;
        let (mut changes, mut bytes) = (Vec::new(), 0);
        for document in DocumentReader::new(input, path, key_field)? {
            let document = document?;
            bytes += document.json.len();
            ensure!(
                bytes <= MAX_INPUT_MIB << 20,
                "the demo takes at most {MAX_INPUT_MIB} MiB"
            );
            changes.push(DemoChange {
                key: document.key.into(),
                value: Some(document.json.into()),
            });
        }
        ensure!(!changes.is_empty(), "it holds no documents");
        Ok(changes)
    };
    read().with_context(|| path.display().to_string())
}

/// Returns what the store must hold after `changes`.
pub fn final_contents(changes: &[DemoChange]) -> Contents {
    let mut contents = Contents::new();
    for DemoChange { key, value } in changes {
        match value {
            Some(value) => contents.insert(key.clone(), value.clone()),
            None => contents.remove(key),
        };
    }
    contents
}
