#include "nn/onnx/free_batch.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <set>

#include "autograd/engine/tensor_impl.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/errors/fail.h"

namespace tessera::detail::onnx {
namespace {

using Traces = std::array<Trace, 3>;

constexpr const char* fixed_batch_advice = "set .dynamic_batch = false to export it for one batch size";

[[noreturn]] void refuse_difference(const Trace& a, const Trace& b, const std::string& module,
                                    const std::string& what) {
  if (a.batch == b.batch) {
    fail<Refusal>("export_onnx: {} has {} in two calls with equal inputs, and an ONNX model has no state",
                  module_label(module), what);
  }
  fail<Refusal>("export_onnx: {} has {} at the batch sizes {} and {}; {}", module_label(module), what, a.batch, b.batch,
                fixed_batch_advice);
}

bool same_number(Scalar a, Scalar b) {
  return a.dtype() == DType::f64 ? std::bit_cast<uint64_t>(a.to<double>()) == std::bit_cast<uint64_t>(b.to<double>())
                                 : a.to<int64_t>() == b.to<int64_t>();
}

bool same_values(const Array& a, const Array& b) {
  if (a.shape() != b.shape() || a.dtype() != b.dtype()) return false;
  if (a.storage() == b.storage() && Region::of(a) == Region::of(b)) return true;
  std::string first(a.nbytes(), '\0');
  std::string second(b.nbytes(), '\0');
  read_into(first.data(), a.dtype(), a);
  read_into(second.data(), b.dtype(), b);
  return first == second;
}

template <class Entry, class Equal>
void require_equal_entries(const Trace& a, const Trace& b, const std::vector<Entry>& left,
                           const std::vector<Entry>& right, const char* what, const Equal& equal) {
  const auto [in_a, in_b] = std::mismatch(left.begin(), left.end(), right.begin(), right.end(), equal);
  if (in_a != left.end() || in_b != right.end())
    refuse_difference(a, b, (in_a != left.end() ? in_a : in_b)->module, what);
}

void require_same_steps(const Trace& a, const Trace& b) {
  require_equal_entries(a, b, a.steps, b.steps, "different operations", [](const TracedStep& x, const TracedStep& y) {
    return x.name == y.name && x.module == y.module && x.attributes.size() == y.attributes.size();
  });
  const auto same_kind = [](const Port& x, const Port& y) {
    return x.value.dtype == y.value.dtype && x.shape.size() == y.shape.size();
  };
  if (!std::ranges::equal(a.graph.outputs, b.graph.outputs, same_kind)) {
    refuse_difference(a, b, "", "outputs of different ranks or dtypes (as after squeeze() with no dimension)");
  }
}

void require_same_structure(const Trace& a, const Trace& b) {
  require_same_steps(a, b);
  require_equal_entries(a, b, a.graph.nodes, b.graph.nodes, "different operations", std::equal_to());
  require_equal_entries(a, b, a.graph.literals, b.graph.literals, "tensors of different ranks",
                        [](const Literal& x, const Literal& y) {
                          return x.value.dtype == y.value.dtype && x.numbers.size() == y.numbers.size();
                        });
  require_equal_entries(a, b, a.graph.weights, b.graph.weights, "different constant tensors",
                        [](const Weight& x, const Weight& y) { return same_values(x.values, y.values); });
}

/// slope * batch + intercept.
struct Line {
  Scalar slope;
  Scalar intercept;

  bool is_constant() const { return slope.to<double>() == 0; }
};

/// `number(trace)` is one number of a trace.
template <class Number>
Line fit_line(const Traces& traces, const std::string& module, const Number& number) {
  const std::array<Scalar, 3> y{number(traces[0]), number(traces[1]), number(traces[2])};
  const bool is_real = y[0].dtype() == DType::f64;
  if (same_number(y[0], y[1]) && same_number(y[0], y[2])) return {is_real ? Scalar(0.0) : Scalar(0), y[0]};
  double slope = (y[1].to<double>() - y[0].to<double>()) / static_cast<double>(traces[1].batch - traces[0].batch);
  if (!is_real) slope = std::round(slope);
  const double intercept = y[0].to<double>() - slope * traces[0].batch;
  for (size_t index = 0; index < traces.size(); ++index) {
    const auto actual = y[index].to<double>();
    const double error = std::abs(slope * traces[index].batch + intercept - actual);
    if (std::abs(actual) < 0x1p53 && error <= (is_real ? 1e-12 * (std::abs(actual) + std::abs(intercept)) : 0))
      continue;
    fail<Refusal>(
        "export_onnx: {} has a size or number that is {}, {} and {} at the batch sizes {}, {} and {}, and only linear "
        "functions of the batch size can be followed; {}",
        module_label(module), y[0].to<double>(), y[1].to<double>(), y[2].to<double>(), traces[0].batch, traces[1].batch,
        traces[2].batch, fixed_batch_advice);
  }
  if (is_real) return {slope, intercept};
  return {static_cast<int64_t>(slope), static_cast<int64_t>(intercept)};
}

Line fit_output_size(const Traces& traces, size_t output, size_t dim) {
  return fit_line(traces, "", [&](const Trace& trace) { return Scalar(trace.graph.outputs[output].shape[dim]); });
}

/// Adds the nodes that compute a literal from `batch`.
void compute_literal(Graph& graph, const Literal& literal, const std::vector<Line>& lines, const Value& batch) {
  const DType exact = literal.value.dtype == DType::i64 ? DType::i64 : DType::f64;
  const auto terms = [&](Scalar Line::* term) {
    Literal& added =
        graph.literals.emplace_back(Literal{.value = {graph.new_name("line"), exact}, .kind = literal.kind});
    for (const Line& line : lines) added.numbers.push_back(line.*term);
    return added.value;
  };
  const Value product = graph.add("Mul", {graph.cast(batch, exact), terms(&Line::slope)});
  graph.cast(graph.add("Add", {product, terms(&Line::intercept)}), literal.value.dtype);
  graph.nodes.back().outputs = {literal.value.name};
}

void name_free_sizes(Graph& graph, const Traces& traces) {
  for (Port& input : graph.inputs) {
    input.symbols.resize(input.shape.size());
    input.symbols.front() = "batch";
  }
  for (size_t index = 0; index < graph.outputs.size(); ++index) {
    Port& output = graph.outputs[index];
    for (size_t dim = 0; dim < output.shape.size(); ++dim) {
      const Line line = fit_output_size(traces, index, dim);
      const auto slope = line.slope.to<int64_t>();
      const auto intercept = line.intercept.to<int64_t>();
      const std::string symbol =
          (slope == 1 ? "batch" : text("{}*batch", slope)) + (intercept == 0 ? "" : text("{:+}", intercept));
      output.symbols.push_back(slope == 0 ? "" : symbol);
    }
  }
}

Graph merged(const Traces& traces) {
  const Graph& first = traces[0].graph;
  Graph graph{
      .inputs = first.inputs, .outputs = first.outputs, .weights = first.weights, .names_given = first.names_given};
  const Value shape = graph.add("Shape", {graph.inputs.front().value}, {}, DType::i64);
  const Value batch = graph.add("Gather", {shape, graph.scalar(0, DType::i64)});
  for (size_t index = 0; index < first.literals.size(); ++index) {
    Literal literal = first.literals[index];
    std::vector<Line> lines;
    lines.reserve(literal.numbers.size());
    for (size_t at = 0; at < literal.numbers.size(); ++at) {
      lines.push_back(fit_line(traces, literal.module,
                               [&](const Trace& trace) { return trace.graph.literals[index].numbers[at]; }));
    }
    const auto varies = [](const Line& line) { return !line.is_constant(); };
    const auto varying = std::count_if(lines.begin(), lines.end(), varies);
    if (varying == 1 && literal.kind == Literal::Kind::reshape_target) {
      literal.numbers[std::find_if(lines.begin(), lines.end(), varies) - lines.begin()] = -1;
    } else if (varying > 0) {
      graph.module = literal.module;
      compute_literal(graph, literal, lines, batch);
      continue;
    }
    graph.literals.push_back(std::move(literal));
  }
  graph.nodes.insert(graph.nodes.end(), first.nodes.begin(), first.nodes.end());
  name_free_sizes(graph, traces);
  graph.prune();
  return graph;
}

void require_agreement(const Traces& traces, const Trace& other) {
  const Trace& first = traces[0];
  require_same_steps(other, first);
  for (size_t step = 0; step < first.steps.size(); ++step) {
    for (size_t index = 0; index < first.steps[step].attributes.size(); ++index) {
      const auto agrees = [&](const Trace& trace) {
        return trace.steps[step].attributes[index] == first.steps[step].attributes[index];
      };
      if (agrees(other) || !std::all_of(traces.begin(), traces.end(), agrees)) continue;
      refuse_difference(other, first, first.steps[step].module,
                        text("different arguments to '{}'", first.steps[step].name));
    }
  }
  for (size_t output = 0; output < other.graph.outputs.size(); ++output) {
    const Sizes& shape = other.graph.outputs[output].shape;
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      const Line line = fit_output_size(traces, output, dim);
      if (shape[dim] == line.slope.to<int64_t>() * other.batch + line.intercept.to<int64_t>()) continue;
      refuse_difference(other, first, "", "outputs whose sizes do not follow one rule");
    }
  }
}

/// The first prime from `least` on that divides none of `sizes`.
int64_t unused_prime(int64_t least, const std::set<int64_t>& sizes) {
  for (int64_t candidate = least;; ++candidate) {
    bool fits =
        std::none_of(sizes.begin(), sizes.end(), [&](int64_t size) { return size > 0 && size % candidate == 0; });
    for (int64_t factor = 2; fits && factor * factor <= candidate; ++factor) fits = candidate % factor != 0;
    if (fits) return candidate;
  }
}

/// The third is even, and as large as is cheap, to reveal rounding and thresholds.
std::array<int64_t, 3> batch_sizes_for(const Trace& example) {
  constexpr int64_t largest_batch = 512;
  constexpr int64_t largest_tensor_bytes = int64_t{1} << 26;
  const int64_t bytes_per_sample = static_cast<int64_t>(example.largest_bytes) / example.batch + 1;
  const int64_t large = std::min(largest_batch, largest_tensor_bytes / bytes_per_sample);
  const int64_t first = unused_prime(3, example.sizes);
  const int64_t second = unused_prime(first + 1, example.sizes);
  return {first, second, 2 * unused_prime(std::max(second + 1, large / 2), example.sizes)};
}

Trace rehearse_at(Tracer& tracer, const std::vector<Tensor>& examples, int64_t batch) {
  std::vector<Tensor> inputs;
  inputs.reserve(examples.size());
  for (const Tensor& example : examples) {
    inputs.push_back(wrap(Array::unallocated(with_size(example.shape(), 0, batch), example.dtype(), example.device())));
  }
  return tracer.rehearse(inputs);
}

}  // namespace

Graph graph_for_any_batch(Tracer& tracer, const std::vector<Tensor>& examples) {
  const std::array<int64_t, 3> batches = batch_sizes_for(tracer.run(examples));
  Traces traces;
  for (size_t index = 0; index < traces.size(); ++index) {
    try {
      traces[index] = rehearse_at(tracer, examples, batches[index]);
    } catch (const Refusal&) {
      throw;
    } catch (const Error& error) {
      fail<Refusal>("export_onnx: the model fails at the batch size {} ({}); {}", batches[index], error.what(),
                    fixed_batch_advice);
    }
    require_same_structure(traces[0], traces[index]);
  }
  Graph graph = merged(traces);
  for (const int64_t batch : std::set<int64_t>{1, 2, examples.front().size(0)}) {
    try {
      require_agreement(traces, rehearse_at(tracer, examples, batch));
    } catch (const Refusal&) {
      throw;
    } catch (const Error&) {
      continue;  // The model itself does not take so small a batch, so there is nothing to agree with.
    }
  }
  return graph;
}

Graph graph_for_fixed_shapes(Tracer& tracer, const std::vector<Tensor>& examples) {
  tracer.run(examples);
  Trace first = tracer.rehearse(examples);
  const Trace second = tracer.rehearse(examples);
  require_same_structure(first, second);
  require_equal_entries(
      first, second, first.graph.literals, second.graph.literals, "different numbers",
      [](const Literal& a, const Literal& b) { return std::ranges::equal(a.numbers, b.numbers, same_number); });
  return std::move(first.graph);
}

}  // namespace tessera::detail::onnx
