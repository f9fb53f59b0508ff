// How transformers' files differ from a CausalLM's state: in their prefixes, GPT-2's transposes, old buffers and ties.

#include "distributed/checkpoint/pretrained_files.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "autograd/parameter/shard.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "core/io/weight_files.h"
#include "distributed/checkpoint/agreement.h"
#include "distributed/checkpoint/model_file.h"
#include "distributed/checkpoint/model_folder.h"
#include "distributed/checkpoint/parts.h"
#include "nn/lora.h"
#include "nn/saved_names.h"
#include "nn/state_match.h"

namespace tessera {
namespace detail {
namespace {

constexpr std::string_view head_weight = "lm_head.weight";

bool ends_with_any(std::string_view name, std::initializer_list<std::string_view> endings) {
  return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
}

/// Earlier versions of transformers saved the causal mask and the rotary frequencies, which follow from the config.
bool is_derived_buffer(std::string_view name) {
  return ends_with_any(name, {".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"});
}

/// The form that transformers keeps in memory, which published folders do not have.
bool holds_stacked_experts(std::string_view name) { return name.ends_with(".experts.gate_up_proj"); }

/// GPT-2's projections are stored as [in, out].
bool is_stored_transposed(std::string_view name) {
  return ends_with_any(name, {".c_attn.weight", ".c_proj.weight", ".c_fc.weight"});
}

Shape stored_shape(const NamedSlot& own) {
  const Shape shape = global_shape(impl_of(own.slot->tensor));
  return is_stored_transposed(own.name) ? Shape{shape[1], shape[0]} : shape;
}

/// A folder's tensors under a model's names and in its layout.
class PretrainedWeights {
 public:
  /// Checks the shapes, and reads no data.
  PretrainedWeights(const nn::CausalLM& model, const std::filesystem::path& folder)
      : model_(model), path_(find_weights(folder)), files_(folder) {
    for (const NamedSlot& own : saved_slots(model)) slots_.emplace(own.name, own);
    for (const std::string& stored : files_.names()) {
      if (is_derived_buffer(stored)) continue;
      if (holds_stacked_experts(stored) && model.config().has_experts()) {
        fail<InputError>(
            "load_pretrained: '{}': tensor {} stacks a layer's experts, and each needs tensors of its own; load the "
            "folder in transformers, and save it again with save_original_format=True",
            files_.path_of(stored), shown(stored));
      }
      const std::string name = own_name(stored);
      if (const auto [first, is_new] = stored_names_.emplace(name, stored); !is_new) {
        fail<InputError>("load_pretrained: '{}': tensors {} and {} are both the model's {}; keep one of them", path_,
                         shown(first->second), shown(stored), name);
      }
      if (slots_.contains(name)) require_fit(stored, slots_.at(name));
    }
  }

  StateMatch match(const CompareOffered& are_same) {
    std::set<std::string> offered;
    for (const auto& names : stored_names_) offered.insert(names.first);
    const auto describe = [&](const std::string& name) {
      return OfferedTensor{.shape = global_shape(impl_of(slots_.at(name).slot->tensor))};
    };
    try {
      return match_weights(text("load_pretrained: '{}'", path_), model_, offered, /*strict=*/true, describe, are_same);
    } catch (const InputError& error) {
      const std::string advice = lone_shard_advice(path_);
      fail<InputError>("{}\n  {}", error.what(), advice.empty() ? other_model : advice);
    }
  }

  Array read(const std::string& name, const Placement& placement) {
    return read_part(files_, stored_names_.at(name), placement, is_stored_transposed(name));
  }

 private:
  static constexpr const char* other_model = "check that config.json and the weights are those of one model";

  /// A model that was saved without its head, as the published GPT-2 was, has no prefix.
  std::string own_name(const std::string& stored) const {
    const std::string plain = without_wrappers(stored);
    for (const char* prefix : {"", "model.", "transformer."}) {
      if (slots_.contains(prefix + plain)) return prefix + plain;
    }
    return stored;
  }

  void require_fit(const std::string& stored, const NamedSlot& own) {
    const SafetensorsEntry& entry = files_.file_of(stored).entry(stored);
    const std::string where = text("load_pretrained: '{}': tensor {}", files_.path_of(stored), shown(stored));
    if (!is_floating_point(entry.type.dtype)) {
      fail<InputError>("{} is {}; quantised weights are not supported, so use the model's floating-point ones", where,
                       entry.type.name);
    }
    if (const Shape shape = stored_shape(own); entry.shape != shape) {
      fail<InputError>("{} has shape {}, and the model needs {}; {}", where, entry.shape, shape, other_model);
    }
  }

  const nn::CausalLM& model_;
  std::filesystem::path path_;
  WeightFiles files_;
  std::map<std::string, NamedSlot> slots_;
  std::map<std::string, std::string> stored_names_;
};

/// transformers stores a tied head only as the embedding, which is the model's first tensor.
bool drop_tied_head(std::vector<NamedSlot>& slots) {
  const Tensor embedding = slots.front().slot->tensor;
  return std::erase_if(slots, [&](const NamedSlot& own) {
           return own.name == head_weight && own.slot->tensor.is_same(embedding);
         }) > 0;
}

}  // namespace

std::unique_ptr<const nn::CausalLM> skeleton_of(const nn::CausalLMConfig& config) {
  const ScopedValue same_draws(context().random, context().random);
  return std::make_unique<const nn::CausalLM>(config);
}

void write_pretrained(std::string_view op, const nn::CausalLM& model, const WeightSource& source,
                      const std::filesystem::path& folder, const dist::ProcessGroup& group,
                      const dist::SavePretrainedOptions& options) {
  require_floating(op, options.dtype);
  if (options.max_shard_size <= 0) {
    fail<InputError>("{}: max_shard_size is {}; it must be a positive number of bytes", op, options.max_shard_size);
  }
  all_or_none(group, [&] {
    if (!nn::is_adapter_folder(folder)) return;
    fail<InputError>("{}: '{}' holds a LoRA adapter, which readers would apply to the model; choose another folder", op,
                     folder);
  });

  std::vector<NamedSlot> slots = saved_slots(model);
  nn::CausalLMConfig config = model.config();
  config.tie_word_embeddings = drop_tied_head(slots);
  ModelFolder contents{.weights = {.metadata = options.metadata}, .max_shard_size = options.max_shard_size};
  contents.weights.metadata["format"] = "pt";  // transformers 4 refuses a file without it.
  std::optional<DType> widest;
  for (const NamedSlot& own : slots) {
    const DType dtype = options.dtype.value_or(source.dtype_of(own));
    contents.weights.entries.push_back({own.name, stored_shape(own), stored_type(dtype)});
    widest = promote_types(widest.value_or(dtype), dtype);
  }
  contents.whole_of = [&](size_t index) {
    const Array whole = source.whole_of(slots[index]);
    return is_stored_transposed(slots[index].name) ? whole.transpose(0, 1) : whole;
  };
  contents.texts["config.json"] = config.to_json(widest);
  if (!config.generation_config_json.empty()) contents.texts["generation_config.json"] = config.generation_config_json;
  write_model_folder(op, folder, contents, group);
}

}  // namespace detail

namespace dist {

using namespace detail;

void load_pretrained(nn::CausalLM& model, const std::filesystem::path& folder, const ProcessGroup& group) {
  std::unique_ptr<PretrainedWeights> weights;
  const auto read = [&](const std::string& name, const Placement& placement) { return weights->read(name, placement); };
  // Of tied names, each rank compares only its own part.
  const auto are_same = [&](const std::string& first, const std::string& second, const Tensor& target) {
    const Placement placement = placement_in(group, target);
    return have_same_values(read(first, placement), read(second, placement));
  };
  StateMatch match;
  all_or_none(group, [&] {
    weights = std::make_unique<PretrainedWeights>(model, folder);
    match = weights->match(are_same);
  });
  load_parts(model, match.targets, group, read);
}

void check_pretrained(const nn::CausalLMConfig& config, const std::filesystem::path& folder) {
  const auto model = skeleton_of(config);
  PretrainedWeights(*model, folder).match({});
}

void save_pretrained(const nn::CausalLM& model, const std::filesystem::path& folder, const ProcessGroup& group,
                     const SavePretrainedOptions& options) {
  if (nn::has_lora(model)) {
    fail<InputError>("save_pretrained: the model has LoRA adapters; call nn::merge_lora first, or dist::save_adapter");
  }
  // Before the first collective, which ranks outside the group might never join.
  for (const Tensor& parameter : model.parameters()) placement_in(group, parameter);
  for_each_owner(model.parameters(), &ShardOwner::absorb_edits);
  const WeightSource source{.dtype_of = [](const NamedSlot& own) { return owned_values(own.slot->tensor).dtype(); },
                            .whole_of = [&](const NamedSlot& own) { return whole_values(group, own.slot->tensor); }};
  write_pretrained("save_pretrained", model, source, folder, group, options);
}

}  // namespace dist
}  // namespace tessera
