// Argument checks. A message names the operator, the argument, its value and what is allowed.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <sstream>
#include <string>

#include "nybble/error.h"
#include "nybble/tensor.h"

namespace nybble {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// The checks of one operator.
class Checker {
 public:
  explicit constexpr Checker(const char* op) : op_(op) {}

  const char* op() const { return op_; }

  template <class... Parts>
  [[noreturn, gnu::cold]] void fail(const Parts&... parts) const {
    throw InvalidArgument(concat(op_, ": ", parts...));
  }

  template <class... Parts>
  void that(bool condition, const Parts&... parts) const {
    if (!condition) fail(parts...);
  }

  /// Checks the shape, dtype and device, and that the data can be addressed.
  void tensor(const char* name, const TensorView& view, std::initializer_list<int64_t> shape,
              std::initializer_list<DType> dtypes, Device device) const;

  void contiguous_rows(const char* name, const TensorView& view) const;

  /// Checks that no two elements of a matrix share an address.
  void writable(const char* name, const TensorView& view) const;

  /// Checks that two matrices or vectors with contiguous rows share no byte.
  void disjoint(const char* out_name, const TensorView& out, const char* in_name,
                const TensorView& in) const;

 private:
  const char* op_;
};

}  // namespace nybble
