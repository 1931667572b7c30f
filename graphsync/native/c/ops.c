/* TensorFlow kernels for the native path. kernels.py finds the C API, and registers them.
 *
 *   post      (record, run, tensors...) -> handle    holds on to the tensors
 *   attend    (handle) -> whether to take the fallback
 *   collect   (handle) -> sums...
 *   count     (record) -> record                       notes that its results have been applied
 */
#include "graphsync.h"

#include <stdlib.h>

typedef struct Context Context;
typedef struct Status Status;

enum { INT64 = 9, BOOL = 10, INVALID_ARGUMENT = 3, RESOURCE_EXHAUSTED = 8 };

/* Each has "TF_" in front of its name there. kernels.py lists them in this order. */
static struct {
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
} tf;

void graphsync_bind(const void *functions) { memcpy(&tf, functions, sizeof tf); }

static const char FOREIGN[] = "a graphsync op runs only in the process that built it";

static void fail(Context *context, int code, const char *message) {
  Status *status = tf.NewStatus();
  tf.SetStatus(status, code, message);
  tf.OpKernelContext_Failure(context, status);
  tf.DeleteStatus(status);
}

/* Getting and setting fail only for an index out of range, and so their statuses go unread. */
static Tensor *input(Context *context, int index) {
  Status *status = tf.NewStatus();
  Tensor *tensor = NULL;
  tf.GetInput(context, index, &tensor, status);
  tf.DeleteStatus(status);
  return tensor;
}

static void output(Context *context, int index, const Tensor *tensor) {
  Status *status = tf.NewStatus();
  tf.SetOutput(context, index, tensor, status);
  tf.DeleteStatus(status);
}

/* For an int64 or a double. */
static void read_scalar(Context *context, int index, void *value) {
  Tensor *tensor = input(context, index);
  memcpy(value, tf.TensorData(tensor), 8);
  tf.DeleteTensor(tensor);
}

static void output_scalar(Context *context, int type, const void *value, size_t bytes) {
  Tensor *tensor = tf.AllocateTensor(type, NULL, 0, bytes);
  memcpy(tf.TensorData(tensor), value, bytes);
  output(context, 0, tensor);
  tf.DeleteTensor(tensor);
}

void graphsync_free_call(Call *call) {
  for (int64_t i = 0; i < 2 * call->count; i++) {
    if (call->tensors[i]) tf.DeleteTensor(call->tensors[i]);
  }
  free(call->shapes);
  free(call);
}

static Call *new_call(Context *context, int first) {
  size_t count = (size_t)(tf.NumInputs(context) - first);
  Call *call = calloc(1, sizeof(Call) + count * (sizeof(Array) + 2 * sizeof(Tensor *)));
  if (!call) return NULL;
  call->count = (int64_t)count;
  call->arrays = (Array *)(call + 1);
  call->tensors = (Tensor **)(call->arrays + count);
  for (size_t i = 0; i < count; i++) {
    call->tensors[i] = input(context, first + (int)i);
    call->shapes_length += 1 + tf.NumDims(call->tensors[i]);
  }
  int64_t *shape = call->shapes = malloc((size_t)call->shapes_length * sizeof(int64_t));
  if (!shape) {
    graphsync_free_call(call);
    return NULL;
  }
  for (size_t i = 0; i < count; i++) {
    const Tensor *tensor = call->tensors[i];
    int rank = tf.NumDims(tensor);
    *shape++ = rank;
    for (int axis = 0; axis < rank; axis++) *shape++ = tf.Dim(tensor, axis);
    Array *array = &call->arrays[i];
    array->type = tf.TensorType(tensor);
    array->bytes = (int64_t)tf.TensorByteSize(tensor);
    if (array->bytes) array->source = tf.TensorData(tensor);
  }
  return call;
}

/* By now TensorFlow has let go of `post`'s inputs. If ours is the last reference to a buffer,
 * the sums may overwrite it. */
bool graphsync_find_room(Call *call) {
  const int64_t *shape = call->shapes;
  for (int64_t i = 0; i < call->count; i++, shape += 1 + *shape) {
    Array *array = &call->arrays[i];
    if (!array->bytes || array->out) continue;
    Tensor *room = tf.TensorMaybeMove(call->tensors[i]);
    if (!room) {
      room = tf.AllocateTensor((int)array->type, shape + 1, (int)*shape, (size_t)array->bytes);
      call->tensors[call->count + i] = room;
    }
    array->out = room ? tf.TensorData(room) : NULL;
    if (!array->out) return false;
  }
  return true;
}

void graphsync_op_post(void *kernel, Context *context) {
  (void)kernel;
  Call *call = new_call(context, 2);
  if (!call) {
    fail(context, RESOURCE_EXHAUSTED, "graphsync has run out of memory");
    return;
  }
  int64_t record;
  read_scalar(context, 0, &record);
  read_scalar(context, 1, &call->run);
  int64_t handle = graphsync_post(call, record);
  if (handle) {
    output_scalar(context, INT64, &handle, sizeof handle);
  } else {
    graphsync_free_call(call);
    fail(context, INVALID_ARGUMENT, FOREIGN);
  }
}

void graphsync_op_attend(void *kernel, Context *context) {
  (void)kernel;
  int64_t handle;
  read_scalar(context, 0, &handle);
  bool fallback = !graphsync_attend(handle);
  output_scalar(context, BOOL, &fallback, sizeof fallback);
}

void graphsync_op_collect(void *kernel, Context *context) {
  (void)kernel;
  int64_t handle;
  read_scalar(context, 0, &handle);
  Call *call = graphsync_collect(handle);
  if (!call) {
    fail(context, RESOURCE_EXHAUSTED, "a graphsync op is running in too many threads at once");
    return;
  }
  for (int i = 0; i < call->count; i++) {
    const Tensor *apart = call->tensors[call->count + i];
    output(context, i, apart ? apart : call->tensors[i]);
  }
  graphsync_free_call(call);
}

void graphsync_op_count(void *kernel, Context *context) {
  (void)kernel;
  int64_t record;
  read_scalar(context, 0, &record);
  if (graphsync_count_update(record)) {
    output_scalar(context, INT64, &record, sizeof record);
  } else {
    fail(context, INVALID_ARGUMENT, FOREIGN);
  }
}
