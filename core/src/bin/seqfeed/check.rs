//! `seqfeed check`: whether a stopped node's folder is as the node wrote it.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::load;
use crate::output::say;
use crate::serve::{rollback, store};

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder of a node that is not running. Nothing in it is changed
    #[arg(value_name = "DIR")]
    data: PathBuf,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    store::check(&arguments.data)?;
    for path in rollback::saved_files(&arguments.data.join(rollback::FOLDER_NAME)) {
        load::check_tail_lines(&path).with_context(|| format!("{} is damaged", path.display()))?;
    }
    Ok(say("No damage was found.")?)
}
