//! What the demo's writers write.

use std::collections::HashSet;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::State;
use crate::jsonl::{self, Documents};

/// The demo keeps several copies of its input in memory.
const MAX_INPUT_MIB: usize = 256;

/// A put, or the deletion of a key that exists.
pub struct Step {
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
}

pub fn generate() -> Vec<Step> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut existing = HashSet::new();
    let step = |number: u32| {
        let id = random.u32(..20_000);
        let deleted = random.u8(..5) == 0 && existing.remove(&id);
        let value = (!deleted).then(|| {
            existing.insert(id);
            let note = String::from_iter((0..random.usize(20..120)).map(|_| random.lowercase()));
            format!(r#"{{"id":{id},"change":{number},"note":"{note}"}}"#).into_bytes()
        });
        Step {
            key: format!("order:{id}").into_bytes(),
            value,
        }
    };
    (0..60_000).map(step).collect()
}

/// Reads the whole file, so that a bad line stops the demo before anything is written.
pub fn read(path: &Path, key_field: &str) -> Result<Vec<Step>> {
    let read = || {
        let input = BufReader::new(jsonl::open(path)?.0);
        let (mut steps, mut bytes) = (Vec::new(), 0);
        for document in Documents::new(input, key_field)? {
            let document = document?;
            bytes += document.json.len();
            ensure!(
                bytes <= MAX_INPUT_MIB << 20,
                "the demo takes at most {MAX_INPUT_MIB} MiB"
            );
            steps.push(Step {
                key: document.key.into(),
                value: Some(document.json.into()),
            });
        }
        ensure!(!steps.is_empty(), "it holds no documents");
        Ok(steps)
    };
    read().with_context(|| path.display().to_string())
}

/// What the store must hold after `steps`.
pub fn outcome(steps: &[Step]) -> State {
    let mut state = State::new();
    for Step { key, value } in steps {
        match value {
            Some(value) => state.insert(key.clone(), value.clone()),
            None => state.remove(key),
        };
    }
    state
}
