#include "collectives/channel.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "runtime/signal.h"

namespace atom {
namespace {

constexpr timespec kBetweenLifeChecks{.tv_sec = 0, .tv_nsec = 100'000'000};

}  // namespace

Channel::Channel(const AtomChannel& channel)
    : channel_(channel), mailboxes_(reinterpret_cast<Mailbox*>(channel.memory.data)) {
  require(channel.rank >= 0 && channel.rank < channel.num_ranks, "there is no rank ", channel.rank, " among ",
          channel.num_ranks);
  Tensor(channel.memory).expect_shape("the channel's memory", {bytes_for(channel.num_ranks)});
}

void Channel::exchange(int64_t message_bytes) const {
  const uint32_t round = own().published + 1;
  own().slots[round % 2].message_bytes = message_bytes;
  own().published = round;
  if (own().sleepers > 0) syscall(SYS_futex, &own().published, FUTEX_WAKE, INT_MAX);

  for (int64_t rank = 0; rank < num_ranks(); rank++) {
    wait_for(rank, round);
    const int64_t their_bytes = mailboxes_[rank].slots[round % 2].message_bytes;
    require(their_bytes == message_bytes, "the ranks are out of step: rank ", rank, " sent ", their_bytes,
            " bytes, and rank ", channel_.rank, " sent ", message_bytes);
  }
}

void Channel::wait_for(int64_t rank, uint32_t round) const {
  Mailbox& mailbox = mailboxes_[rank];
  const uint32_t round_before = round - 1;
  const auto has_published = [&] { return mailbox.published != round_before; };
  if (spin_until(has_published)) return;
  mailbox.sleepers++;
  while (!has_published() && is_alive(rank))
    syscall(SYS_futex, &mailbox.published, FUTEX_WAIT, round_before, &kBetweenLifeChecks);
  mailbox.sleepers--;
  if (!has_published())
    throw std::runtime_error("ATOM's rank " + std::to_string(rank) + " has ended, so this step cannot finish");
}

// Each rank holds a lock on its own byte of the file, which the system releases however the process ends.
bool Channel::is_alive(int64_t rank) const {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_start = rank;
  lock.l_len = 1;
  return fcntl(channel_.descriptor, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

void Channel::count_traffic(double bytes, double seconds) const {
  channel_.traffic[0] += bytes;
  channel_.traffic[1] += seconds;
}

}  // namespace atom

int64_t atom_channel_bytes(int64_t num_ranks) { return atom::Channel::bytes_for(num_ranks); }
