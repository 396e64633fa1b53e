//! The lines that `load` has read and does not yet count as loaded. `pipeline` reports their writes.
//!
//! A line's index is its place among all the load's documents. Writes may succeed in any order, but
//! a line is loaded only once it and every line before it have been written, or replaced by a write
//! that has succeeded.

use std::collections::VecDeque;

use seqfeed::net::Write;
use tokio::sync::OwnedSemaphorePermit;

use super::duplicates::DuplicateKeys;
use crate::jsonl::Place;

pub struct Line {
    pub place: Place,
    pub write: Write,
    /// The line's share of the bytes that may be read ahead.
    pub _permit: OwnedSemaphorePermit,
}

#[derive(Clone, Copy, PartialEq)]
enum LineState {
    Unwritten,
    Written,
    /// The line is not sent, since the one with this index has the same key.
    ReplacedBy(usize),
}

pub struct Backlog {
    lines: VecDeque<(Line, LineState)>,
    loaded: usize,
    duplicates: Option<DuplicateKeys>,
}

impl Backlog {
    pub fn new(counts_duplicates: bool) -> Self {
        Self {
            lines: VecDeque::new(),
            loaded: 0,
            duplicates: counts_duplicates.then(DuplicateKeys::new),
        }
    }

    pub fn push(&mut self, line: Line) {
        self.lines.push_back((line, LineState::Unwritten));
    }

    pub fn loaded(&self) -> usize {
        self.loaded
    }

    /// Returns the place of the first line that is not loaded.
    pub fn first_line(&self) -> Option<Place> {
        self.lines.front().map(|(line, _)| line.place)
    }

    /// As [`DuplicateKeys::remark`], for the lines that are loaded.
    pub fn remark(&self) -> String {
        (self.duplicates.as_ref()).map_or(String::new(), DuplicateKeys::remark)
    }

    /// The line must not be loaded yet.
    pub fn write(&self, index: usize) -> &Write {
        &self.lines[index - self.loaded].0.write
    }

    /// Whether the first line that is not loaded waits for the write of the line `index`.
    pub fn is_awaited(&self, index: usize) -> bool {
        index == self.loaded || self.lines[0].1 == LineState::ReplacedBy(index)
    }

    /// Returns the place of the line to name if the write of `index` fails.
    pub fn place(&self, index: usize) -> Place {
        let offset = match self.is_awaited(index) {
            true => 0,
            false => index - self.loaded,
        };
        self.lines[offset].0.place
    }

    pub fn mark_replaced(&mut self, index: usize, later: usize) {
        self.lines[index - self.loaded].1 = LineState::ReplacedBy(later);
    }

    pub fn is_replaced(&self, index: usize) -> bool {
        matches!(self.lines[index - self.loaded].1, LineState::ReplacedBy(_))
    }

    pub fn mark_written(&mut self, index: usize) {
        self.lines[index - self.loaded].1 = LineState::Written;
        while self.is_written(self.loaded)
            && let Some((line, _)) = self.lines.pop_front()
        {
            self.loaded += 1;
            if let Some(duplicates) = &mut self.duplicates {
                duplicates.record(&line.write.key);
            }
        }
    }

    fn is_written(&self, index: usize) -> bool {
        match self.lines.get(index - self.loaded) {
            Some((_, LineState::Written)) => true,
            Some((_, LineState::ReplacedBy(later))) => self.is_written(*later),
            Some((_, LineState::Unwritten)) | None => false,
        }
    }
}
