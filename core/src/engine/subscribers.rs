//! The methods of [`Engine`] for named subscribers, which the host calls.

use super::Engine;
use crate::partition::{Saving, SubscriberError, SubscriberInfo, subscribers};
use crate::ready::block_on;
use crate::subscription::{Request, SubscribeError, Subscription};

impl Engine {
    /// Subscribes under a name, for which the engine stores what the subscriber
    /// [acknowledges](Subscription::acknowledge). Blocks on the store.
    ///
    /// A new name starts where `request` says. One that exists resumes, but for the partitions that
    /// `request` has a position for. Purges and retention wait for it, up to
    /// [a limit](crate::Config::max_held_bytes). Past that, its stream begins with a
    /// [rollback](crate::Event::Rollback) or [missing versions](crate::Event::MissingVersions).
    ///
    /// It gets only what is durable, here and on a majority of the partition's topology. For a new name
    /// that starts [from now](Request::from_now), this call also blocks until that majority has the name.
    ///
    /// # Errors
    ///
    /// As [`subscribe`](Self::subscribe). Or [`SubscribeError::Name`], if the name is invalid, in use
    /// or one too many, a partition is not active, that majority is absent, or the store cannot
    /// [save it](crate::Store::save_subscribers).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[cfg(feature = "memory")] {
    /// # use seqfeed::{Config, Engine};
    /// use seqfeed::{Durability, Edit, Request, Seqno};
    ///
    /// # let store = seqfeed::stores::memory::MemoryStore::new();
    /// # let engine = Engine::open(store.clone(), Config::new())?;
    /// # let partition = engine.partition(0)?;
    /// store.write(&partition, [Edit::put(b"tea", b"2")], Durability::Synced)?;
    ///
    /// let mut feed = engine.subscribe_as("indexer", Request::from_start())?;
    /// let batch = feed.batches().next().unwrap()?;
    /// feed.acknowledge(batch.position().clone())?;
    /// feed.close().wait()?;
    /// assert_eq!(engine.subscribers()[0].acknowledged[&0], Seqno(1));
    ///
    /// // The name now exists, so the same call resumes after what was acknowledged.
    /// store.write(&partition, [Edit::put(b"milk", b"1")], Durability::Synced)?;
    /// let mut keys = Vec::new();
    /// for batch in engine.subscribe_as("indexer", Request::from_start().until_now())?.batches() {
    ///     keys.extend(batch?.changes().map(|change| change.key().to_vec()));
    /// }
    /// assert_eq!(keys, [b"milk"]);
    ///
    /// engine.drop_subscriber("indexer")?.wait()?;
    /// assert!(engine.subscribers().is_empty());
    /// # }
    /// # Ok::<(), seqfeed::BoxError>(())
    /// ```
    pub fn subscribe_as(
        &self,
        name: &str,
        request: impl Into<Request>,
    ) -> Result<Subscription, SubscribeError> {
        let engine = (&self.internals, &*self.store);
        let mut feed =
            Subscription::named(engine, name, request.into(), self.config.look_interval)?;
        block_on(None, |waker| feed.poll_started(waker)).expect("only a deadline ends the wait")?;
        Ok(feed)
    }

    /// Returns the named subscribers, in the order of their names. Takes a lock that is never held
    /// across a call to the store.
    pub fn subscribers(&self) -> Vec<SubscriberInfo> {
        subscribers::list(self.table())
    }

    /// Drops a name, so that nothing waits for it. Blocks until that is durable here. What it returns
    /// finishes once each replica that has a stream has dropped it too.
    ///
    /// # Errors
    ///
    /// If there is no such name, a reader holds it, some of its partitions are not active here, a
    /// replica of the topology is absent, or the store fails.
    pub fn drop_subscriber(&self, name: &str) -> Result<Saving, SubscriberError> {
        subscribers::remove(self.table(), &*self.store, name)
    }
}
