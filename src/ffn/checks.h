// What the files of the feed-forward layer share.
#pragma once

#include "nybble/feed_forward.h"
#include "runtime/check.h"

namespace nybble::ffn {

inline constexpr Checker kCheck("Int8FeedForward");

inline void check_mode(int mode, bool sparse) {
  kCheck.that(mode >= 1 && mode <= 3, "mode is ", mode, ", but must be 1, 2 or 3");
  kCheck.that(mode != 1 || !sparse,
              "the weights are sparse, but mode 1 takes only dense ones: use mode 2 or 3");
}

inline std::shared_ptr<void> allocate(const Allocator& allocator, int64_t bytes, Stream stream) {
  kCheck.that(static_cast<bool>(allocator), "the allocator is empty");
  std::shared_ptr<void> memory = allocator(bytes, stream);
  if (memory == nullptr)
    throw DeviceError(concat(kCheck.op(), ": the allocator did not give ", bytes, " bytes"));
  return memory;
}

}  // namespace nybble::ffn
