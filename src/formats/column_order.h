// Sorts an act-order weight's columns into whole groups.
//
// A reordered weight is packed as an ordinary one over the sorted columns. Two int32 tables follow
// it: the source column of each packed column (-1 for padding), then the source group of each
// packed group.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "nybble/weight.h"

namespace nybble {

/// Both tables, one after the other. A source group takes as many packed groups as it needs.
std::vector<int32_t> sort_columns(std::span<const int32_t> g_idx, int group_size);

/// How many packed columns that gives.
int64_t count_sorted_columns(std::span<const int32_t> g_idx, int group_size);

}  // namespace nybble
