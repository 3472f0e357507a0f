#pragma once

#include <stdexcept>
#include <type_traits>

namespace nybble {

/// Calls `function` with `value` as a `std::integral_constant`. It must be one of `kValues`.
template <int... kValues, class Function>
void dispatch(int value, const Function& function) {
  const bool found =
      ((value == kValues && (function(std::integral_constant<int, kValues>{}), true)) || ...);
  if (!found) throw std::logic_error("nybble has no kernel for a validated argument");
}

}  // namespace nybble
