//! An adapter's store with its engine.

use std::fmt;

use super::error::TableFault;
use super::tables::{Adapter, Tables};
use crate::change::PartitionId;
use crate::cluster::Role;
use crate::engine::{Config, Engine, OpenError};
use crate::store_api::Store;
use crate::sync::{Arc, AtomicBool, Counter, Mutex, Relaxed};

pub(crate) struct Feed<A> {
    pub(crate) engine: Engine,
    pub(crate) store: Arc<A>,
    /// Orders the changes to the set of tables.
    tables_turn: Mutex<()>,
    /// The store's count of saved states when the tables were last announced.
    announced_at: Counter,
    /// An adoption waits for a synchronous write, whose end saves no state.
    is_held_up: AtomicBool,
}

/// No method syncs what its caller asked it to write.
impl<A: Adapter> Feed<A> {
    pub(crate) fn open(store: Arc<A>, config: Config) -> Result<Self, OpenError> {
        // The adapter has compared the count with the one that it keeps itself.
        let engine = Engine::open(Arc::clone(&store), config.add_partitions(true))?;
        let partition = |id| engine.partition(id).expect("the id is below the count");
        let partitions = (0..engine.partition_count()).map(partition);
        (store.roster().partitions).get_or_init(|| partitions.collect());
        Ok(Self {
            engine,
            store,
            tables_turn: Mutex::default(),
            announced_at: Counter::default(),
            is_held_up: AtomicBool::new(false),
        })
    }

    /// Adds the tables of an attach.
    pub(crate) fn add_tables(&self, names: &[String]) -> Result<(), A::Error> {
        let tables = self.tables();
        let catalog = self.store.roster().catalog.load_full();
        for name in catalog.unadopted().chain(names.iter().map(String::as_str)) {
            match tables.add(name) {
                // A listed table can wait. Without an engine, nothing could end the wait.
                Err(error) if error.is_premature() && catalog.by_name(name).is_some() => {}
                added => added?,
            }
        }
        Ok(())
    }

    pub(crate) fn create_table(&self, name: &str) -> Result<u32, A::Error> {
        let tables = self.tables();
        tables.check_any_active(name)?;
        tables.add(name)?;
        (self.collection(name)).ok_or_else(|| A::Error::unannounced(name))
    }

    pub(crate) fn drop_table(&self, name: &str) -> Result<(), A::Error> {
        let tables = self.tables();
        tables.check_any_active(name)?;
        tables.remove(name)
    }

    pub(crate) fn collection(&self, name: &str) -> Option<u32> {
        self.store.roster().catalog.load().by_name(name)?.collection
    }

    pub(crate) fn table_name(&self, collection: u32) -> Option<String> {
        let catalog = self.store.roster().catalog.load();
        Some(catalog.by_collection(collection)?.name.clone())
    }

    /// Blocks for the right to write, at a moment when each active partition knows the tables.
    pub(crate) fn lock(&self) -> A::Writer<'_> {
        if self.is_held_up.load(Relaxed) {
            drop(self.tables());
        }
        loop {
            // Checked under the lock, which a change of role holds too.
            let writer = self.store.lock_for_host();
            if self.announced_at.get() == self.store.roster().state_saves.get() {
                return writer;
            }
            // The engine takes that lock to announce.
            drop(writer);
            drop(self.tables());
        }
    }

    pub(crate) fn debug(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("tables", &self.store.roster().catalog.load().tables)
            .field("engine", &self.engine)
            .finish_non_exhaustive()
    }

    /// Blocks for its turn. It first announces the tables in any partition that has become active,
    /// and goes on with the adoptions that were waiting.
    fn tables(&self) -> Tables<'_, A> {
        let tables = Tables {
            engine: &self.engine,
            store: &*self.store,
            is_held_up: &self.is_held_up,
            _turn: self.tables_turn.lock(),
        };
        let unheard = self.store.roster().state_saves.get() - self.announced_at.get();
        if unheard > 0 {
            tables.announce_all();
        }
        if self.is_held_up.swap(false, Relaxed) || unheard > 0 {
            tables.resume_adoptions();
        }
        self.announced_at.add(unheard);
        tables
    }
}

/// Has `reset` discard the feed's records, so that every table is adopted again. It must take the
/// saved states too, so that no reader's position is on a known branch.
pub(crate) fn start_afresh<E: From<OpenError>>(
    store: &Arc<impl Store>,
    config: &Config,
    diverged: fn(PartitionId) -> E,
    reset: impl FnOnce() -> Result<(), E>,
) -> Result<(), E> {
    // Only an engine can read the roles. A partition that is a replica, or is not here, may be active
    // on another node, and would come out of the reset as a second active copy.
    let open =
        |config: Config| Engine::open_unthreaded(Arc::clone(store), config.add_partitions(true));
    let (engine, _) = open(config.clone())?;
    let role = |id| engine.partition(id).ok()?.info().role;
    let other = (0..engine.partition_count()).find(|&id| role(id) != Some(Role::Active));
    if let Some(partition) = other {
        return Err(diverged(partition));
    }
    drop(engine);

    tracing::warn!("the tables were written to around the feed, and are adopted afresh");
    reset()?;
    // The partitions were active, whatever role `config` gives to new ones.
    let as_active = config.clone().role(Role::Active).create_partitions(true);
    drop(open(as_active)?);
    Ok(())
}
