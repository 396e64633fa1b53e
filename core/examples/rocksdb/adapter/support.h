// Owning handles, exceptions and byte views over the two libraries.
#pragma once

#include <rocksdb/status.h>

#include <memory>
#include <stdexcept>
#include <string_view>

#include "seqfeed.h"

namespace rocksfeed {

struct Release {
  void operator()(seqfeed_engine* engine) const { seqfeed_engine_free(engine); }
  void operator()(seqfeed_subscription* feed) const { seqfeed_subscription_free(feed); }
  void operator()(seqfeed_batch* batch) const { seqfeed_batch_free(batch); }
  void operator()(seqfeed_sync_point* point) const { seqfeed_sync_point_free(point); }
  // The one outcome that is right whatever the store has done.
  void operator()(seqfeed_txn* txn) const { seqfeed_txn_abandon(txn); }
};

template <typename T>
using Handle = std::unique_ptr<T, Release>;

// Throws an error, and passes any other status on.
inline seqfeed_status Check(seqfeed_status status) {
  if (status < 0) throw std::runtime_error(seqfeed_error_message());
  return status;
}

inline void Check(const rocksdb::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

inline seqfeed_bytes ToBytes(std::string_view text) { return {text.data(), text.size()}; }

inline std::string_view ToView(seqfeed_bytes bytes) {
  return {static_cast<const char*>(bytes.data), bytes.len};
}

// A struct of seqfeed's, zeroed and with its size set.
template <typename T>
T Sized() {
  T value{};
  value.size = sizeof value;
  return value;
}

}  // namespace rocksfeed
