//! The DCP codec.

mod decoder;
mod frames;
mod golden;
mod limits;
mod malformed;
mod messages;
mod properties;
mod reference;
mod samples;
mod util;
mod values;
