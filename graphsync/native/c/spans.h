/* Takes a list of arrays as one sequence of bytes, with each padded to whole cache lines. */
#ifndef GRAPHSYNC_SPANS_H
#define GRAPHSYNC_SPANS_H
#include "graphsync.h"

typedef struct {
  const Array *array;
  int64_t offset, bytes;
} Span;

static inline int64_t padded(int64_t bytes) {
  return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

/* Takes up to `bytes` off the front. */
static inline Span cut(Span *rest, int64_t bytes) {
  Span front = {rest->array, rest->offset, least(bytes, rest->bytes)};
  rest->bytes -= front.bytes;
  rest->offset += front.bytes;
  for (; rest->bytes && rest->offset >= padded(rest->array->bytes); rest->array++) {
    rest->offset -= padded(rest->array->bytes);
  }
  return front;
}

/* How much lies in the first array. An empty span sets no limit. */
static inline int64_t first_bytes(Span span) {
  return span.bytes ? least(span.bytes, padded(span.array->bytes) - span.offset) : INT64_MAX;
}

/* Takes up to `bytes` off the front, all from one array. It leaves out the padding. */
static inline Array cut_piece(Span *rest, int64_t bytes) {
  if (!rest->bytes) return (Array){0};
  Array piece = *rest->array;
  Span front = cut(rest, least(bytes, first_bytes(*rest)));
  piece.source += front.offset;
  piece.out += front.offset;
  piece.bytes = least(front.bytes, piece.bytes - front.offset);
  return piece;
}

static inline Span span_of(const Array *arrays, int64_t count) {
  Span all = {arrays, 0, 0};
  for (int64_t i = 0; i < count; i++) all.bytes += padded(arrays[i].bytes);
  cut(&all, 0); /* It skips empty arrays. */
  return all;
}

static inline void pack(char *to, Span span) {
  while (span.bytes) {
    Array piece = cut_piece(&span, span.bytes);
    memcpy(to, piece.source, (size_t)piece.bytes);
    to += padded(piece.bytes);
  }
}

static inline void unpack(Span span, const char *from) {
  while (span.bytes) {
    Array piece = cut_piece(&span, span.bytes);
    memcpy(piece.out, from, (size_t)piece.bytes);
    from += padded(piece.bytes);
  }
}

/* The length of each of `count` shares. The last ones may be shorter, or empty. */
static inline int64_t share_bytes(int64_t bytes, int64_t count) {
  return padded((bytes + count - 1) / count);
}

#endif
