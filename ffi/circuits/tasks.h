// Deals work out to threads. How it is cut depends on its size alone, and sums are taken in the
// order of the tasks, so a result is the same for any number of threads.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <new>

#include "calls.h"

namespace qdp::circuits {

// Runs tasks 0 to `count` - 1, and waits for them. `work` is roughly their nanoseconds on one core.
void RunTasks(const Threads& threads, int64_t count, double work,
              const std::function<void(int64_t)>& task);

struct Range {
  int64_t first, end;
};

// Cuts rows of `blocks` blocks, a power of two, into tasks. Each has whole rows, or part of one.
class Tasks {
 public:
  // There are few if all the `work` is short, as `RunTasks` counts it.
  Tasks(int64_t rows, int64_t blocks, double work = HUGE_VAL);

  int64_t count() const { return runs_ * pieces_; }
  // How many tasks share a row.
  int64_t pieces() const { return pieces_; }
  Range Rows(int64_t task) const { return Share(rows_, task / pieces_, runs_); }
  Range Blocks(int64_t task) const { return Share(blocks_, task % pieces_, pieces_); }

 private:
  static Range Share(int64_t total, int64_t part, int64_t parts) {
    return {total * part / parts, total * (part + 1) / parts};
  }

  int64_t rows_, blocks_, runs_, pieces_ = 1;
};

// Memory that is aligned for any vector, and is kept from call to call.
class Scratch {
 public:
  // Its contents are undefined.
  template <typename T>
  T* Get(size_t count) {
    if (count * sizeof(T) > bytes_) {
      memory_.reset(::operator new(count * sizeof(T), kAlignment));
      bytes_ = count * sizeof(T);
    }
    return static_cast<T*>(memory_.get());
  }

 private:
  static constexpr std::align_val_t kAlignment{4096};
  struct Free {
    void operator()(void* memory) const { ::operator delete(memory, kAlignment); }
  };

  std::unique_ptr<void, Free> memory_;
  size_t bytes_ = 0;
};

}  // namespace qdp::circuits
