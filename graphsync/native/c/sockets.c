/* The four calls of MPI that mpi.c and mpi_round.c make, on TCP sockets, for a job with no MPI.
 *
 * Every worker has a connection to every other. All start their collectives in the same order, so
 * a connection carries bare bytes. None waits for an earlier one before it sends: what a worker
 * leaves under way has then gone out, and the others can end it without that worker's help.
 */
#include "graphsync.h"

#include <sys/socket.h>

typedef struct {
  const char *from;
  char *to;
  int64_t unsent, unreceived;
} Line;

typedef struct Request {
  struct Request *next;
  struct Communicator *comm;
  uint64_t *total, *words; /* Of an all-reduce: its result, and each worker's part. */
  int64_t count;
  Line lines[];
} Request;

/* network.py mirrors this, and owns its memory. */
typedef struct Communicator {
  int64_t rank, size;
  const int *sockets;
  Request *first;
} Communicator;

/* A broken connection moves nothing. Whether its task has died is for the liveness monitor. */
static void progress(const Communicator *comm) {
  for (int64_t step = 1; step < comm->size; step++) {
    int64_t peer = (comm->rank + step) % comm->size;
    bool may_send = true, may_receive = true;
    for (Request *request = comm->first; request; request = request->next) {
      Line *line = &request->lines[peer];
      if (may_send && line->unsent) {
        int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
        ssize_t sent = send(comm->sockets[peer], line->from, (size_t)line->unsent, flags);
        if (sent > 0) line->from += sent, line->unsent -= sent;
        may_send = !line->unsent;
      }
      if (may_receive && line->unreceived) {
        ssize_t got = recv(comm->sockets[peer], line->to, (size_t)line->unreceived, MSG_DONTWAIT);
        if (got > 0) line->to += got, line->unreceived -= got;
        may_receive = !line->unreceived;
      }
    }
  }
}

static Request *new_request(Handle communicator, int64_t words) {
  Communicator *comm = (Communicator *)communicator;
  size_t each = sizeof(Line) + (size_t)words * sizeof(uint64_t);
  Request *request = calloc(1, sizeof *request + (size_t)comm->size * each);
  if (request) request->comm = comm, request->words = (uint64_t *)(request->lines + comm->size);
  return request;
}

static int start(Request *request, Handle *handle) {
  Communicator *comm = request->comm;
  Line *own = &request->lines[comm->rank];
  if (own->unsent && own->from != own->to) memcpy(own->to, own->from, (size_t)own->unsent);
  *own = (Line){0};
  Request **last = &comm->first;
  while (*last) last = &(*last)->next;
  *last = request;
  *handle = (Handle)request;
  progress(comm);
  return 0;
}

/* Always in place, and a bitwise or of 64-bit words. */
int graphsync_sockets_Iallreduce(const void *in_place, void *words, int count, Handle type,
                                 Handle op, Handle comm, Handle *handle) {
  (void)in_place, (void)type, (void)op;
  Request *request = new_request(comm, count);
  if (!request) return 1;
  request->total = words, request->count = count;
  int64_t bytes = count * (int64_t)sizeof(uint64_t);
  char *parts = (char *)request->words;
  const char *mine = memcpy(parts + request->comm->rank * bytes, words, (size_t)bytes);
  for (int64_t rank = 0; rank < request->comm->size; rank++) {
    request->lines[rank] = (Line){mine, parts + rank * bytes, bytes, bytes};
  }
  return start(request, handle);
}

/* With no `source`, it is in place. */
int graphsync_sockets_Iallgatherv(const void *source, int bytes, Handle type, void *out,
                                  const int *received, const int *places, Handle same, Handle comm,
                                  Handle *handle) {
  (void)bytes, (void)type, (void)same;
  Request *request = new_request(comm, 0);
  if (!request) return 1;
  int64_t me = request->comm->rank;
  const char *mine = source ? source : (char *)out + places[me];
  for (int64_t rank = 0; rank < request->comm->size; rank++) {
    request->lines[rank] = (Line){mine, (char *)out + places[rank], received[me], received[rank]};
  }
  return start(request, handle);
}

int graphsync_sockets_Ialltoallv(const void *source, const int *sent, const int *starts,
                                 Handle type, void *out, const int *received, const int *places,
                                 Handle same, Handle comm, Handle *handle) {
  (void)type, (void)same;
  Request *request = new_request(comm, 0);
  if (!request) return 1;
  for (int64_t rank = 0; rank < request->comm->size; rank++) {
    request->lines[rank] = (Line){(const char *)source + starts[rank], (char *)out + places[rank],
                                  sent[rank], received[rank]};
  }
  return start(request, handle);
}

int graphsync_sockets_Test(Handle *handle, int *has_ended, void *status) {
  (void)status;
  Request *request = (Request *)*handle;
  Communicator *comm = request->comm;
  progress(comm);
  for (int64_t rank = 0; rank < comm->size; rank++) {
    if (request->lines[rank].unsent || request->lines[rank].unreceived) return *has_ended = 0;
  }
  for (int64_t i = 0; i < comm->size * request->count; i++) {
    request->total[i % request->count] |= request->words[i];
  }
  Request **link = &comm->first;
  while (*link != request) link = &(*link)->next;
  *link = request->next;
  free(request);
  *has_ended = 1;
  return 0;
}
