//! The error that the host gets from opening an engine.

use std::io;

use super::ConfigError;
use crate::change::PartitionId;
use crate::encoding::DecodeError;
use crate::partition::lifecycle::LoadError;
use crate::store_api::StoreError;

/// The engine could not be opened. The host's data is unchanged.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// A setting is out of range.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The store failed.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The state that the store holds for a partition cannot be read.
    #[error("the state of partition {partition} cannot be read")]
    #[non_exhaustive]
    State {
        /// The partition.
        partition: PartitionId,
        /// What is wrong with it.
        #[source]
        cause: DecodeError,
    },
    /// A record that the store holds for a named subscriber cannot be read.
    #[error("a named subscriber cannot be read")]
    Subscribers(#[source] DecodeError),
    /// The store has partitions that this engine would leave out.
    #[error(
        "the store has {stored} partitions, but the engine was given {configured}; open it with {stored}"
    )]
    #[non_exhaustive]
    TooFewPartitions {
        /// One more than the highest partition in the store.
        stored: u32,
        /// The count in the [`Config`](super::Config).
        configured: u16,
    },
    /// The store has data in fewer partitions, and the host has not asked to
    /// [add](super::Config::add_partitions) any.
    #[error(
        "the store has {stored} partitions, but the engine was given {configured}; open it with {stored}, or ask to add partitions"
    )]
    #[non_exhaustive]
    TooManyPartitions {
        /// One more than the highest partition in the store.
        stored: u32,
        /// The count in the [`Config`](super::Config).
        configured: u16,
    },
    /// The operating system could not provide a thread or a random seed.
    #[error("the system refused a thread or a random seed")]
    System(#[source] io::Error),
}

impl OpenError {
    pub(super) fn loading(error: LoadError, configured: u16) -> Self {
        match error {
            LoadError::Store(error) => Self::Store(error),
            LoadError::State(partition, cause) => Self::State { partition, cause },
            LoadError::Subscribers(cause) => Self::Subscribers(cause),
            LoadError::Count(stored) if stored > configured.into() => {
                Self::TooFewPartitions { stored, configured }
            }
            LoadError::Count(stored) => Self::TooManyPartitions { stored, configured },
        }
    }
}
