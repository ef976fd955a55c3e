// Where Python leaves host memory for the handlers to find. Nothing here depends on XLA.
#pragma once

#include <cstdint>
#include <memory>

#include "device.h"
#include "source.h"
#include "transfer.h"

namespace qdp {

// A mailbox is a tiny device array, known by its address. As an operand it tells a compiled call
// which transfer to deliver. An attribute would mean compiling for each, and a value could only be
// read once every kernel queued before it had run.
using Mailbox = const void*;

void OpenMailbox(Mailbox mailbox, Device& device);

// Leaves a transfer in the mailbox, and if `early`, starts it where it can.
void Post(Mailbox mailbox, std::unique_ptr<Source> source, bool early);

// Throws if there is none.
std::shared_ptr<Transfer> Posted(Mailbox mailbox);

// Empties the mailbox. On return its source is no longer read.
void Withdraw(Mailbox mailbox);

Device& DeviceOf(Mailbox mailbox);

void AddTable(int32_t id, Table table);

// On return the table is no longer read.
void RemoveTable(int32_t id);

// Fills `out` with `rows` rows. `requests`, on the device, holds a table's id and an index for
// each.
void Take(Device& device, const void* requests, int64_t rows, Type type, void* out, int64_t bytes,
          Stream stream);

}  // namespace qdp
