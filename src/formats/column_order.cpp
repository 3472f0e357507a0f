#include "formats/column_order.h"

#include <algorithm>
#include <ranges>

#include "runtime/host_device.h"

namespace nybble {
namespace {

std::vector<int64_t> count_by_group(std::span<const int32_t> g_idx) {
  std::vector<int64_t> counts(std::ranges::max(g_idx) + 1);
  for (const int32_t group : g_idx) ++counts[group];
  return counts;
}

}  // namespace

int64_t count_sorted_columns(std::span<const int32_t> g_idx, int group_size) {
  int64_t columns = 0;
  for (const int64_t count : count_by_group(g_idx)) columns += round_up(count, group_size);
  return columns;
}

std::vector<int32_t> sort_columns(std::span<const int32_t> g_idx, int group_size) {
  std::vector<int32_t> tables(count_sorted_columns(g_idx, group_size), -1);
  std::vector<int64_t> next;  // For each source group, where its next column goes.
  int64_t start = 0;
  for (const int64_t count : count_by_group(g_idx)) {
    tables.insert(tables.end(), ceil_div(count, group_size), static_cast<int32_t>(next.size()));
    next.push_back(start);
    start += round_up(count, group_size);
  }
  for (const auto [col, group] : std::views::enumerate(g_idx))
    tables[next[group]++] = static_cast<int32_t>(col);
  return tables;
}

}  // namespace nybble
