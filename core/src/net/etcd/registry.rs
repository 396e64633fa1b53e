//! Reads, swaps and watches one cluster's keys.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::{Mutex, watch};

use super::config::EtcdConfig;
use super::gateway::{Endpoints, EtcdError, Gateway, bytes_in, encode, number_in};
use crate::cluster::MAX_ADDRESS_BYTES;
use crate::cluster::coordinator::{ClusterMap, Registration, Registry, RegistryError, Snapshot};
use crate::dcp::check_node_name;
use crate::net::connection::host_and_port;
use crate::net::error::Error;
use crate::net::protocol::to_json;
use crate::partition::PartitionRule;
use crate::store_api::BoxError;
use crate::sync::Arc;

/// How long to wait after etcd has failed, before the next try.
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// How often the keys' revisions are compared with the snapshot, in case the watch has gone quiet.
const CHECK_INTERVAL: Duration = Duration::from_secs(15);
const MAP: &str = "map";
const NODES: &str = "nodes/";

#[derive(Debug)]
pub(in crate::net) struct EtcdRegistry {
    pub(super) endpoints: Arc<Endpoints>,
    prefix: String,
    /// Calls take turns, so that their snapshots are published in order.
    gateway: Mutex<Gateway>,
    snapshots: watch::Sender<Arc<Snapshot>>,
    /// Why the last swap failed, if it did and the map has not changed since.
    swap_problem: crate::sync::Mutex<Option<String>>,
}

impl From<EtcdError> for RegistryError {
    fn from(cause: EtcdError) -> Self {
        Self(cause.to_string())
    }
}

impl EtcdConfig {
    /// Returns the partition count and rule of the cluster, or of a node that waits for it to form.
    /// A new node needs them before it creates its store. Returns `None` if there is neither.
    ///
    /// # Errors
    ///
    /// If a setting is not valid, or etcd cannot be reached or refuses.
    pub async fn partitions(&self) -> Result<Option<(u16, PartitionRule)>, Error> {
        let registry = EtcdRegistry::new(self)?;
        registry.read().await?;
        let snapshot = registry.latest();
        let of_map = snapshot.map.iter().flatten().map(|map| map.layout);
        let mut layouts = of_map.chain(snapshot.live.values().map(|node| node.layout));
        Ok(layouts.find_map(|it| Some((it.partitions, PartitionRule::from_code(it.rule)?))))
    }
}

impl From<EtcdError> for Error {
    fn from(cause: EtcdError) -> Self {
        match cause.is_refusal {
            true => Self::Cluster(cause.to_string()),
            false => Self::EtcdUnreachable(cause.to_string()),
        }
    }
}

impl EtcdRegistry {
    pub(in crate::net) fn new(config: &EtcdConfig) -> Result<Self, Error> {
        let endpoints = config.endpoints()?;
        Ok(Self {
            gateway: Mutex::new(Gateway::new(&endpoints)),
            endpoints,
            prefix: format!("/seqfeed/{}/", config.cluster),
            snapshots: watch::Sender::default(),
            swap_problem: Default::default(),
        })
    }

    /// The receiver is told when the map or the registrations have changed.
    pub(in crate::net) fn subscribe(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.snapshots.subscribe()
    }

    /// A full etcd renews leases and refuses swaps, so only this shows why nothing fails over.
    pub(in crate::net) fn swap_problem(&self) -> Option<String> {
        self.swap_problem.lock().clone()
    }

    fn key(&self, suffix: &str) -> String {
        encode(format!("{}{suffix}", self.prefix))
    }

    /// Returns the range of all the cluster's keys. The byte `0` follows the prefix's last, `/`.
    fn all_keys(&self) -> Value {
        let end = format!("{}0", &self.prefix[..self.prefix.len() - 1]);
        json!({"key": self.key(""), "range_end": encode(end)})
    }

    fn parse(&self, range: &Value, revision: u64) -> Snapshot {
        let mut snapshot = Snapshot {
            revision,
            ..Snapshot::default()
        };
        for entry in range["kvs"].as_array().into_iter().flatten() {
            let (key, value) = (bytes_in(&entry["key"]), bytes_in(&entry["value"]));
            let key = str::from_utf8(&key).unwrap_or_default();
            let key = key.strip_prefix(&self.prefix).unwrap_or_default();
            if key == MAP {
                snapshot.map_revision = number_in(&entry["mod_revision"]);
                snapshot.map = ClusterMap::from_bytes(&value).map(Some);
            } else if let Some(name) = key.strip_prefix(NODES)
                && let Ok(node) = serde_json::from_slice::<Registration>(&value)
                && check_node_name(name).is_ok()
                && node.address.len() <= MAX_ADDRESS_BYTES
                && host_and_port(&node.address).is_ok()
                && node.layout.is_valid()
            {
                snapshot.live.insert(name.to_owned(), node);
            }
        }
        snapshot
    }

    fn publish(&self, range: &Value, reply: &Value) {
        let new = Arc::new(self.parse(range, number_in(&reply["header"]["revision"])));
        self.snapshots.send_if_modified(|latest| {
            let old = std::mem::replace(latest, new);
            (self.swap_problem.lock()).take_if(|_| old.map_revision != latest.map_revision);
            (&old.map, &old.live) != (&latest.map, &latest.live)
        });
    }

    pub(in crate::net) async fn read(&self) -> Result<(), EtcdError> {
        let mut gateway = self.gateway.lock().await;
        let reply = gateway.call("kv/range", self.all_keys()).await?;
        self.publish(&reply, &reply);
        Ok(())
    }

    /// Makes the `put` if all of `conditions` hold, and takes a snapshot. Returns whether they did.
    async fn put_if(&self, conditions: Value, put: Value) -> Result<bool, EtcdError> {
        let read = json!({"request_range": self.all_keys()});
        let request = json!({"compare": conditions, "success": [{"request_put": put}, read], "failure": [read]});
        let mut gateway = self.gateway.lock().await;
        let reply = gateway.call("kv/txn", request).await?;
        let has_put = reply["succeeded"] == true;
        self.publish(
            &reply["responses"][usize::from(has_put)]["response_range"],
            &reply,
        );
        Ok(has_put)
    }

    /// Stores the registration of `name`, unless another lease has that name.
    pub(super) async fn register(
        &self,
        name: &str,
        node: &Registration,
    ) -> Result<bool, EtcdError> {
        let (key, lease) = (self.key(&format!("{NODES}{name}")), node.lease.to_string());
        let condition = match self
            .latest()
            .live
            .get(name)
            .is_some_and(|it| it.lease == node.lease)
        {
            true => json!({"key": key, "target": "LEASE", "result": "EQUAL", "lease": lease}),
            false => {
                json!({"key": key, "target": "CREATE", "result": "EQUAL", "create_revision": "0"})
            }
        };
        let put = json!({"key": key, "value": encode(to_json(node)), "lease": lease});
        self.put_if(json!([condition]), put).await
    }

    /// Keeps the snapshot current, until the future is dropped.
    pub(in crate::net) async fn watch(&self) {
        let mut failures = self.endpoints.failures.subscribe();
        loop {
            failures.mark_unchanged();
            tokio::select! {
                Err(cause) = self.follow_changes() => tracing::debug!(%cause, "the watch of etcd has ended"),
                // A watch on a member that has frozen would only go quiet.
                _ = failures.changed() => {}
                () = self.find_missed_change() => {}
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    /// Returns once etcd's keys differ from those of the snapshot. This reads no value.
    async fn find_missed_change(&self) {
        let mut request = self.all_keys();
        request["keys_only"] = true.into();
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let mut gateway = self.gateway.lock().await;
            let Ok(reply) = gateway.call("kv/range", request.clone()).await else {
                continue;
            };
            let (latest, keys) = (self.latest(), reply["kvs"].as_array());
            let mut revisions =
                (keys.into_iter().flatten()).map(|key| number_in(&key["mod_revision"]));
            let count = latest.live.len() + usize::from(latest.map_revision > 0);
            if keys.map_or(0, Vec::len) != count || revisions.any(|it| it > latest.revision) {
                return;
            }
        }
    }

    /// An event only says when to read again. The watch starts at the present and before the first
    /// read, so no change is missed, and no compaction of etcd's history matters.
    async fn follow_changes(&self) -> Result<(), BoxError> {
        let request = json!({"create_request": self.all_keys()});
        let mut events = Gateway::new(&self.endpoints)
            .stream("watch", request)
            .await?;
        self.read().await?;
        loop {
            let message = events.next().await?;
            let changes = message["events"].as_array().into_iter().flatten();
            let revision = changes
                .map(|event| number_in(&event["kv"]["mod_revision"]))
                .max();
            if revision > Some(self.latest().revision) {
                self.read().await?;
            }
        }
    }
}

impl Registry for EtcdRegistry {
    fn latest(&self) -> Arc<Snapshot> {
        Arc::clone(&self.snapshots.borrow())
    }

    async fn refresh(&self) -> Result<(), RegistryError> {
        Ok(self.read().await?)
    }

    async fn swap(&self, read: &Snapshot, map: &ClusterMap) -> Result<bool, RegistryError> {
        let key = self.key(MAP);
        let is_same_map = json!({"key": key, "target": "MOD", "result": "EQUAL", "mod_revision": read.map_revision.to_string()});
        let mut has_no_later_key = self.all_keys();
        has_no_later_key["target"] = "MOD".into();
        has_no_later_key["result"] = "LESS".into();
        has_no_later_key["mod_revision"] = read.revision.saturating_add(1).to_string().into();
        let put = json!({"key": key, "value": encode(map.to_bytes())});
        let outcome = self
            .put_if(json!([is_same_map, has_no_later_key]), put)
            .await;
        let problem =
            (outcome.as_ref().err()).map(|cause| format!("the map cannot be changed: {cause}"));
        if let (None, Some(problem)) = (
            std::mem::replace(&mut *self.swap_problem.lock(), problem.clone()),
            problem,
        ) {
            tracing::warn!(?problem, "the cluster cannot go on; trying again");
        }
        Ok(outcome?)
    }
}
