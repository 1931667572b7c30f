/* A meeting is held for all workers or for none: the last to arrive opens it with the same
 * atomic word through which the others may withdraw until then. */
#include "graphsync.h"

enum { HALF = 16, PRESENT = (1 << HALF) - 1 };

static bool wait_at(const Group *group, Door *door, uint32_t meeting, int64_t deadline,
                    const _Atomic bool *detour) {
  for (int64_t began = now();;) {
    uint32_t state = atomic_load(&door->state.value);
    if (state >> HALF != meeting) return true;
    int64_t time = now();
    if (time > deadline || atomic_load(detour) || atomic_load(&door->closed)) {
      if (atomic_compare_exchange_strong(&door->state.value, &state, state - 1)) return false;
    } else if (time - began < group->spin_nanoseconds) {
      sched_yield();
    } else {
      nap(&door->state, state, MILLISECOND); /* Short, as a detour wakes nobody. */
    }
  }
}

static void keep_common(Offer *mine, const Offer *theirs) {
  uint64_t kept = 0;
  for (uint64_t i = 0, j = 0; i < mine->count && j < theirs->count;) {
    uint64_t a = mine->tags[i], b = theirs->tags[j];
    if (a == b) mine->tags[kept++] = a;
    i += a <= b;
    j += b <= a;
  }
  mine->count = kept;
}

bool graphsync_meet(const Group *group, Door *door, Offer *offer, int64_t deadline,
                    const _Atomic bool *detour) {
  uint32_t state = atomic_load(&door->state.value), next;
  uint32_t meeting = state >> HALF; /* It cannot change without us. */
  /* A peer may still be reading the last meeting's offers, but not those before. */
  memcpy(&door->offers[group->rank][meeting & 1], offer, (offer->count + 1) * sizeof(uint64_t));
  do {
    next = (state & PRESENT) + 1 == group->size ? (meeting + 1) << HALF : state + 1;
  } while (!atomic_compare_exchange_weak(&door->state.value, &state, next));

  if (!(next & PRESENT)) {
    wake(&door->state);
  } else if (!wait_at(group, door, meeting, deadline, detour)) {
    return false;
  }
  for (int64_t rank = 0; rank < group->size; rank++) {
    if (rank != group->rank) keep_common(offer, &door->offers[rank][meeting & 1]);
  }
  return true;
}

bool graphsync_anyone_at(const Door *door) { return atomic_load(&door->state.value) & PRESENT; }
