#include "schedule.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "span.h"

namespace qdp::circuits {
namespace {

struct Header {
  int32_t starts_uniform, fills_with_nan, wants_own, wants_shared, wants_initial, images[30];
};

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

Schedule::Schedule(const Array& operand, int qubits, int64_t columns) {
  const int64_t term_bytes = 4 * operand.width - static_cast<int64_t>(sizeof(Header));
  Require(operand.type == Type::kInt32 && operand.rank == 1 && term_bytes >= 0 &&
              term_bytes % sizeof(Term) == 0,
          "a schedule is an int32 vector: a header, and five numbers for each term");
  const auto* header = static_cast<const Header*>(operand.data);
  starts_uniform = header->starts_uniform;
  fills_with_nan = header->fills_with_nan;
  wants_own = header->wants_own;
  wants_shared = header->wants_shared;
  wants_initial = header->wants_initial;
  images.assign(header->images, header->images + qubits);
  BoundedSpan<30> span;
  for (uint32_t image : images) {
    Require(image >> qubits == 0 && span.Add(image), "a schedule's images must be a permutation");
  }

  terms.reserve(term_bytes / sizeof(Term));
  const auto* first = reinterpret_cast<const Term*>(header + 1);
  for (const Term* given = first; given != first + term_bytes / sizeof(Term); ++given) {
    const Term term = *given;
    if (!term.multiple && !term.constant) continue;
    Require(term.step >= (terms.empty() ? 0 : terms.back().step),
            "a schedule's terms must be sorted by step");
    Require(term.mask >= 0 && term.mask >> qubits == 0, "a term's mask is out of range");
    Require(term.column >= 0 && term.column < columns, "a term's column is out of range");
    terms.push_back(term);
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
