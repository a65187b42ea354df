// The runtime's devices, which describe themselves as H100s, and its errors and kernels.
#include <dlfcn.h>

#include "state.h"

static const std::map<int, int> ATTRIBUTES = {
    {cudaDevAttrMaxThreadsPerBlock, 1024},
    {cudaDevAttrMaxGridDimX, 2147483647},
    {cudaDevAttrMaxSharedMemoryPerBlock, 49152},
    {cudaDevAttrWarpSize, 32},
    {cudaDevAttrMaxRegistersPerBlock, 65536},
    {cudaDevAttrMaxRegistersPerMultiprocessor, 65536},
    {cudaDevAttrClockRate, 1980000},
    {cudaDevAttrMultiProcessorCount, 132},
    {cudaDevAttrMemoryClockRate, 2619000},
    {cudaDevAttrGlobalMemoryBusWidth, 5120},
    {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
    {cudaDevAttrComputeCapabilityMajor, 9},
    {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 233472},
    {cudaDevAttrMaxSharedMemoryPerBlockOptin, 232448},
};

static thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} pushed;  // by kernel<<<...>>>

static const char* kernel_name(const void* function) {
  LOCK;
  return state().kernel_names[function] ?: "unnamed kernel";
}

extern "C" {

long stand_in_count(const char* name) {
  LOCK;
  return state().counts[name];
}

ANSWERS(cudaGetDeviceCount, int, number_in_environment("STAND_IN_DEVICES", 1))
ANSWERS(cudaGetDevice, int, current_device)
ANSWERS(cudaDriverGetVersion, int, CUDA_VERSION_CLAIMED)
ANSWERS(cudaRuntimeGetVersion, int, CUDA_VERSION_CLAIMED)
ANSWERS(cudaDeviceCanAccessPeer, int, 0)
DOES_NOTHING(cudaProfilerStart)
DOES_NOTHING(cudaProfilerStop)

int cudaSetDevice(int device) {
  state().has_context[current_device = device] = true;
  return cudaSuccess;
}

int cudaDeviceGetAttribute(int* value, int attribute) {
  *value = ATTRIBUTES.contains(attribute) ? ATTRIBUTES.at(attribute) : 0;
  return cudaSuccess;
}

int cudaGetDeviceProperties(cudaDeviceProp* device) {
  *device = {};
  strcpy(device->name, "NVIDIA H100 (stand-in)");
  device->totalGlobalMem = state().memory;
  device->major = ATTRIBUTES.at(cudaDevAttrComputeCapabilityMajor);
  device->multiProcessorCount = ATTRIBUTES.at(cudaDevAttrMultiProcessorCount);
  device->warpSize = ATTRIBUTES.at(cudaDevAttrWarpSize);
  device->maxThreadsPerBlock = ATTRIBUTES.at(cudaDevAttrMaxThreadsPerBlock);
  device->maxThreadsPerMultiProcessor = ATTRIBUTES.at(cudaDevAttrMaxThreadsPerMultiProcessor);
  device->regsPerMultiprocessor = device->regsPerBlock = ATTRIBUTES.at(cudaDevAttrMaxRegistersPerBlock);
  device->sharedMemPerBlock = ATTRIBUTES.at(cudaDevAttrMaxSharedMemoryPerBlock);
  device->sharedMemPerBlockOptin = ATTRIBUTES.at(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  device->sharedMemPerMultiprocessor = ATTRIBUTES.at(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  device->memoryBusWidth = ATTRIBUTES.at(cudaDevAttrGlobalMemoryBusWidth);
  device->maxGridSize[0] = ATTRIBUTES.at(cudaDevAttrMaxGridDimX);
  device->maxGridSize[1] = device->maxGridSize[2] = 65535;
  device->maxThreadsDim[0] = device->maxThreadsDim[1] = 1024;
  device->maxThreadsDim[2] = 64;
  device->l2CacheSize = 50 << 20;
  device->maxBlocksPerMultiProcessor = 32;
  device->unifiedAddressing = 1;
  return cudaSuccess;
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* found) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void*)+[] { return int(cudaErrorNotSupported); };
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Errors.

int cudaPeekAtLastError() { return last_error; }

int cudaGetLastError() {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(int error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "the stand-in refused a call";
}

const char* cudaGetErrorName(int error) { return cudaGetErrorString(error); }

// Kernels that nvcc compiled.

void** __cudaRegisterFatBinary() {
  static void* handle[4];
  return handle;
}

DOES_NOTHING(__cudaRegisterFatBinaryEnd)
DOES_NOTHING(__cudaUnregisterFatBinary)
DOES_NOTHING(__cudaRegisterVar)
DOES_NOTHING(cudaFuncSetAttribute)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 4)

void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  LOCK;
  state().kernel_names[function] = name;
}

int cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->numRegs = 32;
  return cudaSuccess;
}

int __cudaGetKernel(const void** kernel, const void* function) { return *kernel = function, cudaSuccess; }

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  pushed = {grid, block, shared, stream};
  return cudaSuccess;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream;
  return cudaSuccess;
}

int cudaLaunchKernel(const void* function, dim3 grid, dim3, void**, size_t, void* stream) {
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535)
    return violation(cudaErrorInvalidConfiguration, std::string("the grid of ") + kernel_name(function));
  return launch(kernel_name(function), stream);
}

int __cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t shared, void* stream) {
  return cudaLaunchKernel(function, grid, block, arguments, shared, stream);
}

int cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function) {
  return launch(kernel_name(function), config->stream);
}
}
