//! Chooses the C status for each of the library's errors, so that the C functions can use `?`.
//! The message is the Rust error's own, followed by its causes.

use super::status::{CallError, seqfeed_status, seqfeed_status::*};
use crate::store_api::with_causes;
use crate::stores::map::{AttachError, FileError, TableError, WriteError};
use crate::{
    AdminError, CollectionError, DecodeError, OpenError, RecvError, ResumeError, StageError,
    SubscribeError, Unavailable, UnknownPartition,
};

impl CallError {
    #[cold]
    fn of(status: seqfeed_status, error: &dyn std::error::Error) -> Self {
        Self::new(status, with_causes(error))
    }
}

impl From<UnknownPartition> for CallError {
    fn from(error: UnknownPartition) -> Self {
        Self::of(SEQFEED_ERR_NO_PARTITION, &error)
    }
}

impl From<Unavailable> for CallError {
    fn from(error: Unavailable) -> Self {
        let status = match error {
            Unavailable::Busy { .. } => SEQFEED_ERR_BUSY,
            Unavailable::Recovering { .. } => SEQFEED_ERR_RECOVERING,
            Unavailable::Fenced { .. } => SEQFEED_ERR_FENCED,
            Unavailable::Absent { .. } => SEQFEED_ERR_NO_PARTITION,
            Unavailable::Closed => SEQFEED_ERR_CLOSED,
            _ => SEQFEED_ERR_NOT_ACTIVE,
        };
        Self::of(status, &error)
    }
}

impl From<StageError> for CallError {
    fn from(error: StageError) -> Self {
        match error {
            StageError::TooLarge(_) => Self::of(SEQFEED_ERR_TOO_LARGE, &error),
            StageError::SyncWriteInProgress => Self::of(SEQFEED_ERR_BUSY, &error),
            _ => Self::of(SEQFEED_ERR_INVALID, &error),
        }
    }
}

impl From<AdminError> for CallError {
    fn from(error: AdminError) -> Self {
        match error {
            AdminError::Unknown(error) => error.into(),
            AdminError::Unavailable(error) => error.into(),
            AdminError::Exists(_) => Self::of(SEQFEED_ERR_EXISTS, &error),
            AdminError::Store(_) => Self::of(SEQFEED_ERR_STORE, &error),
            _ => Self::of(SEQFEED_ERR_INVALID, &error),
        }
    }
}

fn status_of(error: &DecodeError) -> seqfeed_status {
    match error {
        DecodeError::NewerFormat(_) => SEQFEED_ERR_NEWER_FORMAT,
        _ => SEQFEED_ERR_DAMAGED,
    }
}

impl From<DecodeError> for CallError {
    fn from(error: DecodeError) -> Self {
        Self::of(status_of(&error), &error)
    }
}

impl From<OpenError> for CallError {
    fn from(error: OpenError) -> Self {
        let status = match &error {
            OpenError::Store(_) => SEQFEED_ERR_STORE,
            OpenError::State { cause, .. } | OpenError::Subscribers(cause) => status_of(cause),
            OpenError::System(_) => SEQFEED_ERR_SYSTEM,
            _ => SEQFEED_ERR_INVALID,
        };
        Self::of(status, &error)
    }
}

impl From<SubscribeError> for CallError {
    fn from(error: SubscribeError) -> Self {
        match error {
            SubscribeError::Unknown(error) => error.into(),
            SubscribeError::Unavailable(error) => error.into(),
            SubscribeError::WiderFilter(_) => Self::of(SEQFEED_ERR_POSITION, &error),
            SubscribeError::Incomplete(_) => Self::of(SEQFEED_ERR_BUSY, &error),
            SubscribeError::NoHistory | SubscribeError::NoOldValues => {
                Self::of(SEQFEED_ERR_NO_HISTORY, &error)
            }
            SubscribeError::LatestOnly | SubscribeError::Name(_) => {
                Self::of(SEQFEED_ERR_INVALID, &error)
            }
            SubscribeError::TooMany(_) => Self::of(SEQFEED_ERR_TOO_MANY, &error),
            SubscribeError::TooLarge(_) | SubscribeError::Collections(_) => {
                Self::of(SEQFEED_ERR_TOO_LARGE, &error)
            }
        }
    }
}

impl From<RecvError> for CallError {
    fn from(error: RecvError) -> Self {
        match error {
            RecvError::MustResume(_) => Self::of(SEQFEED_ERR_MUST_RESUME, &error),
            RecvError::MissingVersions(_) => Self::of(SEQFEED_ERR_MISSING_VERSIONS, &error),
            RecvError::Closed { .. } => Self::of(SEQFEED_ERR_CLOSED, &error),
            RecvError::IgnoredDrop { .. } => Self::of(SEQFEED_ERR_IGNORED_DROP, &error),
            _ => Self::of(SEQFEED_ERR_STORE, &error),
        }
    }
}

impl From<ResumeError> for CallError {
    fn from(error: ResumeError) -> Self {
        Self::of(SEQFEED_ERR_POSITION, &error)
    }
}

impl From<FileError> for CallError {
    fn from(error: FileError) -> Self {
        match error {
            FileError::Damaged(_) | FileError::IntegrityCheck { .. } => {
                Self::of(SEQFEED_ERR_DAMAGED, &error)
            }
            FileError::Database(_) | FileError::NotOwner => Self::of(SEQFEED_ERR_STORE, &error),
        }
    }
}

impl From<WriteError> for CallError {
    fn from(error: WriteError) -> Self {
        let status = match error {
            WriteError::Unavailable(error) => return error.into(),
            WriteError::Stage(error) => return error.into(),
            WriteError::File(error) => return error.into(),
            WriteError::TooLarge(_) => SEQFEED_ERR_TOO_LARGE,
            WriteError::NotFed(table) => {
                let message = format_args!(
                    "table {table:?} is not fed; add it with `seqfeed_feed_create_table`, or use \
                     `seqfeed_write_stage_unfed`"
                );
                return Self::new(SEQFEED_ERR_REFUSED, message);
            }
            WriteError::Fed(table) => {
                let message = format_args!(
                    "table {table:?} belongs to the feed; write to a fed table with \
                     `seqfeed_write_stage`"
                );
                return Self::new(SEQFEED_ERR_REFUSED, message);
            }
            WriteError::Table(_) => SEQFEED_ERR_REFUSED,
            WriteError::Unannounced(_) => SEQFEED_ERR_NOT_ACTIVE,
            WriteError::Poisoned => SEQFEED_ERR_STORE,
            WriteError::CommitInDoubt(_) => SEQFEED_ERR_IN_DOUBT,
        };
        Self::of(status, &error)
    }
}

impl From<TableError> for CallError {
    fn from(error: TableError) -> Self {
        let status = match error {
            TableError::Write(error) => return error.into(),
            TableError::Collection(CollectionError::Unavailable(error)) => return error.into(),
            TableError::Collection(CollectionError::Store(_)) => SEQFEED_ERR_STORE,
            TableError::Collection(CollectionError::TooMany) => SEQFEED_ERR_TOO_MANY,
            TableError::Refused { .. } => SEQFEED_ERR_REFUSED,
            TableError::RowTooLarge { .. } => SEQFEED_ERR_TOO_LARGE,
            TableError::NotActive { .. } => SEQFEED_ERR_NOT_ACTIVE,
            _ => SEQFEED_ERR_INVALID,
        };
        Self::of(status, &error)
    }
}

impl From<AttachError> for CallError {
    fn from(error: AttachError) -> Self {
        match error {
            AttachError::Table(error) => error.into(),
            AttachError::File(error) => error.into(),
            AttachError::Engine(error) => error.into(),
            AttachError::NewerFormat { .. } => Self::of(SEQFEED_ERR_NEWER_FORMAT, &error),
            _ => Self::of(SEQFEED_ERR_INVALID, &error),
        }
    }
}
