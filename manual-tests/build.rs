//! Makes each page of the manual the documentation of a module, so that no new page is left out.
//!
//! A page whose code rustdoc cannot run as it is written gets a changed copy, with the same line
//! numbers.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, error::Error, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let manual = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../docs");
    println!("cargo::rerun-if-changed={}", manual.display());
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::create_dir_all(out.join("docs"))?;

    let mut modules = String::new();
    for entry in fs::read_dir(manual)? {
        let entry = entry?;
        let file_name = entry.file_name();
        let Some(name) = file_name.to_str().and_then(|it| it.strip_suffix(".md")) else {
            continue;
        };
        let mut page = entry.path();
        let text = fs::read_to_string(&page)?;
        let mut runnable = call_tests(&text);
        if name == "loom" {
            runnable = build_on_loom(&runnable);
        }
        if runnable != text {
            page = out.join("docs").join(&file_name);
            fs::write(&page, runnable)?;
        }
        let name = name.replace('-', "_");
        writeln!(modules, "#[doc = include_str!({page:?})] mod {name} {{}}")?;
    }
    Ok(fs::write(out.join("pages.rs"), modules)?)
}

/// Replaces each `#[test]` with a `main` that calls the test. A doctest would leave the function
/// out, and not even compile it.
fn call_tests(text: &str) -> String {
    let mut parts = text.split("#[test]\nfn ");
    let mut runnable = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let name = part.split('(').next().unwrap_or_default();
        runnable +=
            &format!("fn main() -> impl std::process::Termination {{ {name}() }}\nfn {part}");
    }
    runnable
}

/// Has the effect of `--cfg seqfeed_loom`: the conditions on it hold, and the crate is the one that
/// `loom-tests` builds from the same source.
fn build_on_loom(text: &str) -> String {
    text.replace("#![cfg(seqfeed_loom)]", "")
        .replace("(seqfeed_loom)", "(all())")
        .replace("seqfeed::", "seqfeed_loom::")
}
