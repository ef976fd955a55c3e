#include "plan.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace qdp::circuits {
namespace {

// Longer steps are cut, so that planning takes linear time and a visit's tables stay small.
constexpr size_t kMostStepRotations = 256;
// A visit ends once its tables take this much of the L2 cache.
constexpr int64_t kMostTableBytes = 384 << 10;
constexpr size_t kMostVisitRotations = 1024;
// Factoring out cosines makes the amplitudes larger. This keeps them far from overflowing.
constexpr double kLeastScale = 0x1p-16;
constexpr double kRadiansPerUnit = 2 * 3.14159265358979323846 * 0x1p-64;

void SortByVectors(std::vector<ZProduct>& products, int first, int count) {
  std::sort(products.begin() + first, products.begin() + first + count,
            [](const ZProduct& a, const ZProduct& b) { return a.vectors < b.vectors; });
}

// Moves the items that `is_taken`, which sees them in order, to `taken`.
template <typename T, typename Predicate>
void Take(std::vector<T>& items, std::vector<T>& taken, Predicate is_taken) {
  taken.clear();
  size_t kept = 0;
  for (const T& item : items) {
    if (is_taken(item)) {
      taken.push_back(item);
    } else {
      items[kept++] = item;
    }
  }
  items.resize(kept);
}

// `block` contains the gate's flips.
DirectPass PassFor(const DirectGate& gate, const Span& block, int lane_bits) {
  // Adding flips to each other leaves some that lead to distinct vectors, and some that stay in
  // one.
  uint32_t flips[kMostTargets];
  int leaving = 0, staying = gate.targets;
  for (int target = 0; target < gate.targets; ++target) {
    uint32_t flip = gate.flips[target];
    for (int k = 0; k < leaving; ++k) flip = std::min(flip, flip ^ flips[k]);
    flips[flip >> lane_bits ? leaving++ : --staying] = flip;
  }
  uint32_t combined[1 << kMostTargets], bit_words[kMostZMasks];
  FillLinear(flips, gate.targets, combined);
  DirectPass pass = {};
  pass.targets = gate.targets;
  pass.orbit = 1 << leaving;
  for (int k = 0; k < 1 << gate.targets; ++k) {
    pass.vectors[k] = block.Coordinates(combined[k] >> lane_bits);
    pass.lanes[k] = combined[k] & ((1u << lane_bits) - 1);
    pass.changes[k] = gate.Word(combined[k]);
  }
  Span orbit;
  for (int k = 0; k < leaving; ++k) orbit.Add(pass.vectors[1 << k]);
  pass.pivots = orbit.pivots();
  pass.vector_controls = pass.controls = ((1u << gate.controls) - 1) << gate.targets;
  for (int bit = 0; bit < lane_bits; ++bit) {
    bit_words[bit] = gate.Word(1u << bit);
    pass.vector_controls &= ~bit_words[bit];
  }
  FillLinear(bit_words, lane_bits, pass.lane_words);
  return pass;
}

}  // namespace

Planner::Planner(const Schedule& schedule, const Angles& angles, const Shape& shape,
                 bool is_backward)
    : schedule_(schedule), angles_(angles), shape_(shape), is_backward_(is_backward) {
  std::vector<Rotation> rotations;
  bool is_needed = !is_backward || schedule.wants_initial;
  auto gate = schedule.direct_gates.begin();
  const auto add_gates_before = [&](int64_t step) {
    for (; gate != schedule.direct_gates.end() && gate->term.step < step; ++gate) {
      is_needed |= IsWanted(gate->term.column);
      if (is_needed) steps_.push_back({false, {}, &*gate});
    }
  };
  const Term* end = schedule.terms.data() + schedule.terms.size();
  for (const Term* term = schedule.terms.data(); term != end; ++term) {
    if (rotations.empty()) add_gates_before(term->step);
    const Rotation next = RotationOf(term);
    if (rotations.empty() || rotations.back().mask != next.mask) rotations.push_back(next);
    Rotation& rotation = rotations.back();
    rotation.end = next.end;
    rotation.varies |= next.varies;
    rotation.has_gradient |= next.has_gradient;
    is_needed |= next.has_gradient;
    if (term + 1 == end || term[1].step != term->step) {
      if (is_needed) AddSteps(term->step % 2, rotations);
      rotations.clear();
    }
  }
  add_gates_before(INT64_MAX);
  if (is_backward) std::reverse(steps_.begin(), steps_.end());
}

bool Planner::IsWanted(int64_t column) const {
  return is_backward_ && (angles_.IsOwn(column) ? schedule_.wants_own : schedule_.wants_shared);
}

Rotation Planner::RotationOf(const Term* term) const {
  return {term, term + 1, static_cast<uint32_t>(term->mask),
          term->multiple && angles_.Varies(term->column), term->multiple && IsWanted(term->column)};
}

void Planner::AddSteps(bool is_x, const std::vector<Rotation>& rotations) {
  for (size_t first = 0; first < rotations.size(); first += kMostStepRotations) {
    const size_t end = std::min(first + kMostStepRotations, rotations.size());
    steps_.push_back({is_x, {rotations.begin() + first, rotations.begin() + end}, nullptr});
  }
}

const Visit* Planner::Next() {
  if (visits_ && next_step_ == steps_.size()) return nullptr;
  visit_ = {};
  visit_.is_first = !visits_++;
  visit_.scale = 1;
  // Growing these a little at a time would take as long as running a small circuit.
  const size_t rotations = std::min(schedule_.terms.size(), kMostVisitRotations);
  visit_.rotations.reserve(rotations);
  visit_.products.reserve(2 * rotations);
  visit_.tables.reserve(rotations / 2);
  visit_.passes.reserve(rotations / 2);
  for (int bit = 0; bit < shape_.run_bits; ++bit) visit_.span.Add(1u << bit);
  while (next_step_ < steps_.size()) {
    const int64_t bytes = (visit_.shared_pairs + visit_.own_pairs) * shape_.pair_bytes +
                          visit_.index_count * sizeof(uint16_t);
    if (bytes > kMostTableBytes || visit_.rotations.size() > kMostVisitRotations) break;
    Step& step = steps_[next_step_];
    if (step.gate) {
      if (!TakeDirect(*step.gate)) break;
    } else if (step.is_x) {
      TakeXs(step.rotations);
      if (!step.rotations.empty()) break;
    } else {
      TakeZs(step.rotations);
    }
    ++next_step_;
  }
  visit_.is_last = next_step_ == steps_.size();
  Finish();
  return &visit_;
}

// Returns whether the block has room for it.
bool Planner::TakeDirect(const DirectGate& gate) {
  Span span = visit_.span;
  for (int k = 0; k < gate.targets; ++k) {
    if (!span.Admit(gate.flips[k] >> shape_.lane_bits, shape_.block_bits)) return false;
  }
  visit_.span = span;
  Pass pass = {};
  pass.kind = gate.is_matrix() ? PassKind::kMatrix : PassKind::kDirectRotation;
  pass.direct = visit_.directs.size();
  pass.first_rotation = visit_.rotations.size();
  pass.first_table = visit_.tables.size();
  pass.gradient_factor = visit_.scale * visit_.scale;
  visit_.directs.push_back(
      {&gate, PassFor(gate, span, shape_.lane_bits), IsWanted(gate.term.column), {}});

  const int first_product = visit_.products.size();
  Span table_span;
  if (gate.is_matrix()) {
    AddEntries(visit_.directs.back());
    for (int bit = 0; bit < 2 * gate.targets; ++bit) table_span.Add(1u << bit);
  } else {
    visit_.products.push_back({0, 0, 0, pass.first_rotation});
    visit_.rotations.push_back(RotationOf(&gate.term));
  }
  const bool varies = std::any_of(visit_.rotations.begin() + pass.first_rotation,
                                  visit_.rotations.end(), [](const auto& x) { return x.varies; });
  // The gate leaves some amplitudes alone, so a later table has to take over the scale.
  const double scale = std::exchange(visit_.scale, 1);
  Table& table = AddTable(table_span, first_product, varies);
  visit_.scale = scale;
  if (gate.is_matrix()) table.matrix_pass = visit_.passes.size();
  visit_.cost += 2 << gate.targets;
  visit_.passes.push_back(pass);
  return true;
}

// In the order in which the kernels hold a matrix. A multiple of ±4 stands for a factor of ±1.
void Planner::AddEntries(const Direct& direct) {
  const DirectGate& gate = *direct.gate;
  const int side = 1 << gate.targets;
  for (int row = 0; row < side; ++row) {
    for (int k = 0; k < side; ++k) {
      const int column = row ^ direct.pass.changes[k];
      const int entry = gate.is_inverted ? column * side + row : row * side + column;
      for (int part = 0; part < 2; ++part) {
        const int multiple = gate.is_inverted && part ? -4 : 4;
        visit_.entry_terms.push_back({0, 0, gate.term.column + 2 * entry + part, multiple, 0});
        visit_.rotations.push_back(RotationOf(&visit_.entry_terms.back()));
      }
    }
  }
}

// Takes as many as a block has room for.
void Planner::TakeXs(std::vector<Rotation>& rotations) {
  Take(rotations, fitting_, [&](const Rotation& rotation) {
    return visit_.span.Admit(VectorMask(rotation), shape_.block_bits);
  });
  while (!fitting_.empty()) {
    const bool varies = fitting_[0].varies, is_in_lanes = !VectorMask(fitting_[0]);
    Span span;
    int count = 0;
    Take(fitting_, together_, [&](const Rotation& rotation) {
      if (count == shape_.pass_terms || rotation.varies != varies) return false;
      const uint32_t mask = VectorMask(rotation);
      if (is_in_lanes ? mask != 0 : !span.Add(visit_.span.Coordinates(mask))) return false;
      ++count;
      return true;
    });
    AddXPass(together_, span.pivots());
  }
}

void Planner::AddXPass(const std::vector<Rotation>& rotations, uint32_t pivots) {
  Pass pass = {};
  pass.kind = PassKind::kXs;
  pass.first_rotation = visit_.rotations.size();
  pass.first_table = visit_.tables.size();
  pass.tables = pass.x.count = rotations.size();
  pass.gradient_factor = visit_.scale * visit_.scale;
  pass.x.pivots = pivots;

  double tangents[kMostPassTerms] = {}, scale = visit_.scale;
  if (!rotations[0].varies) {
    for (int k = 0; k < pass.x.count; ++k) {
      uint64_t turns;
      angles_.Phases(rotations[k].first, rotations[k].end, 0, 1, &turns);
      const double radians = kRadiansPerUnit * static_cast<int64_t>(turns),
                   cosine = std::cos(radians);
      tangents[k] = (is_backward_ ? -std::sin(radians) : std::sin(radians)) / cosine;
      scale *= cosine;
    }
    pass.x.is_factored = std::abs(scale) >= kLeastScale;
  }
  for (int k = 0; k < pass.x.count; ++k) {
    pass.x.vectors[k] = visit_.span.Coordinates(VectorMask(rotations[k]));
    pass.x.lanes[k] = LaneMask(rotations[k]);
    visit_.products.push_back({0, 0, 0, static_cast<int32_t>(visit_.rotations.size())});
    visit_.rotations.push_back(rotations[k]);
    Table& table = AddTable({}, visit_.products.size() - 1, rotations[k].varies);
    table.is_tangent = pass.x.is_factored;
    table.tangent = tangents[k];
  }
  if (pass.x.is_factored) visit_.scale = scale;
  visit_.passes.push_back(pass);
}

void Planner::TakeZs(const std::vector<Rotation>& rotations) {
  Pass pass = {};
  pass.kind = PassKind::kZs;
  pass.first_rotation = visit_.rotations.size();
  pass.first_table = visit_.tables.size();
  pass.first_product = visit_.products.size();
  pass.gradient_factor = visit_.scale * visit_.scale;
  for (const Rotation& rotation : rotations) {
    const int slot = visit_.rotations.size();
    visit_.rotations.push_back(rotation);
    // Its mask over a block's vectors is known once the visit is finished.
    if (rotation.has_gradient) {
      visit_.products.push_back({0, LaneMask(rotation), VectorMask(rotation), slot});
    }
  }
  pass.products = visit_.products.size() - pass.first_product;
  AddZTables(pass.first_rotation, false);
  AddZTables(pass.first_rotation, true);
  pass.tables = visit_.tables.size() - pass.first_table;
  visit_.passes.push_back(pass);
}

// A table takes all the products whose masks over the vectors lie in a span of few bits.
void Planner::AddZTables(int first_rotation, bool varies) {
  for (size_t slot = first_rotation; slot < visit_.rotations.size(); ++slot) {
    if (visit_.rotations[slot].varies == varies) slots_.push_back(slot);
  }
  if (shape_.rows_in_lanes && !varies) return AddTableForRows();
  const int most_bits = varies ? shape_.own_table_bits : shape_.shared_table_bits;
  while (!slots_.empty()) {
    Span span;
    const int first_product = visit_.products.size();
    const auto fits = [&](int slot) {
      return span.Admit(VectorMask(visit_.rotations[slot]), most_bits);
    };
    Take(slots_, table_slots_, fits);
    for (int slot : table_slots_) {
      const Rotation& rotation = visit_.rotations[slot];
      visit_.products.push_back(
          {span.Coordinates(VectorMask(rotation)), LaneMask(rotation), 0, slot});
    }
    Table& table = AddTable(span, first_product, varies);
    SortByVectors(visit_.products, first_product, table.products);
    table.first_index = visit_.index_count;
    visit_.index_count += int64_t{1} << shape_.block_bits;
  }
}

void Planner::AddTableForRows() {
  if (slots_.empty()) return;
  const int first_product = visit_.products.size();
  const uint32_t in_lanes = (1u << shape_.width_bits) - 1;
  for (int slot : slots_) {
    const uint32_t mask = visit_.rotations[slot].mask;
    visit_.products.push_back({mask >> shape_.width_bits, mask & in_lanes, 0, slot});
  }
  slots_.clear();
  Span span;
  for (int bit = shape_.width_bits; bit < shape_.vector_bits; ++bit) span.Add(1u << bit);
  Table& table = AddTable(span, first_product, false);
  table.is_for_rows = true;
  SortByVectors(visit_.products, first_product, table.products);
}

// For the products from `first_product` on. It takes over the scale that is still to be applied.
Table& Planner::AddTable(const Span& span, int first_product, bool varies) {
  int64_t& pairs = varies ? visit_.own_pairs : visit_.shared_pairs;
  Table& table = visit_.tables.emplace_back();
  table.span = span;
  table.first_product = first_product;
  table.products = visit_.products.size() - first_product;
  table.varies = varies;
  table.offset = pairs;
  table.scale = visit_.scale;
  pairs += int64_t{1} << span.rank();
  visit_.scale = 1;
  return table;
}

// Fills the block up, and then says where its vectors are, in memory and in each table.
void Planner::Finish() {
  Span& span = visit_.span;
  for (int bit = 0; span.rank() < shape_.block_bits; ++bit) span.Add(1u << bit);
  visit_.indices.resize(visit_.index_count);
  visit_.offsets.resize(size_t{1} << shape_.block_bits);
  FillLinear(span.basis(), span.rank(), visit_.offsets.data());
  visit_.cost += visit_.rotations.size() - visit_.entry_terms.size();
  for (Direct& direct : visit_.directs) {
    for (int bit = 0; bit < span.rank(); ++bit) {
      direct.block_words[bit] = direct.gate->Word(span.basis()[bit] << shape_.lane_bits);
    }
  }
  for (const Pass& pass : visit_.passes) {
    if (pass.kind != PassKind::kZs) continue;
    for (int k = pass.first_product; k < pass.first_product + pass.products; ++k) {
      visit_.products[k].vectors = span.Parities(visit_.products[k].base);
    }
    SortByVectors(visit_.products, pass.first_product, pass.products);
    for (int k = pass.first_table; k < pass.first_table + pass.tables; ++k) {
      const Table& table = visit_.tables[k];
      if (table.is_for_rows) continue;
      uint32_t images[32];
      for (int bit = 0; bit < span.rank(); ++bit) {
        images[bit] = table.span.Parities(span.basis()[bit]);
      }
      FillLinear(images, span.rank(), visit_.indices.data() + table.first_index);
    }
  }
}

}  // namespace qdp::circuits
