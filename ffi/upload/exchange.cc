#include "exchange.h"

#include <chrono>
#include <map>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

namespace qdp {
namespace {

struct Slot {
  Device* device;
  std::shared_ptr<Transfer> transfer;
};

struct Exchange {
  std::mutex mutex;
  std::map<SlotAddress, Slot> slots;
  std::map<int32_t, std::shared_ptr<const Table>> tables;
};

Exchange& exchange() {
  static Exchange* exchange = new Exchange;
  return *exchange;
}

template <typename Function>
auto WithSlot(SlotAddress address, Function function) {
  std::lock_guard lock(exchange().mutex);
  const auto found = exchange().slots.find(address);
  if (found == exchange().slots.end()) throw std::logic_error("the upload's slot is not open");
  return function(found->second);
}

// The tables that one call reads.
class HeldTables {
 public:
  const Table* Find(int32_t id) {
    std::shared_ptr<const Table>& table = held_[id];
    if (!table) {
      std::lock_guard lock(exchange().mutex);
      const auto found = exchange().tables.find(id);
      if (found == exchange().tables.end()) {
        throw std::invalid_argument("the HostArray of this call no longer exists in this process");
      }
      table = found->second;
    }
    return table.get();
  }

  // Under the lock, so that `RemoveTable` sees the count fall only after the last read.
  ~HeldTables() {
    std::lock_guard lock(exchange().mutex);
    held_.clear();
  }

 private:
  std::map<int32_t, std::shared_ptr<const Table>> held_;
};

}  // namespace

void OpenSlot(SlotAddress address, Device& device) {
  std::lock_guard lock(exchange().mutex);
  exchange().slots[address] = {&device, nullptr};
}

Device& DeviceOf(SlotAddress address) {
  return *WithSlot(address, [](Slot& slot) { return slot.device; });
}

void Post(SlotAddress address, std::unique_ptr<Source> source, bool early) {
  const auto transfer = std::make_shared<Transfer>(DeviceOf(address), std::move(source));
  if (early) transfer->StartEarly();
  WithSlot(address, [&](Slot& slot) { slot.transfer = transfer; });
}

std::shared_ptr<Transfer> Posted(SlotAddress address) {
  auto transfer = WithSlot(address, [](Slot& slot) { return slot.transfer; });
  if (!transfer) throw std::runtime_error("the upload was withdrawn");
  return transfer;
}

void Withdraw(SlotAddress address) {
  const auto transfer = WithSlot(address, [](Slot& slot) { return std::move(slot.transfer); });
  if (transfer) transfer->Cancel();
}

void AddTable(int32_t id, Table table) {
  std::lock_guard lock(exchange().mutex);
  exchange().tables[id] = std::make_shared<const Table>(std::move(table));
}

void RemoveTable(int32_t id) {
  std::unique_lock lock(exchange().mutex);
  const auto removed = exchange().tables.extract(id);
  while (removed && removed.mapped().use_count() > 1) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
  }
}

void Take(Device& device, const void* requests, int64_t rows, Type type, void* out, int64_t bytes,
          Stream stream) {
  if (bytes == 0) return;
  std::vector<int32_t> pairs(2 * rows);
  device.ReadBack(pairs.data(), requests, pairs.size() * sizeof(int32_t), stream);
  HeldTables tables;
  std::vector<GatherSource::Pick> picks(rows);
  for (int64_t i = 0; i < rows; ++i) picks[i] = {tables.Find(pairs[2 * i]), pairs[2 * i + 1]};
  auto source = std::make_unique<GatherSource>(std::move(picks), bytes / rows / SizeOf(type), type);
  std::make_shared<Transfer>(device, std::move(source))->Deliver(out, bytes, stream);
}

}  // namespace qdp
