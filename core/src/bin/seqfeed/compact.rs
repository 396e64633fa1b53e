//! `seqfeed compact`: shrinks the store in a stopped node's folder.
//!
//! It changes no row, so the node's readers and replicas go on from where they were.

use std::path::PathBuf;

use anyhow::Result;
use indicatif::HumanBytes;

use crate::output::print_line;
use crate::serve::store;

#[derive(clap::Args)]
pub struct CompactArguments {
    /// The folder of a node that is not running
    #[arg(value_name = "DIR")]
    data: PathBuf,
}

pub fn run(arguments: &CompactArguments) -> Result<()> {
    let (before, after) = store::compact(&arguments.data)?;
    let (before, after) = (HumanBytes(before), HumanBytes(after));
    Ok(print_line(&format!(
        "The store took {before}, and now takes {after}."
    ))?)
}
