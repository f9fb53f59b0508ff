// A model inside an application: four threads share it, and its inputs and outputs are the application's own memory.
#include <tessera/tessera.h>

#include <future>
#include <iostream>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime.h>
#endif

using namespace tessera;

constexpr int64_t batch = 8;
constexpr int64_t classes = 10;

/// `pixels` are 32 by 32 RGB bytes, interleaved as a camera or a decoder gives them. Both pointers are on `device`.
void classify(nn::Module& model, void* pixels, void* probabilities, Device device) {
  const NoGradGuard no_grad;  // Modes belong to the thread.
  const Tensor images = from_blob(pixels, {batch, 32, 32, 3}, {.dtype = DType::u8, .device = device});
  const Tensor logits = model(images.permute({0, 3, 1, 2}) / 127.5 - 1);
  from_blob(probabilities, {batch, classes}, {.device = device}).copy_(softmax(logits, 1));
}

#ifdef WITH_CUDA
void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

/// The work joins the application's stream, between its own copies.
void classify_on_gpu(nn::Module& model, const std::vector<uint8_t>& pixels, std::vector<float>& probabilities) {
  const size_t result_bytes = probabilities.size() * sizeof(float);
  // One for each serving thread, and never destroyed: a stream must outlive the weights that were used on it.
  thread_local cudaStream_t stream = nullptr;
  if (stream == nullptr) check(cudaStreamCreate(&stream));
  void* input = nullptr;
  void* output = nullptr;
  check(cudaMallocAsync(&input, pixels.size(), stream));
  check(cudaMallocAsync(&output, result_bytes, stream));
  check(cudaMemcpyAsync(input, pixels.data(), pixels.size(), cudaMemcpyHostToDevice, stream));
  const StreamGuard on_stream(Stream::from_native(Device::cuda(), stream));
  classify(model, input, output, Device::cuda());
  check(cudaMemcpyAsync(probabilities.data(), output, result_bytes, cudaMemcpyDeviceToHost, stream));
  check(cudaFreeAsync(input, stream));
  check(cudaFreeAsync(output, stream));
  check(cudaStreamSynchronize(stream));
}
#endif

std::vector<float> serve(nn::Module& model, Device device, int request) {
  set_num_threads(1);
  std::vector<uint8_t> pixels(batch * 32 * 32 * 3);
  for (size_t i = 0; i < pixels.size(); ++i) pixels[i] = static_cast<uint8_t>(i * i / (request + 7));
  std::vector<float> probabilities(batch * classes);
#ifdef WITH_CUDA
  if (device.is_cuda()) classify_on_gpu(model, pixels, probabilities);
#endif
  if (device.is_cpu()) classify(model, pixels.data(), probabilities.data(), device);
  return probabilities;
}

/// inference [WEIGHTS]: a ConvNet from `tessera train`, or an untrained one.
int main(int argc, char** argv) {
  const Device device = default_device();
  nn::models::ConvNet model;
  if (argc > 1) model.load_state_dict(load_safetensors(argv[1]));
  model.to(device);
  model.eval();
  const std::vector<float> alone = serve(model, device, 0);

  std::vector<std::future<std::vector<float>>> answers;
  answers.reserve(4);
  for (int request = 0; request < 4; ++request)
    answers.push_back(std::async(std::launch::async, serve, std::ref(model), device, request));
  const bool repeats = answers[0].get() == alone;
  const bool differs = answers[1].get() != alone;
  std::cout << "four threads served " << 4 * batch << " images on " << device << '\n';
  return repeats && differs ? 0 : 1;
}
