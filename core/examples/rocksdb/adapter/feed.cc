#include "feed.h"

#include <array>

namespace rocksfeed {
namespace {

using Transactions = std::array<Handle<seqfeed_txn>, kPartitions>;

// FNV-1a, because `std::hash` may differ from one build to the next.
uint32_t PartitionOf(std::string_view key) {
  uint32_t hash = 2166136261U;
  for (const char byte : key) hash = (hash ^ static_cast<unsigned char>(byte)) * 16777619U;
  return (hash >> 16) % kPartitions;
}

// Gives `edit` its seqno, in a transaction that begins with its partition's first edit.
Store::Staged Stage(const seqfeed_engine* engine, Transactions& txns, const Edit& edit) {
  const uint32_t partition = PartitionOf(edit.key);
  if (!txns[partition]) {
    seqfeed_txn* txn = nullptr;
    Check(seqfeed_txn_begin(engine, partition, &txn));
    txns[partition].reset(txn);
  }
  auto change = Sized<seqfeed_change>();
  change.op = edit.value ? SEQFEED_OP_PUT : SEQFEED_OP_DELETE;
  change.key = ToBytes(edit.key);
  if (edit.value) change.value = ToBytes(*edit.value);
  Check(seqfeed_txn_stage(txns[partition].get(), &change, &change.seqno));
  return {partition, change};
}

}  // namespace

Feed::Feed(const std::string& path, seqfeed_config config) : store_(path) {
  const seqfeed_store callbacks = store_.Callbacks();
  config.partitions = kPartitions;
  seqfeed_engine* opened = nullptr;
  Check(seqfeed_engine_open(&callbacks, &config, &opened));
  engine_.reset(opened);
}

void Feed::Write(const std::vector<Edit>& edits, seqfeed_durability durability) {
  // Held until every transaction has ended, so that the next writer finds none under way.
  const auto lock = store_.LockWrites();
  Transactions txns;
  rocksdb::WriteBatch batch;
  try {
    std::vector<Store::Staged> changes;
    changes.reserve(edits.size());
    for (const Edit& edit : edits) changes.push_back(Stage(engine(), txns, edit));
    batch = store_.Prepare(changes);
  } catch (...) {
    // It did not happen.
    for (auto& txn : txns) {
      if (txn) seqfeed_txn_abort(txn.release());
    }
    throw;
  }

  // If this throws, it may have happened, and the handles abandon their transactions.
  store_.Commit(batch, durability);

  // It happened.
  for (auto& txn : txns) {
    if (txn) Check(seqfeed_txn_publish(txn.release(), durability));
  }
}

void Feed::Sync() {
  // The points come first: the sync need not cover what is published while it runs.
  std::array<Handle<seqfeed_sync_point>, kPartitions> points;
  for (uint32_t partition = 0; partition < kPartitions; partition++) {
    seqfeed_sync_point* point = nullptr;
    Check(seqfeed_sync_point_take(engine(), partition, &point));
    points[partition].reset(point);
  }
  try {
    store_.Sync();
  } catch (const std::exception& error) {
    // Subscribers would otherwise wait for the watermark for ever.
    for (auto& point : points) seqfeed_sync_point_mark_failed(point.release(), error.what());
    throw;
  }
  for (auto& point : points) Check(seqfeed_sync_point_mark_durable(point.release()));
}

void Feed::Purge() {
  for (uint32_t partition = 0; partition < kPartitions; partition++) {
    uint64_t purged = 0;
    Check(seqfeed_partition_purge(engine(), partition, UINT64_MAX, &purged));
  }
}

}  // namespace rocksfeed
