//! The first fatal error of a node, which all of `serve` shares.
//!
//! An I/O error, a damaged page or a panic sets it, and nothing clears it. The node then takes no
//! reads or writes until it is restarted.

use std::fmt::Display;
use std::sync::{Arc, OnceLock};
use std::{io, panic, thread};

use seqfeed::stores::redb::RedbFeed;

#[derive(Clone, Debug, Default)]
pub struct NodeFailure(Arc<OnceLock<String>>);

impl NodeFailure {
    /// Keeps only the first cause. `/health` shows it with no login, so it must quote no key or
    /// value.
    pub fn set(&self, cause: impl Display) {
        let text = format!("the node's store has failed, and it must be restarted: {cause}");
        if self.0.set(text).is_ok() {
            tracing::error!(failure = self.get());
        }
    }

    /// Runs `work` on the store unless the node has failed, and fails it if that returns an error.
    pub fn unless_set<T>(&self, work: impl FnOnce() -> anyhow::Result<T>) -> Option<T> {
        let outcome = self.get().is_none().then(work)?;
        outcome
            .inspect_err(|cause| {
                // An adapter's error may quote a key, so only the log has it.
                tracing::error!(cause = ?format!("{cause:#}"), "the store has failed");
                self.set("the node's log says why");
            })
            .ok()
    }

    /// Starts a thread that fences every partition once the node fails. A fence ends the
    /// partition's streams, so readers notice and a replica can be promoted. The thread does not
    /// keep the store open.
    pub fn fence_when_set(&self, feed: &Arc<RedbFeed>) -> io::Result<()> {
        let (failure, feed) = (self.clone(), Arc::downgrade(feed));
        let fence = move || {
            let cause = failure.0.wait();
            if let Some(engine) = feed.upgrade().as_ref().map(|feed| feed.engine()) {
                for id in 0..engine.partition_count() {
                    let _ = engine.fence_partition(id, cause.as_str());
                }
            }
        };
        let thread = thread::Builder::new().name("seqfeed-fence".to_owned());
        thread.spawn(fence).map(drop)
    }

    pub fn get(&self) -> Option<&str> {
        self.0.get().map(String::as_str)
    }

    /// Installs a panic hook, which also sees the panics that the engine or tokio would catch.
    pub fn set_at_any_panic(&self) {
        let (failure, print) = (self.clone(), panic::take_hook());
        panic::set_hook(Box::new(move |panic| {
            print(panic);
            // The panic's own message may quote a document.
            failure.set(format_args!(
                "the thread {:?} has panicked, and the node's log says why",
                thread::current().name().unwrap_or_default()
            ));
        }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_on_any_thread_is_a_failure_that_does_not_quote_it() {
        let failure = NodeFailure::default();
        failure.set_at_any_panic();
        let thread = thread::Builder::new().name("worker".to_owned());
        let thread = thread.spawn(|| panic!("a secret")).unwrap();
        assert!(thread.join().is_err());
        let text = failure.get().unwrap();
        assert!(text.contains("has panicked") && !text.contains("secret"));
    }
}
