// A schedule and its angles, checked. qdp_jax/_circuits/schedule.py says what they mean.
#pragma once

#include <cstdint>
#include <vector>

#include "calls.h"

namespace qdp::circuits {

struct Term {
  int32_t step, mask, column, multiple, constant;
};

class Angles;

struct DirectGate {
  bool is_matrix() const { return !term.multiple; }
  // Bit k is the parity of the bits that the index shares with `z_masks[k]`.
  uint32_t Word(uint32_t index) const {
    uint32_t word = 0;
    for (int k = 0; k < targets + controls; ++k) word |= __builtin_parity(z_masks[k] & index) << k;
    return word;
  }

  // Its step and its column. A rotation's has a multiple too.
  Term term;
  int targets, controls;
  uint32_t flips[kMostTargets];
  // The reads, and then the controls.
  uint32_t z_masks[kMostZMasks];
  uint32_t values;
  bool is_inverted;
};

// The operand is a vector of int32: a header, the terms, the direct gates, and any padding.
struct Schedule {
  Schedule(const Array& operand, int qubits, const Angles& angles);

  // Without initial states, whether the start has all amplitudes equal, or is |0⟩.
  bool starts_uniform;
  bool fills_with_nan, wants_own, wants_shared, wants_initial;
  // For each bit, its image under the permutation of the initial states, or of their cotangents.
  std::vector<uint32_t> images;
  std::vector<Term> terms;
  std::vector<DirectGate> direct_gates;
};

// Angles are float32 or float64 radians. Or they are quarters of the angles, in uint32 or uint64
// turns, whose lowest bit is set to mark an invalid row.
class Angles {
 public:
  // `is_wide` says that the states are complex128.
  Angles(const Array& own, const Array& shared, int64_t rows, bool is_wide);

  int64_t columns() const { return own_.width + shared_.width; }
  bool IsOwn(int64_t column) const { return column < own_.width; }
  bool IsValid(int64_t row) const { return is_valid_[row]; }
  void MarkInvalid(int64_t row) { is_valid_[row] = false; }
  // Whether rows differ in the column. Under `vmap`, shared weights come as a copy for each row.
  bool Varies(int64_t column) const { return varies_[column]; }
  // For `count` rows from `row` on, the sum of the terms from `first` up to `end`, in 64-bit turns.
  void Phases(const Term* first, const Term* end, int64_t row, int count, uint64_t* phases) const;
  // A number as it stands, which a matrix's entries are. Only `AreFloats` angles have those.
  double Value(int64_t row, int64_t column) const;
  bool AreFloats() const { return own_.type == Type::kFloat32 || own_.type == Type::kFloat64; }

 private:
  template <typename Bits>
  void Scan(const Array& array, Bits invalid, int64_t first_column);
  template <typename Angle>
  void AddPhases(const Term* first, const Term* end, int64_t row, int count,
                 uint64_t* phases) const;

  Array own_, shared_;
  double largest_plain_angle_;
  std::vector<uint8_t> is_valid_, varies_;
};

}  // namespace qdp::circuits
