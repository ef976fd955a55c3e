#include "fake_driver.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace {

constexpr int kInvalidValue = 1, kWrongContext = 201, kNotReady = 600, kInjected = 999;

thread_local int current_device = -1;
thread_local int capture_mode = 0;  // Global: others' captures forbid some of this thread's calls.
std::atomic<bool> any_pinned{false}, capturing{false}, capture_is_valid{false};

void ForbiddenInCapture() {
  if (capture_mode == 0 && capturing.load(std::memory_order_relaxed)) capture_is_valid = false;
}

struct Stream {
  explicit Stream(int device) : device(device) {
    std::thread([this] {
      for (;;) Next()();
    }).detach();
  }

  void Push(std::function<void()> task) {
    std::lock_guard lock(mutex);
    tasks.push_back(std::move(task));
    pushed.notify_one();
  }

  std::function<void()> Next() {
    std::unique_lock lock(mutex);
    pushed.wait(lock, [this] { return !tasks.empty(); });
    auto task = std::move(tasks.front());
    tasks.pop_front();
    return task;
  }

  std::shared_future<void> Mark() {
    auto reached = std::make_shared<std::promise<void>>();
    std::shared_future<void> mark = reached->get_future();
    Push([reached] { reached->set_value(); });
    return mark;
  }

  const int device;
  std::mutex mutex;
  std::condition_variable pushed;
  std::deque<std::function<void()>> tasks;
};

struct Event {
  std::shared_future<void> Latest() {
    std::lock_guard lock(mutex);
    return latest;
  }

  int device = current_device;
  std::mutex mutex;
  std::shared_future<void> latest;
};

struct State {
  std::mutex mutex;
  std::map<std::string, int> failures;
  std::atomic<bool> any_failure{false};
  std::mutex pinned_mutex;
  std::map<const char*, size_t> pinned;
  std::vector<void*> owned;  // A driver frees these with the process.
};

State& state() {
  static State* state = new State;
  return *state;
}

template <typename T>
int Keep(T** out, T* made) {
  std::lock_guard lock(state().mutex);
  state().owned.push_back(*out = made);
  return 0;
}

// Why this call fails, if it does. Most calls take no lock, which would hide races.
int Fault(const char* name, int device = current_device) {
  if (device < 0 || device != current_device) return kWrongContext;
  if (!state().any_failure.load(std::memory_order_relaxed)) return 0;
  std::lock_guard lock(state().mutex);
  const auto found = state().failures.find(name);
  if (found == state().failures.end() || found->second-- > 0) return 0;
  state().failures.erase(found);
  state().any_failure = !state().failures.empty();
  return kInjected;
}

// The start of the range that `fake::Pin` was given, or null.
const char* PinnedRange(const void* memory) {
  if (!any_pinned.load(std::memory_order_relaxed)) return nullptr;
  const char* address = static_cast<const char*>(memory);
  std::lock_guard lock(state().pinned_mutex);
  for (const auto& [start, bytes] : state().pinned) {
    if (address >= start && address < start + bytes) return start;
  }
  return nullptr;
}

int Copy(const char* name, void* to, const void* from, size_t bytes, Stream* stream) {
  if (int fault = Fault(name, stream->device)) return fault;
  stream->Push([=] {
    std::this_thread::sleep_for(std::chrono::microseconds(300));
    std::memcpy(to, from, bytes);
  });
  return 0;
}

}  // namespace

void* fake::NewStream(int ordinal) { return new Stream(ordinal); }

void fake::Launch(void* stream, std::function<void()> kernel) {
  static_cast<Stream*>(stream)->Push(std::move(kernel));
}

void fake::Synchronize(void* stream) { static_cast<Stream*>(stream)->Mark().wait(); }

void fake::FailOnce(const std::string& name, int successes) {
  std::lock_guard lock(state().mutex);
  state().failures[name] = successes;
  state().any_failure = true;
}

void fake::Pin(const void* memory, size_t bytes) {
  std::lock_guard lock(state().pinned_mutex);
  state().pinned[static_cast<const char*>(memory)] = bytes;
  any_pinned = true;
}

void fake::Unpin(const void* memory) {
  std::lock_guard lock(state().pinned_mutex);
  state().pinned.erase(static_cast<const char*>(memory));
  any_pinned = !state().pinned.empty();
}

void fake::BeginCapture() { capturing = capture_is_valid = true; }

bool fake::EndCapture() { return capturing = false, capture_is_valid; }

int fake::CurrentDevice() { return current_device; }

#define TWINS(cuda, hip, ...)                            \
  extern "C" int cuda(__VA_ARGS__);                      \
  extern "C" [[gnu::alias(#cuda)]] int hip(__VA_ARGS__); \
  extern "C" int cuda(__VA_ARGS__)

TWINS(cuMemHostAlloc, hipHostMalloc, void** memory, size_t bytes, unsigned flags) {
  ForbiddenInCapture();
  if (int fault = Fault(__func__)) return fault;
  return flags == 1 ? Keep(memory, std::malloc(bytes)) : kInvalidValue;
}

TWINS(cuMemAlloc_v2, hipMalloc, void** memory, size_t bytes) {
  ForbiddenInCapture();
  if (int fault = Fault(__func__)) return fault;
  return Keep(memory, std::malloc(bytes));
}

TWINS(cuStreamCreate, hipStreamCreateWithFlags, Stream** stream, unsigned flags) {
  if (int fault = Fault(__func__)) return fault;
  return flags == 1 ? Keep(stream, new Stream(current_device)) : kInvalidValue;
}

TWINS(cuEventCreate, hipEventCreateWithFlags, Event** event, unsigned flags) {
  if (int fault = Fault(__func__)) return fault;
  return flags == 2 ? Keep(event, new Event) : kInvalidValue;
}

TWINS(cuEventRecord, hipEventRecord, Event* event, Stream* stream) {
  if (int fault = Fault(__func__, event->device == stream->device ? stream->device : -1))
    return fault;
  std::lock_guard lock(event->mutex);
  event->latest = stream->Mark();
  return 0;
}

TWINS(cuEventQuery, hipEventQuery, Event* event) {
  ForbiddenInCapture();
  if (int fault = Fault(__func__)) return fault;
  const auto mark = event->Latest();
  const bool ready =
      !mark.valid() || mark.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return ready ? 0 : kNotReady;
}

TWINS(cuEventSynchronize, hipEventSynchronize, Event* event) {
  ForbiddenInCapture();
  if (int fault = Fault(__func__)) return fault;
  if (const auto mark = event->Latest(); mark.valid()) mark.wait();
  return 0;
}

TWINS(cuMemHostGetDevicePointer_v2, hipHostGetDevicePointer, void** found, void* memory, unsigned) {
  if (int fault = Fault(__func__)) return fault;
  return PinnedRange(memory) ? (*found = memory, 0) : kInvalidValue;
}

TWINS(cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode, int* mode) {
  return std::swap(*mode, capture_mode), 0;
}

TWINS(cuStreamWaitEvent, hipStreamWaitEvent, Stream* stream, Event* event, unsigned) {
  if (int fault = Fault(__func__, stream->device)) return fault;
  if (auto mark = event->Latest(); mark.valid()) stream->Push([mark] { mark.wait(); });
  return 0;
}

TWINS(cuStreamSynchronize, hipStreamSynchronize, Stream* stream) {
  ForbiddenInCapture();
  stream->Mark().wait();
  return Fault(__func__, stream->device);
}

TWINS(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, void* to, char* from, size_t size, Stream* stream) {
  if (PinnedRange(from) != PinnedRange(from + size - 1)) return kInvalidValue;
  return Copy(__func__, to, from, size, stream);
}

TWINS(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, void* to, void* from, size_t size, Stream* stream) {
  return Copy(__func__, to, from, size, stream);
}

TWINS(cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, void* to, void* from, size_t size, Stream* stream) {
  return Copy(__func__, to, from, size, stream);
}

// A context is the ordinal plus one, so that none is null.
extern "C" {
int cuStreamGetCtx(Stream* stream, intptr_t* context) { return *context = stream->device + 1, 0; }
int cuCtxGetCurrent(intptr_t* context) { return *context = current_device + 1, 0; }
int cuCtxSetCurrent(intptr_t context) { return current_device = context - 1, 0; }
int hipGetDevice(int* ordinal) { return *ordinal = current_device, 0; }
int hipGetLastError() { return 0; }
int hipSetDevice(int ordinal) { return current_device = ordinal, 0; }
const char* hipGetErrorString(int status) { return status == kInjected ? "injected" : "misuse"; }
int cuGetErrorString(int status, const char** text) { return *text = hipGetErrorString(status), 0; }
}
