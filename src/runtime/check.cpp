#include "runtime/check.h"

#include <algorithm>
#include <span>

namespace nybble {
namespace {

template <class Items>
std::string join(const Items& items, const char* separator) {
  std::string text;
  for (const auto& item : items) text += concat(text.empty() ? "" : separator, item);
  return text;
}

std::span<const int64_t> shape_of(const TensorView& view) {
  return std::span(view.shape).first(std::clamp(view.rank, 0, TensorView::kMaxRank));
}

bool is_empty(const TensorView& view) {
  const auto shape = shape_of(view);
  return std::find(shape.begin(), shape.end(), 0) != shape.end();
}

// The bytes of a view with contiguous rows.
struct ByteRows {
  intptr_t begin;
  int64_t rows;
  int64_t width;
  int64_t pitch;

  explicit ByteRows(const TensorView& view)
      : begin(reinterpret_cast<intptr_t>(view.data)),
        rows(view.rank == 2 && view.strides[0] != 0 ? view.shape[0] : 1),
        width(view.shape[view.rank - 1] * size_of(view.dtype)),
        pitch(rows > 1 ? view.strides[0] * size_of(view.dtype) : width) {}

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
  }
  return stream << "unknown";
}

void Checker::tensor(const char* name, const TensorView& view, std::initializer_list<int64_t> shape,
                     std::initializer_list<DType> dtypes, Device device) const {
  const auto given = shape_of(view);
  if (!std::equal(given.begin(), given.end(), shape.begin(), shape.end())) {
    fail(name, " has shape [", join(given, ", "), "], but must have [", join(shape, ", "), "]");
  }
  if (std::find(dtypes.begin(), dtypes.end(), view.dtype) == dtypes.end()) {
    fail(name, " has dtype ", view.dtype, ", but must be ", join(dtypes, " or "));
  }
  that(view.device == device, name, " is on ", view.device, ", but must be on ", device);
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

void Checker::writable(const char* name, const TensorView& view) const {
  if (is_empty(view)) return;
  const auto steps_over = [&](int outer, int inner) {
    return (view.shape[inner] == 1 || view.strides[inner] > 0) &&
           (view.shape[outer] == 1 ||
            view.strides[outer] > (view.shape[inner] - 1) * view.strides[inner]);
  };
  that(steps_over(0, 1) || steps_over(1, 0), name, " has strides [", view.strides[0], ", ",
       view.strides[1], "], so its elements overlap");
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
         " at row ", row, ", but must not");
  }
}

}  // namespace nybble
