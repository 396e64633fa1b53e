//! `seqfeed check`: whether a stopped node's store is as the node wrote it.

use std::path::PathBuf;

use anyhow::Result;

use crate::output::say;
use crate::serve::store;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder of a node that is not running. Nothing in it is changed
    #[arg(value_name = "DIR")]
    data: PathBuf,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    store::check(&arguments.data)?;
    Ok(say("No damage was found.")?)
}
