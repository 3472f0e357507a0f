#include "attention/launch.h"

#include "attention/params.h"
#include "runtime/cuda.h"

namespace nybble::attn {
namespace {

class Launcher {
 public:
  Launcher(const Problem& problem, std::span<char> workspace, Stream stream)
      : problem_(problem), workspace_(workspace), stream_(stream) {}

  void run(const layers::AppendHeads* append) const {
    const bool may_split = std::ssize(workspace_) >= workspace_bytes(problem_.dv, gpu_);
    if (problem_.is_invariant) return run_invariant(append);
    const auto tokens = TokenPlan::of(problem_, gpu_, may_split, append != nullptr);
    if (tokens && launch_tokens(*tokens, append)) return;
    if (append != nullptr) append->run(stream_);
    if (MlaPlan::suits(problem_, gpu_)) return share_out(MlaPlan::of(problem_, gpu_, may_split));
    if (!PrefillPlan::suits(problem_, gpu_))
      return share_out(make_decode_plan(problem_, gpu_, INT_MAX, may_split));

    const bool is_mixed = PrefillPlan::needs_help(problem_);
    if (is_mixed) share_out(make_decode_plan(problem_, gpu_, kMaxUnitRows, may_split));
    prefill(is_mixed ? kMaxUnitRows + 1 : 0, may_split);
  }

 private:
  // Each sequence gets the kernel that its own rows call for, and none is split.
  void run_invariant(const layers::AppendHeads* append) const {
    if (append != nullptr) append->run(stream_);
    const bool has_prefill = is_hopper_ && problem_.d <= kMaxHeadSize;
    share_out(make_decode_plan(problem_, gpu_, has_prefill ? kMaxUnitRows : kMaxLength, false));
    if (has_prefill && problem_.sequences.q_room * problem_.group.value() > kMaxUnitRows)
      prefill(kMaxUnitRows + 1, false);
  }

  void prefill(int fewest_rows, bool may_split) const {
    const auto plan = PrefillPlan::of(problem_, gpu_, fewest_rows, may_split);
    const PartStore store{workspace_.data(), plan.blocks, 1, plan.sizes.rows(), problem_.dv};
    launch(plan, plan.sizes.tile_keys(), store);
    if (plan.splits) launch_merge(problem_, store, 1, is_hopper_, stream_);
  }

  // Returns whether tensor copies can read the caches, which that kernel needs.
  bool launch_tokens(const TokenPlan& plan, const layers::AppendHeads* append) const {
    const int keys = DecodeSizes::of(problem_.d, size_of(problem_.kv_dtype)).step_keys();
    const auto k = TileCopy::of(problem_, problem_.k, keys, true);
    const auto v = TileCopy::of(problem_, problem_.v, keys, true);
    if (!k.has_map || !v.has_map || 1 << k.run_shift != keys) return false;
    const TokenParams params{problem_,
                             plan,
                             Signals::at(workspace_.data()),
                             append != nullptr,
                             append != nullptr ? *append : layers::AppendHeads{},
                             {k.map, v.map}};
    dispatch_half(problem_.q_dtype, [&]<class T>() { launch_instance<T>(params, stream_); });
    return true;
  }

  template <class Plan>
  void share_out(const Plan& plan) const {
    const Shares& shares = plan.shares;
    const PartStore store{workspace_.data(), 2 * shares.blocks, 2, shares.unit_rows.value(),
                          problem_.dv};
    launch(plan, shares.tile_keys(), store);
    if (shares.splits) launch_merge(problem_, store, shares.team_size.value(), is_hopper_, stream_);
  }

  template <class Plan>
  void launch(const Plan& plan, int tile_keys, const PartStore& store) const {
    const auto copy_of = [&](const Cache& cache) {
      return TileCopy::of(problem_, cache, tile_keys, is_hopper_);
    };
    const Params<Plan> params{problem_,
                              plan,
                              store,
                              is_hopper_,
                              QueryCopy::of(problem_, !std::is_same_v<Plan, DecodePlan>),
                              copy_of(problem_.k),
                              copy_of(problem_.v)};
    if (size_of(problem_.kv_dtype) == 2) {
      dispatch_half(problem_.kv_dtype, [&]<class T>() { launch_instance<T>(params, stream_); });
    } else {
      launch_instance<E4M3>(params, stream_);
    }
  }

  const Problem& problem_;
  std::span<char> workspace_;
  Stream stream_;
  const GpuInfo& gpu_ = gpu_info(problem_.device);
  bool is_hopper_ = gpu_.backend == Backend::kHopper;
};

}  // namespace

void run_on_gpu(const Problem& problem, const layers::AppendHeads* append,
                std::span<char> workspace, Stream stream) {
  const DeviceGuard guard(problem.device);
  Launcher(problem, workspace, stream).run(append);
}

}  // namespace nybble::attn
