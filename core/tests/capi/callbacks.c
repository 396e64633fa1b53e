// Tests of callbacks that fail, or break their contract.
#include "check.h"
#include "host.h"

static void expect_open_to_fail(test_store* store, seqfeed_status status, const char* message) {
  const seqfeed_store callbacks = store_callbacks(store);
  const seqfeed_config config = small_config();
  seqfeed_engine* engine;
  FAILS(seqfeed_engine_open(&callbacks, &config, &engine), status, message);
  CHECK(engine == NULL && store->open_views == 0);
}

static void a_failing_callback_fails_the_open(void) {
  const char* const callbacks[] = {"load_state", "sync", "open_view", "save_state"};
  test_store* store = store_new();
  for (size_t i = 0; i < sizeof callbacks / sizeof *callbacks; i++) {
    store->failing = callbacks[i];
    expect_open_to_fail(store, SEQFEED_ERR_STORE, callbacks[i]);
    CHECK(strstr(seqfeed_error_message(), "the disk is on fire") != NULL);
  }
  // The last error's message must not be taken for this one's.
  store->failing = "load_state";
  store->quirk = FAILS_WITHOUT_A_MESSAGE;
  expect_open_to_fail(store, SEQFEED_ERR_STORE, "`load_state` returned 12345");
  store_free(store);
}

static void a_bad_state_fails_the_open(void) {
  test_host host = host_open();
  OK(seqfeed_engine_free(host.engine));
  host.store->quirk = LOAD_IGNORES_A_REPEATED_STATE;
  expect_open_to_fail(host.store, SEQFEED_ERR_STORE, "partition 0 has two states");
  host.store->quirk = NO_QUIRK;
  host.store->states[1][3] ^= 1;
  expect_open_to_fail(host.store, SEQFEED_ERR_DAMAGED, "partition 1");
  store_free(host.store);
}

static void a_bad_backfill_ends_only_its_stream(void) {
  const struct {
    const char* failing;
    store_quirk quirk;
    const char* message;
  } cases[] = {
      {"open_view", NO_QUIRK, "in `open_view`, the disk is on fire"},
      {"scan", NO_QUIRK, "in `scan`, the disk is on fire"},
      {"scan", FAILS_WITHOUT_A_MESSAGE, "`scan` returned 12345"},
      {NULL, SCAN_IGNORES_A_BAD_CHANGE, "99 is not a seqfeed_op"},
      {NULL, SCAN_REPEATS_A_SEQNO, "seqno 1 after 1"},
      {NULL, SCAN_IS_FULL_OF_NOTHING, "neither ended nor gave a change"},
  };
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
    test_host host = host_open();
    commit(&host, 1, put("a", "1"), SEQFEED_SYNCED);
    host_restart(&host);
    host.store->failing = cases[i].failing;
    host.store->quirk = cases[i].quirk;
    const seqfeed_request request = {.size = sizeof request};
    seqfeed_subscription* feed = subscribe(&host, request);
    seqfeed_event event = {.size = sizeof event};
    FAILS(seqfeed_recv(feed, DEADLINE_MS, &event), SEQFEED_ERR_STORE, cases[i].message);
    CHECK(event.kind == SEQFEED_EVENT_NONE && event.partition == 1);
    commit(&host, 0, put("b", "2"), SEQFEED_SYNCED);
    expect_changes(feed, "b=2@1 ");
    OK(seqfeed_subscription_free(feed));
    host_close(&host);
  }
}

static void a_scan_that_ignores_a_full_chunk_loses_nothing(void) {
  test_host host = host_open();
  fill(&host, 100);
  host_restart(&host);
  host.store->quirk = SCAN_IGNORES_A_FULL_CHUNK;
  seqfeed_subscription* feed = subscribe(&host, first_partition(0));
  uint64_t seqno = 0;
  for (bool consistent = false; !consistent;) {
    const seqfeed_event event = expect(feed, SEQFEED_EVENT_BATCH);
    seqfeed_change change = {.size = sizeof change};
    while (seqfeed_batch_next(event.batch, &change) == SEQFEED_OK) CHECK(change.seqno == ++seqno);
    consistent = event.consistent;
    OK(seqfeed_batch_free(event.batch));
  }
  CHECK(seqno == 100);
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

static void a_failed_recovery_fences_the_partition(void) {
  test_host host = host_open();
  seqfeed_subscription* feed = subscribe(&host, first_partition(0));
  seqfeed_change change = put("a", "1");
  seqfeed_txn* txn = stage(&host, 0, &change);
  host.store->failing = "sync";
  OK(seqfeed_txn_abandon(txn));
  FAILS(seqfeed_partition_wait_for_recovery(host.engine, 0, DEADLINE_MS), SEQFEED_ERR_FENCED,
        "the disk is on fire");
  FAILS(seqfeed_txn_begin(host.engine, 0, &txn), SEQFEED_ERR_FENCED, "the disk is on fire");
  FAILS(poll_once(feed), SEQFEED_ERR_STORE, "the disk is on fire");
  FAILS(seqfeed_partition_reopen(host.engine, 0), SEQFEED_ERR_STORE, "the disk is on fire");

  host.store->failing = NULL;
  OK(seqfeed_partition_reopen(host.engine, 0));
  commit(&host, 0, put("b", "1"), SEQFEED_SYNCED);
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

static void a_failed_purge_or_clear_is_reported(void) {
  test_host host = host_open();
  uint64_t purged;
  host.store->failing = "purge";
  FAILS(seqfeed_partition_purge(host.engine, 0, 1, &purged), SEQFEED_ERR_STORE, "in `purge`");
  host.store->failing = "clear";
  FAILS(seqfeed_partition_delete(host.engine, 0), SEQFEED_ERR_STORE, "in `clear`");
  host_close(&host);
}

void callback_tests(void) {
  RUN(a_failing_callback_fails_the_open);
  RUN(a_bad_state_fails_the_open);
  RUN(a_bad_backfill_ends_only_its_stream);
  RUN(a_scan_that_ignores_a_full_chunk_loses_nothing);
  RUN(a_failed_recovery_fences_the_partition);
  RUN(a_failed_purge_or_clear_is_reported);
}
