//! Repairs an output file that ends in the middle of a line, as a killed `tail` can leave it.
//!
//! `StandardOutput` calls this once, before it appends to the file.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{OFlags, fcntl_getfl};

const LINE_START: &[u8] = b"{\"partition\":";

/// Makes the next write to `out`, which is standard output, start a line. If this run `will_repeat`
/// the last run's lines, a partial one is removed, so that the file stays JSON Lines. Any other
/// partial line is ended with a newline.
pub fn repair(mut out: &File, will_repeat: bool) -> io::Result<()> {
    let length = out.metadata()?.len();
    let appends = fcntl_getfl(out)?.contains(OFlags::APPEND) || out.stream_position()? == length;
    if length == 0 || !appends {
        return Ok(());
    }
    // A shell opens the output for writing only, so it is opened again to be read.
    match File::open("/dev/stdout").and_then(|file| last_line(&file, length)) {
        Ok((start, _)) if start == length => Ok(()),
        Ok((start, true)) if will_repeat && out.set_len(start).is_ok() => {
            out.seek(SeekFrom::End(0)).map(drop)
        }
        Err(_) if !will_repeat => Ok(()),
        _ => out.write_all(b"\n"),
    }
}

/// Returns the offset after the last newline, and whether the rest could start a line of `tail`.
fn last_line(file: &File, length: u64) -> io::Result<(u64, bool)> {
    let (mut start, mut buffer) = (length, vec![0; 64 << 10]);
    while start > 0 {
        let size = start.min(buffer.len() as u64);
        start -= size;
        let block = &mut buffer[..size as usize];
        file.read_exact_at(block, start)?;
        if let Some(end) = block.iter().rposition(|&byte| byte == b'\n') {
            start += end as u64 + 1;
            break;
        }
    }
    let beginning = &mut buffer[..(length - start).min(LINE_START.len() as u64) as usize];
    file.read_exact_at(beginning, start)?;
    Ok((start, LINE_START.starts_with(beginning)))
}
