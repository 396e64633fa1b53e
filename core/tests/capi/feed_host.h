// A feed on the test map, and short ways to write to it.
#ifndef FEED_HOST_H
#define FEED_HOST_H

#include "host.h"
#include "map.h"

// A test may change the three structs before it attaches.
typedef struct {
  test_map* map;
  seqfeed_map callbacks;
  seqfeed_config config;
  seqfeed_options options;
  seqfeed_feed* feed;
  const seqfeed_engine* engine;
} feed_host;

// Returns a host that is to feed the table "main", in one partition.
feed_host feed_new(void);
seqfeed_status feed_attach(feed_host* host);
feed_host feed_open(void);
// Attaches again, so that all that was written is only in the map.
void feed_restart(feed_host* host);
void feed_close(feed_host* host);

// Begins a write, and stages `change` to the table.
seqfeed_write* feed_stage(const feed_host* host, const char* table_name, seqfeed_change change);
// Commits `change` to "main", synced.
void feed_commit(const feed_host* host, seqfeed_change change);
seqfeed_subscription* feed_subscribe(const feed_host* host, uint64_t flags);
// Checks all that a new subscriber gets, as `expect_changes` does.
void feed_expect_all(const feed_host* host, const char* expected);

#endif
