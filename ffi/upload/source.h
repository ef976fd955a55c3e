// What a transfer reads: rows in host memory, delivered in the type that the device gets.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "view.h"

namespace qdp {

class Source {
 public:
  Source(Type type, int64_t rows, int64_t row_size) : type(type), rows(rows), row_size(row_size) {}
  virtual ~Source() = default;

  int64_t bytes() const { return rows * row_size * SizeOf(type); }

  // Writes elements [first, first + count): whole rows, or a piece of one. Many threads call it.
  virtual void Stage(int64_t first, int64_t count, std::byte* out) = 0;

  // The same, straight past the caches. False if it has no such way, and has written nothing.
  virtual bool StageStreaming(int64_t /*first*/, int64_t /*count*/, std::byte* /*out*/) {
    return false;
  }

  virtual bool IsColumnMajor() const { return false; }

  // Whether `Stage` takes any run of elements, however long.
  virtual bool StagesAnyRun() const { return false; }

  // Memory that already holds exactly what the device gets, or null.
  virtual const std::byte* Verbatim() const { return nullptr; }

  // Called once everything is staged. True means that everything must be staged once more.
  virtual bool Revise() { return false; }

  const Type type;
  const int64_t rows;
  const int64_t row_size;
};

// In the order of `_NARROWINGS` in qdp_jax/_upload/native.py; _core/narrowing.py defines them.
enum class Narrowing { kCast, kScaleRows, kReduceAngles, kCheckIndex };

// Blocks of whole rows, one after another.
class BlockSource final : public Source {
 public:
  BlockSource(std::vector<View> blocks, int64_t row_size, Type type, Narrowing narrowing);

  void Stage(int64_t first, int64_t count, std::byte* out) override;
  bool StageStreaming(int64_t first, int64_t count, std::byte* out) override;
  bool IsColumnMajor() const override;
  bool StagesAnyRun() const override { return narrowing_ == Narrowing::kCast; }
  const std::byte* Verbatim() const override;
  bool Revise() override;

 private:
  // What is known of a row that is staged in pieces.
  struct LongRow {
    void NotePeak(float of_piece);

    std::atomic<bool> large_enough{false}, too_large{false};
    int exponent = 0;
  };

  void Read(int64_t first, int64_t count, Type to, std::byte* out) const;
  template <typename Visitor>
  void ForEachRun(int64_t first, int64_t count, Visitor visit) const;
  template <typename To, typename Function>
  void Map(int64_t first, int64_t count, std::byte* out, Function function) const;
  void StageScaled(int64_t first, int64_t count, std::byte* out);
  void Scale(int64_t first, int64_t count, int exponent, std::byte* out) const;
  int PeakExponent(int64_t row) const;

  const std::vector<View> blocks_;
  std::vector<int64_t> ends_;
  const Narrowing narrowing_;
  const int parts_;  // Real numbers in an element.
  std::vector<LongRow> long_rows_;
};

// An array whose rows are taken by index.
struct Table {
  Axis rows;
  View first_row;
};

// Chosen rows of tables. An index out of range gives NaN, or throws where the type has none.
class GatherSource final : public Source {
 public:
  struct Pick {
    const Table* table;
    int64_t index;
  };

  GatherSource(std::vector<Pick> picks, int64_t row_size, Type type);

  void Stage(int64_t first, int64_t count, std::byte* out) override;

 private:
  const std::vector<Pick> picks_;
};

// Rows up to this size are never staged in pieces.
inline constexpr int64_t kTileBytes = 16 << 10;

}  // namespace qdp
