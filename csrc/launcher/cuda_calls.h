// The launcher's uses of CUDA, for the files that are compiled without its headers.
#pragma once

#include <cstdint>
#include <string>

namespace tc {

// A number for the context in which `stream` launches, such as a green one. 0 is the primary one.
// PyTorch must have made `device` current. A thread that has no context gets the primary one.
int64_t partition_of(int device, void* stream);

std::string describe_cuda_error(int error);

// Lets this thread load modules and query the device while a CUDA graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture();
  ~RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  int previous_mode_;
};

}  // namespace tc
