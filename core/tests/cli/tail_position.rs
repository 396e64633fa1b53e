//! What `tail` has saved is never ahead of what its reader has got, however it is stopped.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use redb::{Database, TableDefinition};
use seqfeed::net::{Server, ServerConfig};
use seqfeed::stores::memory::MemoryStore;
use seqfeed::stores::redb::{Options, RedbFeed, Retention};
use seqfeed::{Config, Durability, Edit, Engine, Positions, Seqno};

use crate::support::*;

fn load(node: &Node, ids: Range<u32>, value_bytes: usize) {
    let text = ".".repeat(value_bytes);
    let lines = String::from_iter(ids.map(|id| format!("{{\"id\":{id},\"text\":\"{text}\"}}\n")));
    let arguments = ["load", &node.address, "-", "--key", "id"];
    printed(with_input(&arguments, lines.as_bytes()));
}

fn tail(node: &Node, position: &Path) -> Command {
    command(&["tail", &node.address, "--position", text(position)])
}

fn catch_up(node: &Node, position: &Path) -> String {
    printed(Running::start(tail(node, position).arg("--to-now")).finish())
}

/// Takes no byte of the next line out of the pipe.
fn next_line(tail: &mut Running) -> String {
    let (stdout, mut line) = (tail.0.stdout.as_mut().unwrap(), Vec::new());
    while !line.ends_with(b"\n") {
        until(|| rustix::io::ioctl_fionread(&*stdout).unwrap() > 0);
        let mut byte = [0];
        stdout.read_exact(&mut byte).unwrap();
        line.extend(byte);
    }
    String::from_utf8(line).unwrap()
}

fn until_printing(tail: &Running) {
    until(|| rustix::io::ioctl_fionread(tail.0.stdout.as_ref().unwrap()).unwrap() > 0);
}

/// Kills `tail`, and returns what was left in its pipe.
fn kill(mut tail: Running) -> String {
    tail.0.kill().unwrap();
    String::from_utf8(tail.finish().stdout).unwrap()
}

/// Returns two nodes that share the keys 0 to 9, and then diverge.
fn forked() -> (Node, Node) {
    let (mut a, mut b) = (Node::single(), Node::new());
    load(&a, 0..10, 100);
    a.stop();
    fs::create_dir(b.path("data")).unwrap();
    fs::copy(a.path(DATA), b.path(DATA)).unwrap();
    a.start(&[]);
    b.start(&[]);
    (a, b)
}

#[test]
fn a_reader_that_got_a_rollback_line_just_before_a_kill_gets_everything_again() {
    let (a, b) = forked();
    load(&a, 10..20, 100);
    load(&b, 100..2100, 100);
    let (file, mut mirror) = (a.path("position"), Mirror::default());
    mirror.apply(&catch_up(&a, &file));
    let mut killed = Running::start(&mut tail(&b, &file));
    let line = next_line(&mut killed);
    assert!(line.contains("\"rollback\""), "{line}");
    mirror.apply(&line).apply(&kill(killed));
    assert_eq!(mirror.apply(&catch_up(&a, &file)).documents().len(), 20);
    assert_eq!(catch_up(&a, &file), "");
}

#[test]
fn a_rollback_line_that_the_reader_never_took_is_printed_again() {
    let (a, b) = forked();
    load(&a, 10..20, 100);
    load(&b, 100..105, 100);
    let (file, mut mirror) = (a.path("position"), Mirror::default());
    mirror.apply(&catch_up(&a, &file));
    let killed = Running::start(&mut tail(&b, &file));
    until_printing(&killed);
    kill(killed);
    assert_eq!(
        mirror.apply(&catch_up(&b, &file)).documents(),
        b.documents()
    );
}

/// Returns a node, its replica and a reader of a killed `tail`. The key "lost" was printed but not
/// saved in the file `position`, and the replica lacks it. Neither node is running.
fn killed_past_its_position() -> (Node, Node, Mirror) {
    let mut a = Node::single();
    let mut b = Node::with(&["--name", "b", "--replica-of", &a.address]);
    a.put("kept", "v");
    b.until_caught_up_with(&a);
    b.stop();
    let (file, mut mirror) = (a.path("position"), Mirror::default());
    mirror.apply(&catch_up(&a, &file));
    a.put("lost", "v");
    let killed = Running::start(&mut tail(&a, &file));
    until_printing(&killed);
    mirror.apply(&kill(killed));
    a.kill();
    (a, b, mirror)
}

#[test]
fn lines_past_the_saved_position_are_taken_back_only_if_the_history_has_lost_them() {
    let (mut a, mut b, mut mirror) = killed_past_its_position();
    let (file, copy) = (a.path("position"), a.path("copy"));
    fs::copy(&file, &copy).unwrap();
    b.start(&[]);
    ok(&["promote", &b.address, "--accept-loss"]);
    assert_eq!(
        mirror.apply(&catch_up(&b, &file)).documents(),
        b.documents()
    );
    b.stop();
    a.start(&[]);
    let repeated = json_lines(&catch_up(&a, &copy));
    assert!(repeated.len() == 1 && repeated[0]["key"] == "lost");
}

#[test]
fn what_is_still_in_the_pipe_when_its_reader_fails_is_printed_again() {
    let node = Node::single();
    load(&node, 0..100, 10);
    for (name, options) in [("endless", &[][..]), ("bounded", &["--to-now"])] {
        let file = node.path(name);
        let mut first = Running::start(tail(&node, &file).args(options));
        until_printing(&first);
        drop(first.0.stdout.take());
        printed(first.finish());
        assert_eq!(catch_up(&node, &file).lines().count(), 100);
    }
}

/// Serves `engine` for as long as the runtime lasts. The node only has its address, and a folder.
fn serve(engine: &Engine) -> (Node, tokio::runtime::Runtime) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind((fresh_host(), 0)));
    let (listener, mut node) = (listener.unwrap(), Node::new());
    node.address = listener.local_addr().unwrap().to_string();
    let server = Server::new(engine, ServerConfig::new("a")).unwrap();
    runtime.spawn(async move { server.serve(listener).await });
    (node, runtime)
}

/// The delivered seqno of partition 0, in a file that also has lines that may have been printed.
fn delivered_before_printed(position: &Path) -> Option<Seqno> {
    let bytes = fs::read(position).ok()?;
    let (length, rest) = bytes.strip_prefix(b"T\x02")?.split_first_chunk()?;
    let delivered = Positions::from_bytes(&rest[..u32::from_be_bytes(*length) as usize]).unwrap();
    Some(delivered.get(0)?.seqno())
}

#[test]
fn versions_that_were_printed_after_part_of_a_first_copy_are_taken_back() {
    const TABLE: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");
    let write = |feed: &RedbFeed, key: &str, is_put: bool| {
        let txn = feed.begin_write().unwrap();
        let mut table = txn.open_table(TABLE).unwrap();
        match is_put {
            true => drop(table.insert(key.as_bytes(), &b"v"[..]).unwrap()),
            false => drop(table.remove(key.as_bytes()).unwrap()),
        }
        drop(table);
        txn.commit().unwrap();
    };
    for option in ["--every-version", "--old-values"] {
        let backend = redb::backends::InMemoryBackend::new();
        let database = Arc::new(Database::builder().create_with_backend(backend).unwrap());
        let options = Options::new(Config::new().partitions(1)).table(TABLE);
        let feed = RedbFeed::attach(Arc::clone(&database), options.clone()).unwrap();
        write(&feed, "early", true);
        feed.close().unwrap();
        let options = options
            .keep_history(Retention::Bytes(1))
            .keep_old_values(true);
        let feed = RedbFeed::attach(database, options).unwrap();
        write(&feed, "gone", true);
        write(&feed, "gone", false);

        let (node, _runtime) = serve(feed.engine());
        let (file, mut mirror) = (node.path("position"), Mirror::default());
        let mut first = Running::start(tail(&node, &file).arg(option));
        while !mirror.documents().contains_key("gone") {
            mirror.apply(&next_line(&mut first));
        }
        until(|| delivered_before_printed(&file) == Some(Seqno(1)));
        kill(first);
        feed.compact().unwrap();
        write(&feed, "late", true);
        feed.compact().unwrap();
        assert_eq!(feed.engine().purge(0, Seqno(3)).unwrap(), Seqno(3));

        let second = Running::start(tail(&node, &file).args([option, "--to-now"]));
        let documents = mirror.apply(&printed(second.finish())).documents();
        assert_eq!(Vec::from_iter(documents.into_keys()), ["early", "late"]);
    }
}

#[test]
fn a_first_copy_that_is_repeated_in_parts_starts_with_a_rollback_before_any_purge() {
    let store = MemoryStore::new();
    let config = Config::new().memory_budget_bytes(64 << 10);
    let engine = Engine::open(store.clone(), config).unwrap();
    let partition = engine.partition(0).unwrap();
    let write = |edit| store.write(&partition, [edit], Durability::Synced).unwrap();
    let (node, _runtime) = serve(&engine);
    write(Edit::put(b"first", b"v"));
    let file = node.path("position");
    let first = Running::start(&mut tail(&node, &file));
    until_printing(&first);
    kill(first);
    // These are too large for memory, and for one chunk.
    write(Edit::put(b"second", &[b'v'; 40_000]));
    write(Edit::put(b"third", &[b'v'; 40_000]));
    assert_eq!(json_lines(&catch_up(&node, &file))[0]["op"], "rollback");
}

#[test]
fn a_first_run_that_is_repeated_after_a_purge_starts_with_a_rollback() {
    let store = MemoryStore::new();
    let config = Config::new().memory_budget_bytes(64 << 10);
    let engine = Engine::open(store.clone(), config).unwrap();
    let write = |edit| {
        let partition = engine.partition(0).unwrap();
        store.write(&partition, [edit], Durability::Synced).unwrap()
    };
    let (node, _runtime) = serve(&engine);

    write(Edit::put(b"gone", b"v"));
    write(Edit::delete(b"gone"));
    let (file, mut mirror) = (node.path("position"), Mirror::default());
    let mut first = Running::start(&mut tail(&node, &file));
    assert_eq!(mirror.apply(&next_line(&mut first)).documents().len(), 1);
    kill(first);
    // This is too large for memory, so the next run reads the store.
    write(Edit::put(b"kept", &[b'v'; 40_000]));
    engine.purge(0, Seqno(2)).unwrap();
    let documents = mirror.apply(&catch_up(&node, &file)).documents();
    assert_eq!(Vec::from_iter(documents.into_keys()), ["kept"]);
}

#[test]
fn lines_in_an_output_that_was_removed_are_printed_again() {
    let node = Node::single();
    let (file, out) = (node.path("position"), node.path("out"));
    let first = Running::start(tail(&node, &file).stdout(File::create(&out).unwrap()));
    until(|| file.exists());
    fs::remove_file(&out).unwrap();
    node.put("k", "v");
    assert!(error_message(first.finish()).contains("has been removed"));
    assert_eq!(catch_up(&node, &file).lines().count(), 1);
}

#[test]
fn the_position_file_cannot_be_the_output() {
    let node = Node::single();
    let file = node.path("position");
    let refused = tail(&node, &file)
        .stdout(File::create(&file).unwrap())
        .output();
    assert!(error_message(refused.unwrap()).contains("also the output"));
}

#[test]
fn a_position_with_more_partitions_than_the_node_is_named_as_the_cause() {
    let (small, large) = (Node::single(), Node::with(&["--partitions", "2"]));
    let file = small.path("position");
    catch_up(&large, &file);
    let refused = tail(&small, &file).output().unwrap();
    assert!(error_message(refused).contains("may be another node's"));
}

#[test]
fn a_line_that_was_cut_in_a_file_is_removed_and_other_text_is_only_ended() {
    let node = Node::single();
    load(&node, 0..100, 100);
    let (file, out) = (node.path("position"), node.path("out"));
    let append = || {
        File::options()
            .create(true)
            .append(true)
            .open(&out)
            .unwrap()
    };
    let run =
        || printed(Running::start(tail(&node, &file).arg("--to-now").stdout(append())).finish());
    // The limit on a file's size ends `tail` in mid-line, as a kill can.
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -c 0; ulimit -f 1; exec \"$@\"", "sh", PROGRAM]);
    Running::start(limited.args(tail(&node, &file).get_args()).stdout(append())).finish();
    let read = || fs::read_to_string(&out).unwrap();
    assert!(!read().is_empty() && !read().ends_with('\n'));
    run();
    assert_eq!(
        Mirror::default().apply(&read()).documents(),
        node.documents()
    );

    fs::write(&out, "a note").unwrap();
    node.put("k", "v");
    run();
    assert_eq!(
        json_lines(read().strip_prefix("a note\n").unwrap()).len(),
        1
    );
}

#[test]
fn a_signal_ends_tail_at_the_end_of_a_line_though_its_reader_has_stalled() {
    let node = Node::single();
    load(&node, 0..2000, 100);
    let mut short = Running::start(&mut tail(&node, &node.path("short")));
    until_printing(&short);
    short.signal("TERM");
    until(|| short.0.try_wait().unwrap().is_some());
    let lines = printed(short.finish());
    assert!(lines.ends_with('\n') && json_lines(&lines).len() < 2000);

    let node = Node::single();
    load(&node, 0..1, 1 << 20);
    let mut long = Running::start(&mut tail(&node, &node.path("long")));
    until_printing(&long);
    long.signal("TERM");
    // This reader is slow on purpose: the line takes it longer than a stalled one is waited for.
    let (mut stdout, mut line) = (long.0.stdout.take().unwrap(), String::new());
    while (&mut stdout)
        .take(32 << 10)
        .read_to_string(&mut line)
        .unwrap()
        > 0
    {
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    printed(long.finish());
    assert!(line.ends_with('\n') && json_lines(&line).len() == 1);
}

#[test]
fn a_second_signal_ends_tail_even_in_mid_line() {
    let node = Node::single();
    load(&node, 0..1, 1 << 20);
    let mut stalled = Running::start(&mut tail(&node, &node.path("position")));
    until_printing(&stalled);
    until(|| {
        stalled.signal("TERM");
        stalled.0.try_wait().unwrap().is_some()
    });
    assert!(error_message(stalled.finish()).contains("mid-line"));
    assert_eq!(catch_up(&node, &node.path("position")).lines().count(), 1);
}

#[test]
fn a_position_that_is_ahead_of_a_replica_waits_for_it() {
    let mut a = Node::single();
    let mut b = Node::with(&["--name", "b", "--replica-of", &a.address]);
    a.put("first", "v");
    b.until_caught_up_with(&a);
    b.stop();
    a.put("second", "v");
    let file = a.path("position");
    catch_up(&a, &file);
    a.stop();
    b.start(&[]);
    let mut waiting = Running::start(&mut tail(&b, &file));
    until(|| b.each("readers")[0][0].is_object());
    a.start(&[]);
    ok(&["confirm", &a.address]);
    a.put("third", "v");
    assert_eq!(json_lines(&next_line(&mut waiting))[0]["key"], "third");
}

#[test]
fn a_second_tail_on_one_file_is_refused_until_the_first_has_gone() {
    let node = Node::single();
    let (file, link) = (node.path("position"), node.path("link"));
    std::os::unix::fs::symlink(&file, &link).unwrap();
    let mut first = Running::start(&mut tail(&node, &file));
    for path in [&file, &link] {
        node.put("k", "v");
        next_line(&mut first);
        let second = Running::start(&mut tail(&node, path)).finish();
        assert!(second.stdout.is_empty() && error_message(second).contains("another `tail`"));
    }
    kill(first);
    catch_up(&node, &link);
    assert!(link.is_symlink());
}

#[test]
fn a_new_file_is_private_and_a_save_keeps_its_mode_and_leaves_nothing_beside_it() {
    let (node, folder) = (Node::single(), tempfile::tempdir().unwrap());
    let file = folder.path().join("position");
    let mode = || fs::metadata(&file).unwrap().permissions().mode() & 0o777;
    catch_up(&node, &file);
    assert_eq!(mode(), 0o600);
    fs::set_permissions(&file, Permissions::from_mode(0o664)).unwrap();
    fs::write(folder.path().join(".position.new"), "left by a kill").unwrap();
    node.put("k", "v");
    let mut running = Running::start(&mut tail(&node, &file));
    next_line(&mut running);
    running.signal("QUIT");
    printed(running.finish());
    assert_eq!((mode(), fs::read_dir(&folder).unwrap().count()), (0o664, 1));
    let positions = seqfeed::Positions::from_bytes(&fs::read(&file).unwrap()).unwrap();
    assert_eq!(positions.get(0).unwrap().seqno().0, 1);
}

#[test]
fn from_now_holds_for_a_partition_that_is_added_later() {
    let node = Node::with(&["--partitions", "2"]);
    let key_in = |partition, name: &str| {
        let mut keys = (0..).map(|n: u32| format!("{name}{n}"));
        keys.find(|key| seqfeed::partition_of(key.as_bytes(), 2) == partition)
            .unwrap()
    };
    let file = node.path("position");
    node.put(&key_in(1, "old"), "v");
    let first = Running::start(tail(&node, &file).args(["--from-now", "--partition", "0"]));
    until(|| file.exists());
    kill(first);
    node.put(&key_in(0, "missed"), "v");
    let mut second = Running::start(tail(&node, &file).arg("--from-now"));
    let mut next_key = || json_lines(&next_line(&mut second))[0]["key"].clone();
    assert_eq!(next_key(), key_in(0, "missed"));
    node.put(&key_in(1, "new"), "v");
    assert_eq!(next_key(), key_in(1, "new"));
}

#[test]
fn lines_past_the_saved_position_are_taken_back_if_a_failover_loses_them_during_the_next_run() {
    let (a, mut b, mut mirror) = killed_past_its_position();
    let file = a.path("position");
    b.start(&[]);
    // A run saves once it has checked its position, and a save replaces the file.
    let before = File::open(&file).unwrap();
    let mut waiting = Running::start(&mut tail(&b, &file));
    until(|| before.metadata().unwrap().nlink() == 0);
    ok(&["promote", &b.address, "--accept-loss"]);
    b.put("new", "v");
    while !mirror.documents().contains_key("new") {
        mirror.apply(&next_line(&mut waiting));
    }
    assert_eq!(mirror.documents(), b.documents());
}
