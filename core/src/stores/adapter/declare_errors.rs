//! The errors that each adapter has, and that carry its library's own.

/// Declares `AttachError`, `TableError`, `WriteError` and `FileError` where it is called, with the
/// variants given besides the common ones.
///
/// A type parameter would not do: each library has failures that the other lacks.
macro_rules! declare_errors {
    (
        enum TableError { $($table:tt)* }
        enum WriteError { $($write:tt)* }
        enum FileError { $($file:tt)* }
    ) => {
        use crate::change::{Edit, PartitionId, TooLarge};
        use crate::engine::{ConfigError, OpenError};
        use crate::partition::{CollectionError, StageError, Unavailable};
        use crate::stores::adapter::catalog::{Catalog, RESERVED_PREFIX};
        use crate::stores::adapter::entry::Malformed;
        use crate::stores::adapter::error::{TableFault, shown};

        /// A feed could not be attached. The user's tables are as they were.
        #[derive(Debug, thiserror::Error)]
        #[non_exhaustive]
        pub enum AttachError {
            /// A setting of the engine is out of range.
            #[error(transparent)]
            Config(#[from] ConfigError),
            /// The database is shared, and another feed is attached to it.
            #[error("the database has a feed already; share that one, or close it first")]
            AlreadyAttached,
            /// A later release wrote the feed's records. Nothing has been written.
            #[error(
                "the feed has format {found}, and this release reads up to {supported}; \
                 upgrade seqfeed"
            )]
            #[non_exhaustive]
            NewerFormat {
                /// The file's format.
                found: u32,
                /// The newest that this release reads.
                supported: u32,
            },
            /// The count is fixed when a feed is first attached, because it decides where each key
            /// goes.
            #[error(
                "the feed has {stored} partitions, but the engine was given {configured}; \
                 the count cannot change, so give it {stored}"
            )]
            #[non_exhaustive]
            PartitionCount {
                /// The count in the file.
                stored: u16,
                /// The count in the [`Config`](crate::Config).
                configured: u16,
            },
            /// A table cannot be fed.
            #[error(transparent)]
            Table(#[from] TableError),
            /// [`verify`](super::Options::verify) found a write around the feed, and cannot adopt
            /// the tables afresh, because this partition is absent, or has another role than active.
            #[error(
                "the tables were written to around the feed, and partition {0} is not active; \
                 restore a backup, or fill an empty database from the active copy"
            )]
            Diverged(PartitionId),
            /// The database failed, or the feed's records are damaged.
            #[error(transparent)]
            File(#[from] FileError),
            /// The engine could not be opened.
            #[error(transparent)]
            Engine(#[from] OpenError),
        }

        impl AttachError {
            /// The row of the format is a bare `u32` in every format, so that any version can tell
            /// what it has met. Returns that format, which may be an earlier one.
            pub(super) fn check_format(row: Option<&[u8]>, supported: u32) -> Result<u32, Self> {
                match row.and_then(|row| row.try_into().ok()).map(u32::from_le_bytes) {
                    Some(found) if (1..=supported).contains(&found) => Ok(found),
                    Some(found) if found > supported => Err(Self::NewerFormat { found, supported }),
                    _ => Err(FileError::Damaged(Damage::Catalog).into()),
                }
            }

            pub(super) fn check_partitions(stored: u16, configured: u16) -> Result<(), Self> {
                match stored == configured {
                    true => Ok(()),
                    false => Err(Self::PartitionCount { stored, configured }),
                }
            }
        }

        /// A table could not be added to the feed, or dropped.
        /// Its rows are as they were, unless the database failed.
        #[derive(Debug, thiserror::Error)]
        #[non_exhaustive]
        pub enum TableError {
            /// Its name starts with `seqfeed.`.
            #[error("the table name {0:?} is reserved; take one that does not start with `seqfeed.`")]
            ReservedName(String),
            $($table)*
            /// A row that was to be adopted is over a size limit.
            #[error(
                "key \"{}\" of table {table:?} cannot be adopted: {cause}; shorten or remove the row",
                shown(key)
            )]
            #[non_exhaustive]
            RowTooLarge {
                /// The table's name.
                table: String,
                /// The row's key. The message shows its start, escaped.
                key: Vec<u8>,
                /// Which limit it is over.
                cause: TooLarge,
            },
            /// A row that was to be adopted is in a partition that is not active, or no partition
            /// is.
            #[error("table {table:?} cannot be added or dropped here: {cause}")]
            #[non_exhaustive]
            NotActive {
                /// The table's name.
                table: String,
                /// What the partition is instead.
                cause: Unavailable,
            },
            /// The first table cannot be dropped.
            #[error("table {0:?} is the default collection, which cannot be dropped; remove its rows")]
            DefaultCollection(String),
            /// The engine could not announce the change.
            #[error(transparent)]
            Collection(#[from] CollectionError),
            /// The table to be dropped is not fed, or a write failed.
            #[error(transparent)]
            Write(#[from] WriteError),
        }

        impl TableError {
            /// Fails if a row of `table` is too large to be a change.
            pub(super) fn check_row(table: &str, row: Edit<'_>) -> Result<(), Self> {
                row.check_size().map_err(|cause| Self::RowTooLarge {
                    table: table.to_owned(),
                    key: row.key.to_vec(),
                    cause,
                })
            }

            /// Why a row of `table` was not adopted.
            pub(super) fn adopting(table: &str, error: WriteError) -> Self {
                match error {
                    WriteError::Unavailable(cause) => Self::not_active(table, cause),
                    error => error.into(),
                }
            }
        }

        impl TableFault for TableError {
            fn not_active(table: &str, cause: Unavailable) -> Self {
                let table = table.to_owned();
                Self::NotActive { table, cause }
            }

            fn not_fed(table: &str) -> Self {
                WriteError::NotFed(table.to_owned()).into()
            }

            fn unannounced(table: &str) -> Self {
                WriteError::Unannounced(table.to_owned()).into()
            }

            fn undroppable(table: &str) -> Self {
                Self::DefaultCollection(table.to_owned())
            }

            fn is_held_up(&self) -> bool {
                matches!(self, Self::Write(WriteError::Stage(StageError::SyncWriteInProgress)))
            }

            fn is_premature(&self) -> bool {
                matches!(self, Self::NotActive { .. } | Self::Write(WriteError::Unannounced(_)))
                    || self.is_held_up()
            }
        }

        impl From<FileError> for TableError {
            fn from(error: FileError) -> Self {
                Self::Write(error.into())
            }
        }

        /// A write, a commit or a sync failed.
        #[derive(Debug, thiserror::Error)]
        #[non_exhaustive]
        pub enum WriteError {
            /// The key or the value is too long. The transaction is as it was.
            #[error(transparent)]
            TooLarge(#[from] TooLarge),
            /// The key's partition takes no writes. The transaction is as it was.
            #[error(transparent)]
            Unavailable(#[from] Unavailable),
            /// The table has not been added to the feed, or has been dropped.
            #[error("table {0:?} is not fed; add it with `create_table`, or use `open_unfed_table`")]
            NotFed(String),
            /// The table is to be fed, but has no collection until a partition is active or a
            /// source announces it.
            #[error("table {0:?} has no collection yet; make a partition active, or follow a source")]
            Unannounced(String),
            /// The table is fed, or is one of the feed's own, so it cannot be opened as unfed.
            #[error("table {0:?} belongs to the feed; write to a fed table through `open_table`")]
            Fed(String),
            /// The key has a synchronous write open, or its partition has no seqno left. The
            /// transaction is as it was.
            #[error(transparent)]
            Stage(#[from] StageError),
            /// The database failed, or the feed's records are damaged. The transaction is
            /// poisoned.
            #[error(transparent)]
            File(#[from] FileError),
            /// An earlier failure left the transaction half done. None of it is, or can be,
            /// committed.
            #[error("an earlier operation in the transaction failed; abort it, and begin another")]
            Poisoned,
            $($write)*
        }

        impl WriteError {
            /// The collection of a table that a transaction may write to.
            pub(super) fn check_fed(catalog: &Catalog, table: &str) -> Result<u32, Self> {
                let fed = catalog.by_name(table).filter(|fed| fed.is_adopted);
                let fed = fed.ok_or_else(|| Self::NotFed(table.to_owned()))?;
                fed.collection.ok_or_else(|| Self::Unannounced(table.to_owned()))
            }

            pub(super) fn check_unfed(catalog: &Catalog, table: &str) -> Result<(), Self> {
                match table.starts_with(RESERVED_PREFIX) || catalog.has(table) {
                    true => Err(Self::Fed(table.to_owned())),
                    false => Ok(()),
                }
            }
        }

        /// The database could not be read or written.
        #[derive(Debug, thiserror::Error)]
        #[non_exhaustive]
        pub enum FileError {
            $($file)*
            /// The feed's records are not as it wrote them.
            #[error("the feed's records are damaged: {0}; {remedy}", remedy = .0.remedy())]
            Damaged(Damage),
        }

        impl From<Damage> for FileError {
            fn from(damage: Damage) -> Self {
                Self::Damaged(damage)
            }
        }

        impl From<Malformed> for FileError {
            fn from(_: Malformed) -> Self {
                Damage::Entry.into()
            }
        }
    };
}

pub(crate) use declare_errors;
