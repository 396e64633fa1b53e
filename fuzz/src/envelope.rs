//! Builds the envelope of saved bytes and of reports: a kind, a format version, fields and a
//! CRC-32. This is separate from the library's encoder, so that it can damage what it writes.

use crate::Choices;

pub struct Envelope {
    pub bytes: Vec<u8>,
}

impl Envelope {
    pub fn new(kind: u8, format: u8) -> Self {
        let bytes = vec![kind, format];
        Self { bytes }
    }

    pub fn of_any_format(kind: u8, choices: &mut Choices<'_>) -> Self {
        Self::new(kind, choices.pick(&[2, 2, 1]))
    }

    pub fn format(&self) -> u8 {
        self.bytes[1]
    }

    pub fn number(&mut self, choices: &mut Choices<'_>, usual: u64) {
        self.bytes.extend(choices.near(usual).0.to_be_bytes());
    }

    pub fn field(&mut self, bytes: &[u8]) {
        self.bytes.extend((bytes.len() as u32).to_be_bytes());
        self.bytes.extend(bytes);
    }

    /// Appends the checksum. Any damage is done first, since a fuzzer would never match a checksum.
    pub fn finish(self, choices: &mut Choices<'_>) -> Vec<u8> {
        let mut bytes = self.bytes;
        choices.damage(&mut bytes);
        if choices.one_in(16) {
            bytes.truncate(choices.below(bytes.len()));
            bytes.extend(choices.bytes(255));
        }
        if !choices.one_in(64) {
            bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        }
        bytes
    }
}
