// Device memory is untouched host memory, which costs nothing. Whatever is read from it is zero.
#include <sys/mman.h>

#include "state.h"

static int allocate(void** pointer, size_t size, int device) {
  LOCK;
  *pointer = mmap(nullptr, size ?: 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  state().allocations[(const char*)*pointer] = {size, device};
  return cudaSuccess;
}

static int release(void* pointer) {
  LOCK;
  if (auto found = state().allocations.extract((const char*)pointer)) {
    state().used -= found.mapped().device == PINNED ? 0 : found.mapped().size;
    munmap(pointer, found.mapped().size);
  }
  return cudaSuccess;
}

extern "C" {

void stand_in_set_memory(size_t bytes) { state().memory = bytes; }
void stand_in_fail_captured_allocation(long number) { state().captured_allocations_to_failure = number; }

int cudaMalloc(void** pointer, size_t size) {
  if (int error = unsafe_call("cudaMalloc")) return error;
  LOCK;
  state().has_context[current_device] = true;
  for (Graph* capture : state().captures) {
    capture->out_of_memory |= --state().captured_allocations_to_failure == 0;  // for good, since PyTorch tries again
    if (capture->out_of_memory) return last_error = cudaErrorMemoryAllocation;
  }
  if (state().used + size > state().memory) return last_error = cudaErrorMemoryAllocation;
  state().used += size;
  return allocate(pointer, size, current_device);
}

int cudaHostAlloc(void** pointer, size_t size) { return unsafe_call("cudaHostAlloc") ?: allocate(pointer, size, PINNED); }
int cudaFree(void* pointer) { return unsafe_call("cudaFree") ?: release(pointer); }
int cudaFreeHost(void* pointer) { return unsafe_call("cudaFreeHost") ?: release(pointer); }

int cudaMemGetInfo(size_t* free, size_t* total) {
  *total = state().memory;
  *free = state().memory - std::min(state().used, state().memory);
  return cudaSuccess;
}

int cudaPointerGetAttributes(cudaPointerAttributes* attributes, void* pointer) {
  int device = device_holding(pointer);
  attributes->type = device == PAGEABLE ? cudaMemoryTypeUnregistered
                     : device == PINNED ? cudaMemoryTypeHost
                                        : cudaMemoryTypeDevice;
  attributes->device = std::max(device, 0);
  attributes->devicePointer = attributes->hostPointer = pointer;
  return cudaSuccess;
}

int cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, void* handle) {
  Stream* stream = stream_of(handle);
  if (stream->capture && (device_holding(to) == PAGEABLE || device_holding(from) == PAGEABLE))
    return break_capture(stream->capture, cudaErrorStreamCaptureUnsupported, "a pageable copy during a capture");
  int device = current_device;
  current_device = stream->device;  // unlike a kernel, a copy may go to any device's stream
  int error = launch("copy", stream);
  current_device = device;
  if (!error && !stream->capture && device_holding(to) < 0) memset(to, 0, size);
  return error;
}

int cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, void* stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

int cudaMemcpy(void* to, const void*, size_t size) {
  if (int error = unsafe_call("cudaMemcpy")) return error;
  count("syncs");
  if (device_holding(to) < 0) memset(to, 0, size);
  return cudaSuccess;
}

int cudaMemsetAsync(void*, int, size_t, void* stream) { return launch("memset", stream); }
DOES_NOTHING(cudaMemset)
}
