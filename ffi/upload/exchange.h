// Where Python leaves host memory for the handlers to find. Nothing here depends on XLA.
#pragma once

#include <cstdint>
#include <memory>

#include "device.h"
#include "source.h"
#include "transfer.h"

namespace qdp {

// A slot is a tiny device array, known by its address. As an operand it tells a compiled call
// which transfer to deliver. An attribute would mean compiling for each, and a value could only be
// read once every kernel queued before it had run.
using SlotAddress = const void*;

void OpenSlot(SlotAddress address, Device& device);

// Leaves a transfer in the slot, and if `early`, starts it where it can.
void Post(SlotAddress address, std::unique_ptr<Source> source, bool early);

// Throws if there is none.
std::shared_ptr<Transfer> Posted(SlotAddress address);

// Empties the slot. On return its source is no longer read.
void Withdraw(SlotAddress address);

Device& DeviceOf(SlotAddress address);

void AddTable(int32_t id, Table table);

// On return the table is no longer read.
void RemoveTable(int32_t id);

// Fills `out` with `rows` rows. `requests`, on the device, holds a table's id and an index for
// each.
void Take(Device& device, const void* requests, int64_t rows, Type type, void* out, int64_t bytes,
          Stream stream);

}  // namespace qdp
