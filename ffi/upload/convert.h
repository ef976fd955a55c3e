// Element types, and the loops that convert runs of them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qdp {

// In the order of `_TYPES` in qdp_jax/_upload/native.py.
enum class Type {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
};

int64_t SizeOf(Type type);

inline bool IsInteger(Type type) { return type < Type::kFloat16; }
inline bool IsComplex(Type type) { return type >= Type::kComplex64; }

// Converts `count` adjacent elements. `from` need not be aligned. Throws std::range_error for an
// integer that does not fit.
using Cast = void (*)(const std::byte* from, std::byte* to, int64_t count);

// Throws for a cast to a lower kind: complex to real, float to integer, or integer to bool.
Cast FindCast(Type from, Type to);

// The largest magnitude, or NaN if there is one.
float Peak(const float* values, int64_t count);

// Casts float64 values to float32, stores them past the caches, and returns their `Peak`, all in
// one loop. The caller fences the stores.
using StreamingCast = float (*)(const std::byte* from, float* to, int64_t count);

// Null if this processor or build has none.
StreamingCast FindStreamingCast();

// The same angle in [-pi, pi], for any finite size.
double ReduceAngle(double angle);

// The value as an index, or -1 if it is none.
inline int32_t CheckIndex(double value) {
  const bool in_range = value >= 0 && value < 0x1p31;
  return in_range && static_cast<int32_t>(value) == value ? static_cast<int32_t>(value) : -1;
}

}  // namespace qdp
