//! Models of closing the engine, against everything that may be waiting on it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use seqfeed_loom::{EndReason, Engine, Event, Request, SubscribeError, Unavailable};

use crate::support::Bound::{Exhaustive, Preemptions};
use crate::support::{Host, Roles, SMALL_BYTES, TinyStore, config, model};

/// The stream ends wherever the close finds it, and reports that position.
#[test]
fn close_vs_backfill() {
    model(Preemptions(2), |race| {
        let (host, background) = Host::open(&[SMALL_BYTES]);
        let mut reader = host.start_backfill(Request::from_start());
        let closer = host.clone();
        race.background(background);
        race.role(move || closer.engine.close());
        race.role(move || assert_eq!(reader.read_to_end(), EndReason::Closed));
        race.afterwards(move || {
            host.store.wait_for_views_to_close();
            assert_eq!(host.backfills(), 1);
        });
    });
}

#[test]
fn publish_then_close() {
    model(Preemptions(3), |race| {
        let (host, _) = Host::open(&[]);
        let mut reader = host.subscribe(Request::from_start());
        let writer = host.clone();
        race.role(move || {
            writer.publish(&[SMALL_BYTES]);
            writer.engine.close();
        });
        race.role(move || {
            assert_eq!(reader.read_to_end(), EndReason::Closed);
            assert_eq!((reader.count(), host.backfills()), (1, 0));
        });
    });
}

#[test]
fn subscribe_vs_close() {
    model(Exhaustive, |race| {
        let (host, _) = Host::open(&[]);
        let closer = host.clone();
        race.role(move || closer.engine.close());
        race.role(move || match host.engine.subscribe(Request::from_start()) {
            Ok(mut feed) => match feed.recv() {
                Ok(Some(Event::End(end))) => assert_eq!(end.reason(), EndReason::Closed),
                other => panic!("expected the stream's end, got {other:?}"),
            },
            Err(SubscribeError::Unavailable(Unavailable::Closed)) => {}
            Err(other) => panic!("refused because {other}"),
        });
    });
}

/// The close must stop the engine's own threads, which may be starting, idle or about to park.
fn close_vs_threads(preemptions: usize, needs_maintenance: bool) {
    model(Preemptions(preemptions), move |race| {
        race.role(move || {
            let mut store = TinyStore::holding(&[]);
            if needs_maintenance {
                Arc::get_mut(&mut store).unwrap().maintenance = Some(Box::new(|| ()));
            }
            drop(Engine::open(Arc::clone(&store), config()).unwrap());
            assert_eq!(Arc::strong_count(&store), 1, "a thread still has the store");
        });
    });
}

#[test]
fn threads_stop_at_close() {
    close_vs_threads(3, false);
}

#[test]
fn maintenance_stops_at_close() {
    close_vs_threads(1, true);
}

/// The store's maintenance parks the thread for a wait of its own, just as the engine is about to
/// park it. That wait may take the token with which the close has woken the thread.
#[test]
fn close_vs_waiting_store() {
    model(Preemptions(2), |race| {
        let (other, _) = Host::open(&[]);
        let feed = Mutex::new(other.engine.subscribe(Request::from_start()).unwrap());
        let (mut store, calls) = (TinyStore::holding(&[]), AtomicUsize::new(0));
        Arc::get_mut(&mut store).unwrap().maintenance = Some(Box::new(move || {
            // The second call is the thread's last check for work before it parks.
            if calls.fetch_add(1, Relaxed) == 1 {
                feed.lock().unwrap().recv().unwrap();
            }
        }));
        let (engine, background) = Engine::open_unthreaded(store, config()).unwrap();
        race.background(background);
        race.role(move || {
            engine.close();
            other.publish(&[SMALL_BYTES]);
        });
    });
}
