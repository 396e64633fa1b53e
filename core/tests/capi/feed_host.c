#include "feed_host.h"

#include "check.h"

feed_host feed_new(void) {
  static const char* const tables[] = {"main"};
  test_map* map = map_new();
  feed_host host = {
      .map = map,
      .callbacks = map_callbacks(map),
      .config = small_config(),
      .options = {.size = sizeof(seqfeed_options), .tables = tables, .table_count = 1}};
  host.config.partitions = 1;
  return host;
}

seqfeed_status feed_attach(feed_host* host) {
  const seqfeed_status status =
      seqfeed_feed_attach(&host->callbacks, &host->config, &host->options, &host->feed);
  if (status == SEQFEED_OK) return seqfeed_feed_engine(host->feed, &host->engine);
  CHECK(host->feed == NULL && host->map->open_snapshots == 0);
  return status;
}

feed_host feed_open(void) {
  feed_host host = feed_new();
  OK(feed_attach(&host));
  return host;
}

void feed_restart(feed_host* host) {
  OK(seqfeed_feed_close(host->feed));
  map_crash(host->map);
  OK(feed_attach(host));
}

void feed_close(feed_host* host) {
  OK(seqfeed_feed_close(host->feed));
  map_free(host->map);
}

seqfeed_write* feed_stage(const feed_host* host, const char* table_name, seqfeed_change change) {
  seqfeed_write* write;
  OK(seqfeed_write_begin(host->feed, &write));
  OK(seqfeed_write_stage(write, table_name, &change, NULL));
  return write;
}

void feed_commit(const feed_host* host, seqfeed_change change) {
  OK(seqfeed_write_commit(feed_stage(host, "main", change), SEQFEED_SYNCED));
}

seqfeed_subscription* feed_subscribe(const feed_host* host, uint64_t flags) {
  const seqfeed_request request = first_partition(flags);
  seqfeed_subscription* subscription;
  OK(seqfeed_subscribe(host->engine, &request, &subscription));
  return subscription;
}

void feed_expect_all(const feed_host* host, const char* expected) {
  seqfeed_subscription* subscription = feed_subscribe(host, SEQFEED_UNTIL_NOW);
  expect_changes(subscription, expected);
  seqfeed_event event = {.size = sizeof event};
  seqfeed_change change = {.size = sizeof change};
  // Empty batches may follow, to move the position.
  while (seqfeed_recv(subscription, DEADLINE_MS, &event) == SEQFEED_OK && event.batch != NULL) {
    CHECK(seqfeed_batch_next(event.batch, &change) == SEQFEED_DONE);
    OK(seqfeed_batch_free(event.batch));
  }
  CHECK(event.end_reason == SEQFEED_END_REACHED);
  OK(seqfeed_subscription_free(subscription));
}
