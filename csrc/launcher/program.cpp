#include "launcher/program.h"

#include <cstring>

#include "launcher/cuda_calls.h"

namespace tc {
namespace {

std::string describe_status(int status) {
  if (status == TC_WRONG_ABI) {
    return "it was built for another release of torch_cutlass; run `torch-cutlass build`";
  }
  return status == TC_REFUSED ? "it refused its arguments" : describe_cuda_error(status);
}

}  // namespace

void Program::run(const std::string& op, const Call& call, void* stream, StableIValue* results,
                  size_t result_count, std::pmr::memory_resource* scratch) const {
  std::pmr::vector<Tensor> tensors(scratch);
  Words values(scratch);
  tensors.reserve(buffers.size());
  values.reserve(call.values().size() + buffers.size());
  values.assign(call.values().begin(), call.values().end());
  for (const Buffer& buffer : buffers) {
    const Tensor& tensor = tensors.emplace_back(buffer.allocate(op, call.device()));
    void* address = ask<void*>(torch_get_mutable_data_ptr, tensor.get());
    values.push_back(reinterpret_cast<int64_t>(address));
  }

  for (const Step& step : steps) {
    auto* arguments = static_cast<std::byte*>(scratch->allocate(step.arguments.size()));
    std::memcpy(arguments, step.arguments.data(), step.arguments.size());
    for (const auto [position, source] : step.relocations) {
      int64_t field;
      std::memcpy(&field, arguments + position, sizeof field);
      field = (call.is_float(source) ? 0 : field) + values[source];
      std::memcpy(arguments + position, &field, sizeof field);
    }
    auto* header = reinterpret_cast<TcHeader*>(arguments);
    header->device = call.device().index;
    header->stream = stream;
    if (const int status = step.entry(header)) {
      const std::string cause = describe_status(status);
      throw std::runtime_error(op + ": kernel " + step.name + " failed: " + cause);
    }
  }

  // The workspace is freed here, which is safe: the allocator reuses it only on this stream.
  for (size_t i = 0; i < result_count; ++i) {
    results[i] = reinterpret_cast<StableIValue>(tensors[i].release());
  }
}

}  // namespace tc

TC_EXPORT void tc_add_buffer(tc::Program* program, int32_t dtype, int64_t rank,
                             const int64_t* sizes, const int64_t* strides) {
  program->buffers.push_back({dtype, {sizes, sizes + rank}, {strides, strides + rank}});
}

TC_EXPORT void tc_add_step(tc::Program* program, const char* name, TcEntry entry,
                           const std::byte* arguments, int64_t size,
                           const tc::Relocation* relocations, int64_t count) {
  program->steps.push_back(
      {name, entry, {arguments, arguments + size}, {relocations, relocations + count}});
}

TC_EXPORT void tc_set_error(tc::Program* program, const char* message) { program->error = message; }
