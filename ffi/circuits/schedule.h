// A schedule and its angles, checked. qdp_jax/_circuits/schedule.py says what they mean.
#pragma once

#include <cstdint>
#include <vector>

#include "calls.h"

namespace qdp::circuits {

struct Term {
  int32_t step, mask, column, multiple, constant;
};

// The operand is a vector of int32: a header with these fields, and then the terms.
struct Schedule {
  Schedule(const Array& operand, int qubits, int64_t columns);

  // Without initial states, whether the start has all amplitudes equal, or is |0⟩.
  bool starts_uniform;
  bool fills_with_nan, wants_own, wants_shared, wants_initial;
  // For each bit, its image under the permutation of the initial states, or of their cotangents.
  std::vector<uint32_t> images;
  // Without those that do nothing, which may pad the operand.
  std::vector<Term> terms;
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
