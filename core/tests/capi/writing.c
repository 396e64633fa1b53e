// Tests of the three outcomes of a commit, and of the durable watermark.
#include "check.h"
#include "host.h"

static void a_transaction_is_unseen_until_it_is_published(void) {
  test_host host = host_open();
  seqfeed_subscription* feed = subscribe(&host, first_partition(0));
  seqfeed_change first = put("a", "1");
  seqfeed_change second = deletion("b");
  second.seqno = 10;
  seqfeed_txn* txn = stage(&host, 0, &first);
  OK(seqfeed_txn_stage(txn, &second, &second.seqno));
  store_commit(host.store, 0, &first, 1, SEQFEED_SYNCED);
  store_commit(host.store, 0, &second, 1, SEQFEED_SYNCED);

  seqfeed_txn* overlapping;
  FAILS(seqfeed_txn_begin(host.engine, 0, &overlapping), SEQFEED_ERR_BUSY, "order its writers");
  CHECK(poll_once(feed) == SEQFEED_TIMEOUT);
  OK(seqfeed_txn_publish(txn, SEQFEED_SYNCED));
  expect_changes(feed, "a=1@1 -b@10 ");
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

static void metadata_is_carried(void) {
  test_host host = host_open();
  seqfeed_subscription* feed = subscribe(&host, first_partition(0));
  seqfeed_change change = deletion("a");
  change.op = SEQFEED_OP_EXPIRE;
  change.collection = 8;
  change.cas = 9;
  change.revision = 10;
  change.flags = 11;
  change.expiry = 12;
  change.datatype = 1;
  commit(&host, 0, change, SEQFEED_SYNCED);

  seqfeed_batch* batch = expect(feed, SEQFEED_EVENT_BATCH).batch;
  seqfeed_change got = {.size = sizeof got};
  OK(seqfeed_batch_next(batch, &got));
  CHECK(got.op == SEQFEED_OP_EXPIRE && got.collection == 8 && got.cas == 9 && got.revision == 10);
  CHECK(got.flags == 11 && got.expiry == 12 && got.datatype == 1);
  OK(seqfeed_batch_free(batch));
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

static void an_abort_frees_its_seqnos(void) {
  test_host host = host_open();
  seqfeed_subscription* feed = subscribe(&host, first_partition(0));
  seqfeed_change change = put("never", "1");
  OK(seqfeed_txn_abort(stage(&host, 0, &change)));
  commit(&host, 0, put("a", "1"), SEQFEED_SYNCED);
  expect_changes(feed, "a=1@1 ");
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

static void the_store_decides_an_abandoned_transaction(void) {
  test_host host = host_open();
  seqfeed_subscription* feed = subscribe(&host, first_partition(0));
  seqfeed_change lost = put("lost", "1");
  OK(seqfeed_txn_abandon(stage(&host, 0, &lost)));
  OK(seqfeed_partition_wait_for_recovery(host.engine, 0, DEADLINE_MS));

  seqfeed_change kept = put("kept", "1");
  seqfeed_txn* txn = stage(&host, 0, &kept);
  store_commit(host.store, 0, &kept, 1, SEQFEED_BUFFERED);
  // Holding the store's lock holds up the recovery.
  pthread_mutex_lock(&host.store->lock);
  OK(seqfeed_txn_abandon(txn));
  FAILS(seqfeed_txn_begin(host.engine, 0, &txn), SEQFEED_ERR_RECOVERING, "recovering");
  CHECK(seqfeed_partition_wait_for_recovery(host.engine, 0, 1) == SEQFEED_ERR_RECOVERING);
  pthread_mutex_unlock(&host.store->lock);
  OK(seqfeed_partition_wait_for_recovery(host.engine, 0, SEQFEED_FOREVER));

  commit(&host, 0, put("next", "1"), SEQFEED_SYNCED);
  expect_changes(feed, "kept=1@1 next=1@2 ");
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

static void a_bad_durability_loses_no_commit(void) {
  test_host host = host_open();
  seqfeed_subscription* feed = subscribe(&host, first_partition(0));
  seqfeed_change change = put("a", "1");
  seqfeed_txn* txn = stage(&host, 0, &change);
  store_commit(host.store, 0, &change, 1, SEQFEED_SYNCED);
  FAILS(seqfeed_txn_publish(txn, 77), SEQFEED_ERR_INVALID, "77 is not a seqfeed_durability");
  expect_changes(feed, "a=1@1 ");
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

static void buffered_changes_wait_for_the_watermark(void) {
  test_host host = host_open();
  seqfeed_subscription* careful = subscribe(&host, first_partition(0));
  seqfeed_subscription* eager = subscribe(&host, first_partition(SEQFEED_INCLUDE_BUFFERED));
  seqfeed_sync_point *point, *failed;
  commit(&host, 0, put("a", "1"), SEQFEED_BUFFERED);
  OK(seqfeed_sync_point_take(host.engine, 0, &point));
  commit(&host, 0, put("b", "2"), SEQFEED_BUFFERED);
  OK(seqfeed_sync_point_take(host.engine, 0, &failed));
  OK(seqfeed_sync_point_free(failed));
  expect_changes(eager, "a=1@1 b=2@2 ");
  CHECK(poll_once(careful) == SEQFEED_TIMEOUT);

  OK(seqfeed_sync_point_mark_durable(point));
  expect_changes(careful, "a=1@1 ");
  CHECK(poll_once(careful) == SEQFEED_TIMEOUT);
  uint64_t high, durable, purged;
  OK(seqfeed_partition_seqnos(host.engine, 0, &high, &durable));
  OK(seqfeed_partition_purge(host.engine, 0, high, &purged));
  CHECK(high == 2 && durable == 1 && purged == 1);
  OK(seqfeed_subscription_free(careful));
  OK(seqfeed_subscription_free(eager));
  host_close(&host);
}

static void a_failed_sync_ends_the_streams_that_wait_for_it(void) {
  test_host host = host_open();
  seqfeed_subscription* feed = subscribe(&host, first_partition(0));
  seqfeed_sync_point* point;
  seqfeed_event event = {.size = sizeof event};
  commit(&host, 0, put("a", "1"), SEQFEED_BUFFERED);
  OK(seqfeed_sync_point_take(host.engine, 0, &point));
  FAILS(seqfeed_sync_point_mark_failed(point, NULL), SEQFEED_ERR_NULL, "message");
  OK(seqfeed_sync_point_take(host.engine, 0, &point));
  OK(seqfeed_sync_point_mark_failed(point, "the disk is gone"));
  FAILS(seqfeed_recv(feed, DEADLINE_MS, &event), SEQFEED_ERR_STORE, "the disk is gone");
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

void writing_tests(void) {
  RUN(a_transaction_is_unseen_until_it_is_published);
  RUN(metadata_is_carried);
  RUN(an_abort_frees_its_seqnos);
  RUN(the_store_decides_an_abandoned_transaction);
  RUN(a_bad_durability_loses_no_commit);
  RUN(buffered_changes_wait_for_the_watermark);
  RUN(a_failed_sync_ends_the_streams_that_wait_for_it);
}
