// Measures what a feed costs RocksDB: the same commits, through a feed that has one live subscriber
// and as plain write batches. `.ci/capi --feed-cost` builds it optimised, and runs it.
#include <algorithm>
#include <chrono>
#include <filesystem>
#include <future>
#include <iostream>
#include <random>

#include "support.h"

namespace {

constexpr size_t kKeysPerCommit = 100, kValueBytes = 100, kNoiseBytes = 1 << 20, kRuns = 5;
// Each side does its work in this many turns, so that a slow spell of the machine hits both.
constexpr size_t kTurns = 4;

// Random keys of 16 bytes, of which every second is an overwrite. The seed is fixed.
class Rows {
 public:
  // Values are cut from noise, so that compression gains little.
  Rows() : noise_(kNoiseBytes + kValueBytes, 0) {
    for (char& byte : noise_) byte = static_cast<char>(random_());
  }

  template <typename Put>
  void NextCommit(const Put& put) {
    for (size_t i = 0; i < kKeysPerCommit; i++) {
      const uint64_t id = i % 2 == 0 ? ++keys_ : 1 + random_() % keys_;
      const uint64_t key[] = {Scramble(id), Scramble(~id)};
      put({reinterpret_cast<const char*>(key), sizeof key},
          {&noise_[random_() % kNoiseBytes], kValueBytes});
    }
  }

 private:
  static uint64_t Scramble(uint64_t bits) {
    for (int i = 0; i < 2; i++) bits = (bits ^ (bits >> 31)) * 0x9e3779b97f4a7c15;
    return bits;
  }

  std::mt19937_64 random_{1};
  std::string noise_;
  uint64_t keys_ = 0;
};

// Reads up to `seqno`, and returns a checksum of every key and value on the way.
size_t ReadTo(seqfeed_subscription* subscription, uint64_t seqno) {
  const std::hash<std::string_view> hash;
  size_t sum = 0;
  for (auto event = Sized<seqfeed_event>(); event.seqno < seqno;) {
    Check(seqfeed_recv(subscription, 60000, &event));
    Require(event.kind == SEQFEED_EVENT_BATCH, "the subscriber was cut short");
    const Handle<seqfeed_batch> batch(event.batch, seqfeed_batch_free);
    for (auto change = Sized<seqfeed_change>();
         Check(seqfeed_batch_next(batch.get(), &change)) == SEQFEED_OK;) {
      sum += hash(ToSlice(change.key).ToStringView()) ^ hash(ToSlice(change.value).ToStringView());
    }
  }
  return sum;
}

// Returns the rate with a feed, as a share of the rate without.
double RunOnce(const std::string& folder, size_t commits_per_turn) {
  RocksMap plain(folder + "/plain"), fed(folder + "/fed");
  const auto feed = Attach(fed);
  const auto subscription = Subscribe(feed.get(), SEQFEED_INCLUDE_BUFFERED);
  Rows plain_rows, fed_rows;
  std::chrono::duration<double> plain_time{}, fed_time{};
  for (size_t turn = 1; turn <= kTurns; turn++) {
    const auto start = std::chrono::steady_clock::now();
    for (size_t i = 0; i < commits_per_turn; i++) {
      rocksdb::WriteBatch batch;
      plain_rows.NextCommit(
          [&](rocksdb::Slice key, rocksdb::Slice value) { Check(batch.Put(key, value)); });
      Check(plain.db().Write({}, &batch));
    }
    const auto middle = std::chrono::steady_clock::now();
    auto reader = std::async(std::launch::async, ReadTo, subscription.get(),
                             turn * commits_per_turn * kKeysPerCommit);
    for (size_t i = 0; i < commits_per_turn; i++) {
      Commit(feed.get(), SEQFEED_BUFFERED, [&](seqfeed_write* write) {
        fed_rows.NextCommit([&](rocksdb::Slice key, rocksdb::Slice value) {
          Stage(write, SEQFEED_OP_PUT, key, value);
        });
      });
    }
    // The turn ends once the feed's compaction is done, and the subscriber has everything.
    Check(seqfeed_feed_compact(feed.get()));
    reader.get();
    plain_time += middle - start;
    fed_time += std::chrono::steady_clock::now() - middle;
  }
  std::cout << "plain " << plain_time.count() << " s, with a feed " << fed_time.count() << " s\n";
  return plain_time / fed_time;
}

}  // namespace

int main(int argc, char** argv) try {
  const size_t changes = argc == 3 ? std::stoul(argv[2]) : 400000;
  Require((argc == 2 || argc == 3) && changes > 0 && changes % (kTurns * kKeysPerCommit) == 0,
          "usage: feed_cost NEW_FOLDER [CHANGES, a multiple of 400]");
  std::vector<double> ratios;
  while (ratios.size() < kRuns) {
    Require(std::filesystem::create_directory(argv[1]), "the folder exists already");
    ratios.push_back(RunOnce(argv[1], changes / kTurns / kKeysPerCommit));
    std::filesystem::remove_all(argv[1]);
  }
  std::sort(ratios.begin(), ratios.end());
  std::cout << "RocksDB " << rocksdb::GetRocksVersionAsString() << ", " << changes
            << " changes: the rate with a feed is " << ratios[kRuns / 2] << " of the plain rate ("
            << ratios.front() << " to " << ratios.back() << " in " << kRuns << " runs)\n";
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
