//! Makes each page of the manual the documentation of a module, so that no new page is left out.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, error::Error, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let manual = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../docs");
    println!("cargo::rerun-if-changed={}", manual.display());
    let mut modules = String::new();
    for entry in fs::read_dir(manual)? {
        let page = entry?.path();
        let file_name = page.file_name().unwrap_or_default().to_string_lossy();
        if let Some(name) = file_name.strip_suffix(".md") {
            let name = name.replace('-', "_");
            writeln!(modules, "#[doc = include_str!({page:?})] mod {name} {{}}")?;
        }
    }
    let pages = PathBuf::from(env::var("OUT_DIR")?).join("pages.rs");
    Ok(fs::write(pages, modules)?)
}
