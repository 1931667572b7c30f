/* A round is held for all workers or for none: the last to arrive opens it with the same
 * atomic word through which the others may withdraw until then. */
#include "graphsync.h"

enum { HALF = 16, PRESENT = (1 << HALF) - 1 };

static bool wait_at(const Group *group, Rendezvous *rendezvous, uint32_t round, int64_t deadline,
                    const _Atomic bool *fallback) {
  for (int64_t began = now();;) {
    uint32_t state = atomic_load(&rendezvous->state.value);
    if (state >> HALF != round) return true;
    int64_t time = now();
    if (time > deadline || atomic_load(fallback) || atomic_load(&rendezvous->closed)) {
      if (atomic_compare_exchange_strong(&rendezvous->state.value, &state, state - 1)) return false;
    } else if (time - began < group->spin_nanoseconds) {
      sched_yield();
    } else {
      nap(&rendezvous->state, state, MILLISECOND); /* Short, as a fallback wakes nobody. */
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

bool graphsync_agree(const Group *group, Rendezvous *rendezvous, Offer *offer, int64_t deadline,
                    const _Atomic bool *fallback) {
  uint32_t state = atomic_load(&rendezvous->state.value), next;
  uint32_t round = state >> HALF; /* It cannot change without us. */
  /* A peer may still be reading the last round's offers, but not those before. */
  memcpy(&rendezvous->offers[group->rank][round & 1], offer, (offer->count + 1) * sizeof(uint64_t));
  do {
    next = (state & PRESENT) + 1 == group->size ? (round + 1) << HALF : state + 1;
  } while (!atomic_compare_exchange_weak(&rendezvous->state.value, &state, next));

  if (!(next & PRESENT)) {
    wake(&rendezvous->state);
  } else if (!wait_at(group, rendezvous, round, deadline, fallback)) {
    return false;
  }
  for (int64_t rank = 0; rank < group->size; rank++) {
    if (rank != group->rank) keep_common(offer, &rendezvous->offers[rank][round & 1]);
  }
  return true;
}

bool graphsync_anyone_at(const Rendezvous *rendezvous) {
  return atomic_load(&rendezvous->state.value) & PRESENT;
}
