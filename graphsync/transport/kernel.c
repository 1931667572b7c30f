/* Sums floating-point arrays over the workers of one host, through shared memory.
 *
 * It uses no header of TensorFlow, MPI or Python, so one build serves every version of them.
 * kernel.py loads it, and calls it without the GIL once the workers have agreed what to sum.
 *
 * The arrays are taken as one sequence, and cut into chunks that stay in cache. A chunk has a
 * share for each worker, and so has each worker's slot. In step k a worker:
 *   1. copies the other workers' shares of chunk k to its slot, and waits until all have;
 *   2. copies the sums of chunk k - 1 from the others' slots (all-gather);
 *   3. sums its own share of chunk k, for itself and for step k + 1 (reduce-scatter).
 * Every sum is computed once, in rank order, so all get the same bits, and in every run.
 */
#define _GNU_SOURCE
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* One version of each loop for each kind of vector unit; the loader picks. Arm has only one. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED
#endif

enum { INTERFACE_VERSION = 1, CACHE_LINE = 64, BLOCK = 1024 };
enum { FLOAT32, FLOAT64, FLOAT16, BFLOAT16 };

typedef struct {
  _Atomic uint32_t steps;    /* How many steps this worker has published. */
  _Atomic uint32_t sleepers; /* How many workers sleep until that changes. */
} Progress;

/* kernel.py mirrors these two. */
typedef struct {
  char *memory; /* An area for each worker: two slots, and further on its Progress. */
  int64_t area_bytes, slot_bytes, progress_offset, share_bytes;
  int64_t rank, size, spin_nanoseconds;
  int64_t side;         /* The slot for the next step. */
  int (*give_up)(void); /* Asked now and then during a long wait. */
} Group;

typedef struct {
  const char *source;
  char *out; /* Either `source` itself, or apart from it. */
  int64_t bytes;
} Array;

int graphsync_interface_version(void) { return INTERFACE_VERSION; }

/* Waiting */

static Progress *progress_of(const Group *group, int64_t rank) {
  return (Progress *)(group->memory + rank * group->area_bytes + group->progress_offset);
}

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static int wait_for(const Group *group, Progress *peer, uint32_t step) {
  int64_t began = 0;
  for (int looks = 0;; looks++) {
    uint32_t seen = atomic_load_explicit(&peer->steps, memory_order_acquire);
    if (seen != step - 1) return 0; /* A peer is never more than one step behind or ahead. */
    if (looks < 200) continue;
    if (!began) began = now();
    if (now() - began < group->spin_nanoseconds) {
      sched_yield();
      continue;
    }
    /* With the publisher, in sequential consistency: it sees us asleep, or we see its new step. */
    atomic_fetch_add(&peer->sleepers, 1);
    if (atomic_load(&peer->steps) == seen) {
      struct timespec nap = {0, 50 * 1000 * 1000};
      syscall(SYS_futex, &peer->steps, FUTEX_WAIT, seen, &nap, NULL, 0);
    }
    atomic_fetch_sub(&peer->sleepers, 1);
    if (atomic_load(&peer->steps) == seen && group->give_up()) return 1;
    looks = 200;
  }
}

static int publish_and_wait(const Group *group) {
  Progress *mine = progress_of(group, group->rank);
  uint32_t step = atomic_fetch_add(&mine->steps, 1) + 1;
  if (atomic_load(&mine->sleepers)) {
    syscall(SYS_futex, &mine->steps, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
  }
  for (int64_t rank = 0; rank < group->size; rank++) {
    if (wait_for(group, progress_of(group, rank), step)) return 1;
  }
  return 0;
}

/* Arithmetic. 16-bit floats are summed as float32, and rounded once, to nearest even. */

static inline float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static inline float from_bfloat16(uint16_t half) { return float_of((uint32_t)half << 16); }

static inline uint16_t to_bfloat16(float value) {
  uint32_t bits = bits_of(value);
  uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return (uint16_t)((bits & 0x7FFFFFFF) > 0x7F800000 ? bits >> 16 | 0x40 : rounded);
}

static inline float from_float16(uint16_t half) {
  uint32_t magnitude = half & 0x7FFF;
  uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7C00 ? 224u : 112u) << 23);
  uint32_t subnormal = bits_of((float)(int32_t)magnitude * 0x1p-24f);
  uint32_t is_small = -(uint32_t)(magnitude < 0x400); /* A mask, as a branch would not vectorize. */
  return float_of((uint32_t)(half & 0x8000) << 16 | (subnormal & is_small) | (normal & ~is_small));
}

static inline uint16_t to_float16(float value) {
  uint32_t bits = bits_of(value), magnitude = bits & 0x7FFFFFFF;
  uint32_t normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  /* Next to one half, float32 is spaced as float16 is next to zero: the addition rounds for us. */
  uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
  uint32_t is_small = -(uint32_t)(magnitude < 113u << 23);
  uint32_t finite = (subnormal & is_small) | ((normal < 0x7C00 ? normal : 0x7C00) & ~is_small);
  return (uint16_t)((bits >> 16 & 0x8000) | finite | (magnitude > 0x7F800000 ? 0x200u : 0));
}

#define AS_IS(value) (value)

/* Sums `count` values of each of the parts, divides, and writes the result to two places. */
#define DEFINE_SUM(name, Stored, Wide, widen, narrow)                                        \
  VECTORIZED static void name(const char *const *parts, int64_t size, int64_t count,         \
                              int64_t divisor, char *out, char *copy) {                      \
    Wide total[BLOCK], by = (Wide)divisor, inverse = 1 / by;                                 \
    for (int64_t start = 0; start < count; start += BLOCK) {                                 \
      int64_t n = count - start < BLOCK ? count - start : BLOCK;                             \
      const Stored *a = (const Stored *)parts[0] + start;                                    \
      const Stored *b = (const Stored *)parts[1] + start;                                    \
      for (int64_t i = 0; i < n; i++) total[i] = widen(a[i]) + widen(b[i]);                  \
      for (int64_t rank = 2; rank < size; rank++) {                                          \
        const Stored *next = (const Stored *)parts[rank] + start;                            \
        for (int64_t i = 0; i < n; i++) total[i] += widen(next[i]);                          \
      }                                                                                      \
      Stored *restrict first = (Stored *)out + start;                                        \
      Stored *restrict second = (Stored *)copy + start;                                      \
      if (divisor & (divisor - 1)) {                                                         \
        for (int64_t i = 0; i < n; i++) first[i] = second[i] = narrow(total[i] / by);        \
      } else {                                                                               \
        for (int64_t i = 0; i < n; i++) first[i] = second[i] = narrow(total[i] * inverse);   \
      }                                                                                      \
    }                                                                                        \
  }

DEFINE_SUM(sum_float32, float, float, AS_IS, AS_IS)
DEFINE_SUM(sum_float64, double, double, AS_IS, AS_IS)
DEFINE_SUM(sum_float16, uint16_t, float, from_float16, to_float16)
DEFINE_SUM(sum_bfloat16, uint16_t, float, from_bfloat16, to_bfloat16)

/* The steps */

/* Worker `rank`'s share of a chunk. Shares begin on cache lines, so the last may be empty. */
static Array share_of(Array chunk, int64_t rank, int64_t size) {
  int64_t lines = (chunk.bytes + CACHE_LINE - 1) / CACHE_LINE;
  int64_t each = (lines + size - 1) / size * CACHE_LINE;
  int64_t start = rank * each < chunk.bytes ? rank * each : chunk.bytes;
  int64_t rest = chunk.bytes - start;
  return (Array){chunk.source + start, chunk.out + start, rest < each ? rest : each};
}

static char *place(const Group *group, int64_t owner, int64_t side, int64_t share) {
  return group->memory + owner * group->area_bytes + side * group->slot_bytes +
         share * group->share_bytes;
}

/* Either chunk may be empty. */
static int step(Group *group, Array previous, Array chunk, int type, int64_t divisor) {
  int64_t me = group->rank, size = group->size, side = group->side;
  for (int64_t rank = 0; rank < size && chunk.bytes; rank++) {
    Array share = share_of(chunk, rank, size);
    if (rank != me) memcpy(place(group, me, side, rank), share.source, (size_t)share.bytes);
  }
  if (publish_and_wait(group)) return 1;
  group->side ^= 1;
  for (int64_t rank = 0; rank < size && previous.bytes; rank++) {
    Array share = share_of(previous, rank, size);
    if (rank != me) memcpy(share.out, place(group, rank, side, rank), (size_t)share.bytes);
  }
  if (!chunk.bytes) return 0;

  Array mine = share_of(chunk, me, size);
  const char *parts[size];
  for (int64_t rank = 0; rank < size; rank++) {
    parts[rank] = rank == me ? mine.source : place(group, rank, side, me);
  }
  /* Everyone has published this step, and so has done with the other side. */
  char *copy = place(group, me, side ^ 1, me);
  switch (type) {
    case FLOAT32: sum_float32(parts, size, mine.bytes / 4, divisor, mine.out, copy); break;
    case FLOAT64: sum_float64(parts, size, mine.bytes / 8, divisor, mine.out, copy); break;
    case FLOAT16: sum_float16(parts, size, mine.bytes / 2, divisor, mine.out, copy); break;
    default: sum_bfloat16(parts, size, mine.bytes / 2, divisor, mine.out, copy);
  }
  return 0;
}

/* All workers, two or more, call it with arrays of the same lengths. Nonzero: it gave up. */
int graphsync_sum(Group *group, const Array *arrays, int64_t count, int type, int64_t divisor) {
  int64_t limit = group->share_bytes * group->size;
  Array nothing = {NULL, NULL, 0}, previous = nothing;
  for (const Array *array = arrays; array < arrays + count; array++) {
    for (int64_t start = 0; start < array->bytes; start += limit) {
      int64_t rest = array->bytes - start;
      Array chunk = {array->source + start, array->out + start, rest < limit ? rest : limit};
      if (step(group, previous, chunk, type, divisor)) return 1;
      previous = chunk;
    }
  }
  return step(group, previous, nothing, type, divisor);
}
