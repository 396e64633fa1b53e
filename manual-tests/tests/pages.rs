//! Checks the Markdown of the README, the changelog and the manual.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

#[derive(Default)]
struct Page {
    anchors: BTreeSet<String>,
    /// The line and the destination of each link and image.
    links: Vec<(usize, String)>,
    /// The line of each code block that rustdoc is told to skip.
    ignored_blocks: Vec<usize>,
}

impl Page {
    fn parse(text: &str) -> Self {
        let mut page = Self::default();
        let mut heading = String::new();
        for (event, range) in Parser::new_ext(text, Options::ENABLE_TABLES).into_offset_iter() {
            let line = || text[..range.start].matches('\n').count() + 1;
            match event {
                Event::Start(Tag::Heading { .. }) => heading.clear(),
                Event::Text(words) | Event::Code(words) => heading += &words,
                Event::End(TagEnd::Heading(_)) => page.add_anchor(&heading),
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push((line(), dest_url.into_string()));
                }
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info)))
                    if info.contains("ignore") =>
                {
                    page.ignored_blocks.push(line());
                }
                _ => {}
            }
        }
        page
    }

    /// Names the anchor as GitHub does, which numbers a heading that is repeated.
    fn add_anchor(&mut self, heading: &str) {
        let mut name = heading.to_lowercase().replace(' ', "-");
        name.retain(|c| c.is_alphanumeric() || c == '-' || c == '_');
        let (mut anchor, mut repeats) = (name.clone(), 0);
        while !self.anchors.insert(anchor) {
            repeats += 1;
            anchor = format!("{name}-{repeats}");
        }
    }
}

/// Returns the pages by their canonical paths.
fn pages() -> BTreeMap<PathBuf, Page> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let manual = fs::read_dir(root.join("docs")).unwrap();
    manual
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|it| it == "md"))
        .chain([root.join("README.md"), root.join("CHANGELOG.md")])
        .map(|path| {
            let page = Page::parse(&fs::read_to_string(&path).unwrap());
            (path.canonicalize().unwrap(), page)
        })
        .collect()
}

fn resolves(pages: &BTreeMap<PathBuf, Page>, from: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = match file {
        "" => from.to_owned(),
        _ => from.with_file_name(file),
    };
    target.canonicalize().is_ok_and(|target| {
        anchor.is_empty() || (pages.get(&target)).is_some_and(|page| page.anchors.contains(anchor))
    })
}

#[test]
fn every_relative_link_resolves() {
    let pages = pages();
    let mut broken = String::new();
    for (path, page) in &pages {
        for (line, link) in &page.links {
            if !link.contains("://") && !resolves(&pages, path, link) {
                broken += &format!("{}:{line}: {link}\n", path.display());
            }
        }
    }
    assert!(broken.is_empty(), "these links are broken:\n{broken}");
}

#[test]
fn no_code_block_is_ignored() {
    let mut ignored = String::new();
    for (path, page) in pages() {
        for line in page.ignored_blocks {
            ignored += &format!("{}:{line}\n", path.display());
        }
    }
    assert!(ignored.is_empty(), "these are never compiled:\n{ignored}");
}
