/* The optional C library. It includes no header of TensorFlow, MPI or Python, and links to none
 * of them, so one build serves every version. Each file calls only those above it in this list.
 *
 *   arithmetic.c    combines the workers' values
 *   shm.c           moves data between the workers of one host, through shared memory
 *   rendezvous.c    lets those workers agree what to run, or that they cannot agree yet
 *   sockets.c       gives a job with no MPI the few collectives of MPI that are used here
 *   mpi.c           moves data between hosts, through MPI's collectives
 *   mpi_shares.c    does so for the reduce-scatter and the all-gather
 *   mpi_round.c     is to the workers of several hosts what rendezvous.c is to those of one
 *   tensors.c       holds TensorFlow's tensors, through its C API
 *   collectives.c   runs the calls that have been agreed on
 *   path.c          keeps a graph's calls, and holds the rounds that agree on them
 *   rows.c          sums the repeated rows of a sparse gradient
 *   kernels.c       the TensorFlow kernels through which a graph reaches all that
 */
#ifndef GRAPHSYNC_H
#define GRAPHSYNC_H

#define _GNU_SOURCE
#include <fenv.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* One version of each loop for each kind of vector unit; the loader picks, before
 * ThreadSanitizer is ready for that. Arm has only one. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED
#endif

enum { INTERFACE_VERSION = 6, CACHE_LINE = 64, MILLISECOND = 1000 * 1000 };
/* As TensorFlow numbers them. */
enum { FLOAT32 = 1, FLOAT64 = 2, INT32 = 3, INT64 = 9, BFLOAT16 = 14, FLOAT16 = 19 };
enum { SUM, PRODUCT, MINIMUM, MAXIMUM };
enum { ALLREDUCE, ALLGATHER, REDUCESCATTER, ALLTOALL };

/* A word of shared memory that workers can wait on. */
typedef struct {
  _Atomic uint32_t value, sleepers;
} Signal;

/* Of MPI. Open MPI's are pointers and MPICH's are ints, and both are passed as a word. */
typedef uintptr_t Handle;

enum { STAGES = 4, ROUND_TAGS = 255, VOTE_WORDS = 8 };

/* network.py mirrors this, and owns its memory. */
typedef struct {
  int (*Iallreduce)(const void *, void *, int, Handle, Handle, Handle, Handle *);
  int (*Iallgatherv)(const void *, int, Handle, void *, const int *, const int *, Handle, Handle,
                     Handle *);
  int (*Ialltoallv)(const void *, const int *, const int *, Handle, void *, const int *,
                    const int *, Handle, Handle, Handle *);
  int (*Test)(Handle *, int *, void *);
  const void *in_place;
  Handle byte, word, bitwise_or;
  Handle everyone, opposites; /* The second joins the workers that have the same stripe. */
  int64_t rank, size, host, hosts, stripes, chunk_bytes, payload_bytes;
  int64_t place;             /* This worker's, with the workers listed host by host. */
  const int64_t *host_sizes; /* How many workers each has. */
  const int64_t *members;    /* Their ranks, host by host. */
  char *sums;                /* STAGES chunks, which the workers of a host share. */
  char *received;            /* Two chunks, and a cache line for each host with each. */
  int *counts;               /* For each of STAGES, five for each worker. */
  uint64_t *tags, *votes;
  Handle withdrawn[2]; /* The two collectives of a round that this worker has left early. */
} Network;

/* loader.py mirrors these two. */
typedef struct {
  char *memory; /* An area for each worker: two slots, and further on a count of its steps. */
  int64_t area_bytes, slot_bytes, progress_offset, share_bytes;
  int64_t rank, size, spin_nanoseconds; /* The first two count the workers of this host. */
  int64_t side;                         /* The slot for the next step. */
  int (*give_up)(int naps);             /* Asked now and then during a long wait. */
  Network *network;                     /* NULL if all workers share the memory. */
} Group;

typedef struct {
  const char *source;
  char *out; /* Either `source` itself, or apart from it. */
  int64_t bytes, type, divisor, op;
} Array;

/* Both buffers have their parts side by side, in rank order. */
typedef struct {
  const char *source;
  char *out;
  const int64_t *sent;     /* The bytes for each worker; or NULL, to give each the whole. */
  const int64_t *received; /* The bytes from each. */
  int64_t most_bytes;      /* No worker gives another more. It is the same on all. */
} Exchange;

/* Combines the parts, divides, and writes that to the piece's `out`. Unless `me` is negative, the
 * result also replaces every part but that one. */
void graphsync_combine(Array piece, char *const *parts, int64_t size, int64_t me);

/* All workers, two or more, call these together. Nonzero: it gave up. */
int graphsync_shm_reduce(Group *group, const Array *arrays, int64_t count);
int graphsync_shm_exchange(Group *group, Exchange exchange);
/* `sent` has the bytes of each worker's share, of which the first is the longest. */
int graphsync_shm_reducescatter(Group *group, Array array, const int64_t *sent);
int graphsync_mpi_reduce(Group *group, const Array *arrays, int64_t count);
int graphsync_mpi_exchange(Group *group, Exchange exchange);
/* `shares` has, worker by worker, that one's share of each of `count` arrays. */
int graphsync_mpi_reducescatter(Group *group, const Array *shares, int64_t count);
int graphsync_mpi_allgather(Group *group, const Array *shares, int64_t count);
int graphsync_reduce(Group *group, const Array *arrays, int64_t count);

/* A request that has ended is 0. These return -1 if MPI has failed. */
int graphsync_mpi_test(const Network *network, Handle *request); /* Whether it has ended. */
int graphsync_mpi_wait(const Group *group, Handle *request);     /* Nonzero: it gave up. */
void graphsync_mpi_pause(const Group *group, int64_t waited);
/* Waits for the workers of this host, and meanwhile keeps the requests moving. */
int graphsync_mpi_meet_neighbours(const Group *group, Handle *const *requests, int count);

enum { MOST_TAGS = 1023, FALLBACK_FLAGS = 1024 };

typedef struct {
  uint64_t count, tags[MOST_TAGS]; /* In ascending order. */
} Offer;

/* In shared memory. It begins as zeros. */
typedef struct {
  Signal state; /* The rounds held, in the upper half; in the lower, the workers waiting. */
  _Atomic uint32_t closed;
  _Alignas(CACHE_LINE) _Atomic bool fallbacks[FALLBACK_FLAGS];
  Offer offers[][2]; /* By rank, and by the parity of the round. */
} Rendezvous;

/* Waits for all workers, then keeps in `offer` only the tags that all have brought. It leaves
 * at the deadline, or once `fallback` is set, and returns false: then nobody has met with it. */
bool graphsync_agree(const Group *group, Rendezvous *rendezvous, Offer *offer, int64_t deadline,
                    const _Atomic bool *fallback);

/* Waits for all workers, and then puts the first worker's tags in `offer`. It withdraws at the
 * deadline, and returns false. Workers that wait for the same have the same `stamp`, a single bit.
 */
bool graphsync_mpi_arrive(const Group *group, Offer *offer, int64_t deadline, uint64_t stamp);

typedef struct {
  uint64_t withdrawn;                     /* The stamps of those who have left the round. */
  uint64_t lacking[(ROUND_TAGS + 1) / 64]; /* A bit for each tag that some worker has not posted. */
  uint64_t is_sent_apart;                 /* Some worker's values have not come with its vote. */
} Vote;

/* After graphsync_mpi_arrive. If all workers give `arrays`, and those are small, it also reduces
 * them. Nonzero: it gave up. */
int graphsync_mpi_vote(const Group *group, Vote *vote, const Array *arrays, int64_t count);

/* path.py mirrors these four, and the beginning of Call. It owns the memory of the four. */
typedef struct {
  int64_t record, posted, began, ended;
} Event;

typedef struct {
  Group group;
  Rendezvous *rendezvous;
  Event *events; /* A ring for the timeline, or NULL. */
  int64_t most_events, event_count;
  uint64_t epoch, failed_runs;
  double epoch_began;
  bool broken; /* A transfer has been given up. */
  /* The engine sets these after each of its rounds. */
  _Atomic uint64_t engine_rounds;
  _Atomic bool awaited[FALLBACK_FLAGS]; /* By an op's place: some worker waits for it there. */
} Path;

typedef struct {
  int64_t number;
  double step_id;               /* Of its latest run. */
  int64_t run_posts, expected; /* In that run; and how many graphsync_settle waits for. */
} GraphRecord;

/* A collective in a graph. The Python path makes its requests from the same record. */
typedef struct {
  GraphRecord *graph;
  uint64_t place; /* A digest of its name, and of how many had that name before it. */
  bool is_named, overlapped;
  uint64_t context, hint;  /* Digests of what else the workers compare. */
  uint64_t asks_for_check; /* The chief sets it to send the next call to the engine. */
  int64_t *updates, posts;

  Path *path;
  int64_t handle; /* A random upper half, so that it means nothing in another process. */
  int64_t kind, op, divisor, calls, waiters;
} OpRecord;

typedef struct Tensor Tensor;

/* One execution of it. */
typedef struct Call {
  OpRecord *record;
  int64_t count, shapes_length, posted;
  Array *arrays;
  int64_t *shapes; /* For each array its rank, and then its dimensions. */
  double step_id;  /* When its Session.run began. */

  Tensor **tensors; /* The inputs; then for each its result, unless that overwrites it. */
  struct Call *next;
  int64_t handle;
  uint64_t tag; /* A digest of all that must be equal in its partners. */
  _Atomic bool *fallback;
  _Atomic int state, users; /* It is not dropped while it has users. */
  int code;                 /* Of the error that the engine has given it, or 0. */
  char *message;
  bool is_lost;             /* MPI may write to its tensors for ever, so they are never freed. */
} Call;

typedef struct Context Context;
typedef struct Status Status;

/* Each has "TF_" in front of its name there. kernels.py lists them in this order. */
typedef struct {
  Tensor *(*AllocateTensor)(int type, const int64_t *dims, int rank, size_t bytes);
  size_t (*DataTypeSize)(int type);
  void (*DeleteStatus)(Status *);
  void (*DeleteTensor)(Tensor *);
  int64_t (*Dim)(const Tensor *, int axis);
  void (*GetInput)(Context *, int index, Tensor **, Status *);
  Status *(*NewStatus)(void);
  int (*NumDims)(const Tensor *);
  int (*NumInputs)(Context *);
  void (*OpKernelContext_Failure)(Context *, Status *);
  void (*SetOutput)(Context *, int index, const Tensor *, Status *);
  void (*SetStatus)(Status *, int code, const char *message);
  size_t (*TensorByteSize)(const Tensor *);
  void *(*TensorData)(const Tensor *);
  Tensor *(*TensorMaybeMove)(Tensor *);
  int (*TensorType)(const Tensor *);
} TensorFlowApi;

extern TensorFlowApi graphsync_tf;
Tensor *graphsync_input(Context *context, int index);
Call *graphsync_new_call(Context *context, int first_input);
bool graphsync_find_room(Call *call); /* Sets each array's `out`. */
/* Likewise for one result, with another number of rows. Returns whether there was room. */
bool graphsync_allocate_result(Call *call, int64_t index, int64_t rows);
void graphsync_free_call(Call *call);

bool graphsync_can_run(const Call *call); /* If not, the engine runs it or says why nobody can. */
bool graphsync_list_arrays(Call *const *calls, size_t count, Array **arrays, int64_t *length);
bool graphsync_run(Group *group, Call *const *calls, size_t count);

/* The indices and the values of a sparse gradient, and each given row's place among them. */
bool graphsync_sum_rows(Tensor *indices, Tensor *values, int64_t divisor, Tensor *results[3]);

enum { POSTED, FALLEN_BACK, DONE };

int64_t graphsync_post(Call *call,
                       int64_t record); /* Its handle, or 0 if there is no such record. */
bool graphsync_wait(int64_t handle);                /* Whether it is done. */
Call *graphsync_collect(int64_t handle);
bool graphsync_count_update(int64_t record);
void graphsync_settle(int64_t record, double step_id);

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static inline char *slot_of(const Group *group, int64_t rank, int64_t side) {
  return group->memory + rank * group->area_bytes + side * group->slot_bytes;
}

static inline Signal *progress_of(const Group *group, int64_t rank) {
  return (Signal *)(group->memory + rank * group->area_bytes + group->progress_offset);
}

/* A peer is never more than one step behind or ahead. */
static inline bool is_behind(Signal *peer, uint32_t step) {
  return atomic_load(&peer->value) == step - 1;
}

/* A host's sum could overflow 16 bits, so those are divided before they leave it. */
static inline bool divides_early(const Network *network, int64_t type) {
  return network->hosts < network->size && (type == FLOAT16 || type == BFLOAT16);
}

/* TensorFlow's threads flush subnormal numbers to zero. Returns the mode to go back to. */
static inline fenv_t compute_exactly(void) {
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  return callers;
}

static inline int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* These two are sequentially consistent: a waker sees us asleep, or we see its new value. */
static inline void nap(Signal *signal, uint32_t seen, long nanoseconds) {
  atomic_fetch_add(&signal->sleepers, 1);
  if (atomic_load(&signal->value) == seen) {
    struct timespec limit = {0, nanoseconds};
    syscall(SYS_futex, &signal->value, FUTEX_WAIT, seen, &limit, NULL, 0);
  }
  atomic_fetch_sub(&signal->sleepers, 1);
}

static inline void wake(Signal *signal) {
  if (atomic_load(&signal->sleepers)) {
    syscall(SYS_futex, &signal->value, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
  }
}

#endif
