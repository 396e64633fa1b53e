//! Packs a database's folder into one small fixture. redb's and fjall's files are mostly zeros.
//!
//! An archive is a Snappy frame of lines, each `folder PATH` or `file LENGTH PATH`. A file's line
//! is followed by its pages that are not all zeros, each a line `page OFFSET` and the page's bytes.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

const PAGE_BYTES: usize = 4096;

pub fn pack(folder: &Path) -> io::Result<Vec<u8>> {
    let mut archive = snap::write::FrameEncoder::new(Vec::new());
    add(&mut archive, folder, "")?;
    archive.into_inner().map_err(|error| error.into_error())
}

fn add(archive: &mut impl Write, root: &Path, prefix: &str) -> io::Result<()> {
    let entries = fs::read_dir(root.join(prefix))?;
    let names = entries.map(|entry| Ok(entry?.file_name().into_string().unwrap()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    for name in names {
        let path = format!("{prefix}{name}");
        if root.join(&path).is_dir() {
            writeln!(archive, "folder {path}")?;
            add(archive, root, &format!("{path}/"))?;
            continue;
        }
        let bytes = fs::read(root.join(&path))?;
        writeln!(archive, "file {} {path}", bytes.len())?;
        for (number, page) in bytes.chunks(PAGE_BYTES).enumerate() {
            if *page != [0; PAGE_BYTES][..page.len()] {
                writeln!(archive, "page {}", number * PAGE_BYTES)?;
                archive.write_all(page)?;
            }
        }
    }
    Ok(())
}

pub fn unpack(archive: &[u8], folder: &Path) -> io::Result<()> {
    let mut archive = BufReader::new(snap::read::FrameDecoder::new(archive));
    let mut current = None;
    while let Some(line) = archive.by_ref().lines().next() {
        match *Vec::from_iter(line?.split(' ')) {
            ["folder", path] => fs::create_dir(folder.join(path))?,
            ["file", len, path] => {
                let file = current.insert(File::create(folder.join(path))?);
                file.set_len(len.parse().unwrap())?;
            }
            ["page", offset] => {
                let file: &mut File = current.as_mut().unwrap();
                let left =
                    file.metadata()?.len() - file.seek(SeekFrom::Start(offset.parse().unwrap()))?;
                io::copy(
                    &mut archive.by_ref().take(left.min(PAGE_BYTES as u64)),
                    file,
                )?;
            }
            ref other => panic!("no entry is {other:?}"),
        }
    }
    Ok(())
}
