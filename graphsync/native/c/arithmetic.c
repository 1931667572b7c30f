/* Combines the workers' values. 16-bit floats are combined as float32, and rounded once, to
 * nearest even. Parts are always taken in their order, so every run gives the same bits. */
#include "graphsync.h"

/* For a loop whose arrays are either the same or apart. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

enum { BLOCK = 1024 };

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
#define EACH for (int64_t i = 0; i < n; i++)

#define DEFINE_COMBINE(name, Stored, Wide, widen, narrow)                                       \
  VECTORIZED static void name(Array piece, char *const *parts, int64_t size, int64_t me) {      \
    int64_t count = piece.bytes / (int64_t)sizeof(Stored);                                      \
    Wide total[BLOCK], by = (Wide)piece.divisor, inverse = 1 / by;                              \
    bool is_inverse_exact = !(piece.divisor & (piece.divisor - 1));                             \
    if (size == 2 && me >= 0 && piece.op == SUM && is_inverse_exact) { /* a + b is b + a. */    \
      const Stored *own = (const Stored *)parts[me];                                            \
      Stored *restrict other = (Stored *)parts[1 - me], *result = (Stored *)piece.out;          \
      INDEPENDENT for (int64_t i = 0; i < count; i++) {                                         \
        result[i] = other[i] = narrow((widen(own[i]) + widen(other[i])) * inverse);             \
      }                                                                                         \
      return;                                                                                   \
    }                                                                                           \
    for (int64_t start = 0; start < count; start += BLOCK) {                                    \
      int64_t n = least(count - start, BLOCK), rank = 1;                                        \
      const Stored *first = (const Stored *)parts[0] + start;                                   \
      if (size > 1 && piece.op == SUM) {                                                        \
        const Stored *second = (const Stored *)parts[rank++] + start;                           \
        EACH total[i] = widen(first[i]) + widen(second[i]);                                     \
      } else {                                                                                  \
        EACH total[i] = widen(first[i]);                                                        \
      }                                                                                         \
      for (; rank < size; rank++) {                                                             \
        const Stored *next = (const Stored *)parts[rank] + start;                               \
        if (piece.op == SUM) EACH total[i] += widen(next[i]);                                   \
        if (piece.op == PRODUCT) EACH total[i] *= widen(next[i]);                               \
        if (piece.op == MINIMUM || piece.op == MAXIMUM) EACH {                                  \
          Wide a = total[i], b = widen(next[i]);                                                \
          total[i] = a != a || (piece.op == MINIMUM ? a < b : a > b) ? a : b;                   \
        }                                                                                       \
      }                                                                                         \
      Stored *result = (Stored *)piece.out + start;                                             \
      if (is_inverse_exact) {                                                                   \
        EACH result[i] = narrow(total[i] * inverse);                                            \
      } else {                                                                                  \
        EACH result[i] = narrow(total[i] / by);                                                 \
      }                                                                                         \
      for (rank = 0; me >= 0 && rank < size; rank++) {                                          \
        if (rank != me) memcpy((Stored *)parts[rank] + start, result, (size_t)n * sizeof *first); \
      }                                                                                         \
    }                                                                                           \
  }

DEFINE_COMBINE(combine_float32, float, float, AS_IS, AS_IS)
DEFINE_COMBINE(combine_float64, double, double, AS_IS, AS_IS)
DEFINE_COMBINE(combine_float16, uint16_t, float, from_float16, to_float16)
DEFINE_COMBINE(combine_bfloat16, uint16_t, float, from_bfloat16, to_bfloat16)

void graphsync_combine(Array piece, char *const *parts, int64_t size, int64_t me) {
  switch (piece.type) {
    case FLOAT32: combine_float32(piece, parts, size, me); break;
    case FLOAT64: combine_float64(piece, parts, size, me); break;
    case FLOAT16: combine_float16(piece, parts, size, me); break;
    default: combine_bfloat16(piece, parts, size, me);
  }
}
