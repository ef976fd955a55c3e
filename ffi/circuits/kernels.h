// The inner loops, which kernels.cc has once for every vector width.
//
// A vector has 2**lane_bits reals. A block of amplitudes is an array of pairs of vectors: real
// parts, then imaginary parts. The lanes are the lowest bits of the index, or else different rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace qdp::circuits {

// A phase as an unsigned fraction of a full turn. Sums wrap around exactly.
template <typename Real>
using Turns = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

constexpr int kMostPassTerms = 4, kMostPassTables = 4, kMostLanes = 16;
constexpr int kMostTargets = 5, kMostZMasks = 30;

// A product of Zs, by its mask over a block's vectors, over the lanes, and over a block's base.
// `slot` says where its value is. Lists of them are sorted by `vectors`.
struct ZProduct {
  uint32_t vectors, lanes, base;
  int32_t slot;
};

// Rotations about products of X that one pass through the registers applies.
struct XPass {
  int count;
  // Either all of `vectors` are 0, or they are independent and `pivots` has a bit for each.
  uint32_t vectors[kMostPassTerms], lanes[kMostPassTerms], pivots;
  // The cosines are left out, and the phasors' imaginary parts are tangents.
  bool is_factored;
};

// A direct gate, in terms of a block's vectors and lanes.
//
// Each amplitude has a word. Its low bits are the gate's reads, and the others are zero just where
// the controls are met. It is the XOR of its vector's word and its lane's.
struct DirectPass {
  int targets;
  // The XORs of the flips, as masks over the vectors and the lanes, and as changes of the word. The
  // first `orbit` lead to distinct vectors, and the others only differ from those in their lanes.
  uint32_t vectors[1 << kMostTargets], lanes[1 << kMostTargets], changes[1 << kMostTargets];
  int orbit;
  // One vector of each orbit has none of these bits.
  uint32_t pivots;
  uint32_t lane_words[kMostLanes];
  // The controls' bits in a word, and those of them that are the same in all lanes.
  uint32_t controls, vector_controls;
};

// A block's vector j has the word `words[j] ^ flip`.
struct Words {
  const uint32_t* words;
  uint32_t flip;
};

// 2**bits pairs of vectors. A backward pass has the conjugate of the state's cotangent too.
template <typename Real>
struct Block {
  Real* state;
  Real* cotangent;
  int bits;
};

// A block's vector j is multiplied by the pair `index[j] ^ flip` of `phasors`.
template <typename Real>
struct PhasorTable {
  const Real* phasors;
  const uint16_t* index;
  uint32_t flip;
};

// A block's vector j is the one at `base ^ offsets[j]` in its row of complex numbers.
struct Places {
  const uint32_t* offsets;
  uint32_t base;
  int bits;
};

// A run of 2**bits vectors of a row of reals, from `base` on, and the mask that gives each real's
// partner.
struct Partners {
  uint32_t base;
  int bits;
  uint32_t vectors, lanes;
};

template <typename Real>
struct Kernels {
  int lane_bits;
  // The most terms of an `XPass` whose values fit the registers.
  int forward_terms, backward_terms;

  void (*load)(const Real* row, Places places, Real imag_factor, Real* block);
  void (*store)(const Real* block, Places places, Real real_factor, Real imag_factor, Real* row);
  // Row k of `count` rows of `reals` goes to lane k of that many vectors, and the other lanes are
  // 0.
  void (*load_rows)(const Real* rows, int count, int64_t reals, Real imag_factor, Real* block);
  void (*store_rows)(const Real* block, int count, int64_t reals, Real real_factor,
                     Real imag_factor, Real* rows);
  // 2**bits pairs: `scale` times the phasor of the signed sum of the products' vectors of phases.
  void (*make_phasors)(const ZProduct* products, int count, const Turns<Real>* phases, int bits,
                       Real scale, Real* phasors);
  // With a cotangent, it adds `factor` times each term's gradient to a vector of `sums`.
  void (*rotate)(const XPass& pass, const Real* phasors, Block<Real> block, Real factor,
                 Real* sums);
  // The same for a direct rotation, by one phasor.
  void (*rotate_directly)(const DirectPass& pass, Words words, const Real* phasor,
                          Block<Real> block, Real factor, Real* sum);
  // A matrix comes as a pair of vectors for each row r and each k, with the entry in the column
  // r ^ changes[k]. This exchanges the rows within each lane by its word, or changes them back.
  void (*align)(const DirectPass& pass, Real* matrix);
  // Applies an aligned matrix. Unless `sums` is null, it adds `factor` times the gradient in the
  // entries of the matrix that this one undoes, and uses as many vectors of `work`.
  void (*transform)(const DirectPass& pass, Words words, const Real* matrix, Block<Real> block,
                    Real factor, Real* sums, Real* work);
  // `moments`, unless it is null, gets the gradient in each amplitude's phase.
  void (*multiply)(const PhasorTable<Real>* tables, int count, Block<Real> block, Real* moments);
  // The same with rows in lanes, for phasors that they share, which lie as a row's amplitudes
  // would.
  void (*multiply_rows)(const Real* phasors, Block<Real> block, Real* moments);
  // Adds `factor` times each product's signed sum of 2**bits `values`, which it overwrites.
  void (*collect)(const ZProduct* products, int count, uint32_t base, int bits, Real factor,
                  Real* values, Real* sums);
  // The transpose of `collect`, from a vector of `weights` for each product.
  void (*spread)(const ZProduct* products, int count, uint32_t base, int bits, const Real* weights,
                 Real* values);
  // Each real times its partner.
  void (*pair)(const Real* row, Partners partners, Real* values);
  // Each value times its real's partner, stored in the run of `result` or added to it.
  void (*weigh)(const Real* row, Partners partners, const Real* values, bool adds, Real* result);
  // Adds up the lanes of each of `count` vectors, and zeroes them.
  void (*drain)(Real* sums, int count, double* totals);
};

struct InstructionSet {
  const char* name;
  Kernels<float> for_float;
  Kernels<double> for_double;
};

}  // namespace qdp::circuits
