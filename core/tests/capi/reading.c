// Tests of requests, positions, rollbacks and the ends of streams.
#include "check.h"
#include "host.h"

static void a_wait_can_time_out(void) {
  test_host host = host_open();
  seqfeed_subscription* feed = subscribe(&host, first_partition(0));
  seqfeed_event event = {.size = sizeof event, .kind = SEQFEED_EVENT_BATCH};
  CHECK(seqfeed_recv(feed, 1, &event) == SEQFEED_TIMEOUT);
  CHECK(event.kind == SEQFEED_EVENT_NONE && event.batch == NULL);
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

static void a_backfill_resumes_from_every_position(void) {
  test_host host = host_open();
  fill(&host, 100);
  host_restart(&host);
  seqfeed_subscription* feed = subscribe(&host, first_partition(0));
  uint64_t seqno = 0;
  int batches = 0;
  for (bool consistent = false; !consistent; batches++) {
    const seqfeed_event event = expect(feed, SEQFEED_EVENT_BATCH);
    seqfeed_change change = {.size = sizeof change};
    while (seqfeed_batch_next(event.batch, &change) == SEQFEED_OK) CHECK(change.seqno == ++seqno);
    seqfeed_bytes position;
    seqfeed_position_info info = {.size = sizeof info};
    OK(seqfeed_batch_position(event.batch, &position));
    OK(seqfeed_position_describe(position, &info));
    CHECK(info.seqno == seqno && event.seqno == seqno && info.consistent == event.consistent);
    consistent = event.consistent;

    const saved_position saved = save(feed, 0);
    CHECK(saved.len == position.len && memcmp(saved.bytes, position.data, saved.len) == 0);
    OK(seqfeed_batch_free(event.batch));
    OK(seqfeed_subscription_free(feed));
    feed = subscribe_at(&host, &saved);
  }
  CHECK(seqno == 100 && batches > 1);
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

static void a_quiet_partition_has_a_position(void) {
  test_host host = host_open();
  commit(&host, 1, put("old", "1"), SEQFEED_SYNCED);
  const seqfeed_request request = {.size = sizeof request, .flags = SEQFEED_FROM_NOW};
  seqfeed_subscription* feed = subscribe(&host, request);
  const saved_position saved = save(feed, 1);
  seqfeed_position_info info = {.size = sizeof info};
  OK(seqfeed_position_describe(bytes_of(&saved), &info));
  CHECK(info.partition == 1 && info.seqno == 1 && info.consistent);

  commit(&host, 1, put("new", "2"), SEQFEED_SYNCED);
  expect_changes(feed, "new=2@2 ");
  const saved_position moved = save(feed, 1);
  OK(seqfeed_position_describe(bytes_of(&moved), &info));
  CHECK(info.seqno == 2);
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

static void a_position_from_a_later_release_is_named(void) {
  // These bytes are the kind, format 3, and the CRC-32 of those two.
  const unsigned char newer[] = {'P', 3, 0x62, 0x6b, 0x1e, 0x11};
  seqfeed_position_info info = {.size = sizeof info};
  FAILS(seqfeed_position_describe((seqfeed_bytes){newer, sizeof newer}, &info),
        SEQFEED_ERR_NEWER_FORMAT, "format 3");
}

static void filters_narrow_a_stream(void) {
  test_host host = host_open();
  const uint32_t collection = 8;
  const char* const keys[] = {"user:a", "order:b", "user:c", "user:a"};
  for (int i = 0; i < 4; i++) {
    seqfeed_change change = put(keys[i], "v");
    change.collection = i == 2 ? 0 : collection;
    commit(&host, 0, change, SEQFEED_SYNCED);
  }
  seqfeed_request request = first_partition(SEQFEED_LATEST_ONLY);
  request.key_prefix = text("user:");
  request.collections = &collection;
  request.collection_count = 1;
  seqfeed_subscription* feed = subscribe(&host, request);
  expect_changes(feed, "user:a=v@4 ");

  const saved_position saved = save(feed, 0);
  const seqfeed_bytes position = bytes_of(&saved);
  const seqfeed_request wider = {.size = sizeof wider, .positions = &position, .position_count = 1};
  OK(seqfeed_subscription_free(feed));
  FAILS(seqfeed_subscribe(host.engine, &wider, &feed), SEQFEED_ERR_POSITION, "narrower filter");
  host_close(&host);
}

static void expect_reached(const test_host* host, seqfeed_request request, const char* changes,
                           uint64_t seqno) {
  seqfeed_subscription* feed = subscribe(host, request);
  expect_changes(feed, changes);
  const seqfeed_event end = expect(feed, SEQFEED_EVENT_END);
  CHECK(end.end_reason == SEQFEED_END_REACHED && end.seqno == seqno && end.consistent);
  CHECK(poll_once(feed) == SEQFEED_DONE);
  OK(seqfeed_subscription_free(feed));
}

static void a_bounded_stream_ends(void) {
  test_host host = host_open();
  fill(&host, 2);
  expect_reached(&host, first_partition(SEQFEED_UNTIL_NOW), "key0=value@1 key1=value@2 ", 2);
  const uint64_t until = 1;
  seqfeed_request request = first_partition(0);
  request.until = &until;
  expect_reached(&host, request, "key0=value@1 ", 1);
  host_close(&host);
}

static void a_deleted_partition_ends_its_stream(void) {
  test_host host = host_open();
  seqfeed_subscription* feed = subscribe(&host, (seqfeed_request){.size = sizeof(seqfeed_request)});
  commit(&host, 1, put("old", "1"), SEQFEED_SYNCED);
  expect_changes(feed, "old=1@1 ");
  FAILS(seqfeed_partition_create(host.engine, 1), SEQFEED_ERR_EXISTS, "exists");
  OK(seqfeed_partition_delete(host.engine, 1));
  const seqfeed_event end = expect(feed, SEQFEED_EVENT_END);
  CHECK(end.partition == 1 && end.end_reason == SEQFEED_END_DELETED);
  seqfeed_txn* txn;
  FAILS(seqfeed_txn_begin(host.engine, 1, &txn), SEQFEED_ERR_NO_PARTITION, "does not exist");

  OK(seqfeed_partition_create(host.engine, 1));
  commit(&host, 1, put("new", "1"), SEQFEED_SYNCED);
  expect_changes(feed, "new=1@1 ");
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

static void a_crash_rolls_back_a_reader_of_buffered_changes(void) {
  test_host host = host_open();
  seqfeed_subscription* feed = subscribe(&host, first_partition(SEQFEED_INCLUDE_BUFFERED));
  commit(&host, 0, put("a", "1"), SEQFEED_SYNCED);
  expect_changes(feed, "a=1@1 ");
  const saved_position safe = save(feed, 0);
  commit(&host, 0, put("lost", "2"), SEQFEED_BUFFERED);
  expect_changes(feed, "lost=2@2 ");
  const saved_position ahead = save(feed, 0);
  FAILS(seqfeed_resume(feed, bytes_of(&safe)), SEQFEED_ERR_POSITION, "not been told");
  OK(seqfeed_subscription_free(feed));

  host_restart(&host);
  commit(&host, 0, put("b", "2"), SEQFEED_SYNCED);
  feed = subscribe_at(&host, &ahead);
  CHECK(expect(feed, SEQFEED_EVENT_ROLLBACK).seqno == 1);
  seqfeed_event event = {.size = sizeof event};
  FAILS(seqfeed_recv(feed, SEQFEED_FOREVER, &event), SEQFEED_ERR_MUST_RESUME, "below seqno 1");
  CHECK(event.kind == SEQFEED_EVENT_NONE && event.seqno == 1);
  FAILS(seqfeed_resume(feed, bytes_of(&ahead)), SEQFEED_ERR_POSITION, "below seqno 1");
  FAILS(seqfeed_resume(feed, text("junk!")), SEQFEED_ERR_DAMAGED, "damaged");
  OK(seqfeed_resume(feed, bytes_of(&safe)));
  expect_changes(feed, "b=2@2 ");
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

static void a_purge_sends_a_reader_back_to_zero(void) {
  test_host host = host_open();
  fill(&host, 2);
  seqfeed_subscription* feed = subscribe(&host, first_partition(SEQFEED_FROM_NOW));
  const saved_position saved = save(feed, 0);
  OK(seqfeed_subscription_free(feed));
  commit(&host, 0, deletion("key0"), SEQFEED_SYNCED);
  host_restart(&host);
  uint64_t purged;
  OK(seqfeed_partition_purge(host.engine, 0, UINT64_MAX, &purged));
  CHECK(purged == 3);

  feed = subscribe_at(&host, &saved);
  CHECK(expect(feed, SEQFEED_EVENT_ROLLBACK).seqno == 0);
  FAILS(seqfeed_start_over(feed, 1), SEQFEED_ERR_POSITION, "not been told");
  OK(seqfeed_start_over(feed, 0));
  expect_changes(feed, "key1=value@2 ");
  OK(seqfeed_subscription_free(feed));
  host_close(&host);
}

void reading_tests(void) {
  RUN(a_wait_can_time_out);
  RUN(a_backfill_resumes_from_every_position);
  RUN(a_quiet_partition_has_a_position);
  RUN(a_position_from_a_later_release_is_named);
  RUN(filters_narrow_a_stream);
  RUN(a_bounded_stream_ends);
  RUN(a_deleted_partition_ends_its_stream);
  RUN(a_crash_rolls_back_a_reader_of_buffered_changes);
  RUN(a_purge_sends_a_reader_back_to_zero);
}
