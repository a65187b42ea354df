// Streams, events and graphs. All work is done as soon as it is launched.
#include "state.h"

static cudaStreamCaptureStatus status_of(Graph* capture) {
  if (!capture) return cudaStreamCaptureStatusNone;
  return capture->broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

static int read_event(Event* event, const char* call) {
  if (event->capture) return violation(cudaErrorCapturedEvent, std::string(call) + " of a captured event");
  return unsafe_call(call);
}

extern "C" {

ANSWERS(cudaStreamCreate, Stream*, new Stream{current_device})
ANSWERS(cudaStreamCreateWithFlags, Stream*, new Stream{current_device})
ANSWERS(cudaStreamCreateWithPriority, Stream*, new Stream{current_device})
DOES_NOTHING(cudaStreamDestroy)

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -5, cudaSuccess; }
int cudaStreamGetPriority(void*, int* priority) { return *priority = 0, cudaSuccess; }
int cudaStreamQuery() { return unsafe_call("cudaStreamQuery"); }

int cudaStreamSynchronize(void* stream) {
  count("syncs");
  if (Graph* capture = stream_of(stream)->capture)
    return break_capture(capture, cudaErrorStreamCaptureUnsupported, "a sync of a capturing stream");
  return unsafe_call("cudaStreamSynchronize");
}

int cudaDeviceSynchronize() {
  LOCK;
  count("syncs");
  if (state().captures.empty()) return cudaSuccess;
  return break_capture(state().captures[0], cudaErrorStreamCaptureUnsupported, "a device sync during a capture");
}

// Events.

ANSWERS(cudaEventCreate, Event*, new Event)
ANSWERS(cudaEventCreateWithFlags, Event*, new Event)
ANSWERS(cudaEventElapsedTime, float, 1)

int cudaEventDestroy(Event* event) { return delete event, cudaSuccess; }
int cudaEventQuery(Event* event) { return read_event(event, "cudaEventQuery"); }
int cudaEventSynchronize(Event* event) { return read_event(event, "cudaEventSynchronize"); }

int cudaEventRecord(Event* event, void* handle) {
  LOCK;
  Stream* stream = stream_of(handle);
  *event = {stream->capture, stream, stream->captured};
  return cudaSuccess;
}

int cudaEventRecordWithFlags(Event* event, void* stream) { return cudaEventRecord(event, stream); }

int cudaStreamWaitEvent(void* handle, Event* event) {
  LOCK;
  Stream* stream = stream_of(handle);
  if (stream->capture && !event->capture)
    return break_capture(stream->capture, cudaErrorStreamCaptureIsolation, "a capture waits for uncaptured work");
  if (!event->capture) return cudaSuccess;
  if (stream->legacy)
    return break_capture(event->capture, cudaErrorStreamCaptureImplicit, "the default stream joins a capture");
  if (!stream->capture) {
    stream->capture = event->capture;
    stream->capture->forked.push_back(stream);
  }
  if (event->stream != stream) event->stream->joined = std::max(event->stream->joined, event->captured);
  return cudaSuccess;
}

// Graphs.

int cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { return std::swap(*mode, thread_mode), cudaSuccess; }

int cudaStreamBeginCapture(void* handle, cudaStreamCaptureMode mode) {
  LOCK;
  static unsigned long long ids = 0;
  Stream* stream = stream_of(handle);
  if (stream->capture) return violation(cudaErrorIllegalState, "a capture within a capture");
  state().captures.push_back(stream->capture = new Graph{++ids, mode, std::this_thread::get_id()});
  return cudaSuccess;
}

int cudaStreamEndCapture(void* handle, Graph** graph) {
  LOCK;
  Stream* origin = stream_of(handle);
  Graph* capture = origin->capture;
  if (!capture) return violation(cudaErrorIllegalState, "the end of a capture that has not begun");
  for (Stream* stream : capture->forked) {
    if (stream->joined < stream->captured)
      break_capture(capture, cudaErrorStreamCaptureUnjoined, "a capture ends with work that it has not joined");
    *stream = {stream->device};
  }
  *origin = {origin->device};
  std::erase(state().captures, capture);
  *graph = capture->broken ? nullptr : capture;
  if (capture->broken) return last_error = cudaErrorStreamCaptureInvalidated;
  count("captures");
  if (FILE* listing = getenv("STAND_IN_GRAPHS") ? fopen(getenv("STAND_IN_GRAPHS"), "a") : nullptr) {
    for (const char* kernel : capture->kernels) fprintf(listing, "%llu\t%s\n", capture->id, kernel);
    fclose(listing);
  }
  return cudaSuccess;
}

int cudaStreamIsCapturing(void* stream, cudaStreamCaptureStatus* status) {
  return *status = status_of(stream_of(stream)->capture), cudaSuccess;
}

int cudaStreamGetCaptureInfo(void* stream, cudaStreamCaptureStatus* status, unsigned long long* id, Graph** graph,
                             void** dependencies, void** edges, size_t* dependency_count) {
  Graph* capture = stream_of(stream)->capture;
  *status = status_of(capture);
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = capture;
  if (dependencies) *dependencies = nullptr;
  if (edges) *edges = nullptr;
  if (dependency_count) *dependency_count = 0;
  return cudaSuccess;
}

int cudaGraphGetNodes(Graph* graph, void*, size_t* nodes) { return *nodes = graph->kernels.size(), cudaSuccess; }
int cudaGraphInstantiateWithFlags(Graph** executable, Graph* graph) { return *executable = graph, cudaSuccess; }
int cudaGraphExecDestroy() { return unsafe_call("cudaGraphExecDestroy"); }
DOES_NOTHING(cudaGraphDestroy)

int cudaGraphLaunch(Graph* graph) {
  count("launches");
  count("replays");
  count("kernels", graph->kernels.size());
  return cudaSuccess;
}
}
