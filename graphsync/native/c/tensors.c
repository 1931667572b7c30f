/* Holds the tensors of a call. kernels.py finds TensorFlow's C API, and hands it over. */
#include "graphsync.h"

#define tf graphsync_tf
TensorFlowApi tf;

void graphsync_bind(const void *functions) { memcpy(&tf, functions, sizeof tf); }

/* It fails only for an index out of range, and so its status goes unread. */
Tensor *graphsync_input(Context *context, int index) {
  Status *status = tf.NewStatus();
  Tensor *tensor = NULL;
  tf.GetInput(context, index, &tensor, status);
  tf.DeleteStatus(status);
  return tensor;
}

void graphsync_free_call(Call *call) {
  if (call->is_lost) return;
  for (int64_t i = 0; i < 2 * call->count; i++) {
    if (call->tensors[i]) tf.DeleteTensor(call->tensors[i]);
  }
  free(call->shapes);
  free(call->message);
  free(call);
}

Call *graphsync_new_call(Context *context, int first) {
  size_t count = (size_t)(tf.NumInputs(context) - first);
  Call *call = calloc(1, sizeof(Call) + count * (sizeof(Array) + 2 * sizeof(Tensor *)));
  if (!call) return NULL;
  call->count = (int64_t)count;
  call->arrays = (Array *)(call + 1);
  call->tensors = (Tensor **)(call->arrays + count);
  for (size_t i = 0; i < count; i++) {
    call->tensors[i] = graphsync_input(context, first + (int)i);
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

bool graphsync_allocate_result(Call *call, int64_t index, int64_t rows) {
  const int64_t *shape = call->shapes;
  for (int64_t i = 0; i < index; i++) shape += 1 + *shape;
  Array *array = &call->arrays[index];
  int rank = *shape ? (int)*shape : 1;
  int64_t dims[rank];
  size_t bytes = tf.DataTypeSize((int)array->type);
  for (int axis = 0; axis < rank; axis++) {
    dims[axis] = axis ? shape[1 + axis] : rows;
    bytes *= (size_t)dims[axis];
  }
  Tensor *room = tf.AllocateTensor((int)array->type, dims, rank, bytes);
  call->tensors[call->count + index] = room;
  array->out = room && bytes ? tf.TensorData(room) : NULL;
  return room && (array->out || !bytes);
}
