//! The names under which replicas stream from an engine. Each DCP producer claims its peer's. These
//! are node names. The names of subscribers are in `subscribers`.
//!
//! Acknowledgements count by name. So one name belongs to one process at a time, or a copy of a
//! replica's files could acknowledge writes that the replica itself never gets.

use std::collections::BTreeMap;

use crate::sync::{Arc, Mutex};

#[derive(Debug, Default)]
pub(crate) struct NameRegistry(Mutex<Names>);

#[derive(Debug, Default)]
struct Names {
    /// How many connections each claimant has.
    claims: BTreeMap<Claimant, usize>,
    /// The instance that a coordinator knows under each name. Its elections believe only that one.
    owners: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Claimant {
    name: String,
    /// The instance of the peer's engine, or zero for a stock DCP peer.
    instance: u64,
    is_refused: bool,
}

impl NameRegistry {
    /// The claim is refused if another instance holds the name. It is then still listed, so that
    /// the node can report the conflict.
    pub(crate) fn claim(self: &Arc<Self>, name: &str, instance: u64) -> NameClaim {
        let Names { claims, owners } = &mut *self.0.lock();
        let mut holders = claims.keys().filter(|other| !other.is_refused);
        let claimant = Claimant {
            name: name.to_owned(),
            instance,
            is_refused: holders.any(|other| other.name == name && other.instance != instance)
                || owners.get(name).is_some_and(|&owner| owner != instance),
        };
        *claims.entry(claimant.clone()).or_default() += 1;
        let registry = Arc::clone(self);
        NameClaim { registry, claimant }
    }

    /// Refuses every later claim to one of these names by another instance.
    #[cfg(feature = "etcd")]
    pub(crate) fn set_owners(&self, owners: BTreeMap<String, u64>) {
        self.0.lock().owners = owners;
    }

    /// Returns the names that a second process is trying to stream under.
    #[cfg(feature = "net")]
    pub(crate) fn contested(&self) -> Vec<String> {
        let claims = &self.0.lock().claims;
        let refused = claims.keys().filter(|claimant| claimant.is_refused);
        let mut names = Vec::from_iter(refused.map(|claimant| claimant.name.clone()));
        names.dedup();
        names
    }
}

/// One connection's claim to a name. Dropping it releases the name.
#[derive(Debug)]
pub(crate) struct NameClaim {
    registry: Arc<NameRegistry>,
    claimant: Claimant,
}

impl NameClaim {
    pub(crate) fn is_for(&self, name: &str) -> bool {
        self.claimant.name == name
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.claimant.is_refused
    }
}

impl Drop for NameClaim {
    fn drop(&mut self) {
        let claims = &mut self.registry.0.lock().claims;
        match claims.get_mut(&self.claimant) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(claims.remove(&self.claimant)),
        }
    }
}
