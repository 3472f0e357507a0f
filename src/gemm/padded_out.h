// A detour for many results in rows that are not aligned, such as those of an odd n. The batch
// kernel would store them a value at a time, with each warp's scattered over eight rows. Instead it
// writes padded rows in the workspace, and a second kernel copies those along their length.
#pragma once

#include <span>

#include "gemm/problem.h"

namespace nybble::gemm {

class PaddedOut {
 public:
  /// The workspace that it may want for a problem, whatever its epilogue.
  static int64_t most_bytes(const Problem& problem, const GpuInfo& gpu);

  /// Each token also needs `other_bytes` of the workspace.
  PaddedOut(const Problem& problem, const GpuInfo& gpu, std::span<char> workspace,
            int64_t other_bytes, Stream stream);

  bool pays() const { return tokens_ > 0; }

  /// Calls `multiply(part, rest of the workspace)` for some tokens at a time.
  template <class Multiply>
  void run(const Multiply& multiply) const {
    for (int64_t first = 0; first < problem_.m; first += tokens_) {
      const Problem part = problem_.rows(first, std::min(tokens_, problem_.m - first));
      const Problem padded = pad(part);
      multiply(padded, workspace_.subspan((1 + tokens_) * row_bytes_));
      copy(padded.epilogue.out, part.epilogue.out, part.m);
    }
  }

 private:
  // Copies the bias and the residual too.
  Problem pad(Problem part) const;
  void copy(const Rows& source, const Rows& target, int64_t rows) const;

  const Problem& problem_;
  std::span<char> workspace_;  // A row for the bias, then those of the results.
  Stream stream_;
  int64_t row_bytes_ = 0;
  int64_t tokens_ = 0;
};

}  // namespace nybble::gemm
