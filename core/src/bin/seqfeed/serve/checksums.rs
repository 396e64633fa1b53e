//! A checksum in memory for each page of the store's file, which `StoreFile` keeps up to date.
//!
//! redb verifies its own checksums when it opens the file, and not as it reads. So a page's
//! checksum is recorded when it is first read or is written, and later reads are compared with it.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// redb reads and writes whole pages of this size, but for its header.
const PAGE_BYTES: usize = 4096;
const UNKNOWN: u32 = 0;

#[derive(Debug, Default)]
pub struct Checksums(Mutex<Vec<u32>>);

impl Checksums {
    /// Compares the pages read with their checksums. The error is the offset of a changed page.
    pub fn verify(&self, offset: u64, bytes: &[u8]) -> Result<(), u64> {
        for (page, sum) in whole_pages(offset, bytes) {
            let mut sums = self.lock();
            match slot(&mut sums, page) {
                known @ &mut UNKNOWN => *known = sum,
                known if *known == sum => {}
                _ => return Err(page as u64 * PAGE_BYTES as u64),
            }
        }
        Ok(())
    }

    pub fn record(&self, offset: u64, bytes: &[u8]) {
        // A page that is written only in part has no checksum until it is next read.
        for edge in [offset, offset + bytes.len() as u64] {
            if !edge.is_multiple_of(PAGE_BYTES as u64) {
                *slot(&mut self.lock(), page_at(edge)) = UNKNOWN;
            }
        }
        for (page, sum) in whole_pages(offset, bytes) {
            *slot(&mut self.lock(), page) = sum;
        }
    }

    pub fn truncate(&self, file_bytes: u64) {
        self.lock().truncate(page_at(file_bytes));
    }

    fn lock(&self) -> MutexGuard<'_, Vec<u32>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn page_at(offset: u64) -> usize {
    (offset / PAGE_BYTES as u64) as usize
}

fn slot(sums: &mut Vec<u32>, page: usize) -> &mut u32 {
    sums.resize(sums.len().max(page + 1), UNKNOWN);
    &mut sums[page]
}

/// Returns the number and the checksum of each page that `bytes` cover completely.
fn whole_pages(offset: u64, bytes: &[u8]) -> impl Iterator<Item = (usize, u32)> {
    let start = offset.next_multiple_of(PAGE_BYTES as u64);
    let aligned = bytes.get((start - offset) as usize..).unwrap_or_default();
    let sum = |page| crc32fast::hash(page).max(UNKNOWN + 1);
    (page_at(start)..).zip(aligned.chunks_exact(PAGE_BYTES).map(sum))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_must_be_as_it_was_first_read_or_last_written() {
        let (sums, mut bytes) = (Checksums::default(), [7; 2 * PAGE_BYTES]);
        assert_eq!(sums.verify(4096, &bytes), Ok(()));
        bytes[5000] ^= 1;
        assert_eq!(sums.verify(4096, &bytes), Err(8192));
        sums.record(4096, &bytes);
        assert_eq!(sums.verify(4096, &bytes), Ok(()));
        assert_eq!(sums.verify(4096, &[0; PAGE_BYTES]), Err(4096));

        sums.record(4100, b"part");
        sums.truncate(8192);
        assert_eq!(sums.verify(4096, &[0; 2 * PAGE_BYTES]), Ok(()));
    }
}
