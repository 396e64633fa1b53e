//! `seqfeed check`: verifies the store and the rollback files in a stopped node's folder.
//!
//! It changes nothing in the folder.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::load;
use crate::output::print_line;
use crate::serve::{rollback, store};

#[derive(clap::Args)]
pub struct CheckArguments {
    /// The folder of a node that is not running. Nothing in it is changed
    #[arg(value_name = "DIR")]
    data: PathBuf,
}

pub fn run(arguments: &CheckArguments) -> Result<()> {
    store::check(&arguments.data)?;
    for path in rollback::saved_files(&arguments.data.join(rollback::FOLDER_NAME)) {
        load::check_tail_lines(&path).with_context(|| format!("{} is damaged", path.display()))?;
    }
    Ok(print_line("No damage was found.")?)
}
