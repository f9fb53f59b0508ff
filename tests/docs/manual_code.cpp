// The manual's code that is in no example. It is compiled and not run, and `make lint` checks that the pages match it.
#include <tessera/tessera.h>

#include <iostream>

using namespace tessera;

// api.md

void tensors() {
  const Tensor w = randn({3, 4}, {.device = default_device(), .requires_grad = true});
  relu(matmul(ones({2, 3}, w.options()), w)).sum().backward();
  std::cout << w.grad()[0] << '\n';
}

void decoder_attention(Tensor q, Tensor k, const Tensor& v, const Tensor& positions, const Tensor& frequencies) {
  Tensor table = rotary_table(positions.unsqueeze(1), frequencies);
  q = rotary_embedding(q, {.table = table});
  k = rotary_embedding(k, {.table = table});
  Tensor out = scaled_dot_product_attention(q, k, v, {.is_causal = true, .enable_gqa = true, .positions = positions});
}

Tensor cube(const Tensor& x) {
  return custom_op(
      "cube", {x},
      [&](FunctionContext& context) {
        context.save_for_backward({x});
        return x * x * x;
      },
      [](FunctionContext& context, const Tensor& grad) {
        return std::vector{3 * square(context.saved_tensors()[0]) * grad};
      });
}

struct Net : nn::Module {
  nn::Linear& fc = add<nn::Linear>("fc", 2, 32, {.bias = false});
  Tensor& gain = parameter("gain", ones({32}));
  Tensor& shift = buffer("shift", zeros({32}));

  Tensor forward(const Tensor& x) override { return fc(x) * gain + shift; }
};

void groups(const std::vector<Tensor>& weights, const std::vector<Tensor>& biases) {
  optim::AdamW optimizer({{.params = weights}, {.params = biases, .weight_decay = 0}}, {.lr = 1e-3});
  optim::LRScheduler scheduler(optimizer, optim::warmup_schedule(100, optim::cosine_schedule(900)));
}

struct Adagrad : optim::CustomOptimizer {
  Adagrad(const optim::ParamGroups& params, double lr) : CustomOptimizer(params, lr) {}

  void update(optim::ParameterUpdate& p) override {
    const Tensor squares = p.state("squares").add_(square(p.grad));  // modifies the state in place
    p.weight -= p.lr * p.grad / (sqrt(squares) + 1e-10);
  }
};

// checkpoints.md

void train_step(const data::Batch& batch);

void checkpointed_loop(dist::World& world, nn::Module& model, optim::Optimizer& optimizer,
                       optim::LRScheduler& scheduler, data::DataLoader& loader, int64_t steps) {
  dist::InterruptGuard interrupts;
  dist::Checkpointer checkpoints("run/checkpoints", world, {.keep_last = 2});  // Outside dist::run, pass {}.
  checkpoints.add("model", model).add("optimizer", optimizer).add("scheduler", scheduler).add("loader", loader);
  checkpoints.load_latest();  // Does nothing the first time.

  bool stop = false;
  while (loader.step() < steps && !stop) {
    train_step(loader.next());
    stop = interrupts.received(world) != 0;
    if (loader.step() % 1000 == 0 || stop) checkpoints.save(loader.step());
  }
  checkpoints.wait();
}

// data.md

void loading(nn::Module& model, optim::Optimizer& optimizer) {
  const data::Splits cifar = data::cifar10();
  data::DataLoader loader(
      cifar.train, {.batch_size = 128,
                    .shuffle = true,
                    .drop_last = true,
                    .device = default_device(),
                    .transform = data::Compose({data::Normalize({0.5}, {0.5}), data::RandomCrop(32, {.padding = 4}),
                                                data::RandomHorizontalFlip()})});

  for (int epoch = 0; epoch < 20; ++epoch) {
    for (const data::Batch& batch : loader) {
      optimizer.zero_grad();
      cross_entropy(model(batch[0]), batch[1]).backward();
      optimizer.step();
    }
  }
}

struct Squares : data::Dataset {
  int64_t size() const override { return 1000; }
  data::Sample get(int64_t i) const override { return {tensor({i / 1000.0}), tensor({i * i / 1e6})}; }
};

void own_transform() {
  const data::Transform brighten = [](data::Batch& batch, const data::Draws& draws) {
    std::vector<double> shifts(batch.size());
    for (int64_t i = 0; i < batch.size(); ++i) shifts[i] = 0.2 * draws.uniform(batch.first_sample + i);
    batch.tensors[0] = batch[0] + from_vector(shifts, {batch.size(), 1, 1, 1}, batch[0].options());
  };
}

void mixing(const data::Splits& cifar) {
  data::DataLoader loader(cifar.train,
                          {.batch_size = 128,
                           .shuffle = true,
                           .drop_last = true,
                           .transform = data::Compose({data::RandomResizedCrop(224), data::RandomHorizontalFlip(),
                                                       data::RandAugment(), data::Normalize({0.5}, {0.5}),
                                                       data::RandomErasing({.p = 0.25, .value = std::nullopt})}),
                           .mix = data::Mixup(10)});
}

// distributed.md

data::TensorDataset dataset();
Tensor loss_function(const Tensor& output, const data::Batch& batch);

void data_parallel() {
  dist::run(4, [](dist::World& world) {                     // four ranks here, or this process's rank under a launcher
    dist::Mesh mesh(world);                                 // all on the data axis
    data::DataLoader loader(dataset(), {.batch_size = 512,  // global
                                        .shuffle = true,
                                        .shard = {mesh.data().rank(), mesh.data().size()},
                                        .device = world.device()});
    Net net;
    auto parallel = dist::parallelize(net, mesh, {.zero_stage = 3});
    optim::AdamW optimizer(net.parameters());  // after parallelize
    for (const data::Batch& batch : loader) {
      optimizer.zero_grad();
      Tensor loss = parallel.forward_backward(batch, loss_function);
      optimizer.step({.clip_norm = 1});
    }
  });
}

void uneven_shares(Net& net, const dist::Mesh& mesh, const data::Batch& batch) {
  Tensor labels = (batch[1] != -100).sum();
  mesh.data().all_reduce(labels);
  Tensor total = cross_entropy(net(batch[0]), batch[1], {.reduction = Reduction::sum});
  (total * mesh.data().size() / labels).backward();
}

void collectives(dist::World& world, const Tensor& total, const Tensor& peak) {
  world.all_reduce(total);                                        // synchronous
  dist::Work work = world.all_reduce(peak, dist::ReduceOp::max);  // overlaps with what follows
  work.wait();
}

// launch.md

void restarting_loop(int64_t steps) {
  const auto train = [&](dist::World& world) {
    data::DataLoader loader(dataset(), {.shard = {world.rank(), world.size()}});
    dist::Checkpointer checkpoints("run/checkpoints", world);
    checkpoints.load_latest();
    if (dist::restart_count() > 0) std::cout << "restarted at step " << loader.step() << '\n';
    while (loader.step() < steps) {
      train_step(loader.next());
      dist::report_progress(loader.step());
      if (loader.step() % 1000 == 0) checkpoints.save(loader.step());
    }
    checkpoints.wait();
  };
  dist::run(4, train, {.max_restarts = 10});
}

// pipelines.md

void pipeline(dist::World& world, Net& net, data::DataLoader& loader, const data::Batch& test_batch,
              const dist::LossFunction& accuracy) {
  dist::Mesh mesh(world, {.pipeline = 4});
  auto parallel = dist::parallelize(net, mesh, {.pipeline = {.schedule = dist::PipelineSchedule::interleaved}});
  optim::AdamW optimizer(net.parameters());
  for (const auto& batch : loader) {  // sharded by mesh.data(), so all stages get the same samples
    optimizer.zero_grad();
    Tensor loss = parallel.forward_backward(batch, loss_function, {.micro_batch_size = 8});
    optimizer.step();
  }
  net.eval();
  std::vector<Tensor> means = parallel.evaluate(test_batch, {loss_function, accuracy});
}

struct Masked : nn::Segmented {
  Masked() {
    auto& block = add<nn::TransformerBlock>("block", 64, 4);
    const auto run = [&block](const std::vector<Tensor>& inputs, const std::vector<Tensor>& side_inputs) {
      return std::vector{block(inputs[0], /*mask=*/side_inputs.at(0))};
    };
    add_segment({.uses = {"block"}, .run_with_side_inputs = run});
  }
};

void side_inputs(dist::Parallel& parallel, const data::Batch& batch, const dist::LossFunction& loss_function) {
  const auto mask = [](const data::Batch& part) { return std::vector{part[2]}; };
  parallel.forward_backward(batch, loss_function, {.side_inputs = mask});
}

void language_model(dist::World& world, data::DataLoader& train_loader, data::DataLoader& test_loader,
                    const data::Batch& batch) {
  nn::CausalLM model(nn::CausalLMConfig::from_file("SmolLM2-135M-Instruct"));
  dist::Mesh mesh(world, {.tensor = 3, .pipeline = 2});
  auto parallel = dist::parallelize(model, mesh, {.zero_stage = 3, .sequence_parallel = true});
  dist::load_pretrained(model, "SmolLM2-135M-Instruct", mesh.all());
  optim::AdamW optimizer(model.parameters(), {.lr = 1e-4});
  train::Trainer trainer(parallel, optimizer, train::language_modeling(), {.steps = 1000, .clip_norm = 1.0});
  trainer.fit(train_loader, test_loader);

  const train::Task task = train::language_modeling();
  Tensor loss =
      parallel.forward_backward(batch, task.loss, {.loss_terms = task.loss_terms, .side_inputs = task.side_inputs});
}

struct Encoder : nn::Segmented {
  Encoder(int64_t words, int64_t width, int depth) {
    auto& embed = add<nn::Embedding>("embed", words, width);
    add_segment({"embed"}, [&embed](const Tensor& tokens) { return embed(tokens); }, /*is_layer=*/false);

    auto& blocks = add<nn::ModuleList<nn::TransformerBlock>>("blocks");
    for (int i = 0; i < depth; ++i) {
      auto& block = blocks.append(width, /*num_heads=*/4);
      add_segment({"blocks." + std::to_string(i)}, [&block](const Tensor& x) { return block(x); });
    }

    auto& norm = add<nn::LayerNorm>("norm", width);
    auto& head = add<nn::Linear>("head", width, words);
    add_segment({"norm", "head"}, [&norm, &head](const Tensor& x) { return head(norm(x)); }, /*is_layer=*/false);
  }
};

// planner.md

void planning(const data::Batch& batch, const dist::Plan& plan) {
  const dist::TrainingJob job{.make_model = [] { return std::make_shared<Net>(); },
                              .sample = batch,  // only its shapes and dtypes count
                              .batch_size = 1024,
                              .loss = loss_function,
                              .parallel = {.plan = plan},
                              .pass = {.autocast = DType::bf16}};
  const dist::LayoutReport report = dist::plan_layouts(job, {.ranks = 64, .memory_bytes = 70'000'000'000});
}

// precision.md

void mixed_precision(nn::Module& model, optim::Optimizer& optimizer, optim::LRScheduler& scheduler,
                     data::DataLoader& loader, DType dtype) {
  optim::GradScaler scaler({.enabled = dtype == DType::f16});  // one loop serves every precision
  for (const data::Batch& batch : loader) {
    optimizer.zero_grad();
    {
      const AutocastGuard autocast(dtype);
      scaler.backward(cross_entropy(model(batch[0]), batch[1]));  // once per micro-batch
    }
    const optim::StepResult result = scaler.step(optimizer, {.clip_norm = 1.0});
    scaler.update();
    scheduler.step();
  }
}

void half_weights(nn::Module& model) {
  model.to(DType::bf16, {.master_weights = true});
  save_safetensors(model.state_dict({.dtype = DType::f16}), "model.safetensors");  // without .dtype: the f32 masters
}

void layer_scales(nn::Module& model) {
  optim::LayerScaler given(model, {.scales = {{"fc1", 1024}, {"blocks.0", 256}}});
  optim::LayerScaler automatic(model, {.automatic = true, .loss = optim::GradScalerOptions{}});
}

void recomputing(nn::Module& block, const Tensor& x) {
  block.set_recompute();                                                          // a module
  const Tensor y = recompute([&block](const Tensor& x) { return block(x); }, x);  // or any function
}

void anomalies(nn::Module& model, const Tensor& x) {
  const DetectAnomalyGuard watching;  // or --detect-anomaly
  model(x).sum().backward();
  // anomaly: the gradient of sqrt in module 'blocks.3.norm' produced 0 NaN and 1 infinite values in a [8, 64] f32
  // tensor
}

// tensor-parallelism.md

void tensor_parallel(dist::World& world, Net& net) {
  dist::Mesh mesh(world, {.tensor = 2});
  auto parallel =
      dist::parallelize(net, mesh, {.plan = {{"blocks.*.fc1", dist::column()}, {"blocks.*.fc2", dist::row()}}});
}

struct Attention : nn::ModuleBase {
  int64_t key_heads = 2;
};

void language_model(const dist::Mesh& mesh, const Tensor& logits, const Tensor& next_tokens, int64_t words) {
  const dist::Plan plan{
      {"embed", dist::vocabulary()},
      {dist::of_type<Attention>(), dist::divide(&Attention::key_heads)},
      {dist::of_type<Attention>("qkv"), dist::column({.parts = {512, 128, 128}, .head_dim = 64})},
      {dist::of_type<Attention>("out"), dist::row()},
      {"blocks.*.fc1", dist::column()},
      {"blocks.*.fc2", dist::row()},
      {"blocks.*", dist::sequence()},
      {"head", dist::vocabulary({.gather_output = false})},
  };
  // Logits are [batch, tokens, this rank's part of the vocabulary].
  Tensor loss = dist::vocabulary_cross_entropy(logits, next_tokens, words, mesh.tensor());
}

void slicing(const Tensor& weight, const Tensor& bias, int rank, int ranks,
             const std::vector<dist::LinearWeights>& all_parts) {
  dist::LinearWeights part = dist::slice_linear({weight, bias}, dist::SliceKind::column, rank, ranks, {.n_cast = 3});
  dist::LinearWeights whole = dist::join_linear(all_parts, dist::SliceKind::column, {.n_cast = 3});  // bit for bit
}

// trainer.md

void training(data::DataLoader& train_loader, data::DataLoader& test_loader) {
  Net net;
  net.to(default_device());
  optim::AdamW optimizer(net.parameters(), {.lr = 1e-3});

  const int64_t steps = 10 * train_loader.size();
  train::Trainer trainer(
      net, optimizer, train::classification(/*label_smoothing=*/0.1),
      {.steps = steps, .schedule = optim::cosine_schedule(steps), .precision = train::Precision::bf16});
  train::ProgressBar progress;
  train::RunDirectory run("runs/mine");
  trainer.add_callback(progress);
  trainer.add_callback(run);

  const train::FitResult result = trainer.fit(train_loader, test_loader);
  run.save_model(net);
  run.save_summary(result);
}

void own_task(nn::TransformerBlock& model) {
  train::Task task{.loss = [](const Tensor& logits,
                              const data::Batch& b) { return cross_entropy(logits.flatten(0, 1), b[2].flatten()); },
                   .forward = [&](const data::Batch& b) { return model(b[0], /*mask=*/b[1]); },
                   .loss_terms = [](const data::Batch& b) { return (b[2] != -100).sum(); }};
}

void training_on_ranks(const data::TensorDataset& images) {
  dist::run(4, [&](dist::World& world) {
    dist::Mesh mesh(world, {.pipeline = 2});
    nn::models::ViT net;
    dist::Parallel parallel = dist::parallelize(net, mesh, {.zero_stage = 3});
    optim::AdamW optimizer(net.parameters());
    data::DataLoader loader(images, {.batch_size = 256,
                                     .shard = {mesh.data().rank(), mesh.data().size()},
                                     .transform = data::Normalize({0.5}, {0.5})});

    train::Trainer trainer(
        parallel, optimizer, train::classification(),
        {.epochs = 10, .checkpoints = {.folder = "runs/mine/checkpoints", .every = 500}, .stop_on_signal = true});
    trainer.resume();
    train::RunDirectory run("runs/mine", {.group = world, .resume_from = trainer.step()});
    train::ProgressBar progress;
    trainer.add_callback(run);
    if (world.rank() == 0) trainer.add_callback(progress);

    const train::FitResult result = trainer.fit(loader);
    if (result.signal != 0) return;
    run.save_model(net);
    run.save_summary(result);
  });
}

// from-pytorch.md

void side_by_side(nn::Module& model, Device device, const Tensor& x, const Tensor& y, const Tensor& w,
                  const data::TensorDataset& images, const std::string& path) {
  randn({3, 4}, {.device = device, .requires_grad = true});
  x.slice(1, 1, 3);
  x.select(1, 0);
  x[0].copy_(y);
  matmul(x, w.t());
  x.sum({0, 1}, true);
  x.item<double>();
  x.to_vector<float>();
  const NoGradGuard no_grad;
  const AutocastGuard autocast(DType::bf16);
  cross_entropy(x, y, {.label_smoothing = 0.1});
  optim::AdamW optimizer(model.parameters(), {.lr = 1e-3});
  optimizer.step({.clip_norm = 1});
  data::DataLoader loader(images, {.batch_size = 128, .shuffle = true});
  save_safetensors(model.state_dict(), path);
}

// data.md, on files

void tables() {
  const data::Table table = data::read_csv("weather.csv", {.columns = {"pressure", "wind", "rain"}});
  const data::TensorDataset days({table.values.slice(1, 0, 2), table.column("rain")});

  const StateDict arrays = data::load_npz("mnist.npz");
  data::save_npy(arrays.at("x_test") / 255, "images.npy");
  data::save_npz({{"labels", arrays.at("y_test")}}, "labels.npz", {.compressed = true});
  const Tensor images = data::load_npy("images.npy");
}

// tokenizer.md

void tokenizers() {
  const data::Tokenizer tokenizer("SmolLM2-135M-Instruct");
  const std::vector<int64_t> ids = tokenizer.encode("Who keeps a lighthouse?");
  std::cout << tokenizer.decode(ids) << '\n';
  tokenizer.save("my-model");

  data::DecodeStream stream(tokenizer, {.skip_special_tokens = true});
  for (const int64_t id : ids) std::cout << stream.step(id) << std::flush;
  std::cout << stream.finish();

  std::vector<data::Message> messages = {{"user", "Who keeps a lighthouse?"}};
  const data::EncodedChat prompt = data::encode_chat(tokenizer, messages, {.add_generation_prompt = true});

  messages.push_back({"assistant", "A lighthouse keeper."});
  const data::EncodedChat sample = data::encode_chat(tokenizer, messages);
}

// mixture-of-experts.md

void expert_parallel(dist::World& world, nn::CausalLM& model) {
  dist::Mesh mesh(world, {.expert = 4});
  auto parallel = dist::parallelize(model, mesh, {.zero_stage = 1});
}

struct SparseBlock : nn::Module {
  nn::RMSNorm& norm = add<nn::RMSNorm>("norm", 512);
  nn::MixtureOfExperts& mlp = add<nn::MixtureOfExperts>("mlp", 512, 1024, 8, {.top_k = 2});

  Tensor forward(const Tensor& x) override { return x + mlp(norm(x)); }
};

void balanced_step(SparseBlock& model, const Tensor& x, const Tensor& labels) {
  const nn::BalanceLoss balance(model);
  Tensor loss = cross_entropy(model(x), labels);
  (loss + 0.01 * balance.value()).backward();
}

// lora.md

void adapts(const std::string& base, const data::TensorDataset& dataset) {
  dist::run(4, [&](dist::World& world) {
    const dist::Mesh mesh(world);
    nn::CausalLM model(nn::CausalLMConfig::from_file(base));
    nn::add_lora(model, {.r = 8, .lora_alpha = 16, .base_model_name_or_path = base});
    model.to(DType::bf16, {.master_weights = true});  // Only the adapters get masters.
    dist::Parallel parallel = dist::parallelize(model, mesh, {.zero_stage = 3});
    dist::load_pretrained(model, base, world);

    data::DataLoader loader(dataset, {.batch_size = 16, .shard = {world.rank(), world.size()}});
    optim::AdamW optimizer(model.parameters(), {.lr = 2e-4});
    train::Trainer trainer(parallel, optimizer, train::language_modeling(),
                           {.precision = train::Precision::bf16, .half_weights = true});
    trainer.fit(loader);
    dist::save_adapter(model, "runs/mine", world);
  });
}

void merges(const std::string& base) {
  nn::CausalLM model(nn::CausalLMConfig::from_file(base));
  dist::load_pretrained(model, base);
  dist::load_adapter(model, "runs/mine");
  nn::merge_lora(model);
  dist::save_pretrained(model, "merged");
}

// onnx.md

void exports(nn::Module& model, nn::SelfAttention& attention, const Tensor& tokens, const Tensor& mask) {
  nn::export_onnx(model, zeros({1, 3, 32, 32}), "model.onnx");

  const auto forward = [&](const std::vector<Tensor>& inputs) { return std::vector{attention(inputs[0], inputs[1])}; };
  nn::export_onnx(attention, forward, {tokens, mask}, "attention.onnx", {.input_names = {"tokens", "mask"}});
}

// graphs.md

void graphs(nn::Module& model, optim::Optimizer& optimizer, optim::LRScheduler& scheduler, data::DataLoader& loader) {
  auto step = graph([&](const Tensor& images, const Tensor& labels) {
    optimizer.zero_grad();
    Tensor loss = cross_entropy(model(images), labels);
    loss.backward();
    optimizer.step();
    scheduler.step();
    return loss;
  });
  for (const data::Batch& batch : loader) std::cout << step(batch[0], batch[1]).item<double>() << '\n';
}

void profile(Graph<Tensor(const Tensor&, const Tensor&)>& step, const Tensor& images, const Tensor& labels) {
  Profiler profiler;
  step(images, labels);
  profiler.stop();
  std::cout << profiler.table();
  profiler.save_chrome_trace("step.json");
}

// weights.md

std::vector<nn::WeightRule> gpt2_rules() {
  return {
      {.from = {"h.*.ln_1"}, .to = "blocks.*.norm1"},
      {.from = {"h.*.attn.c_attn"}, .to = "blocks.*.attn.qkv", .transpose = true},
  };
}

// generation.md

Tensor next_logits(nn::CausalLM& model, nn::KVCache& cache, const Tensor& tokens) {
  const auto attend = [&](int64_t layer, const Tensor& query, const Tensor& key, const Tensor& value) {
    return cache.attend(layer, query, key, value);
  };
  return model.next_token_logits(tokens, cache.append(tokens), attend);
}
