//! The forms in which a `Table` takes a key or a value.

use std::borrow::Borrow;

use redb::Value;

use super::codec::Bytes;

/// What a [`Table`](super::Table) takes for a key or a value of type `T`: all that redb does, and for
/// `&[u8]` also a reference to an array or a vector, such as `b"ada"`.
///
/// `Form` only keeps those two kinds apart, and is always inferred.
pub trait Argument<'a, T: Value + 'a, Form> {
    /// The argument in a form that redb takes. Never blocks.
    fn into_borrow(self) -> impl Borrow<T::SelfType<'a>>;
}

impl<'a, T: Value + 'a, B: Borrow<T::SelfType<'a>>> Argument<'a, T, ()> for B {
    fn into_borrow(self) -> impl Borrow<T::SelfType<'a>> {
        self
    }
}

impl<'a, const N: usize> Argument<'a, Bytes, u8> for &'a [u8; N] {
    fn into_borrow(self) -> impl Borrow<&'a [u8]> {
        self.as_slice()
    }
}

impl<'a> Argument<'a, Bytes, u8> for &'a Vec<u8> {
    fn into_borrow(self) -> impl Borrow<&'a [u8]> {
        self.as_slice()
    }
}
