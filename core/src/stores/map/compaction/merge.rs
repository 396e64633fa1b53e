//! Merging runs of the index, so that a lookup reads few, and deleting the rows of old ones.

use super::output::JobContext;
use crate::stores::map::batch::WriteBatch;
use crate::stores::map::error::FileError;
use crate::stores::map::index::{MergedCursor, RunWriter, split_name};
use crate::stores::map::manifest::{IndexRun, MAX_COUNT, PartitionSummary};
use crate::stores::map::rows::{RowKind, RowReader};
use crate::sync::Arc;

/// Runs are merged once this many are of about one size.
const MERGED_RUNS: usize = 4;
/// How many records one step of a merge reads.
const STEP_RECORDS: usize = 8192;
/// How many rows one piece deletes.
const STEP_ROWS: usize = 64;

/// The runs that are due to be merged, if any are. `runs` is newest first.
pub(super) fn due_runs(runs: &[IndexRun]) -> Option<&[IndexRun]> {
    // A run joins those before it if it is not much larger than they are together. So each merge
    // makes a record's run larger by a good share, and sizes grow geometrically.
    let mut start = 0;
    while let Some(first) = runs.get(start) {
        let (mut end, mut records) = (start + 1, first.records);
        while let Some(next) = runs
            .get(end)
            .filter(|next| next.records <= records + records / 2)
        {
            (end, records) = (end + 1, records + next.records);
        }
        if end - start >= MERGED_RUNS {
            return Some(&runs[start..end]);
        }
        start = end;
    }
    // Sizes that zigzag could otherwise pile up.
    (runs.len() > 4 * MERGED_RUNS).then(|| &runs[..2 * MERGED_RUNS])
}

/// Replaces `inputs`, which are neighbours in the manifest, by one run. Flushes go on meanwhile.
pub(super) async fn merge(
    context: Arc<JobContext>,
    inputs: Vec<IndexRun>,
) -> Result<(), FileError> {
    let (history, mut batch) = (&context.history, WriteBatch::default());
    context.send_and_drain(&mut batch).await;
    // A record of a key that is gone must stay while it hides one in an older run.
    let has_oldest = context.manifest.lock().runs.last() == inputs.last();
    let id = context.manifest.lock().take_run_id();
    let mut writer = RunWriter::new(id, history.options.sizes.index_block_bytes);
    let catalog = history.catalog.load_full();
    let (summaries, mut cursor) = history.read(|reader| {
        let cursor = MergedCursor::new(reader, history.cursors(reader, &inputs)?, &[])?;
        Ok::<_, FileError>((
            PartitionSummary::read_all(reader, history.partitions)?,
            cursor,
        ))
    })?;
    while cursor.current().is_some() {
        history.read(|reader| {
            for _ in 0..STEP_RECORDS {
                let Some((name, location, run)) =
                    cursor.current().filter(|_| !context.is_full(&batch))
                else {
                    break;
                };
                let table = catalog.get(split_name(name).0);
                let is_wanted =
                    summaries
                        .get(usize::from(location.partition))
                        .is_some_and(|summary| {
                            run >= summary.first_run
                                && (!has_oldest || location.is_current(run, summary))
                                && !table.is_some_and(|table| {
                                    table.droppers.contains(location.partition)
                                })
                        });
                if is_wanted {
                    writer.push(name, location, &mut batch);
                }
                cursor.advance(reader)?;
            }
            Ok::<_, FileError>(())
        })?;
        context.send(&mut batch).await;
    }
    let output = writer.finish(&mut batch);
    context.change_manifest(&mut batch, |manifest| {
        let start = manifest.runs.iter().position(|run| *run == inputs[0]);
        let start = start.expect("only a merge removes runs, and one runs at a time");
        manifest.runs.splice(start..start + inputs.len(), output);
    });
    context.send(&mut batch).await;
    Ok(())
}

/// Deletes the rows of the runs that no manifest lists.
pub(super) async fn delete_garbage(context: Arc<JobContext>) -> Result<(), FileError> {
    let mut batch = WriteBatch::default();
    context.send_and_drain(&mut batch).await;
    // This runs between flushes, and in place of a merge, so no run is being written.
    let mut runs = context.history.read(stored_runs)?;
    runs.retain(|id| context.manifest.lock().runs.iter().all(|run| run.id != *id));
    for run in runs {
        for kind in [RowKind::Directory, RowKind::IndexBlock] {
            let mut rest = Some(kind.numbered(run));
            while let Some(start) = rest {
                let mut keys = (context.history)
                    .read(|reader| reader.keys(start..kind.numbered(run + 1), STEP_ROWS + 1))?;
                rest = keys.drain(STEP_ROWS.min(keys.len())..).next();
                keys.into_iter().for_each(|key| batch.delete(key));
                context.send(&mut batch).await;
            }
        }
    }
    Ok(())
}

/// The ids of all the runs that have any row.
pub(super) fn stored_runs(reader: RowReader<'_>) -> Result<Vec<u64>, FileError> {
    let (mut runs, kind) = (Vec::new(), RowKind::IndexBlock);
    // A run's first block is written first, and its blocks are deleted last.
    let mut rest = kind.all();
    while let [key] = reader.keys(rest.clone(), 1)?[..] {
        if key.number() >= MAX_COUNT {
            return Err(key.damaged());
        }
        runs.push(key.number());
        rest.start = kind.numbered(key.number() + 1);
    }
    Ok(runs)
}
