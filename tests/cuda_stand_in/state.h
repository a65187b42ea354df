// What the stand-in's parts share: its streams and captures, its counters, and CUDA's rules for a capture.
//
// The functions are defined under CUDA's own names, with only the leading parameters that they read.
#pragma once
#include <driver_types.h>
#include <vector_types.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

struct Stream;

struct Graph {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;       // that began the capture
  std::vector<Stream*> forked;  // the other streams that take part in it
  std::vector<const char*> kernels;
  bool broken = false, out_of_memory = false;
};

struct Stream {
  int device;
  bool legacy = false;
  Graph* capture = nullptr;
  long captured = 0, joined = 0;  // its kernels in a capture, and how many of them another stream has waited for
};

struct Event {
  Graph* capture = nullptr;
  Stream* stream = nullptr;
  long captured = 0;
};

struct Allocation {
  size_t size;
  int device;
};

constexpr int PINNED = -1, PAGEABLE = -2;  // in place of a device
constexpr int CUDA_VERSION_CLAIMED = 13000, DEVICES = 2;

struct State {
  std::recursive_mutex mutex;
  std::map<std::string, long, std::less<>> counts;
  std::map<const void*, const char*> kernel_names;
  std::map<const char*, Allocation> allocations;
  std::vector<Graph*> captures;  // under way
  Stream legacy[DEVICES] = {{0, true}, {1, true}};
  bool has_context[DEVICES] = {};
  size_t used = 0, memory = 80ull << 30;
  long captured_allocations_to_failure = 0;
};

// Made at first use and never freed: libraries register kernels before main(), and free memory after it.
inline State& state() {
  static State* only = new State;
  return *only;
}

#define LOCK std::lock_guard guard(state().mutex)

inline thread_local int current_device = 0, last_error = cudaSuccess;
inline thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

inline int number_in_environment(const char* name, int usual) {
  const char* value = getenv(name);
  return value ? atoi(value) : usual;
}

inline void count(const char* name, long more = 1) {
  LOCK;
  state().counts[name] += more;
}

// A call that CUDA would refuse. It goes into a file, so that it shows even if the caller or its process hides it.
inline int violation(cudaError error, const std::string& what) {
  if (FILE* log = fopen(getenv("STAND_IN_VIOLATIONS") ?: "/dev/stderr", "a")) {
    fprintf(log, "CUDA error %d: %s\n", error, what.c_str());
    fclose(log);
  }
  return last_error = error;
}

inline int break_capture(Graph* capture, cudaError error, const std::string& what) {
  capture->broken = true;
  return violation(error, what);
}

// Handles 0 to 2 are the default streams.
inline Stream* stream_of(void* handle) { return size_t(handle) <= 2 ? &state().legacy[current_device] : (Stream*)handle; }

// For the calls that may synchronise, which a capture forbids to its own thread or, in global mode, to all.
inline int unsafe_call(const char* name) {
  LOCK;
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (Graph* capture : state().captures) {
    bool own = capture->mode != cudaStreamCaptureModeRelaxed && capture->thread == std::this_thread::get_id();
    if (own || (capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal))
      return break_capture(capture, cudaErrorStreamCaptureUnsupported, std::string(name) + " during a capture");
  }
  return cudaSuccess;
}

// Every kernel, copy and library call ends here. It is counted or captured, and computes nothing.
inline int launch(const char* name, void* handle) {
  LOCK;
  Stream* stream = stream_of(handle);
  state().has_context[current_device] = true;
  if (stream->device != current_device)
    return violation(cudaErrorInvalidResourceHandle, std::string(name) + " on another device's stream");
  if (!stream->capture) {
    count("launches");
    count("kernels");
    return cudaSuccess;
  }
  if (stream->capture->broken) return last_error = cudaErrorStreamCaptureInvalidated;
  stream->capture->kernels.push_back(name);
  stream->captured++;
  return cudaSuccess;
}

inline int device_holding(const void* pointer) {
  LOCK;
  auto found = state().allocations.upper_bound((const char*)pointer);
  if (found == state().allocations.begin()) return PAGEABLE;
  auto [start, allocation] = *--found;
  return pointer < start + allocation.size ? allocation.device : PAGEABLE;
}

#define DOES_NOTHING(name) \
  int name() { return 0; }
#define ANSWERS(name, type, value) \
  int name(type* out) { return *out = value, 0; }
