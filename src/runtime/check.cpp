#include "runtime/check.h"

#include <algorithm>
#include <functional>
#include <span>

namespace nybble {
namespace {

template <class Items>
std::string join(const Items& items, const char* separator) {
  std::string text;
  for (const auto& item : items) text += concat(text.empty() ? "" : separator, item);
  return text;
}

bool is_empty(const TensorView& view) { return std::ranges::contains(Shape(view), 0); }

struct Dimension {
  int64_t size = 1;
  int64_t stride = 0;  // In bytes.
};

// By rising stride. Those that span nothing come first, with a size of 1.
auto dimensions_of(const TensorView& view) {
  std::array<Dimension, TensorView::kMaxRank> dimensions;
  for (int dim = 0; dim < view.rank; ++dim) {
    if (view.shape[dim] > 1 && view.strides[dim] > 0)
      dimensions[dim] = {view.shape[dim], view.strides[dim] * size_of(view.dtype)};
  }
  std::ranges::sort(dimensions, {}, &Dimension::stride);
  return dimensions;
}

// Evenly spaced runs of bytes that cover a view.
struct ByteRows {
  intptr_t begin;
  int64_t rows = 1;
  int64_t width;
  int64_t pitch;

  explicit ByteRows(const TensorView& view)
      : begin(reinterpret_cast<intptr_t>(view.data)), width(size_of(view.dtype)), pitch(width) {
    for (const auto [size, stride] : dimensions_of(view)) {
      if (size == 1) continue;
      if (rows > 1 && stride == rows * pitch) {
        rows *= size;
        continue;
      }
      width = end() - begin;
      rows = stride > width ? size : 1;
      if (rows == 1) width += (size - 1) * stride;
      pitch = rows > 1 ? stride : width;
    }
  }

  intptr_t end() const { return begin + (rows - 1) * pitch + width; }

  bool touches(intptr_t from, intptr_t to) const {
    if (to <= begin || from >= end()) return false;
    const int64_t last_row_before_to = std::min(rows - 1, (to - 1 - begin) / pitch);
    return begin + last_row_before_to * pitch + width > from;
  }
};

}  // namespace

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  switch (dtype) {
    case DType::kFloat16: return stream << "float16";
    case DType::kBFloat16: return stream << "bfloat16";
    case DType::kFloat32: return stream << "float32";
    case DType::kUInt8: return stream << "uint8";
    case DType::kInt8: return stream << "int8";
    case DType::kInt32: return stream << "int32";
    case DType::kFloat8E4M3: return stream << "float8_e4m3fn";
  }
  return stream << "unknown";
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  return stream << '[' << join(shape, ", ") << ']';
}

void Checker::tensor(const char* name, const TensorView& view, const Shape& shape,
                     std::initializer_list<DType> dtypes, Device device) const {
  const Shape given(view);
  if (view.rank != std::ranges::ssize(given) || !std::ranges::equal(given, shape)) {
    fail(name, " has shape ", given, ", but must have ", shape);
  }
  if (!std::ranges::contains(dtypes, view.dtype)) {
    fail(name, " has dtype ", view.dtype, ", but must be ", join(dtypes, " or "));
  }
  that(view.device == device, name, " is on ", view.device, ", but must be on ", device);
  for (const int64_t size : given) that(size >= 0, name, " has the negative size ", size);
  if (is_empty(view)) return;
  that(view.data != nullptr, name, " has a null data pointer");
  that(reinterpret_cast<uintptr_t>(view.data) % size_of(view.dtype) == 0, name, " is at ",
       view.data, ", which is not aligned to its elements");
  for (int dim = 0; dim < view.rank; ++dim) {
    that(view.strides[dim] >= 0, name, " has the negative stride ", view.strides[dim]);
  }
}

void Checker::contiguous_rows(const char* name, const TensorView& view) const {
  const int last = view.rank - 1;
  that(view.strides[last] == 1 || view.shape[last] == 1 || is_empty(view), name, " has stride ",
       view.strides[last], " in its last dimension, but must have 1");
}

void Checker::rank(const char* name, const TensorView& view, int rank) const {
  that(view.rank == rank, name, " has ", view.rank, " dimensions, but must have ", rank);
}

void Checker::rows(const char* name, const TensorView& view, const Shape& shape,
                   std::initializer_list<DType> dtypes, Device device) const {
  tensor(name, view, shape, dtypes, device);
  contiguous_rows(name, view);
}

void Checker::matrix(const char* name, const TensorView& view, int64_t max_rows,
                     int64_t max_cols) const {
  rank(name, view, 2);
  that(view.shape[0] <= max_rows && view.shape[1] >= 1 && view.shape[1] <= max_cols, name,
       " has shape ", Shape(view), ", but must have at most ", max_rows, " rows, and 1 to ",
       max_cols, " columns");
  rows(name, view, Shape(view), {DType::kFloat16, DType::kBFloat16, DType::kFloat32}, view.device);
}

void Checker::aligned_rows(const char* name, const TensorView& view, int elements) const {
  if (is_empty(view)) return;
  const int bytes = elements * size_of(view.dtype);
  that(reinterpret_cast<uintptr_t>(view.data) % bytes == 0, name, " is at ", view.data,
       ", but must be at a multiple of ", bytes);
  for (int dim = 0; dim < view.rank - 1; ++dim) {
    that(view.shape[dim] == 1 || view.strides[dim] % elements == 0, name, " has stride ",
         view.strides[dim], " in dimension ", dim, ", but must have a multiple of ", elements);
  }
}

void Checker::results(std::initializer_list<Named> results,
                      std::initializer_list<Named> inputs) const {
  for (const Named* result = results.begin(); result != results.end(); ++result) {
    if (!result->view) continue;
    const TensorView& view = result->view.value();
    writable(result->name, view);
    for (const auto others : {std::span(result + 1, results.end()), std::span(inputs)}) {
      for (const Named& other : others) {
        if (other.view) disjoint(result->name, view, other.name, *other.view);
      }
    }
  }
}

void Checker::writable(const char* name, const TensorView& view) const {
  if (is_empty(view)) return;
  const int64_t elements = std::ranges::fold_left(Shape(view), int64_t{1}, std::multiplies{});
  int64_t apart = 1;
  int64_t extent = size_of(view.dtype);
  for (const auto [size, stride] : dimensions_of(view)) {
    if (stride >= extent) apart *= size;
    extent += (size - 1) * stride;
  }
  if (apart != elements) {
    fail(name, " has strides [", join(std::span(view.strides).first(view.rank), ", "),
         "], so its elements overlap");
  }
}

void Checker::workspace(const TensorView& view, Device device,
                        std::initializer_list<Named> operands) const {
  tensor("workspace", view, {view.shape[0]}, {DType::kUInt8}, device);
  contiguous_rows("workspace", view);
  that(reinterpret_cast<uintptr_t>(view.data) % 16 == 0, "workspace is at ", view.data,
       ", but must be at a multiple of 16");
  for (const Named& operand : operands) {
    if (operand.view) disjoint("workspace", view, operand.name, *operand.view);
  }
}

void Checker::disjoint(const char* out_name, const TensorView& out, const char* in_name,
                       const TensorView& in) const {
  if (is_empty(out) || is_empty(in)) return;
  const ByteRows written(out);
  const ByteRows read(in);
  if (!read.touches(written.begin, written.end())) return;
  for (int64_t row = 0; row < written.rows; ++row) {
    const intptr_t from = written.begin + row * written.pitch;
    that(!read.touches(from, from + written.width), out_name, " shares memory with ", in_name,
         ", but must not");
  }
}

}  // namespace nybble
