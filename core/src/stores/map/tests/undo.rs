//! The snapshots that `WithSnapshots` adds, against a map that has real ones.

use std::ops::ControlFlow;

use super::failing_map::FailingMap;
use crate::store_api::BoxError;
use crate::stores::map::{ApplyError, Map, MapSnapshot, RowVisitor, WithSnapshots, WriteBatch};

/// A map with no snapshots. Even a scan reads each row afresh.
struct LiveMap(FailingMap);

impl Map for LiveMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        Ok(Box::new(Self(self.0.clone())))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        self.0.apply(batch)
    }

    fn sync(&self) -> Result<(), BoxError> {
        self.0.sync()
    }
}

impl MapSnapshot for LiveMap {
    fn get(&self, table: &str, key: &[u8], visit: &mut dyn FnMut(&[u8])) -> Result<(), BoxError> {
        self.0.snapshot()?.get(table, key, visit)
    }

    fn scan(
        &self,
        table: &str,
        start: &[u8],
        end: Option<&[u8]>,
        visit: &mut RowVisitor<'_>,
    ) -> Result<(), BoxError> {
        let mut start = start.to_vec();
        while end.is_none_or(|end| *start < *end) {
            let mut first = None;
            (self.0.snapshot()?).scan(table, &start, end, &mut |key, value| {
                first = Some((key.to_vec(), value.to_vec()));
                ControlFlow::Break(())
            })?;
            match first {
                Some((key, value)) if visit(&key, &value).is_continue() => {
                    start = [key, vec![0]].concat();
                }
                _ => break,
            }
        }
        Ok(())
    }

    fn last(
        &self,
        table: &str,
        start: &[u8],
        end: &[u8],
        visit: &mut dyn FnMut(&[u8], &[u8]),
    ) -> Result<(), BoxError> {
        self.0.snapshot()?.last(table, start, end, visit)
    }
}

/// Reads a key, a range and its last row. `write` is called at each row of the range.
fn read(
    snapshot: &dyn MapSnapshot,
    (start, end, rows): (&[u8], &[u8], usize),
    mut write: impl FnMut(),
) -> Result<[Vec<Vec<u8>>; 3], BoxError> {
    let [mut got, mut scanned, mut last] = [vec![], vec![], vec![]];
    snapshot.get("t", start, &mut |value| got.push(value.to_vec()))?;
    snapshot.scan("t", start, Some(end), &mut |key, value| {
        scanned.push([key, value].concat());
        write();
        match scanned.len() < rows {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        }
    })?;
    snapshot.last("t", start, end, &mut |key, value| {
        last.push([key, value].concat());
    })?;
    Ok([got, scanned, last])
}

#[test]
fn a_snapshot_reads_as_a_real_one_does_while_batches_are_applied() {
    let (real, mut random) = (FailingMap::new(0), fastrand::Rng::with_seed(1));
    let map = WithSnapshots::new(LiveMap(real.clone()));
    // Some keys are others with a zero byte more, which sort straight after them.
    let key = |random: &mut fastrand::Rng| [random.u8(..12), 0][..random.usize(1..=2)].to_vec();
    let write = |random: &mut fastrand::Rng| {
        let (mut batch, value) = (WriteBatch::default(), random.u32(..).to_le_bytes());
        batch.set_row("t", &key(random), random.bool().then_some(&value));
        map.apply(&batch).unwrap();
    };
    let (mut snapshots, mut rows_read) = (Vec::new(), 0);
    for _ in 0..2000 {
        write(&mut random);
        snapshots.retain(|_| random.u8(..3) != 0);
        snapshots.push((map.snapshot().unwrap(), real.snapshot().unwrap()));
        let mut bounds = [key(&mut random), key(&mut random)];
        bounds.sort();
        let range = (&*bounds[0], &*bounds[1], random.usize(1..12));
        let expected = read(&*snapshots[0].1, range, || ()).unwrap();
        let seen = read(&*snapshots[0].0, range, || write(&mut random)).unwrap();
        assert_eq!(seen, expected);
        rows_read += seen[1].len();
    }
    assert!(rows_read > 2000);
}

#[test]
fn a_snapshot_outlives_any_one_batch_and_then_ends_past_its_limit() {
    let map = WithSnapshots::new(LiveMap(FailingMap::new(0)));
    let write = |value: Option<&[u8]>| {
        let mut batch = WriteBatch::default();
        batch.set_row("t", b"key", value);
        map.apply(&batch).unwrap();
    };
    let length = |snapshot: &dyn MapSnapshot| {
        let mut length = 0;
        let read = snapshot.get("t", b"key", &mut |value| length = value.len());
        read.map(|()| length).map_err(|cause| cause.to_string())
    };
    write(Some(&vec![0; 256 << 20]));
    let old = map.snapshot().unwrap();
    write(Some(b"new"));
    assert_eq!(length(&*old), Ok(256 << 20));
    let new = map.snapshot().unwrap();
    write(None);
    assert!(length(&*old).unwrap_err().contains("256 MiB"));
    assert_eq!(length(&*new), Ok(3));
}
