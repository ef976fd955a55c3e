// Cuts a schedule into visits. A visit loads each block of a state into the cache once, takes it
// through many passes there, and stores it.
//
// A block is a set of vectors that is closed under the XOR of the visit's masks of X. Products of Z
// act on each amplitude alone, and so fit any block.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "kernels.h"
#include "schedule.h"
#include "span.h"

namespace qdp::circuits {

// How a batch of states lies in vectors and blocks.
struct Shape {
  // A group is one row, or, if `rows_in_lanes`, as many as a vector has lanes.
  bool rows_in_lanes;
  int64_t groups;
  // The index's bits that choose a lane, those that choose a vector, and those within a block.
  int lane_bits, vector_bits, block_bits;
  // Of a block, the bits that are the lowest of the index, so that memory is read in runs.
  int run_bits;
  // The most bits of a table of phasors that all rows use, and of a group's own.
  int shared_table_bits, own_table_bits;
  // How many bits would choose a lane if the rows were not in the lanes.
  int width_bits;
  int pass_terms;
  int64_t pair_bytes;
};

// The terms of one step with one mask, or a direct rotation. The real and imaginary parts of a
// matrix's entries are each one too, with a term that says where their value and gradient lie.
struct Rotation {
  const Term *first, *end;
  uint32_t mask;
  bool varies, has_gradient;
};

// 2**span.rank() pairs of vectors, for some rotations about products of Z, or for one other gate.
struct Table {
  // Of the masks over the vectors.
  Span span;
  // Its `ZProduct`s, whose slots number the visit's rotations.
  int first_product, products;
  // If it varies, each group has its own. `offset` counts pairs among the tables that are like it.
  bool varies;
  int64_t offset;
  double scale;
  // With rows in lanes, one table has each amplitude's shared phasor just once, and no index.
  bool is_for_rows;
  // For a factored rotation, which needs no phasor.
  bool is_tangent;
  double tangent;
  int64_t first_index;
  // The pass whose matrix it holds, if any.
  std::optional<int> matrix_pass;
};

// A direct gate in a visit.
struct Direct {
  const DirectGate* gate;
  DirectPass pass;
  bool has_gradient;
  // The word of each of the block's basis vectors.
  uint32_t block_words[Span::kCapacity];
};

enum class PassKind { kZs, kXs, kDirectRotation, kMatrix };

// One sweep over a block, or for products of Z a few.
struct Pass {
  PassKind kind;
  XPass x;
  // For a direct gate, its place in the visit's list.
  int direct;
  int first_rotation, first_table, tables;
  // For products of Z, those with a gradient.
  int first_product, products;
  // Undoes the growth that factored passes have left in the state and its cotangent.
  double gradient_factor;
};

struct Visit {
  bool is_first, is_last;
  // The masks that lead from a block's base to its vectors.
  Span span;
  std::vector<uint32_t> offsets;
  std::vector<Rotation> rotations;
  std::vector<Pass> passes;
  std::vector<Table> tables;
  std::vector<Direct> directs;
  // Those of the matrices' entries. Adding one moves none.
  std::deque<Term> entry_terms;
  // About how many rotations the visit costs as much as.
  int64_t cost;
  std::vector<ZProduct> products;
  std::vector<uint16_t> indices;
  int64_t shared_pairs, own_pairs, index_count;
  // The cosines that were factored out, and are still to be applied.
  double scale;
};

class Planner {
 public:
  // A backward plan has the steps in reverse, as far as the last that a wanted gradient needs.
  Planner(const Schedule& schedule, const Angles& angles, const Shape& shape, bool is_backward);

  // The next visit, or null after the last. There is at least one.
  const Visit* Next();

 private:
  // Rotations that commute, or one direct gate.
  struct Step {
    bool is_x;
    std::vector<Rotation> rotations;
    const DirectGate* gate;
  };

  bool IsWanted(int64_t column) const;
  Rotation RotationOf(const Term* term) const;
  bool TakeDirect(const DirectGate& gate);
  void AddEntries(const Direct& direct);

  void AddSteps(bool is_x, const std::vector<Rotation>& rotations);
  void TakeXs(std::vector<Rotation>& rotations);
  void AddXPass(const std::vector<Rotation>& rotations, uint32_t pivots);
  void TakeZs(const std::vector<Rotation>& rotations);
  void AddZTables(int first_rotation, bool varies);
  void AddTableForRows();
  Table& AddTable(const Span& span, int first_product, bool varies);
  void Finish();
  uint32_t VectorMask(const Rotation& rotation) const { return rotation.mask >> shape_.lane_bits; }
  uint32_t LaneMask(const Rotation& rotation) const {
    return rotation.mask & ((1u << shape_.lane_bits) - 1);
  }

  const Schedule& schedule_;
  const Angles& angles_;
  const Shape shape_;
  const bool is_backward_;
  std::vector<Step> steps_;
  size_t next_step_ = 0;
  int64_t visits_ = 0;
  Visit visit_;
  // Working lists, kept for their memory.
  std::vector<Rotation> fitting_, together_;
  std::vector<int> slots_, table_slots_;
};

}  // namespace qdp::circuits
