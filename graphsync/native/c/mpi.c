/* Moves data between hosts. It calls MPI through pointers that network.py has looked up.
 *
 * A reduction is cut into chunks, and a chunk into a stripe for each of the first few workers of
 * every host. A chunk goes through these stages, and the next ones follow it closely:
 *   1. each of those workers combines its stripe over its host, through shared memory;
 *   2. with its opposite numbers on the other hosts it does a reduce-scatter of that,
 *   3. and an all-gather, into memory that its host shares;
 *   4. every worker copies the chunk from there.
 * The reduce-scatter is MPI_Ialltoallv and our own arithmetic. MPI's reductions lack 16-bit floats,
 * and add in an order that depends on what happens to be fused, so no two runs would agree.
 *
 * Only non-blocking calls are used: a blocking one spins at full CPU and can never be given up.
 */
#include "spans.h"

enum { OWN_CHUNK_BYTES = 1 << 17, ASK_EVERY = 50 * MILLISECOND };

/* Waiting */

int graphsync_mpi_test(const Network *network, Handle *request) {
  int64_t status[8];
  int ended = 1;
  if (*request && network->Test(request, &ended, status)) return -1;
  if (ended) *request = 0;
  return ended != 0;
}

/* MPI moves data only while it is called, so the pauses stay short. */
void graphsync_mpi_pause(const Group *group, int64_t waited) {
  if (waited < group->spin_nanoseconds) {
    sched_yield();
  } else {
    nanosleep(&(struct timespec){0, least(waited / 32, MILLISECOND)}, NULL);
  }
}

typedef struct {
  int64_t began;
  int asked;
} Wait;

/* Pauses. Returns whether to give up instead. */
static bool is_pointless(const Group *group, Wait *wait) {
  int64_t waited = now() - wait->began;
  if (waited / ASK_EVERY > wait->asked && group->give_up(wait->asked++)) return true;
  graphsync_mpi_pause(group, waited);
  return false;
}

int graphsync_mpi_wait(const Group *group, Handle *request) {
  int ended;
  for (Wait wait = {now(), 0}; !(ended = graphsync_mpi_test(group->network, request));) {
    if (is_pointless(group, &wait)) return 1;
  }
  return ended < 0;
}

int graphsync_mpi_meet_neighbours(const Group *group, Handle *const *requests, int count) {
  if (group->size == 1) return 0;
  uint32_t step = atomic_fetch_add(&progress_of(group, group->rank)->value, 1) + 1;
  Wait wait = {now(), 0};
  for (int64_t rank = 0; rank < group->size; rank++) {
    while (is_behind(progress_of(group, rank), step)) {
      for (int i = 0; i < count; i++) {
        if (graphsync_mpi_test(group->network, requests[i]) < 0) return 1;
      }
      if (is_pointless(group, &wait)) return 1;
    }
  }
  return 0;
}

/* Reducing */

typedef struct {
  Span chunk, stripe;
  int64_t bytes, each; /* Of this worker's stripe, and of each host's share of that. */
  const char *values;  /* The stripe, combined over this host. */
  char *sums, *ring, *received;
  int *counts;
  Handle request;
} Stage;

static void hand_out(const Stage *stage) {
  if (stage->ring) unpack(stage->chunk, stage->ring);
}

/* Puts the other workers' stripes in this one's slot. Returns where its own stripe begins. */
static int64_t deal(const Group *group, Stage *stage) {
  Span rest = stage->chunk;
  int64_t each = share_bytes(rest.bytes, group->network->stripes);
  for (int64_t rank = 0; rest.bytes; rank++) {
    Span stripe = cut(&rest, each);
    if (rank == group->rank) stage->stripe = stripe;
    else pack(slot_of(group, group->rank, group->side) + rank * each, stripe);
  }
  return stage->stripe.bytes ? group->rank * each : 0;
}

static void combine_over_host(const Group *group, Stage *stage, int64_t offset) {
  Span rest = stage->stripe;
  stage->bytes = rest.bytes;
  if (group->network->hosts == group->network->size && first_bytes(rest) == rest.bytes) {
    Array piece = cut_piece(&rest, rest.bytes); /* MPI can work on the array itself. */
    stage->values = piece.source, stage->sums = piece.out, stage->bytes = piece.bytes;
    stage->ring = NULL;
    return;
  }
  stage->values = stage->sums = stage->ring + offset;
  char *parts[group->size];
  while (rest.bytes) {
    Array piece = cut_piece(&rest, rest.bytes);
    for (int64_t rank = 0; rank < group->size; rank++) {
      parts[rank] = slot_of(group, rank, group->side) + offset;
    }
    parts[group->rank] = (char *)piece.source;
    piece.out = stage->ring + offset;
    if (!divides_early(group->network, piece.type)) piece.divisor = 1;
    graphsync_combine(piece, parts, group->size, -1);
    offset += padded(piece.bytes);
  }
}

static int scatter(const Network *network, Stage *stage) {
  if (!stage->bytes) return 0;
  int64_t hosts = network->hosts, each = stage->each = share_bytes(stage->bytes, hosts);
  int *shares = stage->counts, *starts = shares + hosts, *sent = starts + hosts;
  int *received = sent + hosts, *places = received + hosts;
  for (int64_t host = 0; host < hosts; host++) {
    starts[host] = (int)least(host * each, stage->bytes);
    shares[host] = sent[host] = (int)least(each, stage->bytes - starts[host]);
    places[host] = (int)(host * each);
  }
  for (int64_t host = 0; host < hosts; host++) received[host] = shares[network->host];
  sent[network->host] = received[network->host] = 0;
  return network->Ialltoallv(stage->values, sent, starts, network->byte, stage->received, received,
                             places, network->byte, network->opposites, &stage->request);
}

static int combine_and_gather(const Group *group, Stage *stage) {
  const Network *network = group->network;
  if (!stage->bytes) return 0;
  if (graphsync_mpi_wait(group, &stage->request)) return 1;
  Span rest = stage->stripe;
  int64_t start = cut(&rest, network->host * stage->each).bytes, at = 0;
  char *parts[network->hosts];
  for (Span share = cut(&rest, stage->each); share.bytes;) {
    Array piece = cut_piece(&share, share.bytes);
    for (int64_t host = 0; host < network->hosts; host++) {
      parts[host] = stage->received + host * stage->each + at;
    }
    parts[network->host] = (char *)stage->values + start + at;
    piece.out = stage->sums + start + at;
    if (divides_early(network, piece.type)) piece.divisor = 1;
    graphsync_combine(piece, parts, network->hosts, -1);
    at += padded(piece.bytes);
  }
  return network->Iallgatherv(network->in_place, 0, network->byte, stage->sums, stage->counts,
                              stage->counts + network->hosts, network->byte, network->opposites,
                              &stage->request);
}

/* Chunks of equal length. Where no memory is shared, a large array has chunks of its own. */
static Span next_chunk(const Network *network, Span *rest) {
  int64_t bytes = rest->bytes;
  if (network->hosts == network->size && padded(rest->array->bytes) >= OWN_CHUNK_BYTES) {
    bytes = first_bytes(*rest);
  }
  return cut(rest, share_bytes(bytes, (bytes + network->chunk_bytes - 1) / network->chunk_bytes));
}

static int run_stages(Group *group, Span rest) {
  const Network *network = group->network;
  Stage stages[STAGES] = {0};
  Handle *requests[STAGES];
  for (int i = 0; i < STAGES; i++) requests[i] = &stages[i].request;
  int64_t number = STAGES, received_bytes = network->chunk_bytes + network->hosts * CACHE_LINE;
#define EARLIER(by) (&stages[(number - (by)) % STAGES])
  for (; rest.bytes; number++, group->side ^= 1) {
    Stage *stage = EARLIER(0);
    *stage = (Stage){.chunk = next_chunk(network, &rest),
                     .ring = network->sums + number % STAGES * network->chunk_bytes,
                     .received = network->received + number % 2 * received_bytes,
                     .counts = network->counts + number % STAGES * 5 * network->size};
    int64_t offset = deal(group, stage);
    if (graphsync_mpi_meet_neighbours(group, requests, STAGES)) return 1;
    hand_out(EARLIER(3));
    combine_over_host(group, stage, offset);
    if (scatter(network, stage) || combine_and_gather(group, EARLIER(1))) return 1;
    if (graphsync_mpi_wait(group, &EARLIER(2)->request)) return 1;
  }
  if (combine_and_gather(group, EARLIER(1))) return 1;
  for (int by = 2; by; by--) {
    if (graphsync_mpi_wait(group, &EARLIER(by)->request)) return 1;
  }
  if (number > STAGES && graphsync_mpi_meet_neighbours(group, requests, STAGES)) return 1;
  for (int by = 3; by; by--) hand_out(EARLIER(by));
  return 0;
}

int graphsync_mpi_reduce(Group *group, const Array *arrays, int64_t count) {
  Array *sorted = malloc((size_t)count * sizeof *sorted + 1), *end = sorted;
  if (!sorted) return 1;
  for (int large = 1; large >= 0; large--) { /* So that all the small ones share their chunks. */
    for (int64_t i = 0; i < count; i++) {
      if ((padded(arrays[i].bytes) >= OWN_CHUNK_BYTES) == large) *end++ = arrays[i];
    }
  }
  int gave_up = run_stages(group, span_of(sorted, count));
  free(sorted);
  return gave_up;
}

/* Exchanging */

static void lay_out(int *counts, const int64_t *bytes, int64_t size) {
  for (int64_t rank = 0, start = 0; rank < size; start += bytes[rank++]) {
    counts[rank] = (int)bytes[rank], counts[size + rank] = (int)start;
  }
}

int graphsync_mpi_exchange(Group *group, Exchange exchange) {
  const Network *network = group->network;
  if (!exchange.most_bytes) return 0;
  int64_t size = network->size;
  int *received = network->counts, *sent = received + 2 * size, failed;
  Handle request = 0, byte = network->byte;
  lay_out(received, exchange.received, size);
  if (exchange.sent) {
    lay_out(sent, exchange.sent, size);
    failed = network->Ialltoallv(exchange.source, sent, sent + size, byte, exchange.out, received,
                                 received + size, byte, network->everyone, &request);
  } else {
    failed = network->Iallgatherv(exchange.source, received[network->rank], byte, exchange.out,
                                  received, received + size, byte, network->everyone, &request);
  }
  return failed || graphsync_mpi_wait(group, &request);
}
