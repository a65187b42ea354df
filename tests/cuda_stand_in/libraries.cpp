// cuDNN and cuBLAS. Each call that computes counts as one kernel, and needs no workspace.
#include "state.h"

struct Handle {
  void* stream = nullptr;
};

using Unread = void*;
enum { TYPE_INT64 = 3, TYPE_BACKEND_DESCRIPTOR = 15 };  // cudnnBackendAttributeType_t
enum { ENGINECFG_KNOB_CHOICES = 302 };                  // cudnnBackendAttributeName_t

static void* descriptor() {
  static long only[8];
  return only;
}

#define CREATES_HANDLE(name) \
  int name(Handle** handle) { return unsafe_call(#name) ?: (*handle = new Handle, 0); }
#define SETS_STREAM(name) \
  int name(Handle* handle, void* stream) { return handle->stream = stream, 0; }
#define LAUNCHES(name) \
  int name(Handle* handle) { return launch(#name, handle->stream); }

extern "C" {

CREATES_HANDLE(cudnnCreate)
SETS_STREAM(cudnnSetStream)
LAUNCHES(cudnnBackendExecute)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
LAUNCHES(cudnnBatchNormalizationBackwardEx)
LAUNCHES(cudnnBatchNormalizationForwardInference)
ANSWERS(cudnnCreateTensorDescriptor, void*, descriptor())
DOES_NOTHING(cudnnDestroy)
DOES_NOTHING(cudnnDestroyTensorDescriptor)
DOES_NOTHING(cudnnSetTensorNdDescriptor)
DOES_NOTHING(cudnnBackendDestroyDescriptor)
DOES_NOTHING(cudnnBackendFinalize)
DOES_NOTHING(cudnnBackendSetAttribute)

size_t cudnnGetVersion() { return 92400; }
size_t cudnnGetCudartVersion() { return CUDA_VERSION_CLAIMED; }
int cudnnGetStream(Handle* handle, void** stream) { return *stream = handle->stream, 0; }
int cudnnBackendCreateDescriptor(int, void** out) { return *out = descriptor(), 0; }

// Every list of engines has one entry, with no knobs, and every size is zero.
int cudnnBackendGetAttribute(Unread, int name, int type, long room, long* found, long* out) {
  bool is_number = type == TYPE_INT64 && room > 0 && out;
  if (is_number) *out = 0;
  if (found) *found = is_number || (type == TYPE_BACKEND_DESCRIPTOR && name != ENGINECFG_KNOB_CHOICES);
  return 0;
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Unread, int, int, Unread, Unread, Unread, Unread, Unread,
                                                             size_t* size) {
  return *size = 0;
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Unread, int, int, Unread, Unread, Unread, Unread, Unread, Unread,
                                                      Unread, size_t* size) {
  return *size = 0;
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Unread, int, int, Unread, Unread, size_t* size) {
  return *size = 0;
}

CREATES_HANDLE(cublasCreate_v2)
SETS_STREAM(cublasSetStream_v2)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasDgemv_v2)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasDotEx)
ANSWERS(cublasLtMatmulDescCreate, void*, descriptor())
ANSWERS(cublasLtMatmulPreferenceCreate, void*, descriptor())
ANSWERS(cublasLtMatrixLayoutCreate, void*, descriptor())
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasSetWorkspace_v2)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetSmCountTarget)
DOES_NOTHING(cublasLtMatmulDescDestroy)
DOES_NOTHING(cublasLtMatmulDescSetAttribute)
DOES_NOTHING(cublasLtMatmulPreferenceDestroy)
DOES_NOTHING(cublasLtMatmulPreferenceSetAttribute)
DOES_NOTHING(cublasLtMatrixLayoutDestroy)
DOES_NOTHING(cublasLtMatrixLayoutSetAttribute)

int cublasGetMathMode(Unread, int* mode) { return *mode = 0; }
int cublasGetPointerMode_v2(Unread, int* mode) { return *mode = 0; }

int cublasLtMatmulAlgoGetHeuristic(Unread, Unread, Unread, Unread, Unread, Unread, Unread, int, Unread, int* found) {
  return *found = 1, 0;
}

int cublasLtMatmul(Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread,
                   Unread, size_t, void* stream) {
  return launch("cublasLtMatmul", stream);
}
}
