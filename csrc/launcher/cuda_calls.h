// The launcher's uses of the CUDA runtime, for the files that are compiled without its headers.
#pragma once

#include <string>

namespace tc {

// A new thread has no context, and the runtime inside each pack would then pick device 0.
void bind_context(int device);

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
