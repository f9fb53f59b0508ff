// Times the f32 matrix products of the bundled models' linear layers, beside those of other libraries, in GFLOP/s.
//
//     bench_matmul [SHARED_LIBRARY...]
//
// A library is oneDNN, LIBXSMM or a BLAS. The contestants take turns, and each is given its best time.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <functional>
#include <iostream>
#include <string>
#include <vector>

#include "autograd/ops.h"
#include "core/errors/fail.h"

namespace {

using namespace tessera;
using detail::fail;
using detail::text;

/// out [m, n] = a [m, k] b [k, n], all row-major. An operand that is marked 'T' is stored transposed.
struct Case {
  const char* name;
  char a;
  char b;
  int m;
  int n;
  int k;
};

struct Layer {
  const char* name;
  int rows;
  int inputs;
  int outputs;
};

constexpr std::array layers{Layer{"mlp fc1", 128, 3072, 1000},   Layer{"vit qkv", 2080, 256, 768},
                            Layer{"vit fc1", 2080, 256, 1024},   Layer{"vit fc2", 2080, 1024, 256},
                            Layer{"llama q", 512, 576, 576},     Layer{"llama up", 512, 576, 1536},
                            Layer{"llama head", 160, 576, 49152}};

using Gemm = std::function<void(const Case&, const float* a, int a_stride, const float* b, int b_stride, float* out)>;

template <class... Arguments>
void call(void* function, Arguments... arguments) {
  reinterpret_cast<void (*)(Arguments...)>(function)(arguments...);
}

Gemm load(const char* path) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail("bench_matmul: cannot load the library {}", path);
  void* onednn = dlsym(library, "dnnl_sgemm");
  void* xsmm = dlsym(library, "libxsmm_xgemm_omp");
  void* blas = dlsym(library, "sgemm_");
  if (onednn == nullptr && xsmm == nullptr && blas == nullptr) fail("bench_matmul: {} has no matrix product", path);
  return [=](const Case& c, const float* a, int a_stride, const float* b, int b_stride, float* out) {
    const float one = 1;
    const float zero = 0;
    constexpr int xsmm_f32 = 1;
    // The last two are column-major, so they compute the transpose.
    if (onednn != nullptr) {
      call<char, char, int64_t, int64_t, int64_t, float, const float*, int64_t, const float*, int64_t, float, float*,
           int64_t>(onednn, c.a, c.b, c.m, c.n, c.k, one, a, a_stride, b, b_stride, zero, out, c.n);
    } else if (xsmm != nullptr) {
      call(xsmm, xsmm_f32, xsmm_f32, &c.b, &c.a, &c.n, &c.m, &c.k, &one, b, &b_stride, a, &a_stride, &zero, out, &c.n);
    } else {
      call(blas, &c.b, &c.a, &c.n, &c.m, &c.k, &one, b, &b_stride, a, &a_stride, &zero, out, &c.n);
    }
  };
}

float* floats_of(const Tensor& tensor) { return static_cast<float*>(tensor.data_ptr()); }

/// Tessera's rate, and then each library's.
std::vector<double> measure(const Case& c, const std::vector<Gemm>& libraries) {
  using Clock = std::chrono::steady_clock;
  const Tensor a = c.a == 'T' ? rand({c.k, c.m}).t() : rand({c.m, c.k});
  const Tensor b = c.b == 'T' ? rand({c.n, c.k}).t() : rand({c.k, c.n});
  const double flops = 2.0 * c.m * c.n * c.k;
  const Tensor expected = matmul(a, b);
  const Tensor out = zeros_like(expected);
  std::vector<double> rates(libraries.size() + 1);
  for (int round = 0; round < (flops < 2e9 ? 7 : 3); ++round) {
    for (size_t i = 0; i < rates.size(); ++i) {
      if (round == 0) out.zero_();
      const Clock::time_point start = Clock::now();
      if (i == 0) {
        matmul(a, b);
      } else {
        libraries[i - 1](c, floats_of(a), c.a == 'T' ? c.m : c.k, floats_of(b), c.b == 'T' ? c.k : c.n, floats_of(out));
      }
      rates[i] = std::max(rates[i], flops / 1e9 / std::chrono::duration<double>(Clock::now() - start).count());
      if (round == 0 && i > 0 && !((out - expected).abs().max().item<double>() < 1e-4 * c.k)) {
        fail("bench_matmul: library {} gives another result", i);
      }
    }
  }
  return rates;
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<Gemm> libraries;
  std::cout << "| Layer | Product | m × n × k | Tessera |";
  for (int i = 1; i < argc; ++i) {
    libraries.push_back(load(argv[i]));
    std::cout << ' ' << argv[i] << " |";
  }
  std::vector<double> means(argc, 1);
  for (const auto& [name, rows, inputs, outputs] : layers) {
    for (const Case& c :
         {Case{"forward", 'N', 'T', rows, outputs, inputs}, Case{"input gradient", 'N', 'N', rows, inputs, outputs},
          Case{"weight gradient", 'T', 'N', outputs, inputs, rows}}) {
      std::cout << text("\n| {} | {} | {} × {} × {} |", name, c.name, c.m, c.n, c.k);
      const std::vector<double> rates = measure(c, libraries);
      for (size_t i = 0; i < rates.size(); ++i) {
        std::cout << text(" {:.0f} |", rates[i]);
        means[i] *= std::pow(rates[i], 1.0 / (3 * layers.size()));
      }
    }
  }
  std::cout << "\n| Geometric mean | | |";
  for (const double mean : means) std::cout << text(" {:.0f} |", mean);
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
