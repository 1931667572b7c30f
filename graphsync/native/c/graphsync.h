/* The optional C library. It includes no header of TensorFlow, MPI or Python, and links to none
 * of them, so one build serves every version. Each file calls only those above it in this list.
 *
 *   sum.c          sums arrays over the workers of one host, through shared memory
 *   rendezvous.c   lets those workers agree what to sum, or that they cannot agree yet
 *   tensors.c      holds TensorFlow's tensors, through its C API
 *   path.c         agrees on and sums the allreduces of a graph, with no call into Python
 *   kernels.c      the TensorFlow kernels through which a graph does that
 */
#ifndef GRAPHSYNC_H
#define GRAPHSYNC_H

#define _GNU_SOURCE
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { INTERFACE_VERSION = 3, CACHE_LINE = 64, MILLISECOND = 1000 * 1000 };
enum { FLOAT32 = 1, FLOAT64 = 2, BFLOAT16 = 14, FLOAT16 = 19 }; /* As TensorFlow numbers them. */

/* A word of shared memory that workers can wait on. */
typedef struct {
  _Atomic uint32_t value, sleepers;
} Signal;

/* loader.py mirrors these two. */
typedef struct {
  char *memory; /* An area for each worker: two slots, and further on a count of its steps. */
  int64_t area_bytes, slot_bytes, progress_offset, share_bytes;
  int64_t rank, size, spin_nanoseconds;
  int64_t side;             /* The slot for the next step. */
  int (*give_up)(int naps); /* Asked now and then during a long wait. */
} Group;

typedef struct {
  const char *source;
  char *out; /* Either `source` itself, or apart from it. */
  int64_t bytes, type, divisor;
} Array;

/* All workers, two or more, call it with like arrays. Nonzero: it gave up. */
int graphsync_sum(Group *group, const Array *arrays, int64_t count);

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
  bool broken; /* A sum has been given up. */
} Path;

typedef struct {
  int64_t number, posts;
} GraphRecord;

/* A collective in a graph. The Python path makes its requests from the same record. */
typedef struct {
  GraphRecord *graph;
  uint64_t place; /* A digest of its name, and of how many had that name before it. */
  bool is_named, overlapped;
  uint64_t context, hint, checksum; /* Digests of what else the workers compare. */
  int64_t *updates, posts;

  Path *path;
  int64_t handle; /* A random upper half, so that it means nothing in another process. */
  int64_t divisor, calls, waiters;
} OpRecord;

typedef struct Tensor Tensor;

/* One execution of it. */
typedef struct Call {
  OpRecord *record;
  int64_t count, shapes_length, posted;
  Array *arrays;
  int64_t *shapes; /* For each array its rank, and then its dimensions. */
  double step_id;  /* When its Session.run began. */

  Tensor **tensors; /* The inputs; then for each the tensor for its sums, unless it is its own. */
  struct Call *next;
  int64_t handle;
  uint64_t tag; /* A digest of all that must be equal in its partners. */
  _Atomic bool *fallback;
  _Atomic int state, users; /* It is not dropped while it has users. */
} Call;

typedef struct Context Context;
typedef struct Status Status;

/* Each has "TF_" in front of its name there. kernels.py lists them in this order. */
typedef struct {
  Tensor *(*AllocateTensor)(int type, const int64_t *dims, int rank, size_t bytes);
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
void graphsync_free_call(Call *call);

enum { POSTED, FALLEN_BACK, SUMMED };

int64_t graphsync_post(Call *call, int64_t record); /* Its handle, or 0 if there is no such record. */
bool graphsync_wait(int64_t handle);              /* Whether it has been summed. */
Call *graphsync_collect(int64_t handle);
bool graphsync_count_update(int64_t record);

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
