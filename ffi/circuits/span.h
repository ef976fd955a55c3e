// The set of all XORs of some masks.
#pragma once

#include <cstdint>

namespace qdp::circuits {

template <int kMostRank>
class BoundedSpan {
 public:
  static constexpr int kCapacity = kMostRank;

  int rank() const { return rank_; }
  // A basis. Each of its masks has a pivot, a bit that no later one has.
  const uint32_t* basis() const { return basis_; }
  uint32_t pivots() const { return pivots_; }

  bool Contains(uint32_t mask) const { return Reduce(mask).rest == 0; }
  // Bit k says whether mask k of the basis is among those whose XOR is `mask`.
  uint32_t Coordinates(uint32_t mask) const { return Reduce(mask).coordinates; }

  // Bit k is the parity of the bits that `mask` shares with mask k of the basis.
  uint32_t Parities(uint32_t mask) const {
    uint32_t parities = 0;
    for (int k = 0; k < rank_; ++k) parities |= __builtin_parity(mask & basis_[k]) << k;
    return parities;
  }

  // Returns whether the span grew. The coordinates of its earlier masks stay as they were.
  bool Add(uint32_t mask) {
    const uint32_t rest = Reduce(mask).rest;
    if (!rest) return false;
    basis_[rank_] = rest;
    pivots_ |= 1u << (31 - __builtin_clz(rest));
    ++rank_;
    return true;
  }

  // The same, up to a rank of `most`. Returns whether the span now contains the mask.
  bool Admit(uint32_t mask, int most) {
    if (rank_ >= most) return Contains(mask);
    Add(mask);
    return true;
  }

 private:
  struct Reduced {
    uint32_t coordinates, rest;
  };

  Reduced Reduce(uint32_t mask) const {
    uint32_t coordinates = 0;
    for (int k = 0; k < rank_; ++k) {
      // The XOR is smaller just if the mask has the pivot, which is the highest bit.
      const uint32_t other = mask ^ basis_[k];
      const bool is_used = other < mask;
      mask = is_used ? other : mask;
      coordinates |= uint32_t{is_used} << k;
    }
    return {coordinates, mask};
  }

  uint32_t basis_[kMostRank] = {}, pivots_ = 0;
  int rank_ = 0;
};

// Blocks and tables have fewer bits than this.
using Span = BoundedSpan<14>;

// Fills `table[j]` with the XOR of `images[k]` over the set bits k of j, for j below 2**bits.
template <typename T>
void FillLinear(const uint32_t* images, int bits, T* table) {
  table[0] = 0;
  for (int k = 0; k < bits; ++k) {
    const T image = images[k];
    T* upper = table + (uint32_t{1} << k);
    for (uint32_t j = 0; j < uint32_t{1} << k; ++j) upper[j] = table[j] ^ image;
  }
}

}  // namespace qdp::circuits
