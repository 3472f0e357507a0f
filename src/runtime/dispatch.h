#pragma once

#include <stdexcept>
#include <type_traits>
#include <utility>

namespace nybble {

/// Calls `function` with `value` as a `std::integral_constant`. It must be one of `kValues`.
template <int... kValues, class Function>
void dispatch(int value, const Function& function) {
  const bool found =
      ((value == kValues && (function(std::integral_constant<int, kValues>{}), true)) || ...);
  if (!found) throw std::logic_error("nybble has no kernel for a validated argument");
}

/// The same for any value from 0 to `kEnd - 1`.
template <int kEnd, class Function>
void dispatch_below(int value, const Function& function) {
  [&]<int... kValues>(std::integer_sequence<int, kValues...>) {
    dispatch<kValues...>(value, function);
  }(std::make_integer_sequence<int, kEnd>{});
}

}  // namespace nybble
