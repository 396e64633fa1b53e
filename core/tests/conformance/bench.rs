//! The benchmarks for hosts run, each once, in criterion's test mode.

use std::env;
use std::process::Command;

use seqfeed::stores::bench::criterion::Criterion;
use seqfeed::stores::bench::{bench_map, bench_store};

use crate::flawed::{Flaw, Flawed};
use crate::flawed_map::{MapFlaw, opener};

/// This selects the test, and as criterion's filter it selects the groups.
const NAME: &str = "each_benchmark_runs";
const IS_CHILD: &str = "SEQFEED_TEST_BENCH_CHILD";

fn run_benchmarks() {
    let criterion = &mut Criterion::default().configure_from_args();
    let group = |name| format!("{NAME}-{name}");
    bench_map(criterion, &group("map"), opener(MapFlaw::None)).unwrap();
    let mut bench = |name, flaw| bench_store(criterion, &group(name), &mut Flawed::from(flaw));
    bench("store", Flaw::None).unwrap();
    bench("plain-store", Flaw::HasNoWriter).unwrap();
    let error = bench("wrong-store", Flaw::KeepsOldVersions).unwrap_err();
    assert!(error.to_string().starts_with("a backfill gave"), "{error}");
}

/// Criterion takes its mode only from the command line, so they run in a process of their own.
#[test]
fn each_benchmark_runs() {
    if env::var_os(IS_CHILD).is_some() {
        return run_benchmarks();
    }
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child
        .args([NAME, "--nocapture"])
        .env(IS_CHILD, "1")
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let (stdout, prefix) = (
        String::from_utf8(output.stdout).unwrap(),
        format!("Testing {NAME}-"),
    );
    let run = stdout
        .lines()
        .filter_map(|line| Some(line.split_once(&prefix)?.1));
    let expected = [
        "map/commit/plain",
        "map/commit/feed",
        "map/backfill",
        "map/replica",
        "store/commit/feed",
        "store/backfill",
        "store/replica",
        "plain-store/commit/feed",
        "plain-store/backfill",
        "wrong-store/commit/feed",
        "wrong-store/backfill",
    ];
    assert_eq!(Vec::from_iter(run), expected);
}
