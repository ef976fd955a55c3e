#include "driver.h"

#include <dlfcn.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <stdexcept>

namespace qdp {
namespace {

class Library {
 public:
  explicit Library(std::initializer_list<const char*> names) {
    // XLA's streams belong to the version that it has loaded, so that one comes first.
    for (int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
      for (const char* name : names) {
        name_ = name;
        if ((handle_ = dlopen(name, flags))) return;
      }
    }
    throw std::runtime_error(std::string("could not load the GPU driver: ") + dlerror());
  }

  template <typename Function>
  void Resolve(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
    if (!function) throw std::runtime_error(name_ + " has no symbol " + symbol);
  }

 private:
  std::string name_;
  void* handle_ = nullptr;
};

Driver ResolveCommonCalls(const Library& library, Platform platform) {
  Driver driver{};
  auto resolve = [&](auto& function, const char* cuda, const char* hip) {
    library.Resolve(function, platform == Platform::kCuda ? cuda : hip);
  };
  // CUDA's names without _v2 resolve too, but take 32-bit addresses.
  resolve(driver.allocate_pinned, "cuMemHostAlloc", "hipHostMalloc");
  resolve(driver.allocate_device, "cuMemAlloc_v2", "hipMalloc");
  resolve(driver.locate_pinned, "cuMemHostGetDevicePointer_v2", "hipHostGetDevicePointer");
  resolve(driver.create_stream, "cuStreamCreate", "hipStreamCreateWithFlags");
  resolve(driver.create_event, "cuEventCreate", "hipEventCreateWithFlags");
  resolve(driver.record_event, "cuEventRecord", "hipEventRecord");
  resolve(driver.query_event, "cuEventQuery", "hipEventQuery");
  resolve(driver.await_event, "cuEventSynchronize", "hipEventSynchronize");
  resolve(driver.wait_for_event, "cuStreamWaitEvent", "hipStreamWaitEvent");
  resolve(driver.synchronize, "cuStreamSynchronize", "hipStreamSynchronize");
  resolve(driver.copy_to_device, "cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync");
  resolve(driver.copy_to_host, "cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync");
  resolve(driver.copy_on_device, "cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync");
  resolve(driver.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode",
          "hipThreadExchangeStreamCaptureMode");
  return driver;
}

Driver LoadCuda() {
  const Library library{"libcuda.so.1"};
  Driver driver = ResolveCommonCalls(library, Platform::kCuda);
  int (*context_of)(Stream, Context*);
  int (*get_context)(Context*);
  int (*set_context)(Context);
  int (*describe)(int, const char**);
  library.Resolve(context_of, "cuStreamGetCtx");
  library.Resolve(get_context, "cuCtxGetCurrent");
  library.Resolve(set_context, "cuCtxSetCurrent");
  library.Resolve(describe, "cuGetErrorString");
  driver.context_of = [=](Stream stream, int, Context* found) { return context_of(stream, found); };
  driver.get_context = get_context;
  driver.set_context = set_context;
  driver.describe = [=](int status) {
    const char* text = nullptr;
    describe(status, &text);
    return text;
  };
  return driver;
}

Driver LoadHip() {
  const Library library{"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"};
  Driver driver = ResolveCommonCalls(library, Platform::kHip);
  int (*get_device)(int*);
  int (*set_device)(int);
  const char* (*describe)(int);
  int (*take_error)();
  library.Resolve(take_error, "hipGetLastError");
  library.Resolve(get_device, "hipGetDevice");
  library.Resolve(set_device, "hipSetDevice");
  library.Resolve(describe, "hipGetErrorString");
  driver.context_of = [](Stream, int ordinal, Context* found) { return *found = ordinal, 0; };
  driver.get_context = [=](Context* context) {
    int ordinal = 0;
    const int status = get_device(&ordinal);
    *context = ordinal;
    return status;
  };
  driver.set_context = [=](Context context) { return set_device(static_cast<int>(context)); };
  driver.describe = describe;
  driver.forget_error = take_error;
  return driver;
}

// Copies finish before they return, so streams and events have nothing to do.
Driver MakeCpu() {
  constexpr auto succeed = [](auto...) { return 0; };
  constexpr auto allocate = [](void** memory, size_t bytes, auto...) {
    return posix_memalign(memory, 4096, bytes);
  };
  Driver driver{};
  driver.allocate_pinned = allocate;
  driver.allocate_device = allocate;
  driver.locate_pinned = [](auto...) { return EINVAL; };
  driver.create_stream = succeed;
  driver.create_event = succeed;
  driver.record_event = succeed;
  driver.query_event = succeed;
  driver.await_event = succeed;
  driver.wait_for_event = succeed;
  driver.synchronize = succeed;
  driver.copy_to_device = [](void* to, const void* from, size_t bytes, Stream) {
    return std::memcpy(to, from, bytes), 0;
  };
  driver.copy_to_host = driver.copy_on_device = driver.copy_to_device;
  driver.exchange_capture_mode = succeed;
  driver.context_of = succeed;
  driver.get_context = succeed;
  driver.set_context = succeed;
  driver.describe = [](int status) { return std::strerror(status); };
  return driver;
}

// Never destroyed, like every global here: threads may still be at work when the process exits.
template <Driver (*load)()>
const Driver& Once() {
  static const Driver* driver = new Driver(load());
  return *driver;
}

}  // namespace

const Driver& Driver::Get(Platform platform) {
  if (platform == Platform::kCuda) return Once<LoadCuda>();
  if (platform == Platform::kHip) return Once<LoadHip>();
  return Once<MakeCpu>();
}

void Driver::Check(int status, const char* action) const {
  if (status == 0) return;
  forget_error();
  const char* text = describe(status);
  throw std::runtime_error(std::string("could not ") + action + ": " + (text ? text : "unknown") +
                           " (error " + std::to_string(status) + ")");
}

ScopedContext::ScopedContext(const Driver& driver, Context context)
    : driver_(driver), context_(context) {
  driver.Check(driver.get_context(&previous_), "find the current device");
  if (previous_ != context) driver.Check(driver.set_context(context), "select the device");
  driver.exchange_capture_mode(&capture_mode_);
}

ScopedContext::~ScopedContext() {
  driver_.exchange_capture_mode(&capture_mode_);
  if (previous_ != context_) driver_.set_context(previous_);
}

}  // namespace qdp
