// The memory through which ranks on one machine talk. In each round every rank fills a slot, and then reads all slots.
//
// A rank has two slots, and takes them in turn. Before it comes back to one, every rank has published the round in
// between, and so has finished reading.
#pragma once

#include <atomic>

#include "runtime/tensor.h"

namespace atom {

class Channel {
 public:
  static constexpr int64_t kSlotBytes = 1 << 20;
  static int64_t bytes_for(int64_t num_ranks) { return num_ranks * sizeof(Mailbox); }

  explicit Channel(const AtomChannel& channel);

  int64_t num_ranks() const { return channel_.num_ranks; }

  // Where to write this rank's part of the next round.
  char* outgoing() const { return own().slots[(own().published + 1) % 2].data; }
  // Publishes that, and waits for the other ranks. Raises if one has ended, or if its `message_bytes` are not ours.
  void exchange(int64_t message_bytes) const;
  // A rank's part of the round that was exchanged last.
  const char* incoming(int64_t rank) const { return mailboxes_[rank].slots[own().published % 2].data; }

  void count_traffic(double bytes, double seconds) const;

 private:
  struct Slot {
    int64_t message_bytes;  // of the whole collective, which may take several rounds
    alignas(kCacheLine) char data[kSlotBytes];
  };
  struct Mailbox {
    alignas(kCacheLine) std::atomic<uint32_t> published;  // the latest round, and the futex that others sleep on
    alignas(kCacheLine) std::atomic<uint32_t> sleepers;
    Slot slots[2];
  };

  Mailbox& own() const { return mailboxes_[channel_.rank]; }
  void wait_for(int64_t rank, uint32_t round) const;
  bool is_alive(int64_t rank) const;

  AtomChannel channel_;
  Mailbox* mailboxes_;
};

}  // namespace atom
