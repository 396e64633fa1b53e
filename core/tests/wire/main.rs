//! Tests of the DCP codec, `seqfeed::dcp::wire`. `samples`, `messages` and `util` make their
//! inputs.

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
