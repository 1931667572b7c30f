/* Sums the rows of a sparse gradient that have the same index, and divides.
 *
 * It does the work of Unique, UnsortedSegmentSum and a division in one pass; and in none, if
 * nothing repeats. Indices are int64, and values float32 or float64.
 */
#include "graphsync.h"

#define tf graphsync_tf

/* Numbers the indices in the order in which they first appear. Returns how many there are. */
static int64_t number(const int64_t *indices, int64_t count, int32_t *places) {
  int bits = 4;
  while (INT64_C(1) << bits < 2 * count) bits++;
  int32_t *firsts = calloc((size_t)1 << bits, sizeof *firsts), found = 0; /* Counted from 1. */
  if (!firsts) return -1;
  for (int32_t row = 0; row < count; row++) {
    uint64_t at = (uint64_t)indices[row] * UINT64_C(0x9E3779B97F4A7C15) >> (64 - bits);
    while (firsts[at] && indices[firsts[at] - 1] != indices[row]) {
      at = (at + 1) & ((UINT64_C(1) << bits) - 1);
    }
    if (!firsts[at]) firsts[at] = row + 1;
    places[row] = firsts[at] == row + 1 ? found++ : places[firsts[at] - 1];
  }
  free(firsts);
  return found;
}

static Tensor *with_rows(const Tensor *like, int64_t rows) {
  int rank = tf.NumDims(like), type = tf.TensorType(like);
  int64_t dims[rank];
  size_t bytes = tf.DataTypeSize(type);
  for (int axis = 0; axis < rank; axis++) {
    dims[axis] = axis ? tf.Dim(like, axis) : rows;
    bytes *= (size_t)dims[axis];
  }
  Tensor *tensor = tf.AllocateTensor(type, dims, rank, bytes);
  if (!tensor || !bytes || tf.TensorData(tensor)) return tensor;
  tf.DeleteTensor(tensor);
  return NULL;
}

bool graphsync_sum_rows(Tensor *indices, Tensor *values, int64_t divisor, Tensor *results[3]) {
  int64_t count = tf.Dim(indices, 0), bytes = (int64_t)tf.TensorByteSize(values);
  if (!(results[2] = tf.AllocateTensor(INT32, &count, 1, (size_t)count * 4))) return false;
  if (!count) return true;
  const int64_t *given = tf.TensorData(indices);
  int32_t *places = tf.TensorData(results[2]);
  int64_t distinct = places ? number(given, count, places) : -1, row_bytes = bytes / count;
  if (distinct == count && divisor == 1) return true;
  if (distinct < 0 || !(results[0] = with_rows(indices, distinct))) return false;
  if (!(results[1] = with_rows(values, distinct))) return false;

  int64_t *unique = tf.TensorData(results[0]);
  for (int64_t row = 0; row < count; row++) unique[places[row]] = given[row];
  if (!bytes) return true;
  char *from = tf.TensorData(values), *to = tf.TensorData(results[1]);
  Array piece = {.type = tf.TensorType(values), .divisor = 1, .op = SUM};
  for (int64_t row = 0, found = 0, end; row < count; row = end) {
    char *parts[] = {from + row * row_bytes, piece.out = to + places[row] * row_bytes};
    bool is_new = places[row] == found;
    for (end = row; end < count && places[end] == found; end++) found++; /* A run of new ones. */
    if (!is_new) end++;
    piece.bytes = (end - row) * row_bytes;
    if (is_new) {
      memcpy(piece.out, parts[0], (size_t)piece.bytes);
    } else {
      graphsync_combine(piece, parts, 2, -1);
    }
  }
  piece.out = to, piece.bytes = distinct * row_bytes, piece.divisor = divisor;
  if (divisor > 1) graphsync_combine(piece, &to, 1, -1);
  return true;
}
