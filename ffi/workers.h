// The staging threads, which live as long as the process.
#pragma once

#include <functional>

namespace qdp {

// The most threads that stage at once, counting the one that waits for the transfer.
int MaxThreads();

// How many of them a short transfer should use. A thread that loses its core in mid-slice holds
// the transfer up for milliseconds, so a busy host is faster with no more threads than idle cores.
int ThreadsToSpare();

// Says that a transfer on this many threads was held up by one. `ThreadsToSpare` falls, and then
// climbs back with time.
void ReportHoldUp(int threads);

// Has `workers` threads call `work`, each after what it was given before. Some may come too late
// to find anything left to do.
void ShareWork(const std::function<void()>& work, int workers);

}  // namespace qdp
