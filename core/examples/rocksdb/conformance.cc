// Runs the conformance suite on the map. The library must have the feature `testing`.
#include <iostream>

#include "rocks_map.h"

int main() {
  seqfeed_map_harness harness{};
  harness.size = sizeof harness;
  harness.open = [](void* /*context*/, const char* folder, seqfeed_map* map) {
    try {
      rocksdb::Options options;
      // Writes then reach the files only at a sync, so the suite's copy of them shows a missing
      // one.
      options.manual_wal_flush = true;
      *map = (new RocksMap(folder, options))->Callbacks();
      return SEQFEED_OK;
    } catch (const std::exception& error) {
      return seqfeed_store_fail(error.what());
    }
  };
  harness.close = [](void* map) { delete static_cast<RocksMap*>(map); };
  const bool conforms = seqfeed_check_map(&harness) == SEQFEED_OK;
  std::cout << (conforms ? "the map conforms" : seqfeed_error_message()) << '\n';
  return conforms ? 0 : 1;
}
