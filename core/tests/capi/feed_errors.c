// Tests of a feed's bad arguments, and of a map that fails or breaks its contract.
#include "check.h"
#include "feed_host.h"

static void a_null_feed_or_write_is_an_error(void) {
  const seqfeed_engine* engine;
  seqfeed_write* write;
  seqfeed_bytes bytes = text("a");
  uint32_t number;
  const seqfeed_change change = put("a", "1");
  seqfeed_collection_change event = {.size = sizeof event};
  IS_NULL(seqfeed_feed_close(NULL), "feed");
  IS_NULL(seqfeed_feed_engine(NULL, &engine), "feed");
  IS_NULL(seqfeed_feed_create_table(NULL, "t"), "feed");
  IS_NULL(seqfeed_feed_drop_table(NULL, "t"), "feed");
  IS_NULL(seqfeed_feed_collection(NULL, "t", &number), "feed");
  IS_NULL(seqfeed_feed_partition_of(NULL, bytes, &number), "feed");
  IS_NULL(seqfeed_feed_sync(NULL), "feed");
  IS_NULL(seqfeed_feed_compact(NULL), "feed");
  IS_NULL(seqfeed_write_begin(NULL, &write), "feed");
  CHECK(engine == NULL && write == NULL);
  IS_NULL(seqfeed_write_stage(NULL, "t", &change, NULL), "write");
  IS_NULL(seqfeed_write_stage_unfed(NULL, "t", bytes, NULL), "write");
  IS_NULL(seqfeed_write_get(NULL, "t", bytes, &bytes), "write");
  IS_NULL(seqfeed_write_commit(NULL, SEQFEED_SYNCED), "write");
  IS_NULL(seqfeed_write_abort(NULL), "write");
  IS_NULL(seqfeed_rows_push(NULL, bytes, bytes), "rows");
  IS_NULL(seqfeed_batch_next_collection(NULL, &event), "batch");
  IS_NULL(seqfeed_store_refuse(NULL), "message");
}

// Checks that an attach fails once `field` of a good host has been set to `value`.
#define BAD_ATTACH(field, value, status, message) \
  (host = good, host.field = (value), FAILS(feed_attach(&host), status, message))

static void a_bad_attach_writes_nothing(void) {
  feed_host good = feed_new();
  feed_host host = good;
  good.options.keep_history_ms = 1;
  IS_NULL(seqfeed_feed_attach(NULL, &host.config, &host.options, &host.feed), "map");
  IS_NULL(seqfeed_feed_attach(&host.callbacks, NULL, &host.options, &host.feed), "config");
  IS_NULL(seqfeed_feed_attach(&host.callbacks, &host.config, NULL, &host.feed), "options");
  IS_NULL(seqfeed_feed_attach(&host.callbacks, &host.config, &host.options, NULL), "feed");
  BAD_ATTACH(callbacks.open_snapshot, NULL, SEQFEED_ERR_NULL, "`map.open_snapshot`");
  BAD_ATTACH(callbacks.close_snapshot, NULL, SEQFEED_ERR_NULL, "`map.close_snapshot`");
  BAD_ATTACH(callbacks.get, NULL, SEQFEED_ERR_NULL, "`map.get`");
  BAD_ATTACH(callbacks.scan, NULL, SEQFEED_ERR_NULL, "`map.scan`");
  BAD_ATTACH(callbacks.apply, NULL, SEQFEED_ERR_NULL, "`map.apply`");
  BAD_ATTACH(callbacks.sync, NULL, SEQFEED_ERR_NULL, "`map.sync`");
  BAD_ATTACH(callbacks.size, 8, SEQFEED_ERR_INVALID, "`map` has size 8");
  BAD_ATTACH(options.size, 8, SEQFEED_ERR_INVALID, "`options` has size 8");
  BAD_ATTACH(options.flags, 8, SEQFEED_ERR_INVALID, "no attach flags 0x8");
  BAD_ATTACH(options.keep_history_bytes, 1, SEQFEED_ERR_INVALID, "not both");
  BAD_ATTACH(options.partition_prefix_bytes, 65536, SEQFEED_ERR_INVALID, "at most 65,535");
  BAD_ATTACH(options.table_count, SIZE_MAX, SEQFEED_ERR_TOO_LARGE, "`options.tables`");
  BAD_ATTACH(options.tables, NULL, SEQFEED_ERR_NULL, "`options.tables`");
  const char* const names[] = {NULL, "\xff", "seqfeed.mine", "!"};
  BAD_ATTACH(options.tables, &names[0], SEQFEED_ERR_NULL, "`table`");
  BAD_ATTACH(options.tables, &names[1], SEQFEED_ERR_INVALID, "not UTF-8");
  BAD_ATTACH(options.tables, &names[2], SEQFEED_ERR_INVALID, "reserved");
  BAD_ATTACH(options.tables, &names[3], SEQFEED_ERR_REFUSED, "too loud");
  BAD_ATTACH(config.partitions, 5000, SEQFEED_ERR_INVALID, "5000");
  map_put(host.map, "main", "long", "long");
  BAD_ATTACH(callbacks.limits.key_bytes, 3, SEQFEED_ERR_TOO_LARGE, "cannot be adopted");
  BAD_ATTACH(callbacks.limits.value_bytes, 3, SEQFEED_ERR_TOO_LARGE, "cannot be adopted");
  CHECK(map_bytes(host.map, "seqfeed.history") == 0);
  map_free(host.map);
}

static void a_refused_change_leaves_its_write_as_it_was(void) {
  feed_host host = feed_new();
  host.callbacks.limits = (seqfeed_limits){.key_bytes = 3, .no_empty_key = 1};
  OK(feed_attach(&host));
  const seqfeed_change change = put("b", "2");
  const seqfeed_change too_long = put("long", "2");
  const seqfeed_change empty = put("", "2");
  const seqfeed_bytes key = text("b");
  const seqfeed_bytes bad = {NULL, 1};
  seqfeed_write* write = feed_stage(&host, "main", put("a", "1"));
  IS_NULL(seqfeed_write_stage(write, NULL, &change, NULL), "table");
  IS_NULL(seqfeed_write_stage(write, "main", NULL, NULL), "change");
  IS_NULL(seqfeed_write_stage_unfed(write, "plain", bad, NULL), "key");
  IS_NULL(seqfeed_write_stage_unfed(write, "plain", key, &bad), "value");
  IS_NULL(seqfeed_write_get(write, "main", key, NULL), "value");
  FAILS(seqfeed_write_stage(write, "main", &too_long, NULL), SEQFEED_ERR_TOO_LARGE, "key");
  FAILS(seqfeed_write_stage(write, "main", &empty, NULL), SEQFEED_ERR_TOO_LARGE, "empty");
  FAILS(seqfeed_write_stage(write, "plain", &change, NULL), SEQFEED_ERR_REFUSED, "is not fed");
  FAILS(seqfeed_write_stage_unfed(write, "main", key, &key), SEQFEED_ERR_REFUSED, "belongs");
  FAILS(seqfeed_write_stage_unfed(write, "seqfeed.history", key, &key), SEQFEED_ERR_REFUSED,
        "belongs");
  FAILS(seqfeed_write_stage_unfed(write, "plain", text(""), &key), SEQFEED_ERR_REFUSED, "empty");
  OK(seqfeed_write_commit(write, SEQFEED_SYNCED));
  FAILS(seqfeed_write_commit(feed_stage(&host, "main", change), 7), SEQFEED_ERR_INVALID, "aborted");
  feed_expect_all(&host, "a=1@1 ");
  CHECK(map_has(host.map, "main", "b", NULL) && map_bytes(host.map, "plain") == 0);
  feed_close(&host);
}

static void do_nothing(void* context) { (void)context; }

static void a_feed_refuses_what_would_break_it(void) {
  feed_host host = feed_open();
  seqfeed_txn* txn;
  FAILS(seqfeed_txn_begin(host.engine, 0, &txn), SEQFEED_ERR_INVALID, "a feed's");
  FAILS(seqfeed_without_views(host.engine, do_nothing, NULL), SEQFEED_ERR_INVALID, "a feed's");
  FAILS(seqfeed_feed_drop_table(host.feed, "main"), SEQFEED_ERR_INVALID, "cannot be dropped");
  FAILS(seqfeed_feed_drop_table(host.feed, "plain"), SEQFEED_ERR_REFUSED, "is not fed");
  FAILS(seqfeed_feed_create_table(host.feed, ""), SEQFEED_ERR_INVALID, "name");
  IS_NULL(seqfeed_feed_collection(host.feed, "main", NULL), "collection");
  feed_close(&host);
}

static void a_failing_map_fails_the_attach(void) {
  const struct {
    const char* failing;
    map_quirk quirk;
    const char* message;
  } cases[] = {
      {"open_snapshot", MAP_WORKS, "in `open_snapshot`, the disk is on fire"},
      {"get", MAP_WORKS, "in `get`, the disk is on fire"},
      {"scan", MAP_WORKS, "in `scan`, the disk is on fire"},
      {"last", MAP_WORKS, "in `last`, the disk is on fire"},
      {"apply", MAP_WORKS, "in `apply`, the disk is on fire"},
      {"sync", MAP_WORKS, "in `sync`, the disk is on fire"},
      {NULL, SCAN_IGNORES_A_BAD_ROW, "`value` is null"},
      {NULL, SCAN_IGNORES_ITS_START, "a key below"},
  };
  feed_host host = feed_open();
  feed_commit(&host, put("a", "1"));
  OK(seqfeed_feed_close(host.feed));
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
    map_break(host.map, cases[i].failing, cases[i].quirk);
    FAILS(feed_attach(&host), SEQFEED_ERR_STORE, cases[i].message);
  }
  map_break(host.map, NULL, MAP_WORKS);
  map_put(host.map, "seqfeed.history", "v", "not a manifest");
  FAILS(feed_attach(&host), SEQFEED_ERR_DAMAGED, "the feed's history is damaged");
  map_free(host.map);
}

static void a_scan_that_ignores_a_stop_does_no_harm(void) {
  feed_host host = feed_new();
  host.map->is_faulty_everywhere = true;
  map_break(host.map, NULL, SCAN_IGNORES_A_STOP);
  OK(feed_attach(&host));
  feed_commit(&host, put("a", "1"));
  OK(seqfeed_feed_compact(host.feed));
  feed_commit(&host, put("b", "2"));
  feed_restart(&host);
  feed_expect_all(&host, "a=1@1 b=2@2 ");
  feed_close(&host);
}

static void a_failed_read_poisons_the_write(void) {
  feed_host host = feed_open();
  seqfeed_write* write = feed_stage(&host, "main", put("a", "1"));
  seqfeed_bytes value;
  map_break(host.map, "get", MAP_WORKS);
  FAILS(seqfeed_write_get(write, "main", text("b"), &value), SEQFEED_ERR_STORE, "on fire");
  map_break(host.map, NULL, MAP_WORKS);
  FAILS(seqfeed_write_commit(write, SEQFEED_SYNCED), SEQFEED_ERR_STORE, "an earlier operation");
  CHECK(map_has(host.map, "main", "a", NULL));
  feed_close(&host);
}

static void a_failed_commit_leaves_the_feed_equal_to_the_map(void) {
  const struct {
    const char* failing;
    map_quirk quirk;
    seqfeed_status status;
    const char* message;
    const char* changes;
  } cases[] = {
      {NULL, APPLY_IS_REFUSED, SEQFEED_ERR_STORE, "the disk is full", "b=2@1 "},
      {"apply", MAP_WORKS, SEQFEED_ERR_IN_DOUBT, "the disk is on fire", "b=2@1 "},
      {NULL, APPLY_FAILS_AFTER_COMMITTING, SEQFEED_ERR_IN_DOUBT, "no reply", "a=1@1 b=2@2 "},
  };
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
    feed_host host = feed_open();
    seqfeed_write* write = feed_stage(&host, "main", put("a", "1"));
    map_break(host.map, cases[i].failing, cases[i].quirk);
    FAILS(seqfeed_write_commit(write, SEQFEED_SYNCED), cases[i].status, cases[i].message);
    map_break(host.map, NULL, MAP_WORKS);
    OK(seqfeed_partition_wait_for_recovery(host.engine, 0, DEADLINE_MS));
    feed_commit(&host, put("b", "2"));
    feed_expect_all(&host, cases[i].changes);
    feed_close(&host);
  }
}

static void a_failed_sync_still_closes_the_feed(void) {
  feed_host host = feed_new();
  // Threads share a sync, so any of them may be the one to call the map.
  host.map->is_faulty_everywhere = true;
  OK(feed_attach(&host));
  OK(seqfeed_write_commit(feed_stage(&host, "main", put("a", "1")), SEQFEED_BUFFERED));
  map_break(host.map, "sync", MAP_WORKS);
  FAILS(seqfeed_feed_sync(host.feed), SEQFEED_ERR_STORE, "in `sync`");
  FAILS(seqfeed_feed_close(host.feed), SEQFEED_ERR_STORE, "in `sync`");
  map_free(host.map);
}

void feed_error_tests(void) {
  RUN(a_null_feed_or_write_is_an_error);
  RUN(a_bad_attach_writes_nothing);
  RUN(a_refused_change_leaves_its_write_as_it_was);
  RUN(a_feed_refuses_what_would_break_it);
  RUN(a_failing_map_fails_the_attach);
  RUN(a_scan_that_ignores_a_stop_does_no_harm);
  RUN(a_failed_read_poisons_the_write);
  RUN(a_failed_commit_leaves_the_feed_equal_to_the_map);
  RUN(a_failed_sync_still_closes_the_feed);
}
