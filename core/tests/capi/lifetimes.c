// Tests of handles that outlive their engine, and of handles on other threads.
#include "check.h"
#include "host.h"

static void a_transaction_outlives_its_engine(void) {
  enum { PUBLISH, ABORT, ABANDON, OUTCOMES };
  for (int outcome = 0; outcome < OUTCOMES; outcome++) {
    test_host host = host_open();
    seqfeed_change change = put("a", "1");
    seqfeed_txn* txn = stage(&host, 0, &change);
    host_close(&host);
    change.seqno = 0;
    OK(seqfeed_txn_stage(txn, &change, &change.seqno));
    CHECK(change.seqno == 2);
    if (outcome == PUBLISH) OK(seqfeed_txn_publish(txn, SEQFEED_SYNCED));
    if (outcome == ABORT) OK(seqfeed_txn_abort(txn));
    if (outcome == ABANDON) OK(seqfeed_txn_abandon(txn));
  }
}

static void a_subscription_and_a_sync_point_outlive_their_engine(void) {
  test_host host = host_open();
  seqfeed_subscription* feed = subscribe(&host, first_partition(0));
  seqfeed_sync_point* point;
  commit(&host, 0, put("a", "1"), SEQFEED_BUFFERED);
  OK(seqfeed_sync_point_take(host.engine, 0, &point));
  host_close(&host);
  OK(seqfeed_sync_point_mark_durable(point));
  expect_changes(feed, "a=1@1 ");
  CHECK(expect(feed, SEQFEED_EVENT_END).end_reason == SEQFEED_END_CLOSED);
  CHECK(poll_once(feed) == SEQFEED_DONE);
  OK(seqfeed_subscription_free(feed));
}

static void a_batch_outlives_all_else(void) {
  test_host host = host_open();
  commit(&host, 0, put("a", "1"), SEQFEED_SYNCED);
  commit(&host, 0, put("b", "2"), SEQFEED_SYNCED);
  seqfeed_subscription* feed = subscribe(&host, first_partition(0));
  seqfeed_batch* batch = expect(feed, SEQFEED_EVENT_BATCH).batch;
  seqfeed_change first = {.size = sizeof first};
  seqfeed_change second = first;
  OK(seqfeed_batch_next(batch, &first));
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
  OK(seqfeed_batch_next(batch, &second));
  CHECK(memcmp(first.key.data, "a", 1) == 0 && memcmp(second.value.data, "2", 1) == 0);
  OK(seqfeed_batch_free(batch));
}

static int open_views(const test_host* host) {
  pthread_mutex_lock(&host->store->lock);
  const int count = host->store->open_views;
  pthread_mutex_unlock(&host->store->lock);
  return count;
}

static void check_that_no_view_is_open(void* host) { CHECK(open_views(host) == 0); }

static void a_host_can_work_while_no_view_is_open(void) {
  test_host host = host_open();
  fill(&host, MANY_ROWS);
  host_restart(&host);
  seqfeed_subscription* feed = subscribe(&host, first_partition(0));
  OK(seqfeed_batch_free(expect(feed, SEQFEED_EVENT_BATCH).batch));
  CHECK(open_views(&host) == 1);
  OK(seqfeed_without_views(host.engine, check_that_no_view_is_open, &host));
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

static void partitions_are_added_only_on_request(void) {
  test_host host = {.store = store_new()};
  const seqfeed_store callbacks = store_callbacks(host.store);
  seqfeed_config config = small_config();
  config.partitions = 1;
  OK(seqfeed_engine_open(&callbacks, &config, &host.engine));
  fill(&host, 1);
  OK(seqfeed_engine_free(host.engine));
  config.partitions = PARTITIONS;
  CHECK(seqfeed_engine_open(&callbacks, &config, &host.engine) != SEQFEED_OK);
  CHECK(strstr(seqfeed_error_message(), "partition") != NULL);
  config.add_partitions = 1;
  OK(seqfeed_engine_open(&callbacks, &config, &host.engine));
  host_close(&host);
}

static void freeing_the_engine_closes_a_parked_view(void) {
  test_host host = host_open();
  fill(&host, MANY_ROWS);
  host_restart(&host);
  seqfeed_subscription* feed = subscribe(&host, first_partition(0));
  OK(seqfeed_batch_free(expect(feed, SEQFEED_EVENT_BATCH).batch));
  CHECK(open_views(&host) == 1);
  // This checks that no view is open, and frees the callbacks' context.
  host_close(&host);

  seqfeed_event event = {.size = sizeof event};
  while (seqfeed_recv(feed, DEADLINE_MS, &event) == SEQFEED_OK) {
    CHECK(event.kind == SEQFEED_EVENT_BATCH && event.compacted && !event.consistent);
    OK(seqfeed_batch_free(event.batch));
  }
  CHECK(strstr(seqfeed_error_message(), "closed before all of partition 0") != NULL);
  OK(seqfeed_subscription_free(feed));
}

static void* read_until_closed(void* feed) {
  CHECK(strcmp(seqfeed_error_message(), "") == 0);
  seqfeed_event event = {.size = sizeof event};
  seqfeed_change change = {.size = sizeof change};
  uint64_t seqno = 0;
  for (;;) {
    OK(seqfeed_recv(feed, SEQFEED_FOREVER, &event));
    if (event.kind != SEQFEED_EVENT_BATCH) break;
    while (seqfeed_batch_next(event.batch, &change) == SEQFEED_OK) CHECK(change.seqno == ++seqno);
    OK(seqfeed_batch_free(event.batch));
  }
  CHECK(event.end_reason == SEQFEED_END_CLOSED && seqno == 20);
  OK(seqfeed_subscription_free(feed));
  return NULL;
}

static void closing_releases_a_reader_on_another_thread(void) {
  test_host host = host_open();
  // The reader checks that this thread's message is not its own.
  CHECK(seqfeed_store_fail("ours") == SEQFEED_ERR_STORE);
  pthread_t reader;
  seqfeed_request request = first_partition(0);
  CHECK(pthread_create(&reader, NULL, read_until_closed, subscribe(&host, request)) == 0);
  fill(&host, 20);
  OK(seqfeed_engine_close(host.engine));
  OK(seqfeed_engine_close(host.engine));
  CHECK(pthread_join(reader, NULL) == 0);

  seqfeed_txn* txn;
  seqfeed_subscription* feed;
  FAILS(seqfeed_txn_begin(host.engine, 0, &txn), SEQFEED_ERR_CLOSED, "closed");
  FAILS(seqfeed_subscribe(host.engine, &request, &feed), SEQFEED_ERR_CLOSED, "closed");
  host_close(&host);
}

void lifetime_tests(void) {
  RUN(a_transaction_outlives_its_engine);
  RUN(a_subscription_and_a_sync_point_outlive_their_engine);
  RUN(a_batch_outlives_all_else);
  RUN(a_host_can_work_while_no_view_is_open);
  RUN(partitions_are_added_only_on_request);
  RUN(freeing_the_engine_closes_a_parked_view);
  RUN(closing_releases_a_reader_on_another_thread);
}
