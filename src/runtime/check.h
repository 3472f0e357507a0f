// Argument checks. A message names the operator, the argument, its value and what is allowed.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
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

/// The sizes of an array.
class Shape {
 public:
  Shape(std::initializer_list<int64_t> sizes) : rank_(static_cast<int>(sizes.size())) {
    std::copy(sizes.begin(), sizes.end(), sizes_.begin());
  }
  explicit Shape(const TensorView& view)
      : rank_(std::clamp(view.rank, 0, TensorView::kMaxRank)), sizes_(view.shape) {}

  Shape with_last(int64_t size) const {
    Shape shape = *this;
    shape.sizes_.at(rank_ - 1) = size;
    return shape;
  }

  Shape without_last() const {
    Shape shape = *this;
    --shape.rank_;
    return shape;
  }

  const int64_t* begin() const { return sizes_.data(); }
  const int64_t* end() const { return sizes_.data() + rank_; }

 private:
  int rank_;
  std::array<int64_t, TensorView::kMaxRank> sizes_{};
};

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

/// The bytes of a workspace that has been checked.
inline std::span<char> bytes_of(const std::optional<MutableTensorView>& workspace) {
  if (!workspace) return {};
  return {static_cast<char*>(workspace->data), static_cast<size_t>(workspace->shape[0])};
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

  /// Checks that an enum's value is one from 0 to `last`.
  template <class Enum>
  void choice(const char* name, Enum value, Enum last) const {
    that(static_cast<unsigned>(value) <= static_cast<unsigned>(last), name, " is ",
         static_cast<int>(value), ", which names no choice");
  }

  /// Checks that a number and its reciprocal are finite.
  void invertible(const char* name, float value) const {
    that(std::isnormal(value), name, " is ", value, ", but must be finite and not 0");
  }

  /// Checks the shape, dtype and device, and that the data can be addressed.
  void tensor(const char* name, const TensorView& view, const Shape& shape,
              std::initializer_list<DType> dtypes, Device device) const;

  void rank(const char* name, const TensorView& view, int rank) const;
  void contiguous_rows(const char* name, const TensorView& view) const;

  /// `tensor` and `contiguous_rows`.
  void rows(const char* name, const TensorView& view, const Shape& shape,
            std::initializer_list<DType> dtypes, Device device) const;

  /// Checks a matrix of floats with contiguous rows that sets a call's sizes.
  void matrix(const char* name, const TensorView& view, int64_t max_rows, int64_t max_cols) const;

  /// Checks that every row starts at a multiple of so many elements.
  void aligned_rows(const char* name, const TensorView& view, int elements) const;

  /// Checks that no two elements share an address.
  void writable(const char* name, const TensorView& view) const;

  /// Checks that two arrays share no byte. `out` has contiguous rows. If the elements of `in` are
  /// not in evenly spaced runs, the gaps between them may count as well.
  void disjoint(const char* out_name, const TensorView& out, const char* in_name,
                const TensorView& in) const;

  struct Named {
    const char* name;
    std::optional<TensorView> view;
  };

  /// Checks that each result is writable, and apart from the others and from the inputs.
  void results(std::initializer_list<Named> results, std::initializer_list<Named> inputs) const;

  /// Checks scratch memory, and that it is apart from the operands.
  void workspace(const TensorView& view, Device device,
                 std::initializer_list<Named> operands) const;

 private:
  const char* op_;
};

}  // namespace nybble
