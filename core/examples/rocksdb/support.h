// What the programs here share: owning handles, exceptions, and short ways to write and subscribe.
#pragma once

#include "rocks_map.h"

inline void Require(bool holds, const std::string& failure) {
  if (!holds) throw std::runtime_error(failure);
}

// Throws an error, and passes any other status on.
inline seqfeed_status Check(seqfeed_status status) {
  if (status < 0) throw std::runtime_error(seqfeed_error_message());
  return status;
}

inline void Check(const rocksdb::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

// A struct of seqfeed's, zeroed and with its size set.
template <typename T>
T Sized() {
  T value{};
  value.size = sizeof value;
  return value;
}

template <typename T>
using Handle = std::unique_ptr<T, seqfeed_status (*)(T*)>;

// Feeds the default column family. Declare the result after `map`, so that it is closed first.
inline Handle<seqfeed_feed> Attach(RocksMap& map) {
  const seqfeed_map callbacks = map.Callbacks();
  const auto config = Sized<seqfeed_config>();
  const char* const table = "default";
  auto options = Sized<seqfeed_options>();
  options.tables = &table;
  options.table_count = 1;
  seqfeed_feed* feed = nullptr;
  Check(seqfeed_feed_attach(&callbacks, &config, &options, &feed));
  return {feed, seqfeed_feed_close};
}

// Commits what `fill` stages, or aborts if it throws.
template <typename Fill>
void Commit(const seqfeed_feed* feed, seqfeed_durability durability, const Fill& fill) {
  seqfeed_write* begun = nullptr;
  Check(seqfeed_write_begin(feed, &begun));
  Handle<seqfeed_write> write(begun, seqfeed_write_abort);
  fill(begun);
  Check(seqfeed_write_commit(write.release(), durability));
}

inline void Stage(seqfeed_write* write, seqfeed_op op, rocksdb::Slice key, rocksdb::Slice value) {
  auto change = Sized<seqfeed_change>();
  change.op = op;
  change.key = ToBytes(key);
  change.value = ToBytes(value);
  Check(seqfeed_write_stage(write, "default", &change, nullptr));
}

// `position` is a saved one, or empty for the start.
inline Handle<seqfeed_subscription> Subscribe(const seqfeed_feed* feed, uint64_t flags,
                                              seqfeed_bytes position = {}) {
  auto request = Sized<seqfeed_request>();
  request.flags = flags;
  request.positions = &position;
  request.position_count = position.len > 0 ? 1 : 0;
  const seqfeed_engine* engine = nullptr;
  seqfeed_subscription* subscription = nullptr;
  Check(seqfeed_feed_engine(feed, &engine));
  Check(seqfeed_subscribe(engine, &request, &subscription));
  return {subscription, seqfeed_subscription_free};
}
