//! The keys and values that a store can hold. The engine checks each edit against them.

use crate::change::{Edit, MAX_KEY_BYTES, MAX_VALUE_BYTES, TooLarge};

/// What a [`Store`](super::Store) can hold. The default is the engine's own limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Limits {
    pub(crate) key_bytes: usize,
    pub(crate) value_bytes: usize,
    pub(crate) has_empty_key: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            key_bytes: MAX_KEY_BYTES,
            value_bytes: MAX_VALUE_BYTES,
            has_empty_key: true,
        }
    }
}

impl Limits {
    /// Sets the longest key of a change, up to [`MAX_KEY_BYTES`].
    pub fn key_bytes(self, key_bytes: usize) -> Self {
        let key_bytes = key_bytes.min(MAX_KEY_BYTES);
        Self { key_bytes, ..self }
    }

    /// Sets the longest value of a change, up to [`MAX_VALUE_BYTES`]. The engine's
    /// [record](super::Update::records) of a prepare has its key, its value and under 64 bytes
    /// more.
    pub fn value_bytes(self, value_bytes: usize) -> Self {
        let value_bytes = value_bytes.min(MAX_VALUE_BYTES);
        Self {
            value_bytes,
            ..self
        }
    }

    /// Rules out the empty key, which LMDB, for one, cannot hold.
    pub fn no_empty_key(mut self) -> Self {
        self.has_empty_key = false;
        self
    }

    #[inline(always)]
    pub(crate) fn allows_key(&self, key: &[u8]) -> bool {
        key.len() <= self.key_bytes && (!key.is_empty() || self.has_empty_key)
    }

    #[inline(always)]
    pub(crate) fn check(&self, edit: &Edit<'_>) -> Result<(), TooLarge> {
        match !self.allows_key(edit.key) || edit.value.len() > self.value_bytes {
            true => Err(self.refusal(edit.key.len(), edit.value.len())),
            false => Ok(()),
        }
    }

    #[cold]
    fn refusal(&self, key: usize, value: usize) -> TooLarge {
        // `pair` is called only for lengths within the engine's limits, which fit in a `u32`.
        let pair = |bytes: usize, limit: usize| (bytes as u32, limit as u32);
        if key > MAX_KEY_BYTES {
            TooLarge::Key(key)
        } else if value > MAX_VALUE_BYTES {
            TooLarge::Value(value)
        } else if key == 0 && !self.has_empty_key {
            TooLarge::EmptyKey
        } else if key > self.key_bytes {
            let (bytes, limit_bytes) = pair(key, self.key_bytes);
            TooLarge::KeyForStore { bytes, limit_bytes }
        } else {
            let (bytes, limit_bytes) = pair(value, self.value_bytes);
            TooLarge::ValueForStore { bytes, limit_bytes }
        }
    }
}
