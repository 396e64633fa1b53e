//! Tests of the history on a map in memory, which fails and crashes on demand.

mod failing_map;
mod model;
mod retention;
mod undo;
mod updates;
