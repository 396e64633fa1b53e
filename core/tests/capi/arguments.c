// Tests of bad arguments: nulls, wrong sizes, and numbers out of range.
#include "check.h"
#include "host.h"

#define WRONG_SIZE(call, name)                              \
  (FAILS(call, SEQFEED_ERR_INVALID, "`" name "` has size"), \
   CHECK(strstr(seqfeed_error_message(), "recompile against this library's header") != NULL))

static void a_null_handle_is_an_error(void) {
  seqfeed_txn* txn;
  seqfeed_sync_point* point;
  seqfeed_subscription* subscription;
  seqfeed_bytes bytes;
  uint64_t seqno, durable;
  seqfeed_change change = put("a", "1");
  seqfeed_event event = {.size = sizeof event};
  const seqfeed_request request = first_partition(0);
  IS_NULL(seqfeed_engine_close(NULL), "engine");
  IS_NULL(seqfeed_engine_free(NULL), "engine");
  IS_NULL(seqfeed_partition_purge(NULL, 0, 0, &seqno), "engine");
  IS_NULL(seqfeed_partition_delete(NULL, 0), "engine");
  IS_NULL(seqfeed_partition_create(NULL, 0), "engine");
  IS_NULL(seqfeed_partition_reopen(NULL, 0), "engine");
  IS_NULL(seqfeed_partition_wait_for_recovery(NULL, 0, 0), "engine");
  IS_NULL(seqfeed_partition_seqnos(NULL, 0, &seqno, &durable), "engine");
  IS_NULL(seqfeed_txn_begin(NULL, 0, &txn), "engine");
  IS_NULL(seqfeed_sync_point_take(NULL, 0, &point), "engine");
  IS_NULL(seqfeed_subscribe(NULL, &request, &subscription), "engine");
  CHECK(txn == NULL && point == NULL && subscription == NULL);
  IS_NULL(seqfeed_txn_stage(NULL, &change, &seqno), "txn");
  IS_NULL(seqfeed_txn_publish(NULL, SEQFEED_SYNCED), "txn");
  IS_NULL(seqfeed_txn_abort(NULL), "txn");
  IS_NULL(seqfeed_txn_abandon(NULL), "txn");
  IS_NULL(seqfeed_sync_point_mark_durable(NULL), "point");
  IS_NULL(seqfeed_sync_point_free(NULL), "point");
  IS_NULL(seqfeed_recv(NULL, 0, &event), "subscription");
  IS_NULL(seqfeed_resume(NULL, text("")), "subscription");
  IS_NULL(seqfeed_start_over(NULL, 0), "subscription");
  IS_NULL(seqfeed_subscription_position(NULL, 0, &bytes), "subscription");
  IS_NULL(seqfeed_subscription_free(NULL), "subscription");
  IS_NULL(seqfeed_batch_next(NULL, &change), "batch");
  IS_NULL(seqfeed_batch_position(NULL, &bytes), "batch");
  IS_NULL(seqfeed_batch_free(NULL), "batch");
  IS_NULL(seqfeed_chunk_push(NULL, &change), "chunk");
  IS_NULL(seqfeed_states_add(NULL, 0, text("")), "states");
  IS_NULL(seqfeed_store_fail(NULL), "message");
}

static void a_bad_output_loses_nothing(void) {
  test_host host = host_open();
  commit(&host, 0, put("a", "1"), SEQFEED_SYNCED);
  const seqfeed_request request = first_partition(0);
  uint64_t seqno;
  IS_NULL(seqfeed_txn_begin(host.engine, 0, NULL), "txn");
  IS_NULL(seqfeed_sync_point_take(host.engine, 0, NULL), "point");
  IS_NULL(seqfeed_partition_seqnos(host.engine, 0, NULL, &seqno), "high_seqno");
  IS_NULL(seqfeed_partition_seqnos(host.engine, 0, &seqno, NULL), "durable_seqno");
  IS_NULL(seqfeed_partition_purge(host.engine, 0, 1, NULL), "purge_seqno");
  CHECK(host.store->tables[0].purge_seqno == 0);
  IS_NULL(seqfeed_subscribe(host.engine, &request, NULL), "subscription");

  seqfeed_subscription* feed = subscribe(&host, request);
  seqfeed_event unsized_event = {0};
  IS_NULL(seqfeed_recv(feed, 0, NULL), "event");
  FAILS(seqfeed_recv(feed, 0, &unsized_event), SEQFEED_ERR_INVALID, "`event` has size 0");
  IS_NULL(seqfeed_subscription_position(feed, 0, NULL), "position");
  const saved_position saved = save(feed, 0);
  IS_NULL(seqfeed_position_describe(bytes_of(&saved), NULL), "info");

  seqfeed_batch* batch = expect(feed, SEQFEED_EVENT_BATCH).batch;
  seqfeed_change change = {0};
  IS_NULL(seqfeed_batch_position(batch, NULL), "position");
  IS_NULL(seqfeed_batch_next(batch, NULL), "change");
  FAILS(seqfeed_batch_next(batch, &change), SEQFEED_ERR_INVALID, "`change` has size 0");
  change.size = sizeof change;
  OK(seqfeed_batch_next(batch, &change));
  CHECK(change.seqno == 1);
  OK(seqfeed_batch_free(batch));
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

static void open_checks_its_structs(void) {
  test_store* store = store_new();
  const seqfeed_store good = store_callbacks(store);
  seqfeed_config config = small_config();
  seqfeed_engine* engine;
  IS_NULL(seqfeed_engine_open(NULL, &config, &engine), "store");
  IS_NULL(seqfeed_engine_open(&good, NULL, &engine), "config");
  IS_NULL(seqfeed_engine_open(&good, &config, NULL), "engine");

  seqfeed_store bad = good;
  bad.close_view = NULL;
  IS_NULL(seqfeed_engine_open(&bad, &config, &engine), "store.close_view");

  const struct {
    seqfeed_config config;
    const char* message;
  } settings[] = {
      {{.size = sizeof config, .partitions = 65537}, "not 65537"},
      {{.size = sizeof config, .partitions = 1025}, "not 1025"},
      {{.size = sizeof config, .backfill_threads = 257}, "not 257"},
      {{.size = sizeof config, .memory_budget_bytes = 1}, "memory budget"},
      {{.size = sizeof config, .look_interval_us = 1001}, "look interval"},
  };
  for (size_t i = 0; i < sizeof settings / sizeof *settings; i++) {
    FAILS(seqfeed_engine_open(&good, &settings[i].config, &engine), SEQFEED_ERR_INVALID,
          settings[i].message);
  }
  CHECK(engine == NULL && store->state_bytes[0] == 0);
  store_free(store);
}

static void a_struct_of_the_wrong_size_is_refused(void) {
  test_host host = host_open();
  seqfeed_store store = store_callbacks(host.store);
  seqfeed_config config = small_config();
  seqfeed_engine* engine;
  store.size = offsetof(seqfeed_store, clear);
  WRONG_SIZE(seqfeed_engine_open(&store, &config, &engine), "store");
  store.size = sizeof store;
  config.size += 8;
  WRONG_SIZE(seqfeed_engine_open(&store, &config, &engine), "config");

  seqfeed_change change = put("a", "1");
  seqfeed_txn* txn = stage(&host, 0, &change);
  change.size = offsetof(seqfeed_change, cas);
  WRONG_SIZE(seqfeed_txn_stage(txn, &change, &change.seqno), "change");
  OK(seqfeed_txn_abort(txn));

  const seqfeed_request request = {.size = SIZE_MAX};
  seqfeed_subscription* feed;
  WRONG_SIZE(seqfeed_subscribe(host.engine, &request, &feed), "request");
  feed = subscribe(&host, first_partition(0));
  seqfeed_event event = {.size = sizeof event + 8};
  WRONG_SIZE(seqfeed_recv(feed, 0, &event), "event");
  const saved_position saved = save(feed, 0);
  seqfeed_position_info info = {.size = sizeof info - 1};
  WRONG_SIZE(seqfeed_position_describe(bytes_of(&saved), &info), "info");
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

static void purge_and_clear_are_optional(void) {
  test_host host = {.store = store_new()};
  seqfeed_store store = store_callbacks(host.store);
  store.purge = NULL;
  store.clear = NULL;
  const seqfeed_config config = small_config();
  uint64_t seqno;
  OK(seqfeed_engine_open(&store, &config, &host.engine));
  IS_NULL(seqfeed_partition_purge(host.engine, 1, 0, &seqno), "store.purge");
  IS_NULL(seqfeed_partition_delete(host.engine, 1), "store.clear");
  commit(&host, 1, put("a", "1"), SEQFEED_SYNCED);
  host_close(&host);
}

static void a_refused_change_leaves_the_transaction_as_it_was(void) {
  test_host host = host_open();
  seqfeed_change good = put("a", "1");
  seqfeed_txn* txn = stage(&host, 0, &good);
  uint64_t seqno = 0;
  IS_NULL(seqfeed_txn_stage(txn, NULL, &seqno), "change");
  IS_NULL(seqfeed_txn_stage(txn, &good, NULL), "seqno");

  const size_t size = sizeof good;
  const seqfeed_op op = SEQFEED_OP_PUT;
  const struct {
    seqfeed_change change;
    seqfeed_status status;
    const char* message;
  } cases[] = {
      {{.size = size}, SEQFEED_ERR_INVALID, "0 is not a seqfeed_op"},
      {{.size = size, .op = -7}, SEQFEED_ERR_INVALID, "-7 is not a seqfeed_op"},
      {{.size = size, .op = op, .key = {NULL, 1}}, SEQFEED_ERR_NULL, "change.key"},
      {{.size = size, .op = op, .key = {"", 16385}}, SEQFEED_ERR_TOO_LARGE, "limit is 16384"},
      {{.size = size, .op = op, .value = {"", SIZE_MAX}}, SEQFEED_ERR_TOO_LARGE, "change.value"},
      {{.size = size, .op = op, .collection = 3}, SEQFEED_ERR_INVALID, "reserved"},
      {{.size = size, .op = op, .seqno = 1}, SEQFEED_ERR_INVALID, "must be above 1"},
      {{.size = size, .op = op, .seqno = UINT64_MAX}, SEQFEED_ERR_INVALID, "and below"},
  };
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
    FAILS(seqfeed_txn_stage(txn, &cases[i].change, &seqno), cases[i].status, cases[i].message);
  }
  const seqfeed_change empty = {.size = size, .op = op};
  OK(seqfeed_txn_stage(txn, &empty, &seqno));
  CHECK(seqno == 2);
  OK(seqfeed_txn_abort(txn));

  FAILS(seqfeed_txn_begin(host.engine, 65536, &txn), SEQFEED_ERR_NO_PARTITION, "65536");
  FAILS(seqfeed_partition_delete(host.engine, 65536), SEQFEED_ERR_NO_PARTITION, "65536");
  FAILS(seqfeed_partition_reopen(host.engine, PARTITIONS), SEQFEED_ERR_NO_PARTITION, "has 2");
  host_close(&host);
}

static void a_bad_request_is_refused(void) {
  test_host host = host_open();
  seqfeed_subscription* feed = subscribe(&host, first_partition(0));
  const saved_position saved = save(feed, 0);
  seqfeed_bytes bytes;
  FAILS(seqfeed_subscription_position(feed, 1, &bytes), SEQFEED_ERR_NO_PARTITION, "not cover");
  OK(seqfeed_subscription_free(feed));
  IS_NULL(seqfeed_subscribe(host.engine, NULL, &feed), "request");

  const seqfeed_bytes twice[] = {bytes_of(&saved), bytes_of(&saved)};
  const seqfeed_bytes cut = {saved.bytes, saved.len - 1};
  const uint32_t unknown = PARTITIONS;
  const uint64_t until = 1;
  const size_t size = sizeof(seqfeed_request);
  const struct {
    seqfeed_request request;
    seqfeed_status status;
    const char* message;
  } cases[] = {
      {{.size = size, .flags = 64}, SEQFEED_ERR_INVALID, "0x40"},
      {{.size = size, .position_count = 1}, SEQFEED_ERR_NULL, "request.positions"},
      {{.size = size, .partition_count = 1}, SEQFEED_ERR_NULL, "request.partitions"},
      {{.size = size, .partition_count = 1025}, SEQFEED_ERR_TOO_LARGE, "request.partitions"},
      {{.size = size, .collection_count = SIZE_MAX}, SEQFEED_ERR_TOO_LARGE, "request.collections"},
      {{.size = size, .key_prefix = {"", 16385}}, SEQFEED_ERR_TOO_LARGE, "request.key_prefix"},
      {{.size = size, .until = &until}, SEQFEED_ERR_INVALID, "needs `request.partitions`"},
      {{.size = size, .positions = &cut, .position_count = 1}, SEQFEED_ERR_DAMAGED, "checksum"},
      {{.size = size, .positions = twice, .position_count = 2}, SEQFEED_ERR_INVALID, "two"},
      {{.size = size, .positions = twice, .position_count = 1, .flags = SEQFEED_FROM_NOW},
       SEQFEED_ERR_INVALID,
       "takes no positions"},
      {{.size = size, .partitions = &unknown, .partition_count = 1},
       SEQFEED_ERR_NO_PARTITION,
       "no partition 2"},
  };
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
    FAILS(seqfeed_subscribe(host.engine, &cases[i].request, &feed), cases[i].status,
          cases[i].message);
  }
  host_close(&host);
}

static void subscriptions_are_limited(void) {
  test_host host = {.store = store_new()};
  const seqfeed_store store = store_callbacks(host.store);
  const seqfeed_config config = {.size = sizeof config, .max_subscriptions = 1};
  OK(seqfeed_engine_open(&store, &config, &host.engine));
  const seqfeed_request request = first_partition(0);
  seqfeed_subscription* feed = subscribe(&host, request);
  seqfeed_subscription* second;
  FAILS(seqfeed_subscribe(host.engine, &request, &second), SEQFEED_ERR_TOO_MANY, "has 1");
  OK(seqfeed_subscription_free(feed));
  OK(seqfeed_subscription_free(subscribe(&host, request)));
  host_close(&host);
}

void argument_tests(void) {
  RUN(a_null_handle_is_an_error);
  RUN(a_bad_output_loses_nothing);
  RUN(open_checks_its_structs);
  RUN(a_struct_of_the_wrong_size_is_refused);
  RUN(purge_and_clear_are_optional);
  RUN(a_refused_change_leaves_the_transaction_as_it_was);
  RUN(a_bad_request_is_refused);
  RUN(subscriptions_are_limited);
}
