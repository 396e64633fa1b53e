//! Telling whether bytes are an encoding of one of redb's own types, for `codec`.
//!
//! redb's `from_bytes` and `compare` take that on trust. On other bytes they panic, or allocate as
//! much as a length says. A type's name is all that redb tells of its structure, and fixes its
//! encoding, so the shape is parsed from that. Only the bytes that `as_bytes` would give are accepted.
//!
//! A name does not give the width of a type of the host's. Whatever cannot be found without that
//! width is accepted unchecked.

use crate::change::MAX_VALUE_BYTES;
use crate::encoding::Fields;

/// How a type is encoded.
#[derive(Debug)]
pub(super) enum Shape {
    Bytes,
    Text,
    Bool,
    Char,
    /// Any bytes of this width.
    Plain(usize),
    NonZero(usize),
    /// An `Option` that starts with a tag.
    Tagged(Box<Self>),
    /// An `Option` whose `None` is an encoding that the inner type does not use.
    Niche(Box<Self>),
    Vec(Box<Self>),
    Array(Box<Self>, usize),
    /// It has two elements or more.
    Tuple(Vec<Self>),
    /// A type whose encoding is not known here.
    Host,
}

impl Shape {
    /// `None` if the name is malformed.
    pub(super) fn parse(mut name: &str) -> Option<Self> {
        Self::take(&mut name).filter(|_| name.is_empty())
    }

    fn take(name: &mut &str) -> Option<Self> {
        let inner = |name: &mut &str, end| Self::take(name).filter(|_| skip(name, end));
        Some(if skip(name, "&[u8]") {
            Self::Bytes
        } else if skip(name, "()") {
            Self::Plain(0)
        } else if skip(name, "Option<") {
            Self::Tagged(inner(name, ">")?.into())
        } else if skip(name, "niche::Option<") {
            Self::Niche(inner(name, ">")?.into())
        } else if skip(name, "Vec<") {
            Self::Vec(inner(name, ">")?.into())
        } else if skip(name, "[") {
            let (element, count) = (inner(name, ";")?, word(name).parse().ok()?);
            skip(name, "]").then(|| Self::Array(element.into(), count))?
        } else if skip(name, "(") {
            let first = inner(name, ",")?;
            if skip(name, ")") {
                return Some(first);
            }
            let mut elements = vec![first, Self::take(name)?];
            while skip(name, ",") {
                elements.push(Self::take(name)?);
            }
            skip(name, ")").then_some(Self::Tuple(elements))?
        } else {
            let width = |number: &str| {
                let bits: usize = number
                    .strip_prefix(['u', 'i', 'f', 'U', 'I'])?
                    .parse()
                    .ok()?;
                [8, 16, 32, 64, 128].contains(&bits).then_some(bits / 8)
            };
            match word(name) {
                "&str" | "String" => Self::Text,
                "bool" => Self::Bool,
                "char" => Self::Char,
                "uuid::Uuid" => Self::Plain(16),
                other => match other.strip_prefix("NonZero") {
                    Some(number) => width(number).map_or(Self::Host, Self::NonZero),
                    None => width(other).map_or(Self::Host, Self::Plain),
                },
            }
        })
    }

    pub(super) fn has_host_type(&self) -> bool {
        match self {
            Self::Tagged(inner) | Self::Niche(inner) | Self::Vec(inner) | Self::Array(inner, _) => {
                inner.has_host_type()
            }
            Self::Tuple(elements) => elements.iter().any(Self::has_host_type),
            _ => matches!(self, Self::Host),
        }
    }

    /// Whether its width depends on that of a type of the host's.
    fn is_opaque(&self) -> bool {
        match self {
            Self::Tagged(inner) | Self::Niche(inner) | Self::Array(inner, _) => inner.is_opaque(),
            Self::Tuple(elements) => {
                let mut unknown = elements.iter().filter(|element| element.width().is_none());
                unknown.clone().next().is_some() && unknown.all(Self::is_opaque)
            }
            _ => matches!(self, Self::Host),
        }
    }

    /// The length of every encoding, if they are known to have the same.
    pub(super) fn width(&self) -> Option<usize> {
        match self {
            Self::Bytes | Self::Text | Self::Vec(_) | Self::Host => None,
            Self::Bool => Some(1),
            Self::Char => Some(3),
            Self::Plain(width) | Self::NonZero(width) => Some(*width),
            Self::Tagged(inner) => Some(inner.width()? + 1),
            Self::Niche(inner) => inner.width(),
            Self::Array(element, count) => element.width()?.checked_mul(*count),
            Self::Tuple(elements) => elements.iter().map(Self::width).sum(),
        }
    }

    /// Whether `bytes` are an encoding of some value.
    pub(super) fn accepts(&self, bytes: &[u8]) -> bool {
        if self.width().is_some_and(|width| width != bytes.len()) {
            return false;
        }
        match (self, bytes) {
            (Self::Bytes | Self::Plain(_) | Self::Host, _) | (Self::Bool, [0 | 1]) => true,
            (Self::Tagged(inner) | Self::Array(inner, _), _) if inner.is_opaque() => true,
            (Self::Text, _) => str::from_utf8(bytes).is_ok(),
            (Self::Char, &[a, b, c]) => char::from_u32(u32::from_le_bytes([a, b, c, 0])).is_some(),
            (Self::NonZero(_), _) => !is_zero(bytes),
            (Self::Tagged(inner), [0, padding @ ..]) => {
                padding.len() == inner.width().unwrap_or(0) && is_zero(padding)
            }
            (Self::Tagged(inner), [1, some @ ..]) => inner.accepts(some),
            (Self::Niche(inner), _) => inner.is_niche(bytes) || inner.accepts(bytes),
            (Self::Vec(element), _) => element.check_vec(bytes).is_some(),
            (Self::Array(element, count), _) => element.check_array(*count, bytes).is_some(),
            (Self::Tuple(elements), _) => check_tuple(elements, bytes).is_some(),
            (Self::Bool | Self::Char | Self::Tagged(_), _) => false,
        }
    }

    fn is_niche(&self, bytes: &[u8]) -> bool {
        match self {
            Self::Text | Self::Bool => bytes == [0xff],
            Self::Char => bytes == [0xff; 3],
            Self::NonZero(_) => is_zero(bytes),
            _ => false,
        }
    }

    /// Takes one element of `len` bytes.
    fn check_next(&self, fields: &mut Fields<'_>, len: usize) -> Option<()> {
        self.accepts(fields.take(len).ok()?).then_some(())
    }

    /// `count:len (len? element)*`
    fn check_vec(&self, bytes: &[u8]) -> Option<()> {
        let mut fields = Fields::new(bytes);
        // Elements of no width take no bytes, so nothing else bounds their count.
        let count = take_len(&mut fields).filter(|&count| count <= MAX_VALUE_BYTES)?;
        if let Self::Plain(width) = self {
            return (count.checked_mul(*width)? == fields.rest.len()).then_some(());
        }
        if self.is_opaque() {
            // redb allocates for the count first. An element takes a byte, unless it has no width.
            let most = match fields.rest.len() {
                0 => u16::MAX.into(),
                bytes => bytes,
            };
            return (count <= most).then_some(());
        }
        let width = self.width();
        for _ in 0..count {
            let len = width.or_else(|| take_len(&mut fields))?;
            self.check_next(&mut fields, len)?;
        }
        fields.rest.is_empty().then_some(())
    }

    /// `end:u32* element*`, with no ends if the elements have a fixed width.
    fn check_array(&self, count: usize, bytes: &[u8]) -> Option<()> {
        let (mut fields, width) = (Fields::new(bytes), self.width());
        let mut ends = Fields::new(fields.take(width.map_or(4 * count, |_| 0)).ok()?);
        for _ in 0..count {
            let start = bytes.len() - fields.rest.len();
            let len = width.or_else(|| (ends.u32_le()? as usize).checked_sub(start))?;
            self.check_next(&mut fields, len)?;
        }
        fields.rest.is_empty().then_some(())
    }
}

/// `len* element*`, with a length for each element but the last that has no fixed width.
fn check_tuple(elements: &[Shape], bytes: &[u8]) -> Option<()> {
    let (last, leading) = elements.split_last()?;
    if leading.iter().any(Shape::is_opaque) {
        return Some(());
    }
    let (mut lens, mut fields) = (Fields::new(bytes), Fields::new(bytes));
    for _ in leading.iter().filter(|element| element.width().is_none()) {
        take_len(&mut fields)?;
    }
    for element in leading {
        let len = element.width().or_else(|| take_len(&mut lens))?;
        element.check_next(&mut fields, len)?;
    }
    last.accepts(fields.rest).then_some(())
}

/// Takes one of redb's lengths, which must be in its shortest form.
fn take_len(fields: &mut Fields<'_>) -> Option<usize> {
    match fields.u8().ok()? {
        254 => Some(fields.u16_le()?.into()).filter(|&len| len >= 254),
        255 => Some(fields.u32_le()? as usize).filter(|&len| len > usize::from(u16::MAX)),
        len => Some(len.into()),
    }
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

fn skip(name: &mut &str, start: &str) -> bool {
    let rest = name.strip_prefix(start);
    rest.inspect(|rest| *name = rest).is_some()
}

/// Takes a number or a type's name, with any parameters that it has.
fn word<'a>(name: &mut &'a str) -> &'a str {
    let mut depth = 0;
    let end = name.bytes().position(|byte| {
        let is_end = depth == 0 && b",;)]>".contains(&byte);
        depth += i32::from(b"([<".contains(&byte)) - i32::from(b")]>".contains(&byte));
        is_end
    });
    let word;
    (word, *name) = name.split_at(end.unwrap_or(name.len()));
    word
}

#[cfg(test)]
mod tests {
    use std::num::{NonZeroI64, NonZeroU8};

    use redb::{Legacy, Value};

    use super::Shape;

    /// The shape must accept each sample. Whatever else it accepts, redb must decode and encode again.
    fn check<T: Value + 'static>(samples: &[T::SelfType<'_>]) {
        let name = T::type_name();
        let shape = Shape::parse(name.name()).unwrap_or_else(|| panic!("{name:?} is unknown"));
        assert_eq!(shape.width(), T::fixed_width(), "{name:?}");
        let mut rng = fastrand::Rng::with_seed(1);
        for sample in samples {
            let valid = T::as_bytes(sample).as_ref().to_vec();
            assert!(shape.accepts(&valid), "{name:?} {sample:?}");
            for _ in 0..500 {
                let mut bytes = valid.clone();
                for _ in 0..rng.usize(1..4) {
                    let at = rng.usize(..=bytes.len().min(24));
                    let byte = rng.choice([0, 1, 2, 9, 0xd8, 254, 255]).unwrap();
                    match rng.u8(..4) {
                        0 => bytes.truncate(at),
                        1 => bytes.insert(at, byte),
                        _ => bytes.iter_mut().skip(at).take(1).for_each(|b| *b = byte),
                    }
                }
                if shape.accepts(&bytes) {
                    let value = T::from_bytes(&bytes);
                    assert_eq!(T::as_bytes(&value).as_ref(), bytes, "{name:?}");
                }
            }
        }
    }

    #[test]
    fn only_what_redb_encodes_is_accepted() {
        let (long, longer) = ("é".repeat(127), "x".repeat(1 << 16));
        check::<()>(&[()]);
        check::<u128>(&[7]);
        check::<f32>(&[0.5]);
        check::<bool>(&[true, false]);
        check::<char>(&['a', '\u{10ffff}']);
        check::<String>(&[String::new(), "é".into()]);
        check::<&[u8; 3]>(&[b"abc"]);
        check::<NonZeroI64>(&[NonZeroI64::MIN]);
        check::<Option<u16>>(&[None, Some(0)]);
        check::<Option<&[u8]>>(&[None, Some(b""), Some(b"ab")]);
        check::<Option<&str>>(&[None, Some(""), Some("ab")]);
        check::<Option<Legacy<&str>>>(&[None, Some("")]);
        check::<Option<Option<bool>>>(&[None, Some(None), Some(Some(true))]);
        check::<Option<(char,)>>(&[None, Some(('a',))]);
        check::<Option<NonZeroU8>>(&[None, Some(NonZeroU8::MAX)]);
        check::<[bool; 2]>(&[[true, false]]);
        check::<[&str; 2]>(&[["", "ab"], ["é", ""]]);
        check::<Vec<u16>>(&[vec![], vec![1; 300]]);
        check::<Vec<(bool, &str)>>(&[vec![(true, "a"), (false, "")]]);
        check::<(u64, bool)>(&[(1, true)]);
        check::<(&str, u8, &[u8], &str)>(&[("a", 1, b"bc", "d"), (&long, 1, b"", "")]);
        check::<(&str, Vec<Option<char>>)>(&[(&longer, vec![None, Some('a')])]);
    }
}
