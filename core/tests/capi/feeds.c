// Tests of a feed on a map: its writes, tables and options.
#include <stdio.h>

#include "check.h"
#include "feed_host.h"

#define LONG_VALUE "a value that is too long for the history to keep a copy of it"

static void fed_and_unfed_rows_commit_together(void) {
  feed_host host = feed_open();
  seqfeed_subscription* reader = feed_subscribe(&host, 0);
  seqfeed_change absent = deletion("absent");
  seqfeed_change second = put("b", LONG_VALUE);
  const seqfeed_bytes note = text("note");
  seqfeed_bytes value;
  uint64_t seqno;
  map_put(host.map, "plain", "old", "1");

  seqfeed_write* write = feed_stage(&host, "main", put("a", "1"));
  OK(seqfeed_write_stage(write, "main", &second, &second.seqno));
  OK(seqfeed_write_stage(write, "main", &absent, &seqno));
  CHECK(second.seqno == 2 && seqno == 0);
  OK(seqfeed_write_stage_unfed(write, "plain", text("new"), &note));
  OK(seqfeed_write_get(write, "plain", text("old"), &value));
  CHECK(compare(value, text("1")) == 0);
  OK(seqfeed_write_stage_unfed(write, "plain", text("old"), NULL));
  CHECK(seqfeed_write_get(write, "plain", text("old"), &value) == SEQFEED_ABSENT);
  OK(seqfeed_write_get(write, "main", text("b"), &value));
  CHECK(compare(value, text(LONG_VALUE)) == 0);
  CHECK(map_has(host.map, "main", "a", NULL) && poll_once(reader) == SEQFEED_TIMEOUT);
  OK(seqfeed_write_commit(write, SEQFEED_SYNCED));

  CHECK(map_has(host.map, "main", "a", "1") && map_has(host.map, "plain", "new", "note"));
  CHECK(map_has(host.map, "plain", "old", NULL));
  expect_changes(reader, "a=1@1 b=" LONG_VALUE "@2 ");
  OK(seqfeed_write_abort(feed_stage(&host, "main", put("aborted", "1"))));
  feed_commit(&host, deletion("a"));
  expect_changes(reader, "-a@3 ");
  OK(seqfeed_subscription_free(reader));
  feed_restart(&host);
  feed_expect_all(&host, "b=" LONG_VALUE "@2 -a@3 ");
  feed_close(&host);
}

static void a_buffered_commit_waits_for_a_sync_or_the_close(void) {
  feed_host host = feed_open();
  seqfeed_subscription* reader = feed_subscribe(&host, 0);
  OK(seqfeed_write_commit(feed_stage(&host, "main", put("a", "1")), SEQFEED_BUFFERED));
  CHECK(poll_once(reader) == SEQFEED_TIMEOUT);
  OK(seqfeed_feed_sync(host.feed));
  expect_changes(reader, "a=1@1 ");
  OK(seqfeed_subscription_free(reader));
  OK(seqfeed_write_commit(feed_stage(&host, "main", put("b", "2")), SEQFEED_BUFFERED));
  feed_restart(&host);
  feed_expect_all(&host, "a=1@1 b=2@2 ");
  feed_close(&host);
}

static void existing_rows_are_adopted_and_later_ones_are_found(void) {
  feed_host host = feed_new();
  map_put(host.map, "main", "a", "1");
  map_put(host.map, "main", "b", LONG_VALUE);
  OK(feed_attach(&host));
  feed_expect_all(&host, "a=1@1 b=" LONG_VALUE "@2 ");
  OK(seqfeed_feed_close(host.feed));

  map_put(host.map, "main", "b", "around");
  host.options.flags = SEQFEED_VERIFY;
  map_break(host.map, "check_integrity", MAP_WORKS);
  FAILS(feed_attach(&host), SEQFEED_ERR_DAMAGED, "in `check_integrity`, the disk is on fire");
  map_break(host.map, NULL, MAP_WORKS);
  OK(feed_attach(&host));
  feed_expect_all(&host, "a=1@1 b=around@3 ");
  feed_close(&host);
}

// Reads batches until one creates or drops a collection, and returns that batch.
static seqfeed_batch* expect_collection(seqfeed_subscription* reader,
                                        seqfeed_collection_change* change) {
  for (;;) {
    seqfeed_batch* batch = expect(reader, SEQFEED_EVENT_BATCH).batch;
    if (seqfeed_batch_next_collection(batch, change) == SEQFEED_OK) return batch;
    OK(seqfeed_batch_free(batch));
  }
}

static void subscribers_learn_of_a_table_and_of_its_drop(void) {
  feed_host host = feed_open();
  seqfeed_subscription* reader = feed_subscribe(&host, 0);
  seqfeed_subscription* careless = feed_subscribe(&host, 0);
  seqfeed_collection_change event = {.size = sizeof event};
  uint32_t id;
  OK(seqfeed_feed_collection(host.feed, "main", &id));
  CHECK(id == 0 && seqfeed_feed_collection(host.feed, "more", &id) == SEQFEED_ABSENT);
  map_put(host.map, "more", "a", "1");
  OK(seqfeed_feed_create_table(host.feed, "more"));
  OK(seqfeed_feed_collection(host.feed, "more", &id));
  seqfeed_batch* batch = expect_collection(reader, &event);
  CHECK(event.collection == id && !event.is_drop && compare(event.name, text("more")) == 0);
  CHECK(seqfeed_batch_next_collection(batch, &event) == SEQFEED_DONE);
  OK(seqfeed_batch_free(batch));
  expect_changes(careless, "a=1@2 ");
  seqfeed_request request = first_partition(0);
  request.collections = &id;
  request.collection_count = 1;
  seqfeed_subscription* filtered;
  OK(seqfeed_subscribe(host.engine, &request, &filtered));
  expect_changes(filtered, "a=1@2 ");

  OK(seqfeed_feed_drop_table(host.feed, "more"));
  CHECK(map_has(host.map, "more", "a", NULL));
  OK(seqfeed_batch_free(expect_collection(reader, &event)));
  CHECK(event.collection == id && event.is_drop && poll_once(reader) == SEQFEED_TIMEOUT);
  OK(seqfeed_batch_free(expect(careless, SEQFEED_EVENT_BATCH).batch));
  FAILS(poll_once(careless), SEQFEED_ERR_IGNORED_DROP, "was dropped");
  OK(seqfeed_batch_free(expect_collection(filtered, &event)));
  CHECK(expect(filtered, SEQFEED_EVENT_END).end_reason == SEQFEED_END_FILTER_EMPTY);
  OK(seqfeed_subscription_free(reader));
  OK(seqfeed_subscription_free(careless));
  OK(seqfeed_subscription_free(filtered));
  OK(seqfeed_feed_close(host.feed));
  CHECK(host.map->deleted_tables == 1);
  map_free(host.map);
}

static void six_callbacks_are_enough(void) {
  feed_host host = feed_new();
  const seqfeed_map all = host.callbacks;
  host.callbacks = (seqfeed_map){.size = all.size,
                                 .context = all.context,
                                 .open_snapshot = all.open_snapshot,
                                 .close_snapshot = all.close_snapshot,
                                 .get = all.get,
                                 .scan = all.scan,
                                 .apply = all.apply,
                                 .sync = all.sync};
  OK(feed_attach(&host));
  OK(seqfeed_feed_create_table(host.feed, "!"));
  OK(seqfeed_feed_drop_table(host.feed, "!"));
  seqfeed_write* write = feed_stage(&host, "main", put("a", "1"));
  OK(seqfeed_write_stage_unfed(write, "plain", text(""), NULL));
  OK(seqfeed_write_commit(write, SEQFEED_SYNCED));
  OK(seqfeed_feed_close(host.feed));
  map_put(host.map, "main", "b", "around");
  host.options.flags = SEQFEED_VERIFY;
  OK(feed_attach(&host));
  feed_expect_all(&host, "a=1@3 b=around@4 ");
  feed_close(&host);
}

static void a_key_goes_to_its_partition(void) {
  feed_host host = feed_new();
  host.config.partitions = 16;
  OK(feed_attach(&host));
  feed_commit(&host, put("a", "1"));
  uint32_t partition;
  uint64_t high, durable;
  OK(seqfeed_feed_partition_of(host.feed, text("a"), &partition));
  OK(seqfeed_partition_seqnos(host.engine, partition, &high, &durable));
  CHECK(partition != 0 && high == 1 && durable == 1);
  OK(seqfeed_partition_delete(host.engine, partition));
  CHECK(map_has(host.map, "main", "a", NULL));
  OK(seqfeed_feed_close(host.feed));
  host.config.partitions = 8;
  FAILS(feed_attach(&host), SEQFEED_ERR_INVALID, "the feed has 16 partitions");
  map_free(host.map);
}

// Writes 50 keys twice and deletes 40, and returns the size of the compacted history.
static size_t history_bytes(seqfeed_options options) {
  feed_host host = feed_new();
  options.size = sizeof options;
  options.tables = host.options.tables;
  options.table_count = 1;
  host.options = options;
  OK(feed_attach(&host));
  seqfeed_write* write;
  OK(seqfeed_write_begin(host.feed, &write));
  for (int i = 0; i < 140; i++) {
    char key[MAX_TEXT];
    snprintf(key, sizeof key, "key%d", i % 50);
    const seqfeed_change change = i < 100 ? put(key, LONG_VALUE) : deletion(key);
    OK(seqfeed_write_stage(write, "main", &change, NULL));
  }
  OK(seqfeed_write_commit(write, SEQFEED_SYNCED));
  OK(seqfeed_feed_compact(host.feed));
  OK(seqfeed_feed_close(host.feed));
  const size_t bytes = map_bytes(host.map, "seqfeed.history");
  map_free(host.map);
  return bytes;
}

static void the_options_decide_what_the_history_keeps(void) {
  const size_t value = strlen(LONG_VALUE);
  const size_t usual = history_bytes((seqfeed_options){0});
  const size_t retained = history_bytes((seqfeed_options){.keep_history_bytes = 1 << 20});
  CHECK(retained > usual + 100 * value);
  CHECK(history_bytes((seqfeed_options){.keep_history_ms = UINT64_MAX}) > usual + 100 * value);
  CHECK(history_bytes((seqfeed_options){.keep_history_bytes = 1 << 20,
                                        .flags = SEQFEED_KEEP_OLD_VALUES}) > retained + 50 * value);
  CHECK(history_bytes((seqfeed_options){.inline_value_bytes = value}) > usual + 5 * value);
  CHECK(history_bytes((seqfeed_options){.keep_tombstones = 1}) < usual);
}

// Whether 26 keys that differ only in their third byte are in one partition.
static bool are_together(size_t prefix_bytes, const char* delimiter) {
  feed_host host = feed_new();
  host.config.partitions = 16;
  host.options.partition_prefix_bytes = prefix_bytes;
  host.options.partition_delimiter = delimiter;
  OK(feed_attach(&host));
  uint32_t seen = 0;
  for (char key[] = "k/a"; key[2] <= 'z'; key[2]++) {
    uint32_t partition;
    OK(seqfeed_feed_partition_of(host.feed, text(key), &partition));
    seen |= 1U << partition;
  }
  feed_close(&host);
  return (seen & (seen - 1)) == 0;
}

static void a_rule_keeps_keys_together(void) {
  CHECK(are_together(2, NULL) && are_together(0, "/"));
  CHECK(!are_together(0, NULL) && !are_together(3, NULL) && !are_together(0, ":"));
}

enum { WRITERS = 3, INCREMENTS = 20 };

static void* increment(void* context) {
  const feed_host* host = context;
  for (int i = 0; i < INCREMENTS; i++) {
    seqfeed_write* write;
    seqfeed_bytes old;
    OK(seqfeed_write_begin(host->feed, &write));
    OK(seqfeed_write_get(write, "main", text("count"), &old));
    const char next[] = {(char)(*(const char*)old.data + 1), '\0'};
    const seqfeed_change change = put("count", next);
    OK(seqfeed_write_stage(write, "main", &change, NULL));
    OK(seqfeed_write_commit(write, SEQFEED_SYNCED));
  }
  return NULL;
}

static void writers_on_several_threads_take_turns(void) {
  feed_host host = feed_open();
  feed_commit(&host, put("count", "\1"));
  pthread_t threads[WRITERS];
  for (int i = 0; i < WRITERS; i++) CHECK(pthread_create(&threads[i], NULL, increment, &host) == 0);
  for (int i = 0; i < WRITERS; i++) CHECK(pthread_join(threads[i], NULL) == 0);
  CHECK(map_has(host.map, "main", "count", (char[]){1 + WRITERS * INCREMENTS, '\0'}));
  feed_close(&host);
}

static void a_feed_outlives_its_write_but_not_its_subscription(void) {
  feed_host host = feed_open();
  seqfeed_subscription* reader = feed_subscribe(&host, 0);
  seqfeed_write* write = feed_stage(&host, "main", put("a", "1"));
  FAILS(seqfeed_feed_close(host.feed), SEQFEED_ERR_BUSY, "a write is open");
  OK(seqfeed_write_commit(write, SEQFEED_BUFFERED));
  feed_close(&host);
  expect_changes(reader, "a=1@1 ");
  CHECK(expect(reader, SEQFEED_EVENT_END).end_reason == SEQFEED_END_CLOSED);
  OK(seqfeed_subscription_free(reader));
}

static void a_close_ends_a_backfill_and_its_snapshot(void) {
  feed_host host = feed_new();
  host.config.view_timeout_ms = UINT32_MAX;
  for (int i = 0; i < 500; i++) {
    char key[MAX_TEXT];
    snprintf(key, sizeof key, "key%d", i);
    map_put(host.map, "main", key, LONG_VALUE);
  }
  OK(feed_attach(&host));
  feed_restart(&host);
  seqfeed_subscription* reader = feed_subscribe(&host, 0);
  seqfeed_event event = expect(reader, SEQFEED_EVENT_BATCH);
  feed_close(&host);
  seqfeed_status status;
  do {
    OK(seqfeed_batch_free(event.batch));
  } while ((status = seqfeed_recv(reader, DEADLINE_MS, &event)) == SEQFEED_OK);
  CHECK(status == SEQFEED_ERR_CLOSED);
  OK(seqfeed_subscription_free(reader));
}

void feed_tests(void) {
  RUN(fed_and_unfed_rows_commit_together);
  RUN(a_buffered_commit_waits_for_a_sync_or_the_close);
  RUN(existing_rows_are_adopted_and_later_ones_are_found);
  RUN(subscribers_learn_of_a_table_and_of_its_drop);
  RUN(six_callbacks_are_enough);
  RUN(a_key_goes_to_its_partition);
  RUN(a_rule_keeps_keys_together);
  RUN(the_options_decide_what_the_history_keeps);
  RUN(writers_on_several_threads_take_turns);
  RUN(a_feed_outlives_its_write_but_not_its_subscription);
  RUN(a_close_ends_a_backfill_and_its_snapshot);
}
