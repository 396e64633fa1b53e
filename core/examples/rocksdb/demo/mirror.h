// A subscriber that keeps a copy of the keys in a database of its own.
#pragma once

#include <rocksdb/db.h>

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "seqfeed.h"

using Contents = std::map<std::string, std::string>;

// The keys of `db` that start with `prefix`, less their first `skipped` bytes.
Contents ReadAll(rocksdb::DB& db, std::string_view prefix = "", size_t skipped = 0);

class Mirror {
 public:
  // Told of each event once it has been applied. The event's batch has been read by then.
  using Observer = std::function<void(const seqfeed_event& event, size_t changes)>;

  explicit Mirror(const std::string& path);

  // Goes on from the saved positions until every stream has ended.
  void Follow(const seqfeed_engine* engine, uint64_t flags, const Observer& observe);
  Contents Read() const;

 private:
  size_t Apply(uint32_t partition, seqfeed_batch* batch);
  void Forget(uint32_t partition);

  std::unique_ptr<rocksdb::DB> db_;
};
