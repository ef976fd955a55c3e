#include "visitor.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

namespace qdp::circuits {
namespace {

// Vectors of gradients are added to doubles after this many blocks, before rounding builds up.
constexpr int kBlocksPerDrain = 32;
constexpr double kWorkPerPhasor = 40;

struct ThreadScratch {
  Scratch blocks, phases, shared_tables, own_tables, sums, words, matrix_gradient;
};
thread_local ThreadScratch scratch;

template <typename Real>
double WorkOf(const Batch<Real>& batch, const Visit& visit) {
  // Loading and storing cost about as much as 8 rotations, and starting a pass as 24 vectors.
  const double vectors = (int64_t{1} << batch.shape.vector_bits) + 24;
  return batch.shape.groups * vectors * (visit.cost + 8) * (batch.gradients ? 3 : 1);
}

template <typename Real>
class Visitor {
 public:
  Visitor(const Batch<Real>& batch, const Visit& visit, Transfer<Real> states,
          Transfer<Real> cotangents)
      : batch_(batch),
        kernels_(batch.kernels),
        shape_(batch.shape),
        visit_(visit),
        states_(states),
        cotangents_(cotangents),
        lanes_(1 << kernels_.lane_bits),
        row_reals_(int64_t{2} << (shape_.vector_bits + shape_.lane_bits)),
        rotations_(visit.rotations.size()),
        work_(WorkOf(batch, visit)),
        tasks_(shape_.groups, int64_t{1} << (shape_.vector_bits - shape_.block_bits), work_) {}

  void Run(const Threads& threads) {
    shared_tables_ = scratch.shared_tables.Get<Real>(2 * lanes_ * visit_.shared_pairs);
    const double table_work = kWorkPerPhasor * visit_.shared_pairs;
    const Tasks tables(visit_.tables.size(), 1, table_work);
    RunTasks(threads, tables.count(), table_work,
             [&](int64_t task) { MakeTables(tables.Rows(task), false, 0, shared_tables_); });
    if (batch_.gradients) {
      totals_.resize(tasks_.count() * rotations_);
      for (int k = 0; k < rotations_; ++k) {
        if (batch_.gradients->HasRows(visit_.rotations[k])) for_rows_.push_back(k);
      }
    }
    RunTasks(threads, tasks_.count(), work_, [&](int64_t task) { RunTask(task); });
    if (batch_.gradients) AddUpTasks();
  }

 private:
  // What a task works in.
  struct Space {
    Block<Real> block;
    Real *moments, *own_tables, *sums;
  };

  Range RowsOf(int64_t group) const {
    if (!shape_.rows_in_lanes) return {group, group + 1};
    return {group * lanes_, std::min((group + 1) * lanes_, batch_.rows)};
  }

  // Those of `chosen` that vary, or those that do not.
  void MakeTables(Range chosen, bool varies, int64_t group, Real* tables) const {
    auto* phases = scratch.phases.Get<Turns<Real>>(lanes_ * rotations_);
    for (int64_t number = chosen.first; number < chosen.end; ++number) {
      const Table& table = visit_.tables[number];
      if (table.varies != varies) continue;
      Real* phasors = tables + 2 * lanes_ * table.offset;
      if (table.matrix_pass) {
        MakeMatrix(visit_.passes[*table.matrix_pass], varies, group, phasors);
        continue;
      }
      if (table.is_tangent) {
        std::fill_n(phasors, lanes_, 1);
        std::fill_n(phasors + lanes_, lanes_, table.tangent);
        continue;
      }
      const ZProduct* products = visit_.products.data() + table.first_product;
      for (int k = 0; k < table.products; ++k) {
        const int slot = products[k].slot;
        FillPhases(visit_.rotations[slot], group, phases + lanes_ * slot);
      }
      kernels_.make_phasors(products, table.products, phases, table.span.rank(), table.scale,
                            phasors);
    }
  }

  // A backward pass takes the conjugate transpose. An invalid row gets zeros.
  void MakeMatrix(const Pass& pass, bool varies, int64_t group, Real* matrix) const {
    const DirectPass& direct = visit_.directs[pass.direct].pass;
    const int side = 1 << direct.targets;
    const Range rows = RowsOf(group);
    const int count = varies ? rows.end - rows.first : 1;
    const Rotation* entry = visit_.rotations.data() + pass.first_rotation;
    for (int row = 0; row < side; ++row) {
      for (int k = 0; k < side; ++k) {
        const int to_row = batch_.gradients ? row ^ direct.changes[k] : row;
        for (int part = 0; part < 2; ++part) {
          const Term& term = *(entry++)->first;
          const double sign = (batch_.gradients && part ? -0.25 : 0.25) * term.multiple;
          Real* lanes = matrix + lanes_ * (2 * (to_row * side + k) + part);
          for (int lane = 0; lane < count; ++lane) {
            const double value = batch_.angles.Value(rows.first + lane, term.column);
            lanes[lane] = std::isfinite(value) ? sign * value : 0;
          }
          std::fill(lanes + count, lanes + lanes_, Real{lanes[0]});
        }
      }
    }
    if (!shape_.rows_in_lanes) kernels_.align(direct, matrix);
  }

  void FillPhases(const Rotation& rotation, int64_t group, Turns<Real>* phases) const {
    const Range rows = RowsOf(group);
    const int count = rotation.varies ? rows.end - rows.first : 1;
    uint64_t wide[kMostLanes];
    batch_.angles.Phases(rotation.first, rotation.end, rows.first, count, wide);
    for (int k = 0; k < count; ++k) {
      const uint64_t phase = batch_.gradients ? -wide[k] : wide[k];
      phases[k] = sizeof(Real) == 8 ? phase : (phase + (uint64_t{1} << 31)) >> 32;
    }
    std::fill(phases + count, phases + lanes_, Turns<Real>{phases[0]});
  }

  Space NewSpace() const {
    // The gap keeps a state's vectors and their cotangents in different sets of the L1 cache.
    const int64_t reals = (int64_t{2} * lanes_ << shape_.block_bits) + 1152 / sizeof(Real);
    Space space = {};
    space.block.bits = shape_.block_bits;
    space.block.state = scratch.blocks.Get<Real>(batch_.gradients ? 3 * reals : reals);
    space.own_tables = scratch.own_tables.Get<Real>(2 * lanes_ * visit_.own_pairs);
    if (batch_.gradients) {
      space.block.cotangent = space.block.state + reals;
      space.moments = space.block.cotangent + reals;
      space.sums = scratch.sums.Get<Real>(lanes_ * rotations_);
      std::fill_n(space.sums, lanes_ * rotations_, 0);
    }
    return space;
  }

  void RunTask(int64_t task) {
    const Space space = NewSpace();
    const Range groups = tasks_.Rows(task), blocks = tasks_.Blocks(task);
    double* totals = totals_.data() + (batch_.gradients ? task * rotations_ : 0);
    int undrained = 0;
    for (int64_t group = groups.first; group < groups.end; ++group) {
      if (!shape_.rows_in_lanes && !batch_.angles.IsValid(group)) continue;
      if (visit_.own_pairs) {
        MakeTables({0, static_cast<int64_t>(visit_.tables.size())}, true, group, space.own_tables);
      }
      for (int64_t block = blocks.first; block < blocks.end; ++block) {
        RunBlock(space, group, BaseOf(block));
        if (!batch_.gradients) continue;
        if (tasks_.pieces() == 1) DrainRows(space.sums, group, totals);
        if (++undrained % kBlocksPerDrain == 0) kernels_.drain(space.sums, rotations_, totals);
      }
    }
    if (batch_.gradients) kernels_.drain(space.sums, rotations_, totals);
  }

  // The blocks' bases are the indices without any of the pivots.
  uint32_t BaseOf(int64_t block) const {
    uint32_t base = 0;
    for (uint32_t bit = 1; block; bit <<= 1) {
      if (visit_.span.pivots() & bit) continue;
      if (block & 1) base |= bit;
      block >>= 1;
    }
    return base;
  }

  void RunBlock(const Space& space, int64_t group, uint32_t base) const {
    const Places places = {visit_.offsets.data(), base, shape_.block_bits};
    Load(states_.from, group, places, 1, space.block.state);
    if (batch_.gradients) Load(cotangents_.from, group, places, -1, space.block.cotangent);
    // Of |0⟩, only the first block is not zero.
    if (states_.from || batch_.starts_uniform || !base) {
      for (const Pass& pass : visit_.passes) RunPass(space, pass, base);
    }
    if (states_.to) Store(space.block.state, group, places, 1, states_.to);
    if (cotangents_.to) Store(space.block.cotangent, group, places, -1, cotangents_.to);
  }

  void RunPass(const Space& space, const Pass& pass, uint32_t base) const {
    const auto phasors_of = [&](const Table& table) {
      return (table.varies ? space.own_tables : shared_tables_) + 2 * lanes_ * table.offset;
    };
    const Table* tables = visit_.tables.data() + pass.first_table;
    Real* sums = space.sums ? space.sums + lanes_ * pass.first_rotation : nullptr;
    if (pass.kind == PassKind::kXs) {
      kernels_.rotate(pass.x, phasors_of(tables[0]), space.block, pass.gradient_factor, sums);
      return;
    }
    if (pass.kind != PassKind::kZs)
      return RunDirect(space, pass, base, phasors_of(tables[0]), sums);
    // The first sweep takes the moments, which no phase changes.
    Real* moments = pass.products ? space.moments : nullptr;
    int first = 0;
    if (tables[0].is_for_rows) {
      kernels_.multiply_rows(phasors_of(tables[first++]), space.block, std::exchange(moments, {}));
    }
    for (; first < pass.tables; first += kMostPassTables) {
      PhasorTable<Real> together[kMostPassTables];
      const int count = std::min(pass.tables - first, kMostPassTables);
      for (int k = 0; k < count; ++k) {
        const Table& table = tables[first + k];
        together[k] = {phasors_of(table), visit_.indices.data() + table.first_index,
                       base ? table.span.Parities(base) : 0};
      }
      kernels_.multiply(together, count, space.block, std::exchange(moments, {}));
    }
    if (pass.products) {
      kernels_.collect(visit_.products.data() + pass.first_product, pass.products, base,
                       shape_.block_bits, pass.gradient_factor, space.moments, space.sums);
    }
  }

  void RunDirect(const Space& space, const Pass& pass, uint32_t base, const Real* table,
                 Real* sums) const {
    const Direct& direct = visit_.directs[pass.direct];
    const DirectGate& gate = *direct.gate;
    auto* filled = scratch.words.Get<uint32_t>(size_t{1} << shape_.block_bits);
    FillLinear(direct.block_words, shape_.block_bits, filled);
    const Words words = {filled, gate.Word(base << shape_.lane_bits) ^ gate.values << gate.targets};
    if (pass.kind == PassKind::kDirectRotation) {
      kernels_.rotate_directly(direct.pass, words, table, space.block, pass.gradient_factor, sums);
      return;
    }
    Real* work = scratch.matrix_gradient.Get<Real>(2 * lanes_ << 2 * gate.targets);
    kernels_.transform(direct.pass, words, table, space.block, pass.gradient_factor,
                       direct.has_gradient ? sums : nullptr, work);
  }

  void Load(const Real* from, int64_t group, Places places, Real imag_factor, Real* block) const {
    const Range rows = RowsOf(group);
    if (!from) return Start(places, block);
    if (!shape_.rows_in_lanes) {
      return kernels_.load(from + rows.first * row_reals_, places, imag_factor, block);
    }
    kernels_.load_rows(from + rows.first * row_reals_, rows.end - rows.first, row_reals_,
                       imag_factor, block);
    for (int64_t row = rows.first; row < rows.end; ++row) {
      if (batch_.angles.IsValid(row)) continue;
      for (int64_t k = 0; k < row_reals_; ++k) block[k * lanes_ + row - rows.first] = 0;
    }
  }

  void Start(Places places, Real* block) const {
    const int64_t reals = int64_t{2} * lanes_ << places.bits;
    if (!batch_.starts_uniform) {
      std::fill_n(block, reals, 0);
      if (!places.base) std::fill_n(block, shape_.rows_in_lanes ? lanes_ : 1, 1);
      return;
    }
    std::fill_n(block, lanes_, std::sqrt(2.0 / row_reals_));
    std::fill_n(block + lanes_, lanes_, 0);
    for (int64_t done = 2 * lanes_; done < reals; done *= 2) std::copy_n(block, done, block + done);
  }

  void Store(const Real* block, int64_t group, Places places, Real imag_sign, Real* to) const {
    const Real real_factor = visit_.scale, imag_factor = imag_sign * real_factor;
    const Range rows = RowsOf(group);
    to += rows.first * row_reals_;
    if (shape_.rows_in_lanes) {
      kernels_.store_rows(block, rows.end - rows.first, row_reals_, real_factor, imag_factor, to);
    } else {
      kernels_.store(block, places, real_factor, imag_factor, to);
    }
  }

  // Takes the gradients that each row keeps for itself. Only this task has these rows.
  void DrainRows(Real* sums, int64_t group, double* totals) const {
    const Range rows = RowsOf(group);
    for (int k : for_rows_) {
      Real* lanes = sums + lanes_ * k;
      if (shape_.rows_in_lanes) {
        for (int64_t row = rows.first; row < rows.end; ++row) {
          batch_.gradients->AddToRow(visit_.rotations[k], row, lanes[row - rows.first]);
        }
      }
      double total = 0;
      kernels_.drain(lanes, 1, &total);
      if (!shape_.rows_in_lanes) batch_.gradients->AddToRow(visit_.rotations[k], group, total);
      totals[k] += total;
    }
  }

  void AddUpTasks() const {
    std::vector<double> sums(rotations_);
    for (int64_t task = 0; task < tasks_.count(); ++task) {
      const double* totals = totals_.data() + task * rotations_;
      for (int k = 0; k < rotations_; ++k) sums[k] += totals[k];
      if (tasks_.pieces() == 1) continue;
      for (int k : for_rows_) {
        batch_.gradients->AddToRow(visit_.rotations[k], tasks_.Rows(task).first, totals[k]);
      }
    }
    for (int k = 0; k < rotations_; ++k) batch_.gradients->AddToSums(visit_.rotations[k], sums[k]);
  }

  const Batch<Real>& batch_;
  const Kernels<Real>& kernels_;
  const Shape& shape_;
  const Visit& visit_;
  const Transfer<Real> states_, cotangents_;
  const int lanes_;
  const int64_t row_reals_;
  const int rotations_;
  const double work_;
  const Tasks tasks_;
  Real* shared_tables_ = nullptr;
  // Each task's gradient in each rotation's phase.
  std::vector<double> totals_;
  // The rotations with an angle whose gradient each row has for itself.
  std::vector<int> for_rows_;
};

}  // namespace

template <typename Real>
void RunVisit(const Batch<Real>& batch, const Visit& visit, Transfer<Real> states,
              Transfer<Real> cotangents, const Threads& threads) {
  Visitor<Real>(batch, visit, states, cotangents).Run(threads);
}

template void RunVisit(const Batch<float>&, const Visit&, Transfer<float>, Transfer<float>,
                       const Threads&);
template void RunVisit(const Batch<double>&, const Visit&, Transfer<double>, Transfer<double>,
                       const Threads&);

}  // namespace qdp::circuits
