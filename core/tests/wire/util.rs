//! Builds frames without the encoder, and has the helpers that the codec's tests share.

use seqfeed::dcp::wire::{Datatype, DcpRequest, Decoder, Frame, Invalid, ValueError, value_parts};

pub const VBUCKET: u16 = 0x0123;
pub const OPAQUE: u32 = 0xa1b2_c3d4;

/// Decodes hexadecimal text, ignoring spaces.
pub fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

/// A frame laid out by the test itself, so that the codec is not checked against its own output.
#[derive(Clone, Debug, Default)]
pub struct Raw {
    pub opcode: u8,
    pub status: Option<u16>,
    pub datatype: u8,
    pub cas: u64,
    pub framing: Vec<u8>,
    pub extras: Vec<u8>,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

pub fn raw(opcode: u8, extras: &str) -> Raw {
    Raw {
        opcode,
        extras: hex(extras),
        ..Raw::default()
    }
}

impl Raw {
    pub fn status(mut self, status: u16) -> Self {
        self.status = Some(status);
        self
    }

    pub fn datatype(self, datatype: u8) -> Self {
        Self { datatype, ..self }
    }

    pub fn cas(self, cas: u64) -> Self {
        Self { cas, ..self }
    }

    pub fn framing(mut self, framing: &str) -> Self {
        self.framing = hex(framing);
        self
    }

    pub fn key(mut self, key: impl AsRef<[u8]>) -> Self {
        self.key = key.as_ref().to_vec();
        self
    }

    pub fn value(mut self, value: impl AsRef<[u8]>) -> Self {
        self.value = value.as_ref().to_vec();
        self
    }

    /// Returns why the frame is not a valid request, if it is not.
    pub fn request_error(&self, collections: bool) -> Option<Invalid> {
        with_frame(&self.bytes(), |frame| {
            DcpRequest::parse(frame, collections).err()
        })
    }

    pub fn bytes(&self) -> Vec<u8> {
        let response = self.status.is_some();
        let [key_high, key_low] = (self.key.len() as u16).to_be_bytes();
        let (magic, third) = match self.framing.len() {
            0 => (if response { 0x81 } else { 0x80 }, key_high),
            len => (if response { 0x18 } else { 0x08 }, len as u8),
        };
        let body = [&self.framing[..], &self.extras, &self.key, &self.value].concat();
        [
            &[
                magic,
                self.opcode,
                third,
                key_low,
                self.extras.len() as u8,
                self.datatype,
            ][..],
            &self.status.unwrap_or(VBUCKET).to_be_bytes(),
            &(body.len() as u32).to_be_bytes(),
            &OPAQUE.to_be_bytes(),
            &self.cas.to_be_bytes(),
            &body,
        ]
        .concat()
    }
}

/// Calls `check` with the one frame that `bytes` holds.
pub fn with_frame<T>(mut bytes: &[u8], check: impl FnOnce(&Frame<'_>) -> T) -> T {
    let mut decoder = Decoder::new();
    let frame = decoder.next(&mut bytes).unwrap().unwrap();
    assert!(bytes.is_empty(), "bytes after {frame:?}");
    check(&frame)
}

pub fn encoded(request: &DcpRequest<'_>, collections: bool) -> Vec<u8> {
    let mut bytes = Vec::new();
    assert_eq!(request.encode(collections, &mut bytes), Ok(bytes.len()));
    bytes
}

type Attributes<'a> = Vec<(&'a [u8], &'a [u8])>;

/// Has the codec find the body of a value with extended attributes. Then reads the attributes that
/// the codec skipped, and panics if they are malformed.
pub fn split_xattrs(value: &[u8]) -> Result<(Attributes<'_>, &[u8]), ValueError> {
    let body_bytes = value_parts(Datatype::XATTR, value, 0, &mut Vec::new())?
        .1
        .len();
    let (section, body) = value.split_at(value.len() - body_bytes);
    let (mut rest, mut attributes) = (&section[4..], Vec::new());
    while let Some((length, after)) = rest.split_first_chunk() {
        let attribute;
        (attribute, rest) = after.split_at(u32::from_be_bytes(*length) as usize);
        let [name, text, []] = Vec::from_iter(attribute.split(|&byte| byte == 0))[..] else {
            panic!("the codec accepted the attribute {attribute:?}");
        };
        attributes.push((name, text));
    }
    Ok((attributes, body))
}
