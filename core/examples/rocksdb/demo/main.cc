// Puts the adapter through a crash, a backfill and a purge, and exits 0 only if each subscriber
// ends up equal to the database. docs/c.md says how to build it.
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <random>
#include <set>
#include <thread>

#include "../adapter/feed.h"
#include "mirror.h"

using rocksfeed::Edit;
using rocksfeed::Feed;

namespace {

constexpr unsigned kDeadlineSeconds = 120;
constexpr size_t kChangesBeforeKill = 10000;

void Require(bool holds, const char* claim) {
  if (!holds) throw std::runtime_error(std::string("it is not true that ") + claim);
}

// A small log, so that a backfill comes in many batches.
seqfeed_config SmallLog() {
  auto config = rocksfeed::Sized<seqfeed_config>();
  config.memory_budget_bytes = 1 << 20;
  return config;
}

// Buffered transactions over 5,000 keys, one edit in five a deletion, and then one sync.
void WriteSome(Feed& feed, std::mt19937& random, int transactions) {
  for (int i = 0; i < transactions; i++) {
    std::vector<Edit> edits(10);
    for (Edit& edit : edits) {
      edit.key = "order:" + std::to_string(random() % 5000);
      if (random() % 5 != 0) edit.value = std::to_string(random()) + " cups of coffee";
    }
    feed.Write(edits, SEQFEED_BUFFERED);
  }
  feed.Sync();
}

// Writes until it is killed. Its subscriber stalls on the way, falls behind, and says so on
// `ready`.
[[noreturn]] void RunVictim(const std::string& folder, int ready) {
  Feed feed(folder + "/source", SmallLog());
  Mirror mirror(folder + "/mirror");
  std::thread writer([&feed] {
    std::mt19937 random(1);
    for (;;) WriteSome(feed, random, 50);
  });
  size_t seen = 0;
  mirror.Follow(feed.engine(), 0, [&](const seqfeed_event& /*event*/, size_t changes) {
    seen += changes;
    if (seen < kChangesBeforeKill) return;
    feed.Write({{"receipt", "paid"}}, SEQFEED_BUFFERED);
    feed.Sync();
    Require(write(ready, "!", 1) == 1, "the parent is listening");
    for (;;) pause();
  });
  _exit(1);
}

// Call it while this process has one thread.
void KillInMidStream(const std::string& folder) {
  std::array<int, 2> ready{};
  Require(pipe(ready.data()) == 0, "a pipe can be made");
  const pid_t victim = fork();
  Require(victim >= 0, "a process can be started");
  if (victim == 0) {
    alarm(kDeadlineSeconds);
    RunVictim(folder, ready[1]);
  }
  close(ready[1]);
  char byte = 0;
  const bool was_ready = read(ready[0], &byte, 1) == 1;
  close(ready[0]);
  kill(victim, SIGKILL);
  int status = 0;
  Require(waitpid(victim, &status, 0) == victim && was_ready, "the victim got under way");
  Require(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL, "the victim was killed");
}

struct Tally {
  size_t changes = 0;
  size_t rollbacks = 0;
};

Tally CatchUp(Mirror& mirror, const Feed& feed) {
  Tally tally;
  mirror.Follow(feed.engine(), SEQFEED_UNTIL_NOW, [&](const seqfeed_event& event, size_t changes) {
    tally.changes += changes;
    tally.rollbacks += event.kind == SEQFEED_EVENT_ROLLBACK ? 1 : 0;
  });
  Require(mirror.Read() == ReadAll(feed.db()), "the subscriber equals the database");
  return tally;
}

void Resume(Mirror& mirror, Feed& feed, std::mt19937& random) {
  const Contents kept = mirror.Read();
  Require(!kept.empty() && kept.count("receipt") == 0, "the subscriber was killed in mid-stream");
  // These reuse the seqnos of any buffered writes that were lost.
  WriteSome(feed, random, 10);
  const Tally tally = CatchUp(mirror, feed);
  Require(mirror.Read().count("receipt") == 1, "a synced write survived, and was delivered");
  Require(tally.rollbacks == 0, "the crash lost nothing that the subscriber had seen");
  Require(CatchUp(mirror, feed).changes == 0, "a saved position repeats nothing");
  std::cout << "kill -9: the subscriber kept " << kept.size() << " keys, and resumed with "
            << tally.changes << " changes\n";
}

void RefuseAnEdit(Mirror& mirror, Feed& feed) {
  bool refused = false;
  try {
    feed.Write({{"innocent", "1"}, {std::string(20000, 'k'), "2"}}, SEQFEED_SYNCED);
  } catch (const std::runtime_error& error) {
    std::cout << "abort: " << error.what() << '\n';
    refused = true;
  }
  feed.Write({{"twice", "1"}, {"twice", "2"}}, SEQFEED_SYNCED);
  Require(refused && CatchUp(mirror, feed).changes == 2, "a refused write leaves no trace");
}

// What was written before the restart is not in the log, so it comes from RocksDB.
void BackfillUnderWrites(Mirror& late, Feed& feed, std::mt19937& random) {
  const Contents before = ReadAll(feed.db());
  std::set<uint32_t> in_mid_snapshot;
  late.Follow(feed.engine(), SEQFEED_UNTIL_NOW, [&](const seqfeed_event& event, size_t /*count*/) {
    if (event.kind != SEQFEED_EVENT_BATCH || event.consistent) return;
    const bool is_new = in_mid_snapshot.insert(event.partition).second;
    if (is_new && in_mid_snapshot.size() == rocksfeed::kPartitions) WriteSome(feed, random, 300);
  });
  Require(in_mid_snapshot.size() == rocksfeed::kPartitions, "every partition was backfilled");
  Require(late.Read() == before, "the snapshots held still under writes");
  const Tally tally = CatchUp(late, feed);
  std::cout << "late subscriber: " << before.size() << " keys from snapshots, and then "
            << tally.changes << " changes\n";
}

void FollowPurge(Mirror& stale, Mirror& current, const Feed& feed) {
  Require(CatchUp(current, feed).rollbacks == 0, "a purge costs a current subscriber nothing");
  const Tally tally = CatchUp(stale, feed);
  Require(tally.rollbacks == rocksfeed::kPartitions, "a stale subscriber starts over");
  Require(tally.changes == stale.Read().size(), "no tombstone is left");
  std::cout << "purge: a stale subscriber started over, with " << tally.changes << " keys\n";
}

std::unique_ptr<rocksdb::DB> OpenPlain(const std::string& path) {
  rocksdb::Options options;
  options.create_if_missing = true;
  rocksdb::DB* opened = nullptr;
  rocksfeed::Check(rocksdb::DB::Open(options, path, &opened));
  return std::unique_ptr<rocksdb::DB>(opened);
}

void RefuseExistingKeys(const std::string& path) {
  rocksfeed::Check(OpenPlain(path)->Put({}, "older", "than the feed"));
  std::string refusal;
  try {
    const Feed feed(path, SmallLog());
  } catch (const std::runtime_error& error) {
    refusal = error.what();
  }
  Require(refusal.find("would miss") != std::string::npos, "a database with keys is refused");
  Require(ReadAll(*OpenPlain(path)) == Contents{{"older", "than the feed"}},
          "a refused database opens as before");
  std::cout << "existing keys: " << refusal << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2 || !std::filesystem::create_directory(argv[1])) {
    std::cerr << "usage: rocksdb_feed NEW_FOLDER\n";
    return 2;
  }
  const std::string folder = argv[1];
  alarm(kDeadlineSeconds);
  KillInMidStream(folder);

  Mirror mirror(folder + "/mirror");
  Mirror late(folder + "/late");
  {
    Feed feed(folder + "/source", SmallLog());
    std::mt19937 random(2);
    Resume(mirror, feed, random);
    RefuseAnEdit(mirror, feed);
    BackfillUnderWrites(late, feed, random);
    feed.Purge();
    feed.Sync();
  }
  // After a restart, only the store knows of the purge.
  FollowPurge(mirror, late, Feed(folder + "/source", SmallLog()));
  RefuseExistingKeys(folder + "/plain");
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
