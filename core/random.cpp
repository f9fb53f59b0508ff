#include "core/random.h"

#include <utility>

#include "core/context.h"
#include "core/fail.h"
#include "core/scope.h"

namespace tessera {

using detail::context;

void manual_seed(uint64_t seed) {
  context().random.generator = Generator(seed);
  context().random.draws_by_module.clear();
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

detail::PhiloxKey detail::RandomState::next_sample_key(const Scope* scope) {
  // Drawing from the generator keeps the whole state of a plain loop in its seed and offset.
  if (!position) return {.seed = generator.seed(), .stream = generator.advance()};
  const std::string path = path_of(scope);
  uint64_t stream = fold_in(static_cast<uint64_t>(position->step), draws_by_module[path]++);
  for (const char letter : path) stream = fold_in(stream, static_cast<unsigned char>(letter));
  return {.seed = generator.seed(), .stream = stream};
}

}  // namespace tessera
