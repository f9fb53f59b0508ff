#include "core/random.h"

#include <utility>

#include "core/dispatch/context.h"
#include "core/dispatch/scope.h"
#include "core/errors/fail.h"
#include "core/graph/recording.h"

namespace tessera {

using detail::context;

void manual_seed(uint64_t seed) {
  detail::graphs::refuse("manual_seed", "a replay would not seed again; call it between steps");
  context().random.generator = Generator(seed);
  context().random.draws_by_module.clear();
  ++context().seedings;
}

Generator& default_generator() { return context().random.generator; }

struct SamplePositionGuard::Previous {
  std::optional<SamplePosition> position;
  std::map<std::string, uint64_t> draws_by_module;
};

SamplePositionGuard::SamplePositionGuard(SamplePosition position) {
  if (position.step < 0 || position.first_sample < 0) {
    detail::fail("SamplePositionGuard: step {} and first sample {} cannot be negative", position.step,
                 position.first_sample);
  }
  detail::RandomState& random = context().random;
  previous_ = std::make_unique<Previous>(
      Previous{std::exchange(random.position, position), std::exchange(random.draws_by_module, {})});
}

SamplePositionGuard::~SamplePositionGuard() {
  context().random.position = previous_->position;
  context().random.draws_by_module = std::move(previous_->draws_by_module);
}

detail::PhiloxKey detail::next_key(Generator& generator) {
  if (&generator != &default_generator()) {
    graphs::refuse("Generator", "a replay advances only the default generator; use that, or draw outside the step");
  }
  const PhiloxKey key{.seed = generator.seed(), .stream = generator.advance()};
  graphs::note_generator_draw(key);
  return key;
}

uint64_t detail::sample_stream(int64_t step, uint64_t count, const std::string& path) {
  uint64_t stream = fold_in(static_cast<uint64_t>(step), count);
  for (const char letter : path) stream = fold_in(stream, static_cast<unsigned char>(letter));
  return stream;
}

detail::PhiloxKey detail::RandomState::next_sample_key(const Scope* scope) {
  // Drawing from the generator keeps the whole state of a plain loop in its seed and offset.
  if (!position) {
    const PhiloxKey key{.seed = per_sample_seed(), .stream = generator.advance()};
    graphs::note_generator_draw(key);
    return key;
  }
  const std::string path = path_of(scope);
  const uint64_t count = draws_by_module[path]++;
  const PhiloxKey key{.seed = per_sample_seed(), .stream = sample_stream(position->step, count, path)};
  graphs::note_sample_draw(key, count, path);
  return key;
}

}  // namespace tessera
