//! A subscriber that keeps a copy of the documents, and its positions in a file.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use seqfeed::{Batch, EndReason, Engine, Event, Positions, Request, Seqno, Subscription};

use super::State;
use super::folder::private_file;

pub struct Subscriber {
    name: &'static str,
    positions_file: PathBuf,
    positions: Positions,
    copy: State,
    changes: usize,
    batches: usize,
}

impl Subscriber {
    pub fn new(name: &'static str, folder: &Path) -> Self {
        Self {
            name,
            positions_file: folder.join(name),
            positions: Positions::new(),
            copy: State::new(),
            changes: 0,
            batches: 0,
        }
    }

    /// Subscribes from the saved positions, if there are any, up to `ends`.
    pub fn subscribe(&mut self, engine: &Engine, ends: &[Seqno]) -> Result<Subscription> {
        if self.positions_file.try_exists()? {
            self.positions = Positions::from_bytes(&fs::read(&self.positions_file)?)?;
        }
        let bound = |request: Request, (partition, &end)| request.until(partition, end);
        Ok(engine.subscribe((0..).zip(ends).fold(self.positions.clone().into(), bound))?)
    }

    /// Applies the next batch and returns it. `None` once every stream has reached its end.
    pub fn read_one(&mut self, feed: &mut Subscription) -> Result<Option<Batch>> {
        loop {
            match feed.recv()? {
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

    pub fn read_to_the_end(&mut self, feed: &mut Subscription) -> Result<()> {
        while self.read_one(feed)?.is_some() {}
        Ok(())
    }

    fn apply(&mut self, batch: &Batch) {
        for change in batch.changes() {
            match change.op().is_tombstone() {
                true => self.copy.remove(change.key()),
                false => self
                    .copy
                    .insert(change.key().to_vec(), change.value().to_vec()),
            };
            self.changes += 1;
        }
        self.batches += 1;
        self.positions.set(batch.position().clone());
    }

    /// Afterwards the positions are only in the file.
    pub fn save_and_report(&mut self, out: &mut impl Write) -> Result<()> {
        let positions = std::mem::take(&mut self.positions);
        private_file(&self.positions_file)?.write_all(&positions.to_bytes())?;
        let (changes, batches) = (
            std::mem::take(&mut self.changes),
            std::mem::take(&mut self.batches),
        );
        let (name, keys) = (self.name, self.copy.len());
        Ok(writeln!(
            out,
            "  {name:<8} read {changes:>6} changes in {batches:>4} batches, and holds {keys:>6} keys"
        )?)
    }

    pub fn check(&self, stored: &State) -> Result<()> {
        let keys = stored
            .keys()
            .chain(self.copy.keys().filter(|key| !stored.contains_key(*key)));
        let wrong = keys
            .filter(|key| stored.get(*key) != self.copy.get(*key))
            .count();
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
        let state =
            |rows: [(u8, u8); 3]| State::from(rows.map(|(key, value)| (vec![key], vec![value])));
        let mut subscriber = Subscriber::new("late", Path::new(""));
        subscriber.copy = state([(1, 1), (2, 0), (4, 4)]);
        assert!(subscriber.check(&subscriber.copy).is_ok());
        let error = subscriber
            .check(&state([(1, 1), (2, 2), (3, 3)]))
            .unwrap_err();
        assert_eq!(
            error.to_string(),
            "the late subscriber differs from the store in 3 keys"
        );
    }
}
