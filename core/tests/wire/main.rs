//! The DCP codec, through its public API.

mod decoder;
mod frames;
mod golden;
mod limits;
mod malformed;
mod random;
mod reference;
mod samples;
mod util;
mod values;
