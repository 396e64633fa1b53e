//! Turning bytes that may be anything into the keys and values of a typed table.
//!
//! Bytes from a peer, or in an `Edit`, reach a type's `from_bytes` and `compare` only through here.
//! They are checked against the type's `Shape` first. A type of the host's has no check but
//! its own `from_bytes`, so a panic in that is caught.

use std::any::{TypeId, type_name};
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use redb::{AccessGuard, Key, TypeName, Value};

use super::shape::Shape;
use crate::stores::map::InvalidRow;

pub(super) type Bytes = &'static [u8];

/// How Rust's names start for the types that redb composes of others.
const COMPOSITES: [&str; 4] = ["alloc::vec::Vec<", "core::option::Option<", "(", "["];

pub(super) struct Codec<T> {
    shape: Shape,
    is_built_in: bool,
    _type: PhantomData<fn() -> T>,
}

impl<T: Value + 'static> Codec<T> {
    fn new() -> Self {
        let (shape, is_built_in) = match is_bytes::<T>() {
            true => (Shape::Bytes, true),
            false => Self::parse().unwrap_or((Shape::Host, false)),
        };
        Self {
            shape,
            is_built_in,
            _type: PhantomData,
        }
    }

    /// The type's shape, and whether it is redb's own throughout.
    fn parse() -> Option<(Shape, bool)> {
        let name = T::type_name();
        let shape = Shape::parse(name.name())?;
        if name != TypeName::new(name.name()) && !shape.has_host_type() {
            return (shape.width() == T::fixed_width()).then_some((shape, true));
        }
        // A type of the host's may have a name such as `Vec<Mine>`, and an encoding of its own.
        let is_composite = (COMPOSITES.iter()).any(|start| type_name::<T>().starts_with(start));
        is_composite.then_some((shape, false))
    }

    /// Whether the type is redb's own. Its keys are then equal only if their bytes are.
    #[inline]
    pub(super) fn is_built_in(&self) -> bool {
        self.is_built_in
    }

    pub(super) fn decode<'a>(&self, bytes: &'a [u8]) -> Option<T::SelfType<'a>> {
        let has_width = T::fixed_width().is_none_or(|width| width == bytes.len());
        if !has_width || !self.shape.accepts(bytes) {
            return None;
        }
        catch_unwind(|| T::from_bytes(bytes)).ok()
    }

    /// Whether `bytes` decode. A value of the host's need not encode to the same bytes again, as one
    /// with a hash map may not.
    pub(super) fn is_readable(&self, bytes: &[u8]) -> bool {
        match self.is_built_in {
            true => self.shape.accepts(bytes),
            false => self.decode(bytes).is_some(),
        }
    }

    /// Whether `bytes` decode, and encode to the same again.
    pub(super) fn is_exact(&self, bytes: &[u8]) -> bool {
        let is_same = |value| T::as_bytes(&value).as_ref() == bytes;
        match self.is_built_in {
            true => self.shape.accepts(bytes),
            false => catch_unwind(AssertUnwindSafe(|| self.decode(bytes).is_some_and(is_same)))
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
