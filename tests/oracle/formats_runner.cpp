// Tessera's side of check_onnx.py and check_formats.py.
//
//     formats_runner onnx FOLDER     writes NAME.onnx, and NAME-BATCH.npz with an input and Tessera's outputs
//     formats_runner copy FILE...    reads each .npy, .npz or .csv file, and writes what it read to FILE.copy
#include <tessera/tessera.h>

#include <iostream>
#include <string_view>

#include "tests/nn/onnx_cases.h"

// The example's `main` is an ordinary function here, and is never called.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wreturn-type"
#pragma GCC diagnostic ignored "-Wunused-function"
namespace {
#include "examples/unet.cpp"  // NOLINT(bugprone-suspicious-include)
}
#pragma GCC diagnostic pop

using namespace tessera;

namespace {

void export_cases(const std::filesystem::path& folder) {
  std::vector<onnx_cases::Case> cases = onnx_cases::all();
  cases.push_back(onnx_cases::of_module("unet", {1, 24, 24}, std::make_shared<UNet>()));
  for (const onnx_cases::Case& each : cases) {
    nn::export_onnx(*each.model, each.forward, {each.input(1)}, folder / (each.name + ".onnx"),
                    {.external_data = each.name == "vit"});
    each.model->eval();
    for (const int64_t batch : {1, 6}) {
      StateDict arrays{{"input", each.input(batch)}};
      for (const Tensor& output : each.forward({arrays["input"]}))
        arrays.emplace(std::to_string(arrays.size() - 1), output);
      data::save_npz(arrays, folder / (each.name + "-" + std::to_string(batch) + ".npz"));
    }
  }
}

void copy_file(const std::string& path) {
  const std::string copy = path + ".copy";
  if (path.ends_with(".npy")) {
    data::save_npy(data::load_npy(path), copy);
  } else if (path.ends_with(".npz")) {
    data::save_npz(data::load_npz(path), copy, {.compressed = path.ends_with("compressed.npz")});
  } else {
    data::save_npy(data::read_csv(path, {.dtype = DType::f64}).values, copy);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() == 2 && words[0] == "onnx") {
    export_cases(words[1]);
    return 0;
  }
  if (words.empty() || words[0] != "copy") {
    std::cerr << "usage: formats_runner onnx FOLDER | copy FILE...\n";
    return 2;
  }
  for (size_t index = 1; index < words.size(); ++index) {
    try {
      copy_file(words[index]);
    } catch (const InputError& error) {
      std::cout << error.what() << '\n';
    }
  }
}
