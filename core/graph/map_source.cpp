#include "core/graph/map_source.h"

#include <algorithm>
#include <array>
#include <bit>

#include "core/array/geometry.h"
#include "core/array/loop_plan.h"
#include "core/errors/fail.h"
#include "generated/math_text.h"

namespace tessera::detail::graphs {
namespace {

static_assert(op::FusedMap::max_arrays <= LoopPlan::max_arrays);

constexpr int64_t vector_bytes = 16;

#define TESSERA_EXPRESSION(name, operands, domain, expression) #expression,
constexpr std::array expressions{TESSERA_ELEMENTWISE_FUNCTIONS(TESSERA_EXPRESSION)};
#undef TESSERA_EXPRESSION

constexpr const char* conversions = R"(
namespace math = tessera::detail::math;

template <class T, int Width>
struct alignas(sizeof(T) * Width < 16 ? sizeof(T) * Width : 16) Pack {
  T at[Width];
};

template <class To, class From>
TESSERA_HOST_DEVICE To from_bits(From bits) {
  To value;
  memcpy(&value, &bits, sizeof(To));
  return value;
}

TESSERA_HOST_DEVICE float widen_bf16(uint16_t bits) { return from_bits<float>(uint32_t(bits) << 16); }

TESSERA_HOST_DEVICE uint16_t narrow_bf16(float value) {
  const uint32_t wide = from_bits<uint32_t>(value);
  return uint16_t(value != value ? 0x7fc0 : (wide + 0x7fff + ((wide >> 16) & 1)) >> 16);
}
)";

/// What an element is kept in.
std::string type_of(DType dtype) {
  if (is_floating_point(dtype) && !is_low_precision(dtype))
    return compute_type(dtype) == DType::f64 ? "double" : "float";
  const bool is_signed = !is_floating_point(dtype) && dtype_trait<&DTypeTraits::is_signed>(dtype);
  return text("{}int{}_t", is_signed ? "" : "u", 8 * element_size(dtype));
}

/// As `convert` in core/portable/element.h.
std::string converted(const std::string& value, DType from, DType to) {
  if (from == to) return value;
  if (is_low_precision(from)) return converted(text("widen_{}({})", from, value), DType::f32, to);
  if (is_low_precision(to)) return text("narrow_{}(float({}))", to, value);
  if (to == DType::boolean) return text("uint8_t({} != 0)", value);
  const bool wraps = element_size(to) < 4 && is_floating_point(from);
  return text("{}({})", type_of(to), wraps ? text("int64_t({})", value) : value);
}

/// By its bits, which also serves for infinities and NaN.
std::string literal(Scalar value, DType compute) {
  if (compute == DType::f32) return text("from_bits<float>({:#x}U)", std::bit_cast<uint32_t>(value.to<float>()));
  const uint64_t bits = compute == DType::f64 ? std::bit_cast<uint64_t>(value.to<double>()) : value.to<uint64_t>();
  return text("from_bits<{}>({:#x}ULL)", type_of(compute), bits);
}

class Writer {
 public:
  explicit Writer(const op::FusedMap& fused) : fused_(fused), arrays_(fused.arrays()), outputs_(fused.outputs.size()) {
    plan_ = plan_loops(arrays_);
    for (const Array& array : arrays_) width_ = std::max(width_, vector_bytes / bytes_of(array));
    // Wider would leave a thread with too many registers for its widest values.
    width_ = std::min<int64_t>(width_, 8);
    while (plan_.sizes[0] % width_ != 0) width_ /= 2;
  }

  MapSource write() {
    write_heading();
    for (size_t array = 0; array < arrays_.size(); ++array) {
      out_ += text("  Pack<{}, {}> x{};\n", type_of(arrays_[array].dtype()), width_, array);
      if (array >= outputs_) write_access(array);
    }
    out_ += text("  for (int k = 0; k < {}; ++k) {{\n", width_);
    write_arithmetic();
    out_ += "  }\n";
    for (size_t array = 0; array < outputs_; ++array) write_access(array);
    return {out_ + "}\n", plan_.numel / width_};
  }

 private:
  static int64_t bytes_of(const Array& array) { return static_cast<int64_t>(element_size(array.dtype())); }

  /// Ends with each array's pointer at this thread's first element.
  void write_heading() {
    constexpr int64_t narrow_limit = int64_t{1} << 31;
    const bool is_narrow =
        plan_.numel < narrow_limit &&
        std::ranges::all_of(
            arrays_, [](const Array& array) { return extent_of(array.shape(), array.strides()) < narrow_limit; });
    out_ = "extern \"C\" __global__ void fused_map(";
    for (size_t array = 0; array < arrays_.size(); ++array) {
      out_ += text("{}{}* p{}", array == 0 ? "" : ", ", type_of(arrays_[array].dtype()), array);
    }
    out_ += text(") {{\n  using Index = {};\n", is_narrow ? "uint32_t" : "uint64_t");
    out_ += text("  Index rest = Index(blockIdx.x) * blockDim.x + threadIdx.x;\n  if (rest >= {}U) return;\n",
                 plan_.numel / width_);
    for (int loop = 0; loop < plan_.rank; ++loop) {
      const int64_t step = loop == 0 ? width_ : 1;
      out_ += loop + 1 == plan_.rank ? text("  const Index i{} = rest * {};\n", loop, step)
                                     : text("  const Index i{0} = rest % {1}U * {2};\n  rest /= {1}U;\n", loop,
                                            plan_.sizes[loop] / step, step);
    }
    for (size_t array = 0; array < arrays_.size(); ++array) {
      out_ += text("  p{} += 0", array);
      for (int loop = 0; loop < plan_.rank; ++loop) out_ += text(" + i{} * {}U", loop, plan_.strides[array][loop]);
      out_ += ";\n";
    }
  }

  bool allows_packs(size_t array) const {
    const int64_t size = bytes_of(arrays_[array]);
    const int64_t alignment = std::min(width_ * size, vector_bytes);
    const int64_t* strides = plan_.strides[array];
    return strides[0] == 1 && std::bit_cast<intptr_t>(arrays_[array].data()) % alignment == 0 &&
           std::all_of(strides + 1, strides + plan_.rank,
                       [&](int64_t stride) { return stride * size % alignment == 0; });
  }

  void write_access(size_t array) {
    const bool packs = allows_packs(array);
    const std::string held = text("x{}{}", array, packs ? "" : ".at[k]");
    const std::string memory = packs ? text("*reinterpret_cast<decltype(x{0})*>(p{0})", array)
                                     : text("p{}[k * int64_t({})]", array, plan_.strides[array][0]);
    out_ += packs ? "  " : text("  for (int k = 0; k < {}; ++k) ", width_);
    out_ += text("{} = {};\n", array < outputs_ ? memory : held, array < outputs_ ? held : memory);
  }

  void write_arithmetic() {
    std::vector<DType> dtypes;
    for (size_t array = outputs_; array < arrays_.size(); ++array) {
      out_ += text("    const auto v{} = x{}.at[k];\n", dtypes.size(), array);
      dtypes.push_back(arrays_[array].dtype());
    }
    for (const op::FusedMap::Instruction& map : fused_.instructions) {
      out_ +=
          text("    {} v{};\n    {{\n      using T = {};\n", type_of(map.result), dtypes.size(), type_of(map.compute));
      for (int i = 0; i < info(map.fn).operands; ++i) {
        out_ += text("      const T {} = {};\n", static_cast<char>('a' + i),
                     map.operands[i] == op::FusedMap::constant
                         ? literal(map.constants[i], map.compute)
                         : converted(text("v{}", map.operands[i]), dtypes[map.operands[i]], map.compute));
      }
      const std::string value = text("T({})", expressions.at(static_cast<size_t>(map.fn)));
      out_ += text("      v{} = {};\n    }}\n", dtypes.size(), converted(value, map.compute, map.result));
      dtypes.push_back(map.result);
    }
    for (size_t array = 0; array < outputs_; ++array)
      out_ += text("    x{}.at[k] = v{};\n", array, fused_.stored[array]);
  }

  const op::FusedMap& fused_;
  std::vector<Array> arrays_;
  size_t outputs_;
  LoopPlan plan_;
  int64_t width_ = 1;
  std::string out_;
};

}  // namespace

MapSource map_source(const op::FusedMap& fused) { return Writer(fused).write(); }

const std::string& map_library() {
  static const std::string library = std::string(math_text) + conversions;
  return library;
}

}  // namespace tessera::detail::graphs
