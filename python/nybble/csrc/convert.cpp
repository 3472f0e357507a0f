#include "convert.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <numeric>

// Only CUDA builds of torch have this.
extern "C" __attribute__((weak, visibility("default"))) AOTITorchError
aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace nybble::ops {
namespace {

void check_torch(AOTITorchError error, const char* action) {
  if (error != AOTI_TORCH_SUCCESS) throw DeviceError(std::string("torch failed while ") + action);
}

struct DTypeCode {
  DType dtype;
  int32_t code;
};

const auto& dtype_codes() {
  static const std::array codes{DTypeCode{DType::kBFloat16, aoti_torch_dtype_bfloat16()},
                                DTypeCode{DType::kFloat16, aoti_torch_dtype_float16()},
                                DTypeCode{DType::kFloat32, aoti_torch_dtype_float32()},
                                DTypeCode{DType::kUInt8, aoti_torch_dtype_uint8()},
                                DTypeCode{DType::kInt8, aoti_torch_dtype_int8()},
                                DTypeCode{DType::kInt32, aoti_torch_dtype_int32()},
                                DTypeCode{DType::kFloat8E4M3, aoti_torch_dtype_float8_e4m3fn()}};
  return codes;
}

DType dtype_of(const char* name, const Tensor& tensor) {
  int32_t code = 0;
  check_torch(aoti_torch_get_dtype(tensor.get(), &code), "reading a dtype");
  for (const DTypeCode& known : dtype_codes()) {
    if (known.code == code) return known.dtype;
  }
  fail(name, " has dtype ", torch::headeronly::toString(tensor.scalar_type()),
       ", but nybble takes only float16, bfloat16, float32, float8_e4m3fn, int32, int8 and uint8");
}

// In other layouts, torch has no pointer to the values, or one to something else.
void* values_of(const Tensor& tensor) {
  int32_t layout = 0;
  check_torch(aoti_torch_get_layout(tensor.get(), &layout), "reading a layout");
  if (layout != aoti_torch_layout_strided()) {
    fail("a tensor's layout is not torch.strided: pass its to_dense()");
  }
  return tensor.data_ptr();
}

Device device_of(const char* name, const Tensor& tensor) {
  if (tensor.is_cuda()) return Device::cuda(tensor.get_device_index());
  if (!tensor.is_cpu()) fail(name, " must be on the CPU or a CUDA device");
  return Device::cpu();
}

template <class Shape>
std::string describe(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// Comes before anything is allocated for them.
void check_rows(const char* name, const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  if (sizes.empty()) fail(name, " has 0 dimensions, but must have at least 1");
  const int64_t rows = std::reduce(sizes.begin(), sizes.end() - 1, int64_t{1}, std::multiplies{});
  if (rows > kMaxTokens) fail(name, " has ", rows, " rows, but must have at most ", kMaxTokens);
}

}  // namespace

WeightSpec to_spec(const SpecFields& fields) {
  return {fields.at(0),
          fields.at(1),
          static_cast<int>(fields.at(2)),
          static_cast<int>(fields.at(3)),
          fields.at(4) != 0,
          static_cast<DType>(fields.at(5)),
          fields.at(6) != 0,
          fields.at(7),
          static_cast<Inputs>(fields.at(8)),
          fields.at(9) != 0};
}

Weight to_weight(const Tensor& packed, const SpecFields& fields) {
  const Weight weight{to_spec(fields), packed.data_ptr(), device_of("the weight", packed)};
  if (packed.numel() != packed_bytes(weight.spec) || !packed.is_contiguous()) {
    fail("the packed weight has ", packed.numel(), " elements, but must be ",
         packed_bytes(weight.spec), " contiguous bytes");
  }
  return weight;
}

MutableTensorView shapeless_view(const char* name, const Tensor& tensor) {
  return {.data = values_of(tensor),
          .dtype = dtype_of(name, tensor),
          .device = device_of(name, tensor)};
}

MutableTensorView to_view(const char* name, const Tensor& tensor) {
  MutableTensorView view = shapeless_view(name, tensor);
  const auto shape = tensor.sizes();
  if (shape.size() > view.shape.size()) fail(name, " has ", shape.size(), " dimensions: too many");
  view.rank = static_cast<int>(shape.size());
  std::copy_n(shape.begin(), view.rank, view.shape.begin());
  std::copy_n(tensor.strides().begin(), view.rank, view.strides.begin());
  return view;
}

std::optional<MutableTensorView> to_view(const char* name, const std::optional<Tensor>& tensor) {
  if (!tensor) return std::nullopt;
  return to_view(name, *tensor);
}

std::optional<MutableTensorView> to_rows(const char* name, const Tensor& tensor) {
  const auto shape = tensor.sizes();
  const auto strides = tensor.strides();
  check_rows(name, tensor);
  const int64_t cols = shape.back();
  bool even = cols == 1 || strides.back() == 1;
  int64_t rows = 1;
  int64_t row_stride = cols;
  for (size_t dim = shape.size() - 1; dim-- > 0;) {
    if (shape[dim] == 1) continue;
    if (rows == 1) row_stride = strides[dim];
    even = even && strides[dim] == rows * row_stride;
    rows *= shape[dim];
  }
  if (!even && rows * cols > 0) return std::nullopt;
  const MutableTensorView view = shapeless_view(name, tensor);
  return MutableTensorView::matrix(view.data, view.dtype, view.device, rows, cols, row_stride);
}

Tensor aligned(const Tensor& tensor) {
  const bool is_aligned =
      reinterpret_cast<uintptr_t>(values_of(tensor)) % tensor.element_size() == 0;
  return is_aligned ? tensor : torch::stable::clone(tensor);
}

Tensor with_aligned_heads(const Tensor& tensor) {
  constexpr int64_t kValues = 8;
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  bool suits =
      reinterpret_cast<uintptr_t>(values_of(tensor)) % (kValues * tensor.element_size()) == 0;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    const bool is_last = dim + 1 == sizes.size();
    suits =
        suits && (sizes[dim] == 1 || (is_last ? strides[dim] == 1 : strides[dim] % kValues == 0));
  }
  if (suits) return tensor;
  return tensor.is_contiguous() ? torch::stable::clone(tensor) : torch::stable::contiguous(tensor);
}

Input Input::of(const char* name, const Tensor& tensor) {
  Tensor owner = aligned(tensor);
  if (const auto view = to_rows(name, owner)) return {std::move(owner), *view};
  return of(name, torch::stable::contiguous(owner));
}

std::vector<int64_t> shape_like(const char* name, const Tensor& x, int64_t cols) {
  const auto sizes = x.sizes();
  check_rows(name, x);
  std::vector<int64_t> shape(sizes.begin(), sizes.end());
  shape.back() = cols;
  return shape;
}

void check_shape(const char* name, const Tensor& tensor, const std::vector<int64_t>& shape) {
  const auto given = tensor.sizes();
  if (!std::ranges::equal(given, shape)) {
    fail(name, " has shape ", describe(given), ", but must have ", describe(shape));
  }
}

MutableTensorView result_rows(const char* name, const Tensor& tensor) {
  const auto rows = to_rows(name, tensor);
  if (!rows)
    fail(name, " has strides ", describe(tensor.strides()),
         ", but its rows must be contiguous and evenly spaced");
  return *rows;
}

Tensor allocate(const std::vector<int64_t>& shape, DType dtype, Device device) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim-- > 1;) {
    strides[dim - 1] = strides[dim] * std::max<int64_t>(shape[dim], 1);
  }
  const auto& codes = dtype_codes();
  const auto* known = std::ranges::find(codes, dtype, &DTypeCode::dtype);
  AtenTensorHandle handle = nullptr;
  check_torch(aoti_torch_empty_strided(
                  static_cast<int64_t>(shape.size()), shape.data(), strides.data(), known->code,
                  device.is_cuda() ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
                  device.cuda_index, &handle),
              "allocating the result: out of memory");
  return Tensor(handle);
}

std::optional<Tensor> allocate_workspace(int64_t bytes, Device device) {
  return bytes > 0 ? std::optional(allocate({bytes}, DType::kUInt8, device)) : std::nullopt;
}

Stream current_stream(Device device) {
  void* stream = nullptr;
  if (device.is_cuda()) {
    if (aoti_torch_get_current_cuda_stream == nullptr) throw DeviceError("torch lacks CUDA");
    check_torch(aoti_torch_get_current_cuda_stream(device.cuda_index, &stream),
                "reading the current stream");
  }
  return static_cast<Stream>(stream);
}

}  // namespace nybble::ops
