// Tests of every version and old values.
#include "check.h"
#include "feed_host.h"

static seqfeed_version next_version(seqfeed_batch* batch, const char* value) {
  seqfeed_change change = {.size = sizeof change};
  seqfeed_version version = {.size = sizeof version};
  OK(seqfeed_batch_next_version(batch, &change, &version));
  CHECK(compare(change.value, text(value)) == 0);
  return version;
}

static void missing_versions_are_accepted_and_the_rest_have_old_values(void) {
  feed_host host = feed_open();
  feed_commit(&host, put("a", "1"));
  feed_commit(&host, put("b", "2"));
  const seqfeed_request request = first_partition(SEQFEED_EVERY_VERSION);
  seqfeed_subscription* reader;
  FAILS(seqfeed_subscribe(host.engine, &request, &reader), SEQFEED_ERR_NO_HISTORY, "newest");

  host.options.keep_history_bytes = 1 << 20;
  host.options.flags = SEQFEED_KEEP_OLD_VALUES;
  feed_restart(&host);
  const seqfeed_change second = put("c", "4");
  seqfeed_write* write = feed_stage(&host, "main", put("a", "3"));
  OK(seqfeed_write_stage(write, "main", &second, NULL));
  OK(seqfeed_write_commit(write, SEQFEED_SYNCED));

  reader = feed_subscribe(&host, SEQFEED_EVERY_VERSION | SEQFEED_OLD_VALUES);
  seqfeed_event event = expect(reader, SEQFEED_EVENT_MISSING_VERSIONS);
  CHECK(event.seqno == 2);
  FAILS(seqfeed_recv(reader, 0, &event), SEQFEED_ERR_MISSING_VERSIONS, "through 2");
  CHECK(event.seqno == 2);
  IS_NULL(seqfeed_accept_missing_versions(NULL), "subscription");
  OK(seqfeed_accept_missing_versions(reader));

  event = expect(reader, SEQFEED_EVENT_BATCH);
  CHECK(event.compacted && next_version(event.batch, "2").old_state == SEQFEED_OLD_UNKNOWN);
  OK(seqfeed_batch_free(event.batch));

  event = expect(reader, SEQFEED_EVENT_BATCH);
  CHECK(!event.compacted && event.consistent);
  seqfeed_change change = {.size = sizeof change};
  IS_NULL(seqfeed_batch_next_version(event.batch, &change, NULL), "version");
  seqfeed_version version = next_version(event.batch, "3");
  CHECK(version.old_state == SEQFEED_OLD_PRESENT && !version.ends_transaction);
  CHECK(compare(version.old_value, text("1")) == 0);
  version = next_version(event.batch, "4");
  CHECK(version.old_state == SEQFEED_OLD_ABSENT && version.ends_transaction);
  CHECK(seqfeed_batch_next_version(event.batch, &change, &version) == SEQFEED_DONE);
  OK(seqfeed_batch_free(event.batch));
  OK(seqfeed_subscription_free(reader));

  OK(seqfeed_feed_close(host.feed));
  host.feed = NULL;
  host.options.keep_history_bytes = host.options.flags = 0;
  FAILS(feed_attach(&host), SEQFEED_ERR_INVALID, "keeps history");
  host.options.flags = SEQFEED_DROP_HISTORY;
  OK(feed_attach(&host));
  feed_close(&host);
}

void version_tests(void) { RUN(missing_versions_are_accepted_and_the_rest_have_old_values); }
