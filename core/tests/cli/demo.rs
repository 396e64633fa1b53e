//! `seqfeed demo`, run as a user would run it.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};

use crate::support::{Running, command, printed, text, until};

fn demo(arguments: &[&str]) -> Output {
    command(&["demo"]).args(arguments).output().unwrap()
}

fn demo_on(contents: impl AsRef<[u8]>) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    demo(&[file.path().to_str().unwrap(), "--key", "id"])
}

/// Returns the line that describes the store, from a run that ended in agreement.
fn store_summary(output: &Output) -> &str {
    let printed = str::from_utf8(&output.stdout).unwrap();
    assert!(
        output.status.success(),
        "{printed}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(printed.ends_with("All three subscribers agree with the store.\n"));
    printed
        .lines()
        .find(|line| line.starts_with("Plain redb"))
        .unwrap()
}

fn error_message(output: &Output) -> &str {
    assert!(!output.status.success() && output.stdout.is_empty());
    str::from_utf8(&output.stderr).unwrap()
}

#[test]
fn generated_documents_go_through_backfill_and_a_restart() {
    let output = demo(&[]);
    store_summary(&output);
    let printed = str::from_utf8(&output.stdout).unwrap();
    let counts = printed
        .lines()
        .filter_map(|line| line.split_once(" backfills read"));
    let counts = Vec::from_iter(counts.map(|(count, _)| count.trim().parse::<u32>().unwrap()));
    assert!(
        counts.len() == 2 && counts.iter().all(|&count| count >= 4),
        "{printed}"
    );
}

#[test]
fn a_file_gives_the_same_result_however_it_was_saved() {
    let clean = "{\"id\":1,\"v\":\"é\"}\n{\"id\":\"b\"}\n{\"id\":1,\"v\":2}\n";
    let output = demo_on(clean);
    assert!(store_summary(&output).starts_with("Plain redb finds 2 keys"));
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n").trim_end());
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(store_summary(&demo_on(windows)), store_summary(&output));
    assert_eq!(store_summary(&demo_on(utf16)), store_summary(&output));
    assert_ne!(
        store_summary(&demo_on(clean.replace('2', "3"))),
        store_summary(&output)
    );
}

#[test]
fn one_document_is_enough_and_it_may_outgrow_the_log() {
    let output = demo_on(format!(r#"{{"id":1,"v":"{}"}}"#, "x".repeat(1 << 20)));
    assert!(store_summary(&output).starts_with("Plain redb finds 1 keys"));
}

#[test]
fn bad_input_is_named_and_cannot_drive_the_terminal() {
    assert!(
        error_message(&demo_on("{\"id\":1}\n\n{\"id\":}\n"))
            .contains(": line 3: it is not valid JSON")
    );
    assert!(error_message(&demo_on("\n")).ends_with(": it holds no documents\n"));
    assert!(error_message(&demo(&["some.jsonl"])).contains("--key"));
    let output = demo(&["no\x1b[2Jfile", "--key", "id"]);
    assert!(error_message(&output).starts_with(r"seqfeed: no\u{1b}[2Jfile: "));
}

#[test]
fn the_files_are_private_and_are_removed_at_a_signal() {
    for signal in ["TERM", "INT", "QUIT"] {
        let temporary = tempfile::tempdir().unwrap();
        // The demo's output is a full pipe, so it cannot end before the signal comes.
        let (_reader, mut writer) = std::io::pipe().unwrap();
        rustix::io::ioctl_fionbio(&writer, true).unwrap();
        while std::io::Write::write(&mut writer, &[0; 4096]).is_ok() {}
        rustix::io::ioctl_fionbio(&writer, false).unwrap();
        let demo = Running::start(
            command(&["demo"])
                .env("TMPDIR", temporary.path())
                .stdout(writer),
        );
        let entries = || fs::read_dir(&temporary).unwrap().flatten();
        until(|| entries().any(|folder| folder.path().join("demo.redb").exists()));
        let folder = entries().next().unwrap().path();
        for path in [folder.join("demo.redb"), folder] {
            assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o77, 0);
        }
        demo.signal(signal);
        assert_eq!(
            error_message(&demo.finish()),
            "seqfeed: stopped before the end\n"
        );
        assert_eq!(entries().count(), 0);
    }
}

fn cluster_demo(temporary: &Path) -> Command {
    let mut demo = command(&["demo", "--cluster"]);
    demo.env("TMPDIR", temporary);
    demo
}

/// Counts the processes whose command line names a file in `temporary`.
fn processes_in(temporary: &Path) -> usize {
    let all = fs::read_dir("/proc").unwrap().flatten();
    let lines = all.filter_map(|process| fs::read_to_string(process.path().join("cmdline")).ok());
    lines.filter(|line| line.contains(text(temporary))).count()
}

#[track_caller]
fn assert_nothing_left(temporary: &Path) {
    assert_eq!(processes_in(temporary), 0);
    assert_eq!(fs::read_dir(temporary).unwrap().count(), 0);
}

#[test]
fn the_cluster_says_how_to_install_etcd() {
    let temporary = tempfile::tempdir().unwrap();
    let mut demo = cluster_demo(temporary.path());
    let output = demo.env("PATH", temporary.path()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let expected = "seqfeed: etcd is not on the PATH. Install it with `apt install etcd-server`";
    assert!(error_message(&output).starts_with(expected), "{output:?}");
    assert_nothing_left(temporary.path());
}

#[test]
fn the_cluster_says_why_etcd_did_not_start() {
    let (temporary, programs) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    // This program refuses etcd's options.
    std::os::unix::fs::symlink(crate::support::PROGRAM, programs.path().join("etcd")).unwrap();
    let mut demo = cluster_demo(temporary.path());
    let output = demo.env("PATH", programs.path()).output().unwrap();
    let expected =
        "seqfeed: the process \"etcd\" has ended (exit status: 2), and last said: For more";
    assert!(error_message(&output).starts_with(expected), "{output:?}");
    assert_nothing_left(temporary.path());
}

#[test]
#[ignore = "needs etcd"]
fn the_cluster_loses_nothing_and_takes_no_settings_from_the_environment() {
    let temporary = tempfile::tempdir().unwrap();
    let mut demo = cluster_demo(temporary.path());
    // Either of these would keep a child from starting.
    demo.envs([("ETCD_NAME", "other"), ("SEQFEED_USER", "nobody")]);
    let printed = printed(demo.output().unwrap());
    assert!(printed.ends_with("The subscriber agrees with the store.\n"));
    let (_, after_kill) = printed.split_once("Killed b").unwrap();
    let line = after_kill.lines().find(|line| line.contains("b's"));
    let seconds: f64 = line.unwrap().rsplit(' ').nth(1).unwrap().parse().unwrap();
    // A node that had stopped cleanly would not have been waited for.
    assert!(seconds > 1.0, "{printed}");
    assert_nothing_left(temporary.path());
}

#[test]
#[ignore = "needs etcd"]
fn the_cluster_is_stopped_and_removed_at_a_signal_or_a_closed_pipe() {
    for signal in [Some("TERM"), Some("INT"), Some("HUP"), None] {
        let temporary = tempfile::tempdir().unwrap();
        let mut demo = Running::start(&mut cluster_demo(temporary.path()));
        let mut lines = BufReader::new(demo.0.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().starts_with("Three writers")));
        assert!(processes_in(temporary.path()) >= 3);
        match signal {
            Some(signal) => demo.signal(signal),
            None => drop(lines),
        }
        let output = demo.finish();
        assert_eq!(output.status.code(), Some(1));
        let expected = signal.map_or("", |_| "seqfeed: stopped before the end\n");
        assert_eq!(error_message(&output), expected);
        assert_nothing_left(temporary.path());
    }
}
