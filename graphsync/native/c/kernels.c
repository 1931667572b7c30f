/* TensorFlow kernels for the native path. kernels.py registers them.
 *
 *   step_id    (anything) -> the time, which all collectives of one run then share
 *   post       (record, step id, tensors...) -> handle    holds on to the tensors
 *   settle     (record, step id) -> record                lets the run post what it can
 *   wait       (handle) -> the handle, negated if the call is done; and whether it is not
 *   collect    (handle, negated or not) -> results...
 *   count      (record) -> record                         notes that its results have been applied
 *   sum_rows   (divisor, indices, values) -> indices, values, places
 */
#include "graphsync.h"

#define tf graphsync_tf

enum { BOOL = 10, INVALID_ARGUMENT = 3, RESOURCE_EXHAUSTED = 8 };

static const char FOREIGN[] = "a graphsync op runs only in the process that built it";

static void fail(Context *context, int code, const char *message) {
  Status *status = tf.NewStatus();
  tf.SetStatus(status, code, message);
  tf.OpKernelContext_Failure(context, status);
  tf.DeleteStatus(status);
}

static void output(Context *context, int index, const Tensor *tensor) {
  Status *status = tf.NewStatus();
  tf.SetOutput(context, index, tensor, status);
  tf.DeleteStatus(status);
}

/* For an int64 or a double. */
static void read_scalar(Context *context, int index, void *value) {
  Tensor *tensor = graphsync_input(context, index);
  memcpy(value, tf.TensorData(tensor), 8);
  tf.DeleteTensor(tensor);
}

static void output_scalar(Context *context, int index, int type, const void *value, size_t bytes) {
  Tensor *tensor = tf.AllocateTensor(type, NULL, 0, bytes);
  memcpy(tf.TensorData(tensor), value, bytes);
  output(context, index, tensor);
  tf.DeleteTensor(tensor);
}

void graphsync_op_step_id(void *kernel, Context *context) {
  (void)kernel;
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  double seconds = (double)time.tv_sec + (double)time.tv_nsec / 1e9;
  output_scalar(context, 0, FLOAT64, &seconds, sizeof seconds);
}

void graphsync_op_post(void *kernel, Context *context) {
  (void)kernel;
  Call *call = graphsync_new_call(context, 2);
  if (!call) {
    fail(context, RESOURCE_EXHAUSTED, "graphsync has run out of memory");
    return;
  }
  int64_t record;
  read_scalar(context, 0, &record);
  read_scalar(context, 1, &call->step_id);
  int64_t handle = graphsync_post(call, record);
  if (handle) {
    output_scalar(context, 0, INT64, &handle, sizeof handle);
  } else {
    graphsync_free_call(call);
    fail(context, INVALID_ARGUMENT, FOREIGN);
  }
}

void graphsync_op_settle(void *kernel, Context *context) {
  (void)kernel;
  int64_t record;
  double step_id;
  read_scalar(context, 0, &record);
  read_scalar(context, 1, &step_id);
  graphsync_settle(record, step_id);
  output_scalar(context, 0, INT64, &record, sizeof record);
}

void graphsync_op_wait(void *kernel, Context *context) {
  (void)kernel;
  int64_t handle;
  read_scalar(context, 0, &handle);
  bool is_pending = handle > 0 && !graphsync_wait(handle);
  if (!is_pending) handle = -llabs(handle);
  output_scalar(context, 0, INT64, &handle, sizeof handle);
  output_scalar(context, 1, BOOL, &is_pending, sizeof is_pending);
}

void graphsync_op_collect(void *kernel, Context *context) {
  (void)kernel;
  int64_t handle;
  read_scalar(context, 0, &handle);
  Call *call = graphsync_collect(llabs(handle));
  if (!call) {
    fail(context, RESOURCE_EXHAUSTED, "a graphsync op is running in too many threads at once");
    return;
  }
  if (call->code) fail(context, call->code, call->message ? call->message : "");
  for (int i = 0; !call->code && i < call->count; i++) {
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
    output_scalar(context, 0, INT64, &record, sizeof record);
  } else {
    fail(context, INVALID_ARGUMENT, FOREIGN);
  }
}

void graphsync_op_sum_rows(void *kernel, Context *context) {
  (void)kernel;
  int64_t divisor;
  read_scalar(context, 0, &divisor);
  Tensor *given[] = {graphsync_input(context, 1), graphsync_input(context, 2)}, *results[3] = {0};
  if (tf.NumDims(given[0]) != 1 || !tf.NumDims(given[1]) || tf.Dim(given[0], 0) >= INT32_MAX ||
      tf.Dim(given[0], 0) != tf.Dim(given[1], 0)) {
    fail(context, INVALID_ARGUMENT, "IndexedSlices need one index for each row of their values");
  } else if (!graphsync_sum_rows(given[0], given[1], divisor, results)) {
    fail(context, RESOURCE_EXHAUSTED, "graphsync has run out of memory");
  } else {
    for (int i = 0; i < 3; i++) output(context, i, results[i] ? results[i] : given[i]);
  }
  for (int i = 0; i < 3; i++) {
    if (results[i]) tf.DeleteTensor(results[i]);
    if (i < 2) tf.DeleteTensor(given[i]);
  }
}
