// Reading a NumPy array of any layout.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "convert.h"

namespace qdp {

struct Axis {
  int64_t size;
  int64_t stride;  // In bytes, of either sign.
};

// Memory that someone else keeps alive. It may be strided, unaligned or byte-swapped.
class View {
 public:
  View(const std::byte* data, Type type, bool swapped, const std::vector<Axis>& axes);

  Type type() const { return type_; }
  int64_t size() const { return size_; }

  bool IsColumnMajor() const;

  // Its memory, if that is an array of type `as` in row-major order. Otherwise null.
  const std::byte* Verbatim(Type as) const;

  // Writes elements [first, first + count), in row-major order, to `out` as type `to`.
  // `shift` moves the whole view by that many bytes.
  void Read(int64_t first, int64_t count, Type to, std::byte* out, int64_t shift = 0) const;

 private:
  void ReadRun(const std::byte* from, int64_t count, Cast cast, int64_t out_size,
               std::byte* out) const;

  const std::byte* data_;
  Type type_;
  int64_t element_size_;
  bool swapped_;
  int64_t size_ = 1;
  std::vector<Axis> axes_;  // As few as describe the layout, and at least one.
};

}  // namespace qdp
