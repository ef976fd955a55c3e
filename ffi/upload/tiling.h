// Cuts a source into tiles, and stages them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "source.h"

namespace qdp {

// A tile is some whole rows, or a piece of one: little enough to be converted and checked in cache.
class Tiling {
 public:
  explicit Tiling(Source& source);

  int64_t count() const { return count_; }
  int64_t max_bytes() const { return max_bytes_; }

  // Where a tile starts in the result, in bytes. `count()` gives the end.
  int64_t Offset(int64_t tile) const { return First(tile) * element_size_; }

  // Writes tiles [begin, end) to `out`.
  void Stage(int64_t begin, int64_t end, std::byte* out) const;

 private:
  int64_t First(int64_t tile) const;

  Source& source_;
  const int64_t element_size_;
  const int64_t max_bytes_;
  const bool streams_;
  const int64_t rows_per_tile_;
  const int64_t tiles_per_row_;
  const int64_t count_;
};

inline int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace qdp
