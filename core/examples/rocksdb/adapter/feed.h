// A RocksDB database with a change feed.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "store.h"
#include "support.h"

namespace rocksfeed {

// This must not change once a database has been written, since it decides where each key lives.
constexpr uint32_t kPartitions = 4;

struct Edit {
  std::string key;
  // None deletes the key.
  std::optional<std::string> value;
};

// Any thread may call any method. They throw on an error.
class Feed {
 public:
  // `config.partitions` is ignored.
  Feed(const std::string& path, seqfeed_config config);

  // For reading. A write made directly reaches no subscriber.
  rocksdb::DB& db() const { return store_.db(); }
  // For subscribing.
  const seqfeed_engine* engine() const { return engine_.get(); }

  // Commits `edits` atomically. If RocksDB fails the write, it may yet have happened, and the
  // database takes no more until it is opened again.
  void Write(const std::vector<Edit>& edits, seqfeed_durability durability);
  // Makes buffered writes durable, which shows them to subscribers. Writers go on meanwhile.
  void Sync();
  // Removes every durable tombstone. A subscriber that has yet to see one must start over.
  void Purge();

 private:
  Store store_;
  // After `store_`, so that the callbacks have stopped before that is destroyed.
  Handle<seqfeed_engine> engine_;
};

}  // namespace rocksfeed
