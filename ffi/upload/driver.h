// The few GPU driver calls that an upload needs, resolved at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace qdp {

enum class Platform { kCpu, kCuda, kHip };

using Stream = void*;
using Event = void*;
using Context = std::intptr_t;  // A CUcontext, or a HIP device ordinal.

// CUDA and HIP agree on these values, and on the signatures below.
inline constexpr unsigned kPortableMemory = 1;
inline constexpr unsigned kNonBlockingStream = 1;
inline constexpr unsigned kUntimedEvent = 2;
inline constexpr int kThreadLocalCapture = 1;
inline constexpr int kNotReady = 600;

struct Driver {
  // Throws if the library or one of its symbols is missing.
  static const Driver& Get(Platform platform);

  // Throws unless `status` is success. `action` completes "could not ...".
  void Check(int status, const char* action) const;

  int (*allocate_pinned)(void** memory, size_t bytes, unsigned flags);
  int (*allocate_device)(void** memory, size_t bytes);
  // Fails unless the memory is pinned.
  int (*locate_pinned)(void** on_device, const void* memory, unsigned flags);
  int (*create_stream)(Stream* stream, unsigned flags);
  int (*create_event)(Event* event, unsigned flags);
  int (*record_event)(Event event, Stream stream);
  int (*query_event)(Event event);
  int (*await_event)(Event event);
  int (*wait_for_event)(Stream stream, Event event, unsigned flags);
  int (*synchronize)(Stream stream);
  int (*copy_to_device)(void* to, const void* from, size_t bytes, Stream stream);
  int (*copy_to_host)(void* to, const void* from, size_t bytes, Stream stream);
  int (*copy_on_device)(void* to, const void* from, size_t bytes, Stream stream);
  int (*exchange_capture_mode)(int* mode);

  // Here the vendors differ.
  std::function<int(Stream stream, int ordinal, Context* context)> context_of;
  std::function<int(Context* context)> get_context;
  std::function<int(Context context)> set_context;
  std::function<const char*(int status)> describe;
  // HIP keeps a thread's last error, which PyTorch would report as its own.
  std::function<void()> forget_error = [] {};
};

// Makes a context current, and restores the last one: XLA and PyTorch rely on theirs. Meanwhile
// this thread's allocations and waits do not invalidate a graph that another thread is capturing.
class ScopedContext {
 public:
  ScopedContext(const Driver& driver, Context context);
  ScopedContext(const ScopedContext&) = delete;
  ~ScopedContext();

 private:
  const Driver& driver_;
  const Context context_;
  Context previous_ = 0;
  int capture_mode_ = kThreadLocalCapture;
};

}  // namespace qdp
