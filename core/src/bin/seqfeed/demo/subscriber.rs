//! One of the demo's subscribers. It applies each batch to its own map of the documents, and keeps
//! its positions in a file across the restart.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use seqfeed::{Batch, EndReason, Engine, Event, Positions, Request, Seqno, Subscription};

use super::{Contents, apply_batch, differing_keys};
use crate::files::create_private;

pub struct Subscriber {
    name: &'static str,
    positions_file: PathBuf,
    positions: Positions,
    documents: Contents,
    changes: usize,
    batches: usize,
}

impl Subscriber {
    pub fn new(name: &'static str, folder: &Path) -> Self {
        Self {
            name,
            positions_file: folder.join(name),
            positions: Positions::new(),
            documents: Contents::new(),
            changes: 0,
            batches: 0,
        }
    }

    /// Subscribes from the saved positions, if there are any, up to `ends`.
    pub fn subscribe(&mut self, engine: &Engine, ends: &[Seqno]) -> Result<Subscription> {
        if self.positions_file.try_exists()? {
            self.positions = Positions::from_bytes(&fs::read(&self.positions_file)?)?;
        }
        let mut request = Request::from(self.positions.clone());
        for (partition, &end) in (0..).zip(ends) {
            request = request.until(partition, end);
        }
        Ok(engine.subscribe(request)?)
    }

    /// Applies the next batch and returns it. Returns `None` once every stream has reached its end.
    pub fn read_one(&mut self, subscription: &mut Subscription) -> Result<Option<Batch>> {
        loop {
            match subscription.recv()? {
                Some(Event::Batch(batch)) => {
                    self.apply(&batch);
                    return Ok(Some(batch));
                }
                Some(Event::End(end)) if end.reason() == EndReason::Reached => {}
                // Nothing here is lost or purged, so even a rollback would be a fault.
                Some(event) => bail!("the {} subscriber did not expect {event:?}", self.name),
                None => return Ok(None),
            }
        }
    }

    pub fn read_to_the_end(&mut self, subscription: &mut Subscription) -> Result<()> {
        while self.read_one(subscription)?.is_some() {}
        Ok(())
    }

    fn apply(&mut self, batch: &Batch) {
        apply_batch(&mut self.documents, batch);
        self.changes += batch.changes().count();
        self.batches += 1;
        self.positions.set(batch.position().clone());
    }

    /// Moves the positions to their file, and prints the counts of this run.
    pub fn save_and_report(&mut self, out: &mut impl Write) -> Result<()> {
        let positions = std::mem::take(&mut self.positions);
        create_private(&self.positions_file)?.write_all(&positions.to_bytes())?;
        let changes = std::mem::take(&mut self.changes);
        let batches = std::mem::take(&mut self.batches);
        let (name, keys) = (self.name, self.documents.len());
        Ok(writeln!(
            out,
            "  {name:<8} read {changes:>6} changes in {batches:>4} batches, and holds {keys:>6} keys"
        )?)
    }

    pub fn check(&self, stored: &Contents) -> Result<()> {
        let wrong = differing_keys(stored, &self.documents);
        ensure!(
            wrong == 0,
            "the {} subscriber differs from the store in {wrong} keys",
            self.name
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_a_stale_and_a_surplus_key_each_count() {
        let contents =
            |rows: [(u8, u8); 3]| Contents::from(rows.map(|(key, value)| (vec![key], vec![value])));
        let mut subscriber = Subscriber::new("late", Path::new(""));
        subscriber.documents = contents([(1, 1), (2, 0), (4, 4)]);
        assert!(subscriber.check(&subscriber.documents).is_ok());
        let error = subscriber
            .check(&contents([(1, 1), (2, 2), (3, 3)]))
            .unwrap_err();
        assert_eq!(
            error.to_string(),
            "the late subscriber differs from the store in 3 keys"
        );
    }
}
