// The driver's interface, through which Triton and Inductor load and launch their kernels.
#include "state.h"

struct Function {
  const char* name;
  int device;
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared;
  void* stream;
};

enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 };                  // CUfunction_attribute
enum { MEMORY_TYPE = 2, DEVICE_POINTER = 3, DEVICE_ORDINAL = 9 };  // CUpointer_attribute
constexpr size_t FIRST_CONTEXT = 16;  // a context, or a module, is this plus its device

extern "C" {

int cudaGetDeviceCount(int*);
int cudaDeviceGetAttribute(int*, int);
const char* cudaGetErrorString(int);

DOES_NOTHING(cuInit)
DOES_NOTHING(cuCtxSetLimit)
DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuFuncSetCacheConfig)
DOES_NOTHING(cuTensorMapEncodeTiled)
DOES_NOTHING(cuTensorMapEncodeIm2col)
ANSWERS(cuDriverGetVersion, int, CUDA_VERSION_CLAIMED)
ANSWERS(cuCtxGetCurrent, size_t, FIRST_CONTEXT + current_device)
ANSWERS(cuCtxGetDevice, int, current_device)
ANSWERS(cuCtxGetLimit, size_t, 1 << 20)
ANSWERS(cuModuleLoad, size_t, FIRST_CONTEXT + current_device)
ANSWERS(cuModuleLoadData, size_t, FIRST_CONTEXT + current_device)
ANSWERS(cuModuleLoadDataEx, size_t, FIRST_CONTEXT + current_device)
ANSWERS(cuOccupancyMaxActiveClusters, int, 1)
ANSWERS(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 4)

int cuDeviceGetCount(int* devices) { return cudaGetDeviceCount(devices); }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetAttribute(int* value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }
int cuGetErrorString(int error, const char** text) { return *text = cudaGetErrorString(error), 0; }

int cuCtxSetCurrent(size_t context) {
  if (context) current_device = context - FIRST_CONTEXT;
  return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return *flags = 0, *active = state().has_context[device], 0;
}

int cuDevicePrimaryCtxRetain(size_t* context, int device) {
  return state().has_context[device] = true, *context = FIRST_CONTEXT + device, 0;
}

int cuModuleGetFunction(Function** function, size_t module, const char* name) {
  return *function = new Function{strdup(name), int(module - FIRST_CONTEXT)}, 0;
}

int cuFuncGetAttribute(int* value, int attribute) {
  return *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : attribute == NUM_REGS ? 32 : 0, 0;
}

int cuLaunchKernel(Function* function, unsigned, unsigned grid_y, unsigned, unsigned, unsigned, unsigned, unsigned,
                   void* stream) {
  if (function->device != current_device)
    return violation(cudaErrorInvalidResourceHandle, std::string(function->name) + " was loaded for another device");
  if (grid_y > 65535) return violation(cudaErrorInvalidValue, std::string("the grid of ") + function->name);
  return launch(function->name, stream);
}

int cuLaunchKernelEx(LaunchConfig* config, Function* function) {
  return cuLaunchKernel(function, 0, config->grid[1], 0, 0, 0, 0, 0, config->stream);
}

int cuPointerGetAttribute(void* out, int attribute, void* pointer) {
  int device = device_holding(pointer);
  if (device == PAGEABLE) return cudaErrorInvalidValue;
  if (attribute == DEVICE_ORDINAL) return *(int*)out = device, 0;
  if (attribute == MEMORY_TYPE) return *(int*)out = cudaMemoryTypeDevice, 0;
  return *(void**)out = pointer, 0;
}

int cuPointerGetAttributes(unsigned attribute_count, int* attributes, void** outs, void* pointer) {
  for (unsigned i = 0; i < attribute_count; i++)
    if (cuPointerGetAttribute(outs[i], attributes[i], pointer) && attributes[i] == DEVICE_POINTER)
      *(void**)outs[i] = nullptr;
  return 0;
}
}
