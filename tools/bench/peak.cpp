// Measures the most floating-point operations that the processor can do on OMP_NUM_THREADS threads, with multiply-adds
// that depend on neither memory nor each other. It prints TFLOP/s as JSON. Without AVX512-BF16, bf16 runs at the rate
// of fp32. AMX is not measured.

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <iostream>

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace {

#ifdef __AVX512F__
constexpr int lanes = 16;
#elif defined(__AVX__)
constexpr int lanes = 8;
#else
constexpr int lanes = 4;
#endif
using Vector = float __attribute__((vector_size(lanes * sizeof(float))));

/// Enough to hide a multiply-add's latency, and few enough to stay in registers.
constexpr int chains = lanes == 16 ? 24 : 12;
constexpr int64_t repeats = 120'000'000 / chains;
constexpr int rounds = 15;

/// `step` does `flops` operations in each lane.
template <class Step>
double tflops(int flops, const Step& step) {
  double best = 0;
  for (int round = 0; round < rounds; ++round) {
    int threads = 0;
    float total = 0;
    const auto start = std::chrono::steady_clock::now();
#pragma omp parallel reduction(+ : threads, total)
    {
      const volatile float unknown = 0.5F;
      const Vector factor = Vector{} + unknown;
      std::array<Vector, chains> sums{};
      for (Vector& sum : sums) sum += unknown;
      for (int64_t repeat = 0; repeat < repeats; ++repeat) {
#pragma GCC unroll chains
        for (Vector& sum : sums) sum = step(sum, factor);
      }
      for (const Vector& sum : sums) total += sum[0];
      ++threads;
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    [[maybe_unused]] const volatile float used = total;
    best = std::max(best, 1e-12 * flops * lanes * chains * repeats * threads / seconds.count());
  }
  return best;
}

}  // namespace

int main() {
  const double fp32 = tflops(2, [](Vector sum, Vector factor) { return sum * factor + factor; });
#ifdef __AVX512BF16__
  const double bf16 = tflops(4, [](Vector sum, Vector factor) -> Vector {
    return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(factor), reinterpret_cast<__m512bh>(factor));
  });
#else
  const double bf16 = fp32;
#endif
  std::cout << R"({"fp32": )" << fp32 << R"(, "bf16": )" << bf16 << "}\n";
}
