//! What a subscription with a name adds: it starts from the name's places, and acknowledges.
//! `partition::subscribers` keeps the places.

use std::collections::BTreeMap;
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use super::request::Holding;
use super::{Request, SubscribeError, Subscription};
use crate::change::{PartitionId, Seqno};
use crate::history::{Position, Positions};
use crate::partition::subscribers::{Place, SubscriberClaim, check_filter, reset_at};
use crate::partition::{Saving, SubscriberError, Visibility};
use crate::store_api::{Store, call_host};
use crate::stream::{EngineInternals, Stream};
use crate::sync::Arc;

#[derive(Debug)]
pub(super) struct SubscriptionName {
    claim: SubscriberClaim,
    is_new: bool,
    reads_versions: bool,
    /// The partitions in which a majority has yet to save a new name that starts from now.
    unconfirmed: Vec<PartitionId>,
}

/// Fails unless a stream that is at `current` can have delivered `position`.
pub(crate) fn check_delivered(
    current: Option<&Position>,
    position: Position,
) -> Result<Position, SubscriberError> {
    match current {
        Some(at) if position.seqno() <= at.seqno() && position.covers(at.filter()) => {
            Ok(position.with_filter(at.filter()))
        }
        _ => Err(SubscriberError::NotDelivered(position.partition())),
    }
}

impl Subscription {
    /// Blocks on the store. The caller must then wait for [`poll_started`](Self::poll_started).
    pub(crate) fn named(
        (internals, store): (&Arc<EngineInternals>, &dyn Store),
        name: &str,
        mut request: Request,
        look_interval: Duration,
    ) -> Result<Self, SubscribeError> {
        let table = &internals.table;
        check_filter(&request.filter)?;
        let (mut claim, stored) = SubscriberClaim::new(table, name)?;
        let (is_new, reads_versions) = (stored.is_empty(), request.versions.is_some());
        let stored_positions = stored.values().map(|place| place.position.clone());
        let given = std::mem::replace(&mut request.saved, stored_positions.collect());
        request.saved.extend(given.iter().cloned());
        let expects_no_place = request.from_now;
        request.from_now &= is_new;
        // Nothing would show that the reader holds a change which a crash has lost.
        request.visibility = Visibility::Durable;
        let mut subscription = Self::new(internals, &request, look_interval)?;

        let (starts, mut places) = (subscription.positions(), BTreeMap::new());
        for position in starts.iter() {
            let (partition, mut place) = (position.partition(), Place::at(position.clone()));
            if position.seqno() == Seqno::ZERO && table.head(partition).high() > Seqno::ZERO {
                // `Engine::without_views` takes this lock.
                let _write_lock = table.write_lock.lock();
                let purged = call_host(|| Ok(store.view(partition)?.purge_seqno()));
                // A copy that was a replica also lacks what its source had purged.
                let purged = purged.map_err(SubscriberError::from)?;
                place.purged_at_start = purged.max(table.epoch(partition).purged());
            }
            let holding = request.continued.get(&partition).copied();
            let is_given = given.get(partition).is_some() && holding.is_none();
            // A reader that gives the stored seqno may have it from a connection that it lost before
            // its first event. So it still owes whatever the place does.
            let applies = |it: &&Place| !is_given || it.position.seqno() == position.seqno();
            let earlier = stored.get(&partition).filter(applies);
            let lacks_changes = |it: &Place| {
                it.owes_rollback
                    || it.purged_at_start < place.purged_at_start
                    || it.predates_creation(&table.epoch(partition))
            };
            let reset_at = reset_at(table, partition);
            // Without a position from the reader, nothing shows how much it holds past its place.
            let may_hold_lost_changes = !is_given && earlier.unwrap_or(&place).predates(reset_at);
            let is_lost = earlier.is_some_and(lacks_changes) || may_hold_lost_changes;
            // A reader that knows what it holds does not depend on its place. Its next run will.
            let (is_exact, streams) = (holding == Some(Holding::Exact), &mut subscription.streams);
            if is_lost && !is_exact {
                streams.change(partition, Stream::start_over);
            } else if place.purged_at_start > Seqno::ZERO {
                // Memory may have a key whose tombstone is gone from the store.
                streams.change(partition, Stream::skip_memory);
            }
            let needs_tombstones_after =
                (earlier.filter(|_| !is_exact)).and_then(Place::needs_tombstones_after);
            streams.change(partition, |it| it.set_name(name, needs_tombstones_after));
            let must_discard = streams.get(partition).is_some_and(Stream::must_discard);
            // A reader that connects again gives a position that it may not have acknowledged. So a
            // new place there, or a stored one beyond it, may be past what it has acknowledged.
            let is_ahead = holding.is_some()
                && match earlier {
                    Some(it) => it.position.seqno() > position.seqno(),
                    None => position.seqno() > Seqno::ZERO && !expects_no_place,
                };
            place = earlier.cloned().unwrap_or(place);
            if is_given {
                place.position = position.clone();
            }
            place.owes_rollback |= must_discard || is_lost || is_ahead;
            (place.reset_at, place.is_elsewhere) = (reset_at, false);
            place.reads_versions |= reads_versions;
            if earlier != Some(&place) {
                places.insert(partition, place);
            }
        }
        claim.start(store, starts.iter().map(Position::partition), places)?;
        let unconfirmed = starts.iter().filter(|_| request.from_now);
        claim.provisional = unconfirmed.map(Position::partition).collect();
        subscription.name = Some(SubscriptionName {
            unconfirmed: claim.provisional.to_vec(),
            claim,
            is_new,
            reads_versions,
        });
        Ok(subscription)
    }

    /// Is ready once no failover can move the start of a new name. A copy that lacked the name would
    /// start it from a later "now". Dropping the subscription before that drops the name.
    pub(crate) fn poll_started(&mut self, waker: &Waker) -> Poll<Result<(), SubscriberError>> {
        if let Some(name) = self
            .name
            .as_mut()
            .filter(|name| !name.claim.provisional.is_empty())
        {
            ready!(self.streams.poll_majorities(&mut name.unconfirmed, waker))?;
            name.claim.provisional.clear();
        }
        Poll::Ready(Ok(()))
    }

    /// Whether [`subscribe_as`](crate::Engine::subscribe_as) has created the name, and not resumed it.
    pub fn has_new_name(&self) -> bool {
        self.name.as_ref().is_some_and(|name| name.is_new)
    }

    /// Records that the subscriber has dealt with everything through these positions, which are those
    /// of its batches or [of itself](Self::positions). Its name then resumes from them.
    ///
    /// It takes locks that are only held briefly, and does not wait for the store. The engine starts
    /// a save within 100 ms, and saves as it closes. A crash before that repeats some changes.
    /// It passes over a partition whose rollback has yet to be answered.
    ///
    /// # Errors
    ///
    /// If the subscription has no name, has not reached a position, or a partition is no longer
    /// active. If the last save has failed, this reports that, and the engine tries again.
    pub fn acknowledge(&self, positions: impl Into<Positions>) -> Result<(), SubscriberError> {
        let name = self.name.as_ref().ok_or(SubscriberError::Unnamed)?;
        let positions = positions.into().into_iter();
        let positions = positions.filter(|at| !self.streams.is_discarding(at));
        let delivered = positions.map(|at| check_delivered(self.position(at.partition()), at));
        let delivered = delivered.collect::<Result<_, _>>()?;
        name.claim.acknowledge(delivered, name.reads_versions)
    }

    /// Unsubscribes, as a drop does, and returns the save of what has been acknowledged. It
    /// acknowledges nothing more. Takes locks that are only held briefly.
    pub fn close(self) -> Saving {
        match self.name {
            Some(name) => name.claim.close(),
            None => Saving::new(Vec::new(), SubscriberError::Unnamed),
        }
    }
}
