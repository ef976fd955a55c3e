#include "source.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <stdexcept>
#include <string>
#include <utility>

namespace qdp {
namespace {

// Scaling by a power of two changes no digit of a row whose largest magnitude lies between these,
// so such a row is simply cast, and is read from memory only once.
constexpr float kLeastPeak = 0x1p-60f, kGreatestPeak = 0x1p60f;

int64_t CountRows(const std::vector<View>& blocks, int64_t row_size) {
  int64_t rows = 0;
  for (const View& block : blocks) {
    if (row_size < 1 || block.size() % row_size) {
      throw std::invalid_argument("a block must hold whole rows");
    }
    rows += block.size() / row_size;
  }
  return rows;
}

// The narrowing to apply: a plain cast, where the one asked for would change nothing.
Narrowing Needed(Narrowing narrowing, const std::vector<View>& blocks, Type to) {
  const bool wide = std::any_of(blocks.begin(), blocks.end(), [](const View& block) {
    return block.type() == Type::kFloat64 || block.type() == Type::kComplex128;
  });
  if (narrowing == Narrowing::kCheckIndex && to != Type::kInt32) {
    throw std::invalid_argument("indices must be uploaded as int32");
  }
  if (narrowing == Narrowing::kScaleRows) {
    return wide && (to == Type::kFloat32 || to == Type::kComplex64) ? narrowing : Narrowing::kCast;
  }
  if (narrowing == Narrowing::kReduceAngles && to != Type::kFloat32) return Narrowing::kCast;
  return narrowing;
}

bool InRange(const GatherSource::Pick& pick) {
  return pick.index >= 0 && pick.index < pick.table->rows.size;
}

}  // namespace

BlockSource::BlockSource(std::vector<View> blocks, int64_t row_size, Type type, Narrowing narrowing)
    : Source(type, CountRows(blocks, row_size), row_size),
      blocks_(std::move(blocks)),
      narrowing_(Needed(narrowing, blocks_, type)),
      parts_(IsComplex(type) ? 2 : 1),
      long_rows_(narrowing_ == Narrowing::kScaleRows && row_size * SizeOf(type) > kTileBytes ? rows
                                                                                             : 0) {
  for (const View& block : blocks_)
    ends_.push_back(block.size() + (ends_.empty() ? 0 : ends_.back()));
}

bool BlockSource::IsColumnMajor() const {
  return std::any_of(blocks_.begin(), blocks_.end(), std::mem_fn(&View::IsColumnMajor));
}

const std::byte* BlockSource::Verbatim() const {
  const bool is_one_cast = blocks_.size() == 1 && narrowing_ == Narrowing::kCast;
  return is_one_cast ? blocks_[0].Verbatim(type) : nullptr;
}

void BlockSource::Read(int64_t first, int64_t count, Type to, std::byte* out) const {
  size_t block = std::upper_bound(ends_.begin(), ends_.end(), first) - ends_.begin();
  for (; count > 0; ++block) {
    const int64_t size = std::min(count, ends_[block] - first);
    blocks_[block].Read(first - ends_[block] + blocks_[block].size(), size, to, out);
    first += size;
    count -= size;
    out += size * SizeOf(to);
  }
}

// Visits the elements as doubles, two to a complex number.
template <typename Visitor>
void BlockSource::ForEachRun(int64_t first, int64_t count, Visitor visit) const {
  constexpr int64_t kRunSize = 1024;
  double run[2 * kRunSize];
  for (int64_t done = 0; done < count; done += kRunSize) {
    const int64_t size = std::min(kRunSize, count - done);
    Read(first + done, size, parts_ == 2 ? Type::kComplex128 : Type::kFloat64,
         reinterpret_cast<std::byte*>(run));
    visit(run, run + size * parts_);
  }
}

template <typename To, typename Function>
void BlockSource::Map(int64_t first, int64_t count, std::byte* out, Function function) const {
  To* next = reinterpret_cast<To*>(out);
  ForEachRun(first, count, [&](const double* begin, const double* end) {
    next = std::transform(begin, end, next, [&](double x) { return static_cast<To>(function(x)); });
  });
}

void BlockSource::Stage(int64_t first, int64_t count, std::byte* out) {
  switch (narrowing_) {
    case Narrowing::kCast:
      return Read(first, count, type, out);
    case Narrowing::kScaleRows:
      return StageScaled(first, count, out);
    case Narrowing::kReduceAngles:
      return Map<float>(first, count, out, ReduceAngle);
    case Narrowing::kCheckIndex:
      return Map<int32_t>(first, count, out, CheckIndex);
  }
}

void BlockSource::StageScaled(int64_t first, int64_t count, std::byte* out) {
  const int64_t size = std::min(count, row_size), size_bytes = size * SizeOf(type);
  Read(first, count, type, out);
  int64_t row = first / row_size;
  for (const int64_t end = first + count; first < end; first += size, out += size_bytes, ++row) {
    const float peak = Peak(reinterpret_cast<float*>(out), size * parts_);
    if (size == row_size) {
      if (!(peak >= kLeastPeak && peak <= kGreatestPeak))
        Scale(first, size, PeakExponent(row), out);
      if (!long_rows_.empty()) long_rows_[row].large_enough = true;
    } else {
      long_rows_[row].NotePeak(peak);
      Scale(first, size, long_rows_[row].exponent, out);
    }
  }
}

// For a piece of a long float64 row that needs no scaling, as far as is known.
bool BlockSource::StageStreaming(int64_t first, int64_t count, std::byte* out) {
  static const StreamingCast cast = FindStreamingCast();
  if (!cast || long_rows_.empty() || type != Type::kFloat32 || blocks_.size() != 1) return false;
  const std::byte* from = blocks_[0].Verbatim(Type::kFloat64);
  LongRow& row = long_rows_[first / row_size];
  if (!from || count >= row_size || row.exponent != 0) return false;
  row.NotePeak(cast(from + first * sizeof(double), reinterpret_cast<float*>(out), count));
  return true;
}

void BlockSource::LongRow::NotePeak(float of_piece) {
  // Tested first, since a store would take the cache line from the other threads.
  if (of_piece >= kLeastPeak && !large_enough) large_enough = true;
  if (of_piece > kGreatestPeak) too_large = true;
}

// A row that is staged in pieces has a known peak only once all of them are done.
bool BlockSource::Revise() {
  bool revised = false;
  for (size_t row = 0; row < long_rows_.size(); ++row) {
    if (long_rows_[row].large_enough && !long_rows_[row].too_large) continue;
    long_rows_[row].exponent = PeakExponent(row);
    revised |= long_rows_[row].exponent != 0;
  }
  return revised;
}

void BlockSource::Scale(int64_t first, int64_t count, int exponent, std::byte* out) const {
  if (exponent == 0) return;
  // In two steps, since the whole factor for a subnormal row is beyond float64.
  const double half = std::ldexp(1.0, -exponent / 2),
               rest = std::ldexp(1.0, exponent / 2 - exponent);
  Map<float>(first, count, out, [=](double x) { return x * half * rest; });
}

// Zero for a row that no scaling can make valid.
int BlockSource::PeakExponent(int64_t row) const {
  double peak = 0;
  bool finite = true;
  ForEachRun(row * row_size, row_size, [&](const double* begin, const double* end) {
    for (; begin != end; ++begin) {
      peak = std::max(peak, std::fabs(*begin));
      finite &= std::isfinite(*begin);
    }
  });
  int exponent = 0;
  if (finite) std::frexp(peak, &exponent);
  return exponent;
}

GatherSource::GatherSource(std::vector<Pick> picks, int64_t row_size, Type type)
    : Source(type, picks.size(), row_size), picks_(std::move(picks)) {
  for (const Pick& pick : picks_) {
    if (pick.table->first_row.size() != row_size) {
      throw std::invalid_argument("this call was compiled for a HostArray of another shape");
    }
    if (IsInteger(type) && !InRange(pick)) {
      throw std::invalid_argument("an index into integer data must be at least 0 and below " +
                                  std::to_string(pick.table->rows.size) + ", got " +
                                  std::to_string(pick.index));
    }
  }
}

void GatherSource::Stage(int64_t first, int64_t count, std::byte* out) {
  static constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const int64_t size = std::min(count, row_size), size_bytes = size * SizeOf(type);
  for (const int64_t end = first + count; first < end; first += size, out += size_bytes) {
    const Pick& pick = picks_[first / row_size];
    if (InRange(pick)) {
      pick.table->first_row.Read(first % row_size, size, type, out,
                                 pick.index * pick.table->rows.stride);
    } else {
      const View nans(reinterpret_cast<const std::byte*>(&kNan), Type::kFloat32, false,
                      {{size, 0}});
      nans.Read(0, size, type, out);
    }
  }
}

}  // namespace qdp
