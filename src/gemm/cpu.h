#pragma once

#include "gemm/problem.h"

namespace nybble::gemm {

/// Calls `run(tiles, first_token)` on all threads, for jobs of up to so many tiles and tokens.
template <class Run>
void for_each_job(const Problem& problem, int job_tiles, int job_tokens, const Run& run) {
  const int runs = ceil_div(problem.weight.layout.tiles, job_tiles);
  const EvenSplit tiles = EvenSplit::of(problem.weight.layout.tiles, runs);
  const int64_t token_groups = ceil_div(problem.m, job_tokens);
  // Adjacent jobs share their weights, which therefore stay in the cache.
#pragma omp parallel for schedule(static)
  for (int64_t job = 0; job < runs * token_groups; ++job)
    run(tiles[static_cast<int>(job / token_groups)], job % token_groups * job_tokens);
}

void run_on_cpu(const Problem& problem);
void run_bytes_on_cpu(const Problem& problem);
void run_dense_on_cpu(const Problem& problem);

}  // namespace nybble::gemm
