#include "core/cpu/onednn/serial_product.h"

#include <array>

#include "core/errors/fail.h"

namespace tessera::detail::cpu::onednn {
namespace {

Layout dense(int64_t rows, int64_t columns, bool transposed, DType dtype) {
  return strided({rows, columns}, {transposed ? 1 : columns, transposed ? rows : 1}, dtype);
}

}  // namespace

SerialProduct::SerialProduct(const ProductForm& form, int threads) {
  const ThreadCountGuard guard(1);
  try {
    const Layout a = dense(form.m, form.k, form.transposed_a, DType::bf16);
    const Layout b = dense(form.k, form.n, form.transposed_b, DType::bf16);
    const Layout out = dense(form.m, form.n, false, DType::f32);
    const auto descriptor = describe_forward<dnnl::matmul>(product_attributes(form.accumulate), a, b, out);
    if (!is_optimised(descriptor)) return;
    primitive_ = dnnl::primitive(descriptor);
    const Layout scratch = descriptor.scratchpad_desc();
    for (int thread = 0; thread < threads; ++thread) {
      const Array bytes = Array::empty({static_cast<int64_t>(scratch.get_size())}, DType::u8, Device::cpu());
      threads_.push_back({.stream = dnnl::stream(engine()),
                          .a = {a, engine(), nullptr},
                          .b = {b, engine(), nullptr},
                          .out = {out, engine(), nullptr},
                          .scratch = {scratch, engine(), bytes.data()},
                          .scratch_array = bytes});
    }
  } catch (const dnnl::error& error) {
    fail("oneDNN: {} (status {})", error.what(), static_cast<int>(error.status));
  }
}

void SerialProduct::operator()(int thread, const BFloat16* a, const BFloat16* b, float* out) {
  const ThreadCountGuard guard(1);
  PerThread& own = threads_[thread];
  const auto attempt = [&](dnnl_status_t status) {
    if (status != dnnl_success) own.status = status;
  };
  attempt(dnnl_memory_set_data_handle(own.a.get(), const_cast<BFloat16*>(a)));
  attempt(dnnl_memory_set_data_handle(own.b.get(), const_cast<BFloat16*>(b)));
  attempt(dnnl_memory_set_data_handle(own.out.get(), out));
  const std::array<dnnl_exec_arg_t, 4> arguments{{{DNNL_ARG_SRC, own.a.get()},
                                                  {DNNL_ARG_WEIGHTS, own.b.get()},
                                                  {DNNL_ARG_DST, own.out.get()},
                                                  {DNNL_ARG_SCRATCHPAD, own.scratch.get()}}};
  attempt(dnnl_primitive_execute(primitive_.get(), own.stream.get(), arguments.size(), arguments.data()));
}

void SerialProduct::check() const {
  for (const PerThread& thread : threads_) {
    if (thread.status != dnnl_success) fail("oneDNN: a product failed (status {})", static_cast<int>(thread.status));
  }
}

}  // namespace tessera::detail::cpu::onednn
