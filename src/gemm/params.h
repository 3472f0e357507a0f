// The argument of a GPU kernel.
#pragma once

#include "device/signals.h"
#include "gemm/plan.h"
#include "runtime/tensor_map.h"

namespace nybble::gemm {

enum class XCopy {
  kGather,    ///< Element by element.
  kEachSlab,  ///< x is direct. Its map is [bytes][m][1], so that a copy stops at k.
  kAllSlabs,  ///< Also, it fills whole slabs. Its map is [128][m][slabs]: one copy fills a slot.
};

/// Whether the batch kernel stores through shared memory, and with which of its loops.
enum class Staging {
  kNone,
  kGeneral,
  kFloat16,      ///< With no step but a bias.
  kBFloat16,     ///< Likewise.
  kResidual,     ///< Either of those, and then a residual in the same format is added.
  kFeedForward,  ///< One scale for x, a GELU, and int8 results.
};

template <class Plan>
struct CommonParams {
  Problem problem;
  Plan plan;
  XCopy x_copy = XCopy::kGather;
  bool follows_gather = false;  ///< Whether a gather of many blocks comes just before this kernel.
  char* workspace = nullptr;
  Signals signals{};

  // On Hopper.
  int x_rows = 0;  ///< In one copy. It stops at the last token, since zeros past that are slow.
  CUtensorMap x_map{};
  CUtensorMap weight_map{};  ///< Of an unquantized weight.
};

template <class Plan>
struct Params : CommonParams<Plan> {};

template <>
struct Params<BatchPlan> : CommonParams<BatchPlan> {
  Staging staging = Staging::kNone;

  /// The second is for the last range of tokens. Where that overlaps the one before, the first
  /// ends.
  CUtensorMap out_maps[2]{};
};

// These pick a kernel's instance. Each kernel and dtype is compiled in a file of its own. T is
// AnyFormat for 8-bit activations.
template <class T>
void launch_instance(const Params<DecodePlan>& params, Device device, Stream stream);
template <class T>
void launch_instance(const Params<BatchPlan>& params, Device device, Stream stream);
template <Scheme kScheme>
void launch_byte_batch(const Params<BatchPlan>& params, Device device, Stream stream);
template <class T>
void launch_instance(const Params<PortablePlan>& params, Device device, Stream stream);
template <class T>
void launch_instance(const Params<StripPlan>& params, Device device, Stream stream);

}  // namespace nybble::gemm
