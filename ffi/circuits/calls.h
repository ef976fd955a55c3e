// The CPU engine's four calls. qdp_jax/_circuits/engines/native.py makes their operands.
//
// A call checks all of its operands, and throws std::invalid_argument for a malformed one. Arrays
// of rows may have any leading axes. States are complex64 or complex128.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <vector>

#include "kernels.h"

namespace qdp::circuits {

enum class Type { kOther, kInt32, kUint32, kUint64, kFloat32, kFloat64, kComplex64, kComplex128 };

struct Array {
  void* data;
  Type type;
  // `rows` is the product of all axes but the last.
  int64_t rank, rows, width;
};

// `start` runs a function on another thread, perhaps long after the call has returned.
struct Threads {
  int count;
  std::function<void(std::function<void()>)> start;
};

struct Call {
  std::vector<Array> operands, results;
  const InstructionSet& instructions;
  Threads threads;
};

// From a schedule, own angles, shared angles and perhaps initial states, to the final states.
void States(const Call& call);

// From a schedule, own angles, shared angles, final states and their cotangents, to two arrays to
// work in, which may be the last two operands, and the cotangents of the own and the shared angles.
// If that of the initial states is wanted, it is left in the first result.
void PullBack(const Call& call);

// From the (x mask, z mask) of each Pauli product, and states, to the expectations.
void Expectations(const Call& call);

// From the same and the expectations' cotangents, to those of the states.
void PullBackExpectations(const Call& call);

// The instruction sets that this processor has, the widest first.
const std::vector<const InstructionSet*>& InstructionSets();

inline void Require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

inline int QubitsOf(const Array& states) {
  const int64_t size = states.width;
  Require(states.type == Type::kComplex64 || states.type == Type::kComplex128,
          "states must be complex64 or complex128");
  Require(size >= 2 && size <= 1 << 30 && !(size & (size - 1)), "states have 1 to 30 qubits");
  return __builtin_ctzll(size);
}

inline bool AreAlike(const Array& a, const Array& b) {
  return a.type == b.type && a.rows == b.rows && a.width == b.width;
}

// Calls `function` with the kernels for the precision of these states.
template <typename Function>
void WithKernels(const Call& call, const Array& states, Function function) {
  if (states.type == Type::kComplex64) {
    function(call.instructions.for_float);
  } else {
    function(call.instructions.for_double);
  }
}

}  // namespace qdp::circuits
