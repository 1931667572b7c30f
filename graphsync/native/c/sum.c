/* Sums floating-point arrays over the workers of one host, through shared memory.
 *
 * The arrays are taken as one sequence, and cut into chunks that stay in cache. A chunk has a
 * share for each worker, and so has each worker's slot. In step k a worker:
 *   1. takes the sums of chunk k - 2 out of its slot (all-gather);
 *   2. puts the other workers' shares of chunk k in their place, and waits until all have;
 *   3. sums its own share of chunk k, over the values in the others' slots (reduce-scatter).
 * So each cache line goes to another core and back, and carries data both ways. Where cores share
 * no cache, that is more than twice as fast as lines that one core writes and another only reads.
 *
 * Every sum is computed once, in rank order, so all get the same bits, and in every run.
 */
#include "graphsync.h"

#include <fenv.h>

/* One version of each loop for each kind of vector unit; the loader picks. Arm has only one. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED
#endif

/* For a loop whose arrays are either the same or apart. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

enum { BLOCK = 1024 };

int graphsync_interface_version(void) { return INTERFACE_VERSION; }

/* Waiting */

static Signal *progress_of(const Group *group, int64_t rank) {
  return (Signal *)(group->memory + rank * group->area_bytes + group->progress_offset);
}

/* A peer is never more than one step behind or ahead. */
static bool is_behind(Signal *peer, uint32_t step) { return atomic_load(&peer->value) == step - 1; }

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

/* Sums `count` values of each of the parts, and divides. The result goes to `out` in place of
 * part `me`, and replaces each of the others. */
#define DEFINE_SUM(name, Stored, Wide, widen, narrow)                                         \
  VECTORIZED static void name(char *const *parts, int64_t size, int64_t me, int64_t count,    \
                              int64_t divisor, char *out) {                                   \
    Wide total[BLOCK], by = (Wide)divisor, inverse = 1 / by;                                  \
    if (size == 2) { /* In one pass. The divisor is 1 or 2, and a + b is b + a. */            \
      const Stored *own = (const Stored *)parts[me];                                          \
      Stored *restrict other = (Stored *)parts[1 - me], *result = (Stored *)out;              \
      INDEPENDENT for (int64_t i = 0; i < count; i++) {                                       \
        result[i] = other[i] = narrow((widen(own[i]) + widen(other[i])) * inverse);           \
      }                                                                                       \
      return;                                                                                 \
    }                                                                                         \
    for (int64_t start = 0; start < count; start += BLOCK) {                                  \
      int64_t n = count - start < BLOCK ? count - start : BLOCK;                              \
      const Stored *a = (const Stored *)parts[0] + start;                                     \
      const Stored *b = (const Stored *)parts[1] + start;                                     \
      for (int64_t i = 0; i < n; i++) total[i] = widen(a[i]) + widen(b[i]);                   \
      for (int64_t rank = 2; rank < size; rank++) {                                           \
        const Stored *next = (const Stored *)parts[rank] + start;                             \
        for (int64_t i = 0; i < n; i++) total[i] += widen(next[i]);                           \
      }                                                                                       \
      Stored *result = (Stored *)out + start;                                                 \
      if (divisor & (divisor - 1)) {                                                          \
        for (int64_t i = 0; i < n; i++) result[i] = narrow(total[i] / by);                    \
      } else {                                                                                \
        for (int64_t i = 0; i < n; i++) result[i] = narrow(total[i] * inverse);               \
      }                                                                                       \
      for (int64_t rank = 0; rank < size; rank++) {                                           \
        if (rank != me) memcpy((Stored *)parts[rank] + start, result, (size_t)n * sizeof *a); \
      }                                                                                       \
    }                                                                                         \
  }

DEFINE_SUM(sum_float32, float, float, AS_IS, AS_IS)
DEFINE_SUM(sum_float64, double, double, AS_IS, AS_IS)
DEFINE_SUM(sum_float16, uint16_t, float, from_float16, to_float16)
DEFINE_SUM(sum_bfloat16, uint16_t, float, from_bfloat16, to_bfloat16)

static void sum(Array piece, char *const *parts, int64_t size, int64_t me) {
  int64_t bytes = piece.bytes, divisor = piece.divisor;
  switch (piece.type) {
    case FLOAT32: sum_float32(parts, size, me, bytes / 4, divisor, piece.out); break;
    case FLOAT64: sum_float64(parts, size, me, bytes / 8, divisor, piece.out); break;
    case FLOAT16: sum_float16(parts, size, me, bytes / 2, divisor, piece.out); break;
    default: sum_bfloat16(parts, size, me, bytes / 2, divisor, piece.out);
  }
}

/* The sequence. In it, each array is padded to whole cache lines. */

typedef struct {
  const Array *array;
  int64_t offset, bytes;
} Span;

static int64_t padded(int64_t bytes) { return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; }

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* Takes up to `bytes` off the front. */
static Span cut(Span *rest, int64_t bytes) {
  Span front = {rest->array, rest->offset, least(bytes, rest->bytes)};
  rest->bytes -= front.bytes;
  rest->offset += front.bytes;
  for (; rest->bytes && rest->offset >= padded(rest->array->bytes); rest->array++) {
    rest->offset -= padded(rest->array->bytes);
  }
  return front;
}

/* How much lies in the first array. An empty span sets no limit. */
static int64_t first_bytes(Span span) {
  return span.bytes ? least(span.bytes, padded(span.array->bytes) - span.offset) : INT64_MAX;
}

/* Takes up to `bytes` off the front, all from one array. It leaves out the padding. */
static Array cut_piece(Span *rest, int64_t bytes) {
  if (!rest->bytes) return (Array){0};
  Array piece = *rest->array;
  Span front = cut(rest, least(bytes, first_bytes(*rest)));
  piece.source += front.offset;
  piece.out += front.offset;
  piece.bytes = least(front.bytes, piece.bytes - front.offset);
  return piece;
}

/* The steps */

static int64_t share_bytes(Span chunk, int64_t size) {
  return padded((chunk.bytes + size - 1) / size);
}

static char *place(const Group *group, int64_t owner, int64_t side, int64_t share) {
  return group->memory + owner * group->area_bytes + side * group->slot_bytes +
         share * group->share_bytes;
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
  int64_t old_each = share_bytes(old, group->size), each = share_bytes(chunk, group->size);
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
    sum(piece, parts, group->size, me);
    at += padded(piece.bytes);
  }
}

static int run_steps(Group *group, Span rest) {
  Span older = cut(&rest, 0), previous = older; /* That cut skips empty arrays. */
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

int graphsync_sum(Group *group, const Array *arrays, int64_t count) {
  Span all = {arrays, 0, 0};
  for (int64_t i = 0; i < count; i++) all.bytes += padded(arrays[i].bytes);
  fenv_t callers; /* TensorFlow's threads flush subnormal numbers to zero. */
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  int gave_up = run_steps(group, all);
  fesetenv(&callers);
  return gave_up;
}
