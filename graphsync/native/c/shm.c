/* Moves data between the workers of one host, through shared memory.
 *
 * A reduction cuts its arrays into chunks that stay in cache. A chunk has a share for each worker,
 * and so has each worker's slot. In step k a worker:
 *   1. takes the sums of chunk k - 2 out of its slot (all-gather);
 *   2. puts the other workers' shares of chunk k in their place, and waits until all have;
 *   3. sums its own share of chunk k, over the values in the others' slots (reduce-scatter).
 * So each cache line goes to another core and back, and carries data both ways. Where cores share
 * no cache, that is more than twice as fast as lines that one core writes and another only reads.
 *
 * Every sum is computed once, in rank order, so all get the same bits, and in every run.
 */
#include "spans.h"

/* Waiting */

static int wait_for(const Group *group, Signal *peer, uint32_t step) {
  for (int looks = 0; looks < 200; looks++) {
    if (!is_behind(peer, step)) return 0;
  }
  for (int64_t began = now(); now() - began < group->spin_nanoseconds; sched_yield()) {
    if (!is_behind(peer, step)) return 0;
  }
  for (int naps = 0; is_behind(peer, step); naps++) {
    nap(peer, step - 1, 50 * MILLISECOND);
    /* Looked at again last, as a peer that has just left may have done its part first. */
    if (is_behind(peer, step) && group->give_up(naps) && is_behind(peer, step)) return 1;
  }
  return 0;
}

static int publish_and_wait(const Group *group) {
  Signal *mine = progress_of(group, group->rank);
  uint32_t step = atomic_fetch_add(&mine->value, 1) + 1;
  wake(mine);
  for (int64_t rank = 0; rank < group->size; rank++) {
    if (wait_for(group, progress_of(group, rank), step)) return 1;
  }
  return 0;
}

/* Reducing */

static char *place(const Group *group, int64_t owner, int64_t side, int64_t share) {
  return slot_of(group, owner, side) + share * group->share_bytes;
}

typedef char Vector __attribute__((vector_size(32), aligned(1), may_alias));

/* In one pass, which is a tenth faster than two copies. */
VECTORIZED static void swap(char *slot, Array sums, Array values) {
  int64_t at = 0, step = sizeof(Vector);
  for (int64_t both = least(sums.bytes, values.bytes); at + step <= both; at += step) {
    *(Vector *)(sums.out + at) = *(Vector *)(slot + at);
    *(Vector *)(slot + at) = *(const Vector *)(values.source + at);
  }
  if (at < sums.bytes) memcpy(sums.out + at, slot + at, (size_t)(sums.bytes - at));
  if (at < values.bytes) memcpy(slot + at, values.source + at, (size_t)(values.bytes - at));
}

/* Empties this worker's slot of the sums of `old`, and fills it with `chunk`. Either may be empty.
 * Returns its own share of `chunk`. */
static Span refill(const Group *group, int64_t side, Span old, Span chunk) {
  int64_t old_each = share_bytes(old.bytes, group->size);
  int64_t each = share_bytes(chunk.bytes, group->size);
  Span mine = {NULL, 0, 0};
  for (int64_t rank = 0; old.bytes || chunk.bytes; rank++) {
    Span sums = cut(&old, old_each), values = cut(&chunk, each);
    if (rank == group->rank) {
      mine = values;
      continue;
    }
    for (char *slot = place(group, group->rank, side, rank); sums.bytes || values.bytes;) {
      int64_t bytes = least(first_bytes(sums), first_bytes(values));
      swap(slot, cut_piece(&sums, bytes), cut_piece(&values, bytes));
      slot += bytes;
    }
  }
  return mine;
}

static void sum_share(const Group *group, int64_t side, Span mine) {
  char *parts[group->size];
  for (int64_t at = 0, me = group->rank; mine.bytes;) {
    Array piece = cut_piece(&mine, mine.bytes);
    for (int64_t rank = 0; rank < group->size; rank++) {
      parts[rank] = rank == me ? (char *)piece.source : place(group, rank, side, me) + at;
    }
    graphsync_combine(piece, parts, group->size, me);
    at += padded(piece.bytes);
  }
}

int graphsync_shm_reduce(Group *group, const Array *arrays, int64_t count) {
  Span rest = span_of(arrays, count), older = cut(&rest, 0), previous = older;
  while (rest.bytes || previous.bytes) {
    Span chunk = cut(&rest, group->share_bytes * group->size);
    /* Everyone has published the last step, and so has summed the one before. */
    Span mine = refill(group, group->side, older, chunk);
    if (publish_and_wait(group)) return 1;
    sum_share(group, group->side, mine);
    group->side ^= 1;
    older = previous;
    previous = chunk;
  }
  refill(group, group->side, older, previous);
  return 0;
}

/* Exchanging */

static void copy_part(char *to, const char *from, int64_t left, int64_t most) {
  if (left > 0) memcpy(to, from, (size_t)least(left, most));
}

/* Puts each peer's part, from byte `at` on, in its share of this worker's slot. Returns where the
 * worker's own part has got to. */
static const char *offer_parts(const Group *group, const char *source, const int64_t *sent,
                               int64_t at) {
  const char *own = NULL;
  for (int64_t rank = 0, me = group->rank; rank < group->size; source += sent[rank++]) {
    char *share = place(group, me, group->side, rank);
    if (rank == me) own = source + at;
    else copy_part(share, source + at, sent[rank] - at, group->share_bytes);
  }
  return own;
}

int graphsync_shm_exchange(Group *group, Exchange exchange) {
  const int64_t *sent = exchange.sent, *received = exchange.received;
  int64_t me = group->rank, each = sent ? group->share_bytes : group->slot_bytes;
  for (int64_t at = 0; at < exchange.most_bytes; at += each, group->side ^= 1) {
    const char *own = exchange.source + at;
    if (sent) own = offer_parts(group, exchange.source, sent, at);
    else copy_part(place(group, me, group->side, 0), own, received[me] - at, each);
    if (publish_and_wait(group)) return 1;
    char *out = exchange.out + at;
    for (int64_t rank = 0; rank < group->size; out += received[rank++]) {
      const char *from = rank == me ? own : place(group, rank, group->side, sent ? me : 0);
      copy_part(out, from, received[rank] - at, each);
    }
  }
  return 0;
}

int graphsync_shm_reducescatter(Group *group, Array array, const int64_t *sent) {
  char *parts[group->size];
  for (int64_t at = 0, me = group->rank; at < sent[0]; at += group->share_bytes, group->side ^= 1) {
    const char *own = offer_parts(group, array.source, sent, at);
    if (publish_and_wait(group)) return 1;
    for (int64_t rank = 0; rank < group->size; rank++) {
      parts[rank] = rank == me ? (char *)own : place(group, rank, group->side, me);
    }
    Array piece = array;
    piece.out += at, piece.bytes = least(group->share_bytes, sent[me] - at);
    if (piece.bytes > 0) graphsync_combine(piece, parts, group->size, -1);
  }
  return 0;
}
