//! Walks an error's chain of sources, as a program that reports errors does.

use std::error::Error;

/// Returns the message of `error`, and then that of each cause.
pub fn messages(error: &dyn Error) -> Vec<String> {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect()
}

/// Returns the whole chain as one line.
pub fn with_causes(error: &dyn Error) -> String {
    messages(error).join(": ")
}
