// A RocksDB database as seqfeed's store.
#pragma once

#include <rocksdb/db.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "seqfeed.h"

namespace rocksfeed {

// Its methods throw, and its callbacks turn that into a status.
class Store {
 public:
  struct Staged {
    uint32_t partition;
    seqfeed_change change;
  };

  explicit Store(const std::string& path);

  rocksdb::DB& db() const { return *db_; }

  // They point to this store, which must outlive the engine.
  seqfeed_store Callbacks();

  // Orders writers and purges. No reader takes it.
  std::unique_lock<std::mutex> LockWrites() { return std::unique_lock(writes_); }

  // The data and the feed's records together, so that they agree after any crash. Hold the lock
  // from here until the batch has been committed.
  rocksdb::WriteBatch Prepare(const std::vector<Staged>& changes) const;
  void Commit(rocksdb::WriteBatch& batch, seqfeed_durability durability);
  void Sync();

 private:
  struct View;

  void LoadState(seqfeed_states* states) const;
  void SaveState(const uint32_t* partitions, const seqfeed_bytes* states, size_t count);
  void OpenView(uint32_t partition, seqfeed_view* view) const;
  seqfeed_status Scan(const View& view, uint64_t after, seqfeed_chunk* chunk) const;
  uint64_t Purge(uint32_t partition, uint64_t through);

  // Zero if there is no such record.
  uint64_t ReadSeqno(const rocksdb::ReadOptions& options, const std::string& key) const;
  template <typename Write>
  void WriteOrPoison(Write write);

  std::unique_ptr<rocksdb::DB> db_;
  // After `db_`, so that they are destroyed before it.
  std::unique_ptr<rocksdb::ColumnFamilyHandle> data_;
  std::unique_ptr<rocksdb::ColumnFamilyHandle> records_;
  std::mutex writes_;
  std::atomic<bool> poisoned_{false};
};

}  // namespace rocksfeed
