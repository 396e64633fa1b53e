//! Change streams, which have every version that a feed retains, and say where it lacks some.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use seqfeed::dcp::wire::{
    Body, DcpRequest, MarkerFlags, OpenFlags, OpenRequest, StreamFlags, StreamRequest,
};
use seqfeed::dcp::{Consumer, ConsumerConfig, Features, Producer, ProducerConfig};
use seqfeed::stores::map::{
    ApplyError, Feed, Map, MapSnapshot, MemoryTables, Options, Retention, WriteBatch,
};
use seqfeed::{BoxError, Config, Edit, Role, Seqno, Stepper};

use crate::harness::*;

const TABLE: &str = "users";

#[derive(Clone, Default)]
struct MemoryMap(Arc<Mutex<MemoryTables>>);

impl Map for MemoryMap {
    fn snapshot(&self) -> Result<Box<dyn MapSnapshot + '_>, BoxError> {
        Ok(Box::new(self.0.lock().unwrap().clone()))
    }

    fn apply(&self, batch: &WriteBatch) -> Result<(), ApplyError> {
        self.0.lock().unwrap().apply(batch);
        Ok(())
    }

    fn sync(&self) -> Result<(), BoxError> {
        Ok(())
    }
}

/// A feed of one partition, whose chunks have only a few changes each.
struct Host {
    map: MemoryMap,
    feed: Feed,
    stepper: Stepper<'static>,
}

impl Host {
    fn on(map: MemoryMap, config: Config, keeps_history: bool) -> Self {
        let mut options = Options::new(config).table(TABLE);
        if keeps_history {
            options = options.keep_history(Retention::Bytes(u64::MAX));
        }
        let (feed, background) = Feed::attach_unthreaded(map.clone(), options).unwrap();
        let stepper = Box::leak(Box::new(background)).stepper();
        Self { map, feed, stepper }
    }

    fn new(keeps_history: bool) -> Self {
        Self::on(MemoryMap::default(), tiny(1), keeps_history)
    }

    /// Returns the host with nothing in memory. It keeps history from now on.
    fn reopened(self) -> Self {
        self.feed.close().unwrap();
        Self::on(self.map, tiny(1), true)
    }

    /// Each word is a transaction. A small letter sets that key, and a capital deletes it.
    fn write(&self, words: &str) {
        for word in words.split(' ') {
            let transaction = self.feed.begin_write().unwrap();
            for letter in word.bytes() {
                let key = [letter.to_ascii_lowercase()];
                let edit = match letter.is_ascii_lowercase() {
                    true => Edit::put(&key, &[0; 60]),
                    false => Edit::delete(&key),
                };
                transaction.open_table(TABLE).unwrap().apply(edit).unwrap();
            }
            transaction.commit().unwrap();
        }
    }

    fn at(&self, seqno: u64) -> StreamRequest<'static> {
        from(
            self.feed.engine().partition(0).unwrap().info().failover_log[0].uuid,
            seqno,
        )
    }

    fn producer(&self, features: Features) -> Driven<Producer> {
        let config = ProducerConfig::new().features(features);
        Driven::new(Producer::new(self.feed.engine(), config).unwrap())
    }

    fn frames(&mut self, end: &mut Driven<impl Endpoint>) -> Vec<Bytes> {
        let mut frames = end.output();
        while self.stepper.step(still_time()) {
            frames.extend(end.output());
        }
        end.assert_no_lost_wake();
        assert_eq!(end.disconnect, None);
        frames
    }

    fn recv(&mut self, client: &mut Driven<Producer>) -> String {
        describe_all(&self.frames(client))
    }

    fn send(&mut self, client: &mut Driven<Producer>, body: Body<'_>) -> String {
        client.feed(&request_in(0, 1, body));
        self.recv(client)
    }

    fn connect(&mut self, features: Features, controls: &[&str]) -> Driven<Producer> {
        let mut client = self.producer(features);
        let open = OpenRequest {
            flags: OpenFlags::PRODUCER,
            name: b"client",
            json: b"",
        };
        assert_eq!(self.send(&mut client, Body::Open(open)), "OPEN SUCCESS");
        for name in ["enable_noop"].iter().chain(controls) {
            assert_eq!(
                self.send(&mut client, control(name, "true")),
                "CONTROL SUCCESS"
            );
        }
        client
    }

    /// Returns the reply to a request for a change stream, and all that follows it.
    fn stream_frames(&mut self, features: Features, request: StreamRequest<'_>) -> Vec<Bytes> {
        let mut client = self.connect(features, &["change_streams"]);
        client.feed(&request_in(0, 1, Body::StreamRequest(request)));
        self.frames(&mut client)
    }

    /// Checks a stream for a client that can be sent a seqno advanced, and for one that cannot.
    #[track_caller]
    fn assert_stream(&mut self, request: StreamRequest<'_>, expected: &str) {
        for features in [Features::default(), Features::NONE] {
            let received = describe_all(&self.stream_frames(features, request));
            assert_eq!(
                received.trim_start_matches("STREAM_REQUEST SUCCESS, "),
                expected
            );
        }
    }
}

/// Returns a replica that has had each line of `writes` as one snapshot.
fn replica_of(writes: &[&str]) -> Host {
    let mut source = Host::on(MemoryMap::default(), config().partitions(1), false);
    let mut replica = Host::on(MemoryMap::default(), tiny(1).role(Role::Replica), true);
    let mut producer = source.producer(Features::default());
    let mut consumer = Consumer::connect(replica.feed.engine(), ConsumerConfig::new("b")).unwrap();
    consumer.add_stream(0).unwrap();
    let mut consumer = Driven::new(consumer);
    for words in writes {
        source.write(words);
        loop {
            let (down, up) = (source.frames(&mut producer), replica.frames(&mut consumer));
            if down.is_empty() && up.is_empty() {
                break;
            }
            down.iter().for_each(|frame| consumer.feed(frame));
            up.iter().for_each(|frame| producer.feed(frame));
        }
    }
    replica
}

#[test]
fn a_store_without_history_and_a_replicas_connection_refuse() {
    let (enable, refused) = (control("change_streams", "true"), "CONTROL NOT_SUPPORTED");
    let mut host = Host::new(false);
    let mut client = host.connect(Features::default(), &[]);
    assert_eq!(host.send(&mut client, enable), refused);

    let mut host = Host::new(true);
    let mut client = host.connect(Features::default(), &["enable_sync_writes"]);
    assert_eq!(host.send(&mut client, enable), refused);
    let mut client = host.connect(Features::default(), &["change_streams", "consumer_name"]);
    assert_eq!(
        host.send(&mut client, control("enable_sync_writes", "true")),
        refused
    );
    let takeover = StreamRequest {
        flags: StreamFlags::TAKEOVER,
        ..from(0, 0)
    };
    assert_eq!(
        host.send(&mut client, Body::StreamRequest(takeover)),
        "STREAM_REQUEST NOT_SUPPORTED"
    );
    let mut client = host.connect(Features::default(), &[]);
    host.send(&mut client, Body::StreamRequest(from(0, 0)));
    assert_eq!(host.send(&mut client, enable), "CONTROL EINVAL");
}

#[test]
fn every_version_comes_from_memory_and_from_the_store_but_only_on_request() {
    let mut host = Host::new(true);
    host.write("a a A");
    host.assert_stream(from(0, 0), "memory history 0-3, put 1, put 2, delete 3");
    let mut host = host.reopened();
    let mut plain = host.connect(Features::default(), &[]);
    let mut client = host.connect(Features::default(), &["change_streams", "enable_stream_id"]);
    let json = br#"{"sid":5}"#;
    assert_eq!(
        host.send(
            &mut client,
            Body::StreamRequest(StreamRequest { json, ..from(0, 0) })
        ),
        "STREAM_REQUEST SUCCESS, 5:disk history 0-3, 5:put 1, 5:put 2, 5:delete 3"
    );
    assert_eq!(
        host.send(&mut plain, Body::StreamRequest(from(0, 0))),
        "STREAM_REQUEST SUCCESS, disk 0-3, delete 3"
    );
    host.write("b b");
    assert_eq!(
        host.recv(&mut client),
        "5:memory history 4-5, 5:put 4, 5:put 5"
    );
    assert_eq!(host.recv(&mut plain), "memory 4-5, put 5");
}

#[test]
fn a_bounded_stream_finishes_a_snapshot_that_has_a_transaction_of_many_chunks() {
    let mut host = Host::new(true);
    host.write("abcdefgh a");
    host = host.reopened();
    let puts = Vec::from_iter((1..=9).map(|seqno| format!("put {seqno}"))).join(", ");
    let request = StreamRequest {
        end: Seqno(2),
        ..from(0, 0)
    };
    host.assert_stream(request, &format!("disk history 0-9, {puts}, end OK"));
}

#[test]
fn a_range_without_history_has_a_marker_without_the_flags() {
    let mut host = Host::new(false);
    host.write("a a b c");
    host = host.reopened();
    host.write("c c");
    host = host.reopened();
    // The client lacks `c` at seqno 4, so no marker may end there.
    host.assert_stream(
        from(0, 0),
        "disk 0-6, put 2, put 3, disk history 0-6, put 5, put 6",
    );
    // It is told that it has missed seqno 4, though it gets nothing in its place.
    host.assert_stream(host.at(3), "disk 3-6, disk history 3-6, put 5, put 6");
    host.assert_stream(host.at(4), "disk history 4-6, put 5, put 6");
}

#[test]
fn a_replica_says_which_versions_never_reached_it() {
    let mut replica = replica_of(&["a", "b", "c c", "d"]);
    replica.assert_stream(
        from(0, 0),
        "disk history 0-5, put 1, put 2, disk 0-5, put 4, disk history 0-5, put 5",
    );
}

#[test]
fn a_purge_rolls_a_client_back_unless_it_ignores_purges() {
    let mut host = Host::new(true);
    host.write("a b A c");
    host = host.reopened();
    host.feed.compact().unwrap();
    assert_eq!(host.feed.engine().purge(0, Seqno::MAX).unwrap(), Seqno(3));
    host.assert_stream(
        from(0, 0),
        "disk history 0-4, put 1, put 2, delete 3, put 4",
    );
    host.assert_stream(host.at(1), "rollback 0");
    // It had `a` although that was purged already, so the purge seqno that it saw excuses nothing.
    let knowing = StreamRequest {
        json: br#"{"purge_seqno":"3"}"#,
        ..host.at(1)
    };
    assert_eq!(
        describe_all(&host.stream_frames(Features::default(), knowing)),
        "rollback 0"
    );
    let flags = StreamFlags::IGNORE_PURGED_TOMBSTONES;
    host.assert_stream(
        StreamRequest {
            flags,
            ..host.at(1)
        },
        "disk history 1-4, put 2, delete 3, put 4",
    );

    let mut replica = replica_of(&["a", "b", "c c", "A", "d"]);
    replica.feed.compact().unwrap();
    assert_eq!(
        replica.feed.engine().purge(0, Seqno::MAX).unwrap(),
        Seqno(5)
    );
    replica.assert_stream(
        StreamRequest {
            flags,
            ..replica.at(1)
        },
        "disk history 1-6, put 2, disk 1-6, put 4, disk history 1-6, delete 5, put 6",
    );
}

#[test]
fn a_client_that_resumes_without_change_streams_misses_no_purged_deletion() {
    let mut host = Host::new(true);
    host.write("a b A c");
    host = host.reopened();
    host.feed.compact().unwrap();
    assert_eq!(host.feed.engine().purge(0, Seqno::MAX).unwrap(), Seqno(3));
    let mut client = host.connect(Features::default(), &["change_streams"]);
    assert_eq!(
        host.send(&mut client, control("max_marker_version", "2.2")),
        "CONTROL SUCCESS"
    );
    client.feed(&request_in(0, 1, Body::StreamRequest(from(0, 0))));
    let frames = host.frames(&mut client);
    assert_eq!(describe_all(&frames[1..3]), "disk history 0-4, put 1");
    let purge = with_frame(&frames[1], |frame| {
        match DcpRequest::parse(frame, true).unwrap().body {
            Body::Marker(marker) => marker.purge,
            other => panic!("{other:?}"),
        }
    });

    // The client holds `a`, whose deletion an ordinary stream no longer has.
    let json = format!(r#"{{"purge_seqno":"{purge}"}}"#);
    let request = StreamRequest {
        json: json.as_bytes(),
        snapshot_start: Seqno::ZERO,
        snapshot_end: Seqno(4),
        ..host.at(1)
    };
    let mut plain = host.connect(Features::default(), &[]);
    assert_eq!(
        host.send(&mut plain, Body::StreamRequest(request)),
        "rollback 0"
    );
}

/// What a client keeps between its connections.
#[derive(Default)]
struct Reader {
    keys: BTreeMap<u8, u64>,
    seqno: u64,
    snapshot: (Seqno, Seqno),
    /// Whether the last marker had the history flags.
    has_history: bool,
    /// Whether a marker without them has come since the last change.
    was_told: bool,
    versions: Vec<u64>,
}

impl Reader {
    /// Connects, and takes at most `limit` messages. Returns how many there were.
    fn read(&mut self, host: &mut Host, features: Features, limit: usize) -> usize {
        let (snapshot_start, snapshot_end) = self.snapshot;
        let request = StreamRequest {
            snapshot_start,
            snapshot_end,
            ..host.at(self.seqno)
        };
        let frames = host.stream_frames(features, request);
        assert_eq!(describe(&frames[0]), "STREAM_REQUEST SUCCESS");
        self.was_told = false;
        for frame in frames[1..].iter().take(limit) {
            with_frame(frame, |frame| {
                self.take(DcpRequest::parse(frame, features.collections).unwrap().body)
            });
        }
        frames.len() - 1
    }

    fn take(&mut self, body: Body<'_>) {
        let seqno = match body {
            Body::Marker(marker) => {
                self.snapshot = (marker.start, marker.end);
                self.has_history = marker.flags.contains(MarkerFlags::HISTORY);
                self.was_told |= !self.has_history;
                return;
            }
            Body::Mutation(put) => {
                self.keys.insert(put.key[0], put.seqno.0);
                put.seqno
            }
            Body::Deletion { document, .. } => {
                self.keys.remove(&document.key[0]);
                document.seqno
            }
            other => panic!("{other:?}"),
        };
        assert!(self.seqno < seqno.0 && (self.snapshot.0..=self.snapshot.1).contains(&seqno));
        assert!(
            seqno.0 == self.seqno + 1 || self.was_told,
            "a silent gap before {seqno}"
        );
        self.versions.extend(self.has_history.then_some(seqno.0));
        (self.seqno, self.was_told) = (seqno.0, !self.has_history);
    }
}

#[test]
fn after_a_cut_at_any_message_no_version_is_missed_without_notice() {
    let mut active = Host::new(false);
    active.write("a b c c d");
    active = active.reopened();
    active.write("a e B defgh a");
    let replica = replica_of(&["a", "b", "c c d", "a", "e", "B", "d d f g h", "a"]);
    let cases = [
        (
            active.reopened(),
            "a14 c4 d9 e10 f11 g12 h13",
            Vec::from_iter(6..=14),
        ),
        (
            replica,
            "a14 c4 d10 e7 f11 g12 h13",
            vec![1, 2, 6, 7, 8, 14],
        ),
    ];
    for (mut host, keys, versions) in cases {
        for features in [Features::default(), Features::NONE] {
            let messages = Reader::default().read(&mut host, features, 0);
            for cut in 0..=messages {
                let mut reader = Reader::default();
                reader.read(&mut host, features, cut);
                reader.read(&mut host, features, usize::MAX);
                let held = reader
                    .keys
                    .iter()
                    .map(|(&key, seqno)| format!("{}{seqno}", key as char));
                assert_eq!(Vec::from_iter(held).join(" "), keys, "cut at {cut}");
                assert_eq!(reader.versions, versions, "cut at {cut}");
            }
        }
    }
}
