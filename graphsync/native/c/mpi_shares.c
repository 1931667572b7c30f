/* The reduce-scatter and the all-gather between hosts. Each byte enters or leaves a host once.
 *
 * A worker's share is a span with a part of each array. On every host one worker stands in for it:
 * that one sums the host's values for the share and sends them, or receives the share and passes it
 * on through shared memory. A slot has a place for each worker's next piece.
 */
#include "spans.h"

enum { LEAST_FORWARDED_BYTES = 16 << 10 };

typedef struct {
  int64_t host, place; /* Of a worker: its host's number, and its own there. */
} Seat;

static void find_seats(const Network *network, Seat *seats) {
  const int64_t *member = network->members;
  for (int64_t host = 0; host < network->hosts; host++) {
    for (int64_t place = 0; place < network->host_sizes[host]; place++) {
      seats[*member++] = (Seat){host, place};
    }
  }
}

static int64_t stand_in(const Network *network, Seat seat, int64_t host) {
  return seat.place % network->host_sizes[host];
}

/* Gives each worker's share as a span, and returns the length of the longest. */
static int64_t find_spans(const Array *shares, int64_t count, int64_t size, Span *spans) {
  int64_t longest = 0;
  for (int64_t rank = 0; rank < size; rank++) {
    spans[rank] = span_of(shares + rank * count, count);
    if (spans[rank].bytes > longest) longest = spans[rank].bytes;
  }
  return longest;
}

static int64_t piece_bytes(const Network *network) {
  return network->chunk_bytes / network->size / CACHE_LINE * CACHE_LINE;
}

/* `counts` has for each worker what is sent, from where, what is received, and to where. */
static int swap(const Group *group, const char *source, char *out) {
  const Network *network = group->network;
  const int *counts = network->counts;
  int64_t size = network->size;
  Handle request = 0, byte = network->byte;
  return network->Ialltoallv(source, counts, counts + size, byte, out, counts + 2 * size,
                             counts + 3 * size, byte, network->everyone, &request) ||
         graphsync_mpi_wait(group, &request);
}

static void sum_over_host(const Group *group, Span span, int64_t offset, char *to) {
  char *parts[group->size];
  while (span.bytes) {
    Array piece = cut_piece(&span, span.bytes);
    for (int64_t rank = 0; rank < group->size; rank++) {
      parts[rank] = slot_of(group, rank, group->side) + offset;
    }
    parts[group->rank] = (char *)piece.source;
    piece.out = to + offset;
    if (!divides_early(group->network, piece.type)) piece.divisor = 1;
    graphsync_combine(piece, parts, group->size, -1);
    offset += padded(piece.bytes);
  }
}

static void sum_over_hosts(const Network *network, Span span, char *own, char *received) {
  char *parts[network->hosts];
  for (int64_t at = 0; span.bytes;) {
    Array piece = cut_piece(&span, span.bytes);
    for (int64_t host = 0; host < network->hosts; host++) {
      parts[host] = received + host * piece_bytes(network) + at;
    }
    parts[network->host] = own + at;
    if (divides_early(network, piece.type)) piece.divisor = 1;
    graphsync_combine(piece, parts, network->hosts, -1);
    at += padded(piece.bytes);
  }
}

int graphsync_mpi_reducescatter(Group *group, const Array *shares, int64_t count) {
  const Network *network = group->network;
  int64_t size = network->size, me = network->rank, each = piece_bytes(network);
  Seat seats[size];
  Span rests[size], pieces[size];
  find_seats(network, seats);
  char *sums = network->received, *received = sums + network->chunk_bytes;
  int *counts = network->counts;
  for (int64_t left = find_spans(shares, count, size, rests); left > 0; left -= each) {
    for (int64_t rank = 0; rank < size; rank++) {
      pieces[rank] = cut(&rests[rank], each);
      if (stand_in(network, seats[rank], network->host) == group->rank) continue;
      pack(slot_of(group, group->rank, group->side) + rank * each, pieces[rank]);
    }
    if (graphsync_mpi_meet_neighbours(group, NULL, 0)) return 1;
    for (int64_t rank = 0; rank < size; rank++) {
      Seat seat = seats[rank];
      bool is_mine = stand_in(network, seat, network->host) == group->rank;
      bool is_far = seat.host != network->host;
      bool stands_in = stand_in(network, seats[me], seat.host) == seat.place;
      if (is_mine) sum_over_host(group, pieces[rank], rank * each, sums);
      counts[rank] = is_far && is_mine ? (int)pieces[rank].bytes : 0;
      counts[size + rank] = (int)(rank * each);
      counts[2 * size + rank] = is_far && stands_in ? (int)pieces[me].bytes : 0;
      counts[3 * size + rank] = (int)(seat.host * each);
    }
    group->side ^= 1;
    if (swap(group, sums, received)) return 1;
    sum_over_hosts(network, pieces[me], sums + me * each, received);
  }
  return 0;
}

/* Into the slot of the worker that stands in for each. */
static int gather_through_hosts(Group *group, const Seat *seats, const Span *pieces) {
  const Network *network = group->network;
  int64_t size = network->size, me = network->rank, each = piece_bytes(network);
  char *slot = slot_of(group, group->rank, group->side);
  int *counts = network->counts;
  pack(slot + me * each, pieces[me]);
  for (int64_t rank = 0; rank < size; rank++) {
    Seat seat = seats[rank];
    bool is_mine = stand_in(network, seat, network->host) == group->rank;
    bool is_far = seat.host != network->host;
    bool stands_in = stand_in(network, seats[me], seat.host) == seat.place;
    counts[rank] = is_far && stands_in ? (int)pieces[me].bytes : 0;
    counts[size + rank] = 0;
    counts[2 * size + rank] = is_far && is_mine ? (int)pieces[rank].bytes : 0;
    counts[3 * size + rank] = (int)(rank * each);
  }
  pack(network->received, pieces[me]); /* MPI would take one buffer for both as MPI_IN_PLACE. */
  if (swap(group, network->received, slot)) return 1;
  if (graphsync_mpi_meet_neighbours(group, NULL, 0)) return 1;
  for (int64_t rank = 0; rank < size; rank++) {
    int64_t holder = stand_in(network, seats[rank], network->host);
    unpack(pieces[rank], slot_of(group, holder, group->side) + rank * each);
  }
  group->side ^= 1;
  return 0;
}

static int gather_directly(const Group *group, const Span *pieces) {
  const Network *network = group->network;
  int *counts = network->counts, *places = counts + network->size;
  for (int64_t rank = 0, at = 0; rank < network->size; at += pieces[rank++].bytes) {
    counts[rank] = (int)pieces[rank].bytes, places[rank] = (int)at;
  }
  pack(network->received + places[network->rank], pieces[network->rank]);
  Handle request = 0, byte = network->byte;
  if (network->Iallgatherv(network->in_place, 0, byte, network->received, counts, places, byte,
                           network->everyone, &request) ||
      graphsync_mpi_wait(group, &request)) {
    return 1;
  }
  for (int64_t rank = 0; rank < network->size; rank++) {
    unpack(pieces[rank], network->received + places[rank]);
  }
  return 0;
}

int graphsync_mpi_allgather(Group *group, const Array *shares, int64_t count) {
  const Network *network = group->network;
  int64_t size = network->size, each = piece_bytes(network);
  Seat seats[size];
  Span rests[size], pieces[size];
  find_seats(network, seats);
  int64_t left = find_spans(shares, count, size, rests);
  bool is_direct = network->hosts == size || left < LEAST_FORWARDED_BYTES;
  for (; left > 0; left -= each) {
    for (int64_t rank = 0; rank < size; rank++) pieces[rank] = cut(&rests[rank], each);
    if (is_direct ? gather_directly(group, pieces) : gather_through_hosts(group, seats, pieces)) {
      return 1;
    }
  }
  return 0;
}
