// Tests of wakers, as an event loop uses them, and of statistics.
#include <poll.h>
#include <unistd.h>

#include "check.h"
#include "feed_host.h"

// A pipe that gets a "w" for each wake-up, and an "r" for the release.
typedef struct {
  int ends[2];
  // If this is set, `wake` does not return before it has read a byte from it.
  const int* gate;
} signal_pipe;

static void send_byte(int descriptor, char byte) { CHECK(write(descriptor, &byte, 1) == 1); }

// Returns zero if no byte comes in time.
static char next_byte(int descriptor, int timeout_ms) {
  struct pollfd readable = {.fd = descriptor, .events = POLLIN};
  char byte = 0;
  if (poll(&readable, 1, timeout_ms) == 1) CHECK(read(descriptor, &byte, 1) == 1);
  return byte;
}

static void wake(void* context) {
  const signal_pipe* signals = context;
  send_byte(signals->ends[1], 'w');
  if (signals->gate != NULL) CHECK(next_byte(*signals->gate, DEADLINE_MS) != 0);
}

static void release(void* context) { send_byte(((signal_pipe*)context)->ends[1], 'r'); }

static seqfeed_waker waker_for(signal_pipe* signals) {
  CHECK(pipe(signals->ends) == 0);
  return (seqfeed_waker){sizeof(seqfeed_waker), signals, wake, release};
}

static void close_pipe(const int ends[2]) { CHECK(close(ends[0]) == 0 && close(ends[1]) == 0); }

static void a_waker_is_called_once_for_each_empty_poll(void) {
  test_host host = host_open();
  seqfeed_subscription* reader = subscribe(&host, first_partition(0));
  signal_pipe first = {0}, second = {0};
  seqfeed_waker waker = waker_for(&first);
  OK(seqfeed_subscription_set_waker(reader, &waker));
  CHECK(poll_once(reader) == SEQFEED_TIMEOUT && next_byte(first.ends[0], 0) == 0);
  commit(&host, 0, put("a", "1"), SEQFEED_SYNCED);
  commit(&host, 0, put("b", "2"), SEQFEED_SYNCED);
  CHECK(next_byte(first.ends[0], 0) == 'w');
  CHECK(next_byte(first.ends[0], 0) == 0);
  expect_changes(reader, "a=1@1 b=2@2 ");

  seqfeed_event event = {.size = sizeof event};
  CHECK(poll_once(reader) == SEQFEED_TIMEOUT && seqfeed_recv(reader, 1, &event) == SEQFEED_TIMEOUT);
  commit(&host, 0, put("c", "3"), SEQFEED_SYNCED);
  CHECK(next_byte(first.ends[0], 0) == 'w');
  expect_changes(reader, "c=3@3 ");

  waker = waker_for(&second);
  OK(seqfeed_subscription_set_waker(reader, &waker));
  CHECK(poll_once(reader) == SEQFEED_TIMEOUT && next_byte(first.ends[0], 0) == 'r');
  OK(seqfeed_engine_close(host.engine));
  CHECK(next_byte(second.ends[0], DEADLINE_MS) == 'w');
  OK(seqfeed_subscription_free(reader));
  CHECK(next_byte(second.ends[0], DEADLINE_MS) == 'r');
  host_close(&host);
  CHECK(next_byte(first.ends[0], 0) == 0 && next_byte(second.ends[0], 0) == 0);
  close_pipe(first.ends);
  close_pipe(second.ends);
}

static void an_event_loop_reads_a_backfill(void) {
  test_host host = host_open();
  fill(&host, 200);
  host_restart(&host);
  seqfeed_subscription* reader = subscribe(&host, first_partition(SEQFEED_UNTIL_NOW));
  signal_pipe signals = {0};
  seqfeed_waker waker = waker_for(&signals);
  waker.release = NULL;
  OK(seqfeed_subscription_set_waker(reader, &waker));
  seqfeed_event event = {.size = sizeof event};
  while (event.kind != SEQFEED_EVENT_END) {
    const seqfeed_status status = seqfeed_recv(reader, 0, &event);
    CHECK(status == SEQFEED_OK || next_byte(signals.ends[0], DEADLINE_MS) == 'w');
    if (event.batch != NULL) OK(seqfeed_batch_free(event.batch));
  }
  CHECK(event.seqno == 200);
  OK(seqfeed_subscription_free(reader));
  host_close(&host);
  close_pipe(signals.ends);
}

static void* commit_one(void* host) {
  commit(host, 0, put("a", "1"), SEQFEED_SYNCED);
  return NULL;
}

static void a_waker_is_released_only_after_its_last_call(void) {
  test_host host = host_open();
  seqfeed_subscription* reader = subscribe(&host, first_partition(0));
  int gate[2];
  CHECK(pipe(gate) == 0);
  signal_pipe signals = {.gate = &gate[0]};
  const seqfeed_waker waker = waker_for(&signals);
  OK(seqfeed_subscription_set_waker(reader, &waker));
  CHECK(poll_once(reader) == SEQFEED_TIMEOUT);
  pthread_t writer;
  CHECK(pthread_create(&writer, NULL, commit_one, &host) == 0);
  CHECK(next_byte(signals.ends[0], DEADLINE_MS) == 'w');
  OK(seqfeed_subscription_free(reader));
  CHECK(next_byte(signals.ends[0], 0) == 0);
  send_byte(gate[1], 'g');
  CHECK(next_byte(signals.ends[0], DEADLINE_MS) == 'r' && pthread_join(writer, NULL) == 0);
  host_close(&host);
  close_pipe(gate);
  close_pipe(signals.ends);
}

static void a_refused_waker_is_never_called(void) {
  test_host host = host_open();
  seqfeed_subscription* reader = subscribe(&host, first_partition(0));
  signal_pipe signals = {0};
  seqfeed_waker waker = waker_for(&signals);
  IS_NULL(seqfeed_subscription_set_waker(NULL, &waker), "subscription");
  IS_NULL(seqfeed_subscription_set_waker(reader, NULL), "waker");
  waker.wake = NULL;
  IS_NULL(seqfeed_subscription_set_waker(reader, &waker), "waker.wake");
  OK(seqfeed_subscription_free(reader));
  host_close(&host);
  CHECK(next_byte(signals.ends[0], 0) == 0);
  close_pipe(signals.ends);
}

static seqfeed_stats stats_of(const seqfeed_engine* engine) {
  seqfeed_stats stats = {.size = sizeof stats};
  OK(seqfeed_engine_stats(engine, &stats));
  return stats;
}

static void the_statistics_count(void) {
  feed_host host = feed_open();
  seqfeed_stats stats = {0};
  IS_NULL(seqfeed_engine_stats(NULL, &stats), "engine");
  FAILS(seqfeed_engine_stats(host.engine, &stats), SEQFEED_ERR_INVALID, "`stats` has size 0");
  seqfeed_subscription* reader = feed_subscribe(&host, 0);
  const uint64_t syncs = stats_of(host.engine).syncs;
  seqfeed_write* write = feed_stage(&host, "main", put("a", "1"));
  CHECK(stats_of(host.engine).writers_in_line == 1);
  OK(seqfeed_write_commit(write, SEQFEED_SYNCED));
  seqfeed_batch* batch = expect(reader, SEQFEED_EVENT_BATCH).batch;
  stats = stats_of(host.engine);
  CHECK(stats.syncs == syncs + 1 && stats.writers_in_line == 0 && stats.subscriptions == 1);
  CHECK(stats.log_bytes > 0 && stats.pinned_bytes > 0 && stats.holes == 0 && stats.backfills == 0);
  OK(seqfeed_batch_free(batch));

  static const char larger_than_the_log[128 << 10];
  seqfeed_change change = put("b", "");
  change.value = (seqfeed_bytes){larger_than_the_log, sizeof larger_than_the_log};
  feed_commit(&host, change);
  OK(seqfeed_batch_free(expect(reader, SEQFEED_EVENT_BATCH).batch));
  OK(seqfeed_subscription_free(reader));
  stats = stats_of(host.engine);
  CHECK(stats.holes == 1 && stats.backfills == 1 && stats.subscriptions == 0);
  feed_close(&host);
}

void monitoring_tests(void) {
  RUN(a_waker_is_called_once_for_each_empty_poll);
  RUN(an_event_loop_reads_a_backfill);
  RUN(a_waker_is_released_only_after_its_last_call);
  RUN(a_refused_waker_is_never_called);
  RUN(the_statistics_count);
}
