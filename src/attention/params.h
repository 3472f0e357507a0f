// The argument of a GPU kernel.
#pragma once

#include "attention/decode_plan.h"
#include "attention/mla_plan.h"
#include "attention/prefill_plan.h"
#include "attention/tile_copy.h"
#include "attention/token_plan.h"
#include "device/signals.h"
#include "layers/append.h"

namespace nybble::attn {

template <class Plan>
struct Params {
  Problem problem;
  Plan plan;
  PartStore store;
  bool overlaps = false;  ///< Whether the kernel starts before the previous one has ended.
  QueryCopy q_copy;
  TileCopy k_copy;
  TileCopy v_copy;
};

struct TokenParams {
  Problem problem;
  TokenPlan plan;
  Signals signals;
  bool appends = false;
  layers::AppendHeads append;
  CUtensorMap maps[2];  ///< Of keys and values. A box is a slab of a warp's step.
};

// These pick a kernel's instance for keys and values of type Kv, and launch it.
template <class Kv>
void launch_instance(const Params<DecodePlan>& params, Stream stream);
template <class Kv>
void launch_instance(const Params<MlaPlan>& params, Stream stream);
template <class Kv>
void launch_instance(const Params<PrefillPlan>& params, Stream stream);

/// Here the type is that of the queries.
template <class Q>
void launch_instance(const TokenParams& params, Stream stream);

/// Launches the kernel that merges the parts in `store`. A unit's lie `team_size` blocks apart.
void launch_merge(const Problem& problem, const PartStore& store, int team_size, bool overlaps,
                  Stream stream);

}  // namespace nybble::attn
