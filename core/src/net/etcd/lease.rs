//! Holds a node's lease, and keeps the node registered under it.

use std::time::Duration;

use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::config::EtcdConfig;
use super::gateway::{EtcdError, Gateway, number_in};
use super::registry::{EtcdRegistry, RETRY_INTERVAL};
use crate::cluster::coordinator::{Registration, Registry};
use crate::sync::Mutex;

/// How many times a lease is renewed within its length.
const RENEWALS: u32 = 4;
/// How often a node that has registered as empty looks whether it still is.
const DATA_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(in crate::net) struct NodeLease {
    length: Duration,
    /// The lease's id, and when it may end. Receivers are told only when the id changes.
    lease: watch::Sender<Option<(u64, Instant)>>,
    is_stopping: watch::Sender<bool>,
    /// Why the last call to etcd failed, if it did.
    problem: Mutex<Option<String>>,
}

impl NodeLease {
    pub(in crate::net) fn new(config: &EtcdConfig) -> Self {
        Self {
            length: config.lease,
            lease: watch::Sender::new(None),
            is_stopping: watch::Sender::new(false),
            problem: Mutex::default(),
        }
    }

    /// Returns the id of the lease, unless etcd may have ended it by now.
    pub(in crate::net) fn current(&self) -> Option<u64> {
        let (id, deadline) = (*self.lease.borrow())?;
        (Instant::now() < deadline).then_some(id)
    }

    /// Returns once there is no [current](Self::current) lease.
    pub(in crate::net) async fn until_lapsed(&self) {
        let mut leases = self.lease.subscribe();
        loop {
            let lease = *leases.borrow_and_update();
            match lease.filter(|&(_, deadline)| Instant::now() < deadline) {
                Some((_, deadline)) => drop(timeout_at(deadline, leases.changed()).await),
                None => return,
            }
        }
    }

    pub(in crate::net) fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    /// Has the registration say that the node is stopping.
    pub(in crate::net) fn announce_stop(&self) {
        self.is_stopping.send_replace(true);
    }

    fn note<T>(&self, outcome: Result<T, EtcdError>) -> Option<T> {
        let problem = outcome.as_ref().err().map(ToString::to_string);
        match (
            std::mem::replace(&mut *self.problem.lock(), problem.clone()),
            problem,
        ) {
            (None, Some(problem)) => tracing::warn!(?problem, "etcd fails; trying again"),
            (Some(_), None) => tracing::warn!("etcd answers again"),
            _ => {}
        }
        outcome.ok()
    }

    /// Renews the lease while it `is_wanted`, and takes another whenever it has ended, until the future
    /// is dropped.
    pub(in crate::net) async fn renew(
        &self,
        registry: &EtcdRegistry,
        is_wanted: impl Fn() -> bool,
    ) {
        let mut gateway = Gateway::new(&registry.endpoints);
        loop {
            if !is_wanted() || self.renew_once(registry, &mut gateway).await.is_none() {
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        }
    }

    /// Renews the lease or takes one, and waits until that is due again. Returns `None` if etcd fails.
    async fn renew_once(&self, registry: &EtcdRegistry, gateway: &mut Gateway) -> Option<()> {
        // Renewals whose replies never come would keep the lease, and so prevent a failover,
        // while this node serves nothing. So after a lapse, etcd must first answer a read.
        let has_lapsed = self.lease.borrow().is_some() && self.current().is_none();
        if has_lapsed {
            self.note(registry.read().await)?;
        }
        // etcd starts the lease's time no earlier than this.
        let (sent, held) = (Instant::now(), self.lease.borrow().map(|(id, _)| id));
        let reply = match held {
            Some(id) => gateway.call("lease/keepalive", json!({"ID": id.to_string()})),
            None => gateway.call("lease/grant", json!({"TTL": self.length.as_secs()})),
        };
        let reply = self.note(reply.await)?;
        let mut length = Duration::from_secs(number_in(&reply["TTL"])).min(self.length);
        // In older releases of etcd, a leader that has been deposed can renew a lease that has
        // ended. So after a lapse only a read shows that the node is still registered.
        if held.is_some() && !length.is_zero() && self.current().is_none() {
            self.note(registry.read().await)?;
            if !(registry.latest().live.values()).any(|node| Some(node.lease) == held) {
                length = Duration::ZERO;
            }
        }
        let renewed = (!length.is_zero()).then(|| (number_in(&reply["ID"]), sent + length));
        self.lease.send_if_modified(|lease| {
            // The lease may have been given up during the call.
            if lease.map(|(id, _)| id) == held {
                *lease = renewed;
            }
            renewed.map(|(id, _)| id) != held
        });
        match renewed {
            Some(_) => {
                // A lease that is given up meanwhile must be replaced at once.
                let mut leases = self.lease.subscribe();
                let given_up = leases.wait_for(Option::is_none);
                let _ = timeout_at(sent + length / RENEWALS, given_up).await;
            }
            None if held.is_some() => tracing::warn!("the lease in etcd has ended; joining again"),
            None => return None,
        }
        Some(())
    }

    /// Keeps what `describe` returns for the current lease registered, until the future is dropped.
    pub(in crate::net) async fn register(
        &self,
        registry: &EtcdRegistry,
        name: &str,
        describe: impl Fn(u64) -> Registration,
    ) {
        let (mut leases, mut stops) = (self.lease.subscribe(), self.is_stopping.subscribe());
        let (mut snapshots, mut registered) = (registry.subscribe(), None);
        loop {
            let lease = leases.borrow_and_update().map(|(id, _)| id);
            let is_stopping = *stops.borrow_and_update();
            snapshots.mark_unchanged();
            let found = registry.latest().live.get(name).cloned();
            let is_due = match &found {
                Some(own) if Some(own.lease) == lease => {
                    registered = lease;
                    // If the map is deleted, only `has_data` keeps a new cluster from forming.
                    (is_stopping && !own.is_stopping)
                        || (!own.has_data && describe(own.lease).has_data)
                }
                // The node may have been replaced meanwhile, so it must join under a new lease.
                _ if lease.is_some() && registered == lease => {
                    self.lease.send_if_modified(|held| {
                        held.take_if(|(id, _)| Some(*id) == lease).is_some()
                    });
                    continue;
                }
                found => found.is_none(),
            };
            if let Some(lease) = lease.filter(|_| is_due) {
                let node = Registration {
                    is_stopping,
                    ..describe(lease)
                };
                match self.note(registry.register(name, &node).await) {
                    Some(true) => registered = Some(lease),
                    _ => tokio::time::sleep(RETRY_INTERVAL).await,
                }
                continue;
            }
            tokio::select! {
                _ = leases.changed() => {}
                _ = stops.changed() => {}
                _ = snapshots.changed() => {}
                () = tokio::time::sleep(DATA_INTERVAL), if found.is_some_and(|it| !it.has_data) => {}
            }
        }
    }

    /// Ends the lease at once, so that nobody need wait for it. Stop [`renew`](Self::renew) first.
    pub(in crate::net) async fn revoke(&self, registry: &EtcdRegistry) {
        if let Some((id, deadline)) = self.lease.send_replace(None) {
            let mut gateway = Gateway::new(&registry.endpoints);
            let revoked = gateway.call("lease/revoke", json!({"ID": id.to_string()}));
            // After a failure, the lease ends by itself.
            let _ = timeout_at(deadline, revoked).await;
        }
    }
}
