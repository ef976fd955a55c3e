// Makes one call of the CPU engine without XLA, for a sanitizer or an emulator.
//
// With no argument it lists the instruction sets. With one, it reads int64s from its input: the
// call's number, the counts of operands and results, and each array's type, rank, rows and width.
// The operands' bytes follow. It writes the results' bytes.
#include <cstdio>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#include "calls.h"

using namespace qdp::circuits;

namespace {

constexpr int kThreads = 3;

void Read(void* into, size_t bytes) {
  if (std::fread(into, 1, bytes, stdin) != bytes) throw std::runtime_error("the input is short");
}

size_t BytesOf(const Array& array) {
  constexpr size_t kSizes[] = {1, 4, 4, 8, 4, 8, 8, 16};
  return kSizes[static_cast<int>(array.type)] * array.rows * array.width;
}

void Run(const InstructionSet& instructions, std::vector<std::thread>& threads) {
  const auto start = [&](std::function<void()> work) { threads.emplace_back(std::move(work)); };
  Call call = {{}, {}, instructions, {kThreads, start}};
  int64_t header[3];
  Read(header, sizeof header);
  // Each array has memory of exactly its size, in which every byte starts as part of a NaN.
  std::vector<std::unique_ptr<char[]>> memory;
  for (int64_t k = 0; k < header[1] + header[2]; ++k) {
    int64_t fields[4];
    Read(fields, sizeof fields);
    Array array = {nullptr, static_cast<Type>(fields[0]), fields[1], fields[2], fields[3]};
    array.data = memory.emplace_back(new char[BytesOf(array)]).get();
    std::memset(array.data, 0xFF, BytesOf(array));
    (k < header[1] ? call.operands : call.results).push_back(array);
  }
  for (const Array& array : call.operands) Read(array.data, BytesOf(array));
  constexpr void (*kCalls[])(const Call&) = {States, PullBack, Expectations, PullBackExpectations};
  kCalls[header[0]](call);
  for (const Array& array : call.results) std::fwrite(array.data, 1, BytesOf(array), stdout);
}

}  // namespace

int main(int count, char** arguments) {
  std::vector<std::thread> threads;
  int status = 0;
  try {
    for (const InstructionSet* instructions : InstructionSets()) {
      if (count == 1) {
        std::puts(instructions->name);
      } else if (!std::strcmp(instructions->name, arguments[1])) {
        Run(*instructions, threads);
      }
    }
  } catch (const std::invalid_argument& error) {
    std::fprintf(stderr, "qdp_jax: %s\n", error.what());
    status = 2;
  }
  for (std::thread& thread : threads) thread.join();
  return status;
}
