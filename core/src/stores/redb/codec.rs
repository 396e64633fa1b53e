//! Turning bytes that may be anything into the keys and values of a typed table.
//!
//! Bytes from a peer, or in an `Edit`, reach a type's `from_bytes` and `compare` only through here.
//! redb's own types are checked against their `Shape` first. A type of the host's has no check but
//! its own `from_bytes`, so a panic in that is caught.

use std::any::TypeId;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use redb::{AccessGuard, Key, TypeName, Value};

use super::shape::Shape;
use crate::stores::map::InvalidRow;

pub(super) type Bytes = &'static [u8];

pub(super) struct Codec<T> {
    /// `None` if the type is, or contains, one of the host's.
    shape: Option<Shape>,
    _type: PhantomData<fn() -> T>,
}

impl<T: Value + 'static> Codec<T> {
    fn new() -> Self {
        let parse = || {
            let name = T::type_name();
            let shape = Shape::parse(name.name()).filter(|_| name != TypeName::new(name.name()));
            shape.filter(|shape| shape.width() == T::fixed_width())
        };
        Self {
            shape: is_bytes::<T>().then_some(Shape::Bytes).or_else(parse),
            _type: PhantomData,
        }
    }

    /// Whether the type is redb's own. Its keys are then equal only if their bytes are.
    #[inline]
    pub(super) fn is_built_in(&self) -> bool {
        self.shape.is_some()
    }

    pub(super) fn decode<'a>(&self, bytes: &'a [u8]) -> Option<T::SelfType<'a>> {
        match &self.shape {
            Some(shape) => shape.accepts(bytes).then(|| T::from_bytes(bytes)),
            None if T::fixed_width().is_some_and(|width| width != bytes.len()) => None,
            None => catch_unwind(|| T::from_bytes(bytes)).ok(),
        }
    }

    /// Whether `bytes` decode. A value of the host's need not encode to the same bytes again, as one
    /// with a hash map may not.
    pub(super) fn is_readable(&self, bytes: &[u8]) -> bool {
        match &self.shape {
            Some(shape) => shape.accepts(bytes),
            None => self.decode(bytes).is_some(),
        }
    }

    /// Whether `bytes` decode, and encode to the same again.
    pub(super) fn is_exact(&self, bytes: &[u8]) -> bool {
        let is_same = |value| T::as_bytes(&value).as_ref() == bytes;
        match &self.shape {
            Some(shape) => shape.accepts(bytes),
            None => catch_unwind(AssertUnwindSafe(|| self.decode(bytes).is_some_and(is_same)))
                .unwrap_or(false),
        }
    }
}

/// The codecs of one table. Making those of a byte table allocates nothing.
pub(super) struct RowCodec<K, V> {
    pub(super) keys: Codec<K>,
    pub(super) values: Codec<V>,
}

impl<K: Key + 'static, V: Value + 'static> RowCodec<K, V> {
    pub(super) fn new() -> Self {
        Self {
            keys: Codec::new(),
            values: Codec::new(),
        }
    }

    /// The names of the types, as the catalog keeps them. `None` for a byte table.
    pub(super) fn types() -> Option<String> {
        (!is_bytes::<K>() || !is_bytes::<V>()).then(Self::names)
    }

    fn names() -> String {
        format!("<{}, {}>", K::type_name().name(), V::type_name().name())
    }

    #[cold]
    pub(super) fn invalid(table: &str, key: &[u8]) -> InvalidRow {
        InvalidRow {
            table: table.to_owned(),
            types: Self::names(),
            key: key.to_vec(),
        }
    }
}

fn is_bytes<T: 'static>() -> bool {
    TypeId::of::<T>() == TypeId::of::<Bytes>()
}

pub(super) fn to_vec<T: Value + 'static>(guard: &AccessGuard<'_, T>) -> Vec<u8> {
    T::as_bytes(&guard.value()).as_ref().to_vec()
}
