#include "device/signals.h"

#include <random>

namespace nybble {

Signals Signals::at(void* scratch) {
  thread_local std::mt19937_64 tokens = [] {
    std::random_device entropy;
    std::seed_seq seed{entropy(), entropy(), entropy(), entropy()};
    return std::mt19937_64(seed);
  }();
  return {static_cast<uint64_t*>(scratch), tokens()};
}

}  // namespace nybble
