/* Two processes run the native path's kernels from several threads each, as TensorFlow would.
 * TensorFlow itself cannot run under ThreadSanitizer, so a few lines play its part.
 * Usage: path_soak STEPS */
#include "../../graphsync/native/c/graphsync.h"

#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { THREADS = 3, LENGTH = 100, SHARE = 128, AREA = 4096 };

struct Tensor {
  float values[LENGTH];
};

bool graphsync_open_record(OpRecord *record);
void graphsync_close_record(OpRecord *record);
Call *graphsync_begin_fallback(int64_t handle);
void graphsync_end_fallback(Call *call, int code, const char *message, bool is_lost);

static int give_up(int naps) { return naps > 400; }
static void delete_status(Status *status) { (void)status; }
static Status *new_status(void) { return NULL; }
static void delete_tensor(Tensor *tensor) { free(tensor); }
static int64_t dim(const Tensor *tensor, int axis) { return (void)tensor, (void)axis, LENGTH; }
static int rank_of(const Tensor *tensor) { return (void)tensor, 1; }
static int type_of(const Tensor *tensor) { return (void)tensor, FLOAT32; }
static size_t bytes_of(const Tensor *tensor) { return sizeof *tensor; }
static void *data_of(const Tensor *tensor) { return (void *)tensor; }
static Tensor *move(Tensor *tensor) { return tensor; }
static int count_inputs(Context *context) { return (void)context, 1; }

static void get_input(Context *context, int index, Tensor **tensor, Status *status) {
  (void)index, (void)status;
  *tensor = malloc(sizeof **tensor);
  for (int i = 0; i < LENGTH; i++) (*tensor)->values[i] = *(float *)context;
}

static Path path;
static GraphRecord graph;
static pthread_barrier_t end_of_step;
static _Atomic long native_calls;
static long steps;

static void *run_op(void *place) {
  int64_t updates = 0;
  OpRecord record = {.graph = &graph, .place = (uint64_t)place, .updates = &updates, .path = &path};
  record.handle = INT64_C(1) << 32, record.divisor = 1;
  graphsync_open_record(&record);
  unsigned seed = (unsigned)(record.place + THREADS * (uint64_t)path.group.rank);
  for (long step = 1; step <= steps; step++) {
    if (rand_r(&seed) % 2000 == 0) usleep(30 * 1000); /* Its partner then falls back. */
    float value = (float)(record.place + (uint64_t)path.group.rank);
    Call *call = graphsync_new_call((Context *)&value, 0);
    call->step_id = (double)step;
    int64_t handle = graphsync_post(call, record.handle);
    graphsync_settle(record.handle, (double)step);
    if (!graphsync_wait(handle))
      graphsync_end_fallback(graphsync_begin_fallback(handle), 1, "", false);
    if (!(call = graphsync_collect(handle))) exit(3);
    if (!call->code && call->tensors[0]->values[LENGTH - 1] != (float)(2 * record.place + 1))
      exit(1);
    native_calls += !call->code;
    graphsync_free_call(call);
    pthread_barrier_wait(&end_of_step);
  }
  graphsync_close_record(&record);
  return NULL;
}

int main(int argc, char **argv) {
  if (argc != 2) return 2;
  steps = atol(argv[1]);
  graphsync_tf = (TensorFlowApi){.DeleteStatus = delete_status,
                                 .DeleteTensor = delete_tensor,
                                 .Dim = dim,
                                 .GetInput = get_input,
                                 .NewStatus = new_status,
                                 .NumDims = rank_of,
                                 .NumInputs = count_inputs,
                                 .TensorByteSize = bytes_of,
                                 .TensorData = data_of,
                                 .TensorMaybeMove = move,
                                 .TensorType = type_of};
  size_t bytes = 2 * (AREA + 2 * sizeof(Offer)) + sizeof(Rendezvous);
  char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  int rank = !fork(), status = 0;
  path.group = (Group){memory, AREA, 2 * SHARE, AREA - 64, SHARE, rank, 2, 20000, 0, give_up, NULL};
  path.rendezvous = (Rendezvous *)(memory + 2 * AREA);
  pthread_t threads[THREADS];
  pthread_barrier_init(&end_of_step, NULL, THREADS);
  for (uintptr_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, run_op, (void *)i);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  if (!rank) wait(&status);
  printf("%ld of %ld calls were native\n", native_calls, THREADS * steps);
  return status || path.broken || native_calls < steps;
}
