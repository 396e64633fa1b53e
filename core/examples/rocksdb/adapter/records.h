// The feed's records, which have a column family to themselves. Values stay in the default one.
//
//   key                  value
//   'c' partition seqno  op, key   the newest change of each key, in the order of a backfill
//   'k' partition key    seqno     which 'c' record a new change of the key replaces
//   'h' partition        seqno     the high seqno
//   'p' partition        seqno     the purge seqno
//   's' partition        bytes     the engine's state
//
// A number is 8 bytes, big-endian, so that keys sort by it.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "seqfeed.h"

namespace rocksfeed::records {

constexpr char kChange = 'c';
constexpr char kLatest = 'k';
constexpr char kHigh = 'h';
constexpr char kPurged = 'p';
constexpr char kState = 's';

inline std::string Encode(uint64_t number) {
  std::string bytes;
  for (int shift = 56; shift >= 0; shift -= 8) bytes.push_back(static_cast<char>(number >> shift));
  return bytes;
}

inline uint64_t Decode(std::string_view bytes) {
  if (bytes.size() != sizeof(uint64_t)) throw std::runtime_error("a feed record is damaged");
  uint64_t number = 0;
  for (const char byte : bytes) number = number << 8 | static_cast<unsigned char>(byte);
  return number;
}

inline std::string Key(char kind, uint32_t partition, std::string_view rest = {}) {
  return (kind + Encode(partition)).append(rest);
}

inline std::string ChangeKey(uint32_t partition, uint64_t seqno) {
  return Key(kChange, partition, Encode(seqno));
}

// A 'c' record.
struct Change {
  uint64_t seqno;
  seqfeed_op op;
  std::string_view key;

  std::string Value() const { return std::string(1, static_cast<char>(op)).append(key); }

  static Change Parse(std::string_view key, std::string_view value) {
    if (value.empty()) throw std::runtime_error("a feed record is damaged");
    return {Decode(key.substr(1 + sizeof(uint64_t))), static_cast<seqfeed_op>(value[0]),
            value.substr(1)};
  }
};

}  // namespace rocksfeed::records
