#include "schedule.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "span.h"

namespace qdp::circuits {
namespace {

struct Header {
  int32_t starts_uniform, fills_with_nan, wants_own, wants_shared, wants_initial;
  int32_t terms, direct_gates, images[30];
};

// The flips, the reads and the controls follow it.
struct GateHeader {
  int32_t step, column, multiple, is_inverted, values, targets, controls;
};

// Hands out the operand's numbers in order.
class Reader {
 public:
  explicit Reader(const Array& operand)
      : next_(static_cast<const int32_t*>(operand.data)), left_(operand.width) {
    Require(operand.type == Type::kInt32 && operand.rank == 1, "a schedule is an int32 vector");
  }

  template <typename T>
  T Next() {
    constexpr int64_t kCount = sizeof(T) / sizeof(int32_t);
    Require(left_ >= kCount, "a schedule is shorter than its header says");
    T value;
    std::memcpy(&value, next_, sizeof(T));
    next_ += kCount;
    left_ -= kCount;
    return value;
  }

 private:
  const int32_t* next_;
  int64_t left_;
};

DirectGate ReadGate(Reader& reader, int qubits, const Angles& angles) {
  const auto header = reader.Next<GateHeader>();
  DirectGate gate = {};
  gate.term = {header.step, 0, header.column, header.multiple, 0};
  gate.targets = header.targets;
  gate.controls = header.controls;
  gate.values = header.values;
  gate.is_inverted = header.is_inverted;
  Require(gate.targets >= 1 && gate.targets <= (gate.is_matrix() ? kMostTargets : 1) &&
              gate.controls >= 0 && gate.controls <= qubits - gate.targets &&
              gate.values >> gate.controls == 0,
          "a direct gate's targets or controls are out of range");
  const int64_t columns = gate.is_matrix() ? 2 << 2 * gate.targets : 1;
  Require(header.column >= 0 && header.column + columns <= angles.columns(),
          "a direct gate's column is out of range");
  Require(!gate.is_matrix() || angles.AreFloats(), "a matrix's entries must be floats");
  const auto next_mask = [&] {
    const auto mask = reader.Next<uint32_t>();
    Require(mask >> qubits == 0, "a direct gate's mask is out of range");
    return mask;
  };
  std::generate_n(gate.flips, gate.targets, next_mask);
  std::generate_n(gate.z_masks, gate.targets + gate.controls, next_mask);
  for (int target = 0; target < gate.targets; ++target) {
    Require(gate.flips[target], "a direct gate must flip a bit");
    for (int k = gate.is_matrix() ? 0 : 1; k < gate.targets + gate.controls; ++k) {
      Require(__builtin_parity(gate.flips[target] & gate.z_masks[k]) == (k == target),
              "a direct gate's flip must change its own bit alone");
    }
  }
  return gate;
}

constexpr double kPi = 3.14159265358979323846;

// A quarter of an angle, in 64-bit turns.
uint64_t Quarter(uint32_t turns, double) { return uint64_t{turns} << 32; }
uint64_t Quarter(uint64_t turns, double) { return turns; }
uint64_t Quarter(double radians, double largest_plain_angle) {
  double turns = radians * (1 / (8 * kPi));
  if (!(std::abs(turns) < 1)) {
    if (!std::isfinite(radians)) return 0;
    if (std::abs(radians) > largest_plain_angle) {
      // The C library reduces exactly, which a product with a rounded 1 / 2π does not.
      turns = std::atan2(std::sin(radians / 4), std::cos(radians / 4)) / (2 * kPi);
    }
    turns -= static_cast<double>(static_cast<int64_t>(turns));
  }
  return static_cast<uint64_t>(static_cast<int64_t>(turns * 0x1p63)) << 1;
}

}  // namespace

Schedule::Schedule(const Array& operand, int qubits, const Angles& angles) {
  Reader reader(operand);
  const auto header = reader.Next<Header>();
  starts_uniform = header.starts_uniform;
  fills_with_nan = header.fills_with_nan;
  wants_own = header.wants_own;
  wants_shared = header.wants_shared;
  wants_initial = header.wants_initial;
  images.assign(header.images, header.images + qubits);
  BoundedSpan<30> span;
  for (uint32_t image : images) {
    Require(image >> qubits == 0 && span.Add(image), "a schedule's images must be a permutation");
  }

  terms.reserve(std::clamp<int64_t>(header.terms, 0, operand.width));
  for (int32_t k = 0; k < header.terms; ++k) {
    const auto term = reader.Next<Term>();
    Require(term.step >= (terms.empty() ? 0 : terms.back().step),
            "a schedule's terms must be sorted by step");
    Require(term.mask >= 0 && term.mask >> qubits == 0, "a term's mask is out of range");
    Require(term.column >= 0 && term.column < angles.columns(), "a term's column is out of range");
    terms.push_back(term);
  }
  for (int32_t k = 0; k < header.direct_gates; ++k) {
    const DirectGate gate = ReadGate(reader, qubits, angles);
    Require(gate.term.step >= (k ? direct_gates.back().term.step : 0),
            "a schedule's direct gates must be sorted by step");
    direct_gates.push_back(gate);
  }
}

Angles::Angles(const Array& own, const Array& shared, int64_t rows, bool is_wide)
    : own_(own), shared_(shared), largest_plain_angle_(is_wide ? 0x1p6 : 0x1p20) {
  Require(own.rows == rows && (shared.rank == 1 || shared.rows == rows),
          "angles must have a row for each state");
  Require(own.type == shared.type, "all angles must have one type");
  is_valid_.assign(rows, true);
  varies_.assign(columns(), false);
  for (const auto& [array, first_column] : {std::pair{own, int64_t{0}}, {shared, own.width}}) {
    switch (array.type) {
      case Type::kFloat32:
        Scan<uint32_t>(array, 0xFFu << 23, first_column);
        break;
      case Type::kFloat64:
        Scan<uint64_t>(array, uint64_t{0x7FF} << 52, first_column);
        break;
      case Type::kUint32:
        Scan<uint32_t>(array, 1, first_column);
        break;
      case Type::kUint64:
        Scan<uint64_t>(array, 1, first_column);
        break;
      default:
        Require(false, "angles must be float32, float64, uint32 or uint64");
    }
  }
}

// A value is invalid if it has all the bits of `invalid`.
template <typename Bits>
void Angles::Scan(const Array& array, Bits invalid, int64_t first_column) {
  typedef Bits __attribute__((may_alias)) Stored;
  const auto* values = static_cast<const Stored*>(array.data);
  const int64_t width = array.width;
  std::vector<Bits> differences(width);
  for (int64_t row = 0; row < array.rows; ++row) {
    Bits has_invalid = 0;
    for (int64_t column = 0; column < width; ++column) {
      const Bits value = values[row * width + column];
      differences[column] |= value ^ values[column];
      has_invalid |= (value & invalid) == invalid;
    }
    if (!has_invalid) continue;
    if (array.rank == 1) {
      std::fill(is_valid_.begin(), is_valid_.end(), false);
    } else {
      is_valid_[row] = false;
    }
  }
  for (int64_t column = 0; column < width; ++column) {
    varies_[first_column + column] = differences[column] != 0;
  }
}

template <typename Angle>
void Angles::AddPhases(const Term* first, const Term* end, int64_t row, int count,
                       uint64_t* phases) const {
  for (const Term* term = first; term != end; ++term) {
    if (!term->multiple) continue;
    const Array& array = IsOwn(term->column) ? own_ : shared_;
    const int64_t stride = array.rank > 1 ? array.width : 0;
    const int64_t column = IsOwn(term->column) ? term->column : term->column - own_.width;
    const Angle* angles = static_cast<const Angle*>(array.data) + row * stride + column;
    const uint64_t multiple = term->multiple;
    for (int k = 0; k < count; ++k) {
      phases[k] += multiple * Quarter(angles[k * stride], largest_plain_angle_);
    }
  }
}

double Angles::Value(int64_t row, int64_t column) const {
  const Array& array = IsOwn(column) ? own_ : shared_;
  int64_t index = IsOwn(column) ? column : column - own_.width;
  if (array.rank > 1) index += row * array.width;
  if (array.type == Type::kFloat32) return static_cast<const float*>(array.data)[index];
  return static_cast<const double*>(array.data)[index];
}

void Angles::Phases(const Term* first, const Term* end, int64_t row, int count,
                    uint64_t* phases) const {
  uint64_t constant = 0;
  for (const Term* term = first; term != end; ++term) constant += term->constant;
  std::fill_n(phases, count, constant << 60);
  switch (own_.type) {
    case Type::kUint32:
      return AddPhases<uint32_t>(first, end, row, count, phases);
    case Type::kUint64:
      return AddPhases<uint64_t>(first, end, row, count, phases);
    case Type::kFloat32:
      return AddPhases<float>(first, end, row, count, phases);
    default:
      return AddPhases<double>(first, end, row, count, phases);
  }
}

}  // namespace qdp::circuits
