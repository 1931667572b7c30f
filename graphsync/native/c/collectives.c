/* Runs the calls that all workers have agreed on. Each function says whether it has succeeded. */
#include "graphsync.h"

int graphsync_interface_version(void) { return INTERFACE_VERSION; }

static int64_t size_of(const Group *group) {
  return group->network ? group->network->size : group->size;
}

static int64_t rank_in(const Group *group) {
  return group->network ? group->network->rank : group->rank;
}

int graphsync_reduce(Group *group, const Array *arrays, int64_t count) {
  fenv_t callers = compute_exactly();
  int gave_up =
      (group->network ? graphsync_mpi_reduce : graphsync_shm_reduce)(group, arrays, count);
  fesetenv(&callers);
  return gave_up;
}

static bool exchange(Group *group, Exchange given) {
  static char nowhere[2]; /* For an empty tensor, which has no memory. */
  if (!given.source) given.source = nowhere;
  if (!given.out) given.out = nowhere + 1;
  return !(group->network ? graphsync_mpi_exchange : graphsync_shm_exchange)(group, given);
}

/* Gives each worker `count` numbers: the same ones, or with `apart` some of its own. */
static bool exchange_numbers(Group *group, const int64_t *mine, int64_t *all, int64_t count,
                             bool apart) {
  int64_t bytes[size_of(group)];
  for (int64_t rank = 0; rank < size_of(group); rank++) bytes[rank] = 8 * count;
  return exchange(group, (Exchange){(const char *)mine, (char *)all, apart ? bytes : NULL, bytes,
                                    8 * count});
}

/* A shape is a rank and then the dimensions. A scalar counts as one row. */
static int64_t rows_of(const int64_t *shape) { return *shape ? shape[1] : 1; }

static int64_t row_bytes_of(const Array *array, const int64_t *shape) {
  int64_t bytes = (int64_t)graphsync_tf.DataTypeSize((int)array->type);
  for (int64_t axis = 1; axis < *shape; axis++) bytes *= shape[1 + axis];
  return bytes;
}

/* Room for each worker's share of each of the call's arrays, if the group is on several hosts. */
static bool find_shares(const Group *group, const Call *call, Array **shares) {
  *shares = group->network ? malloc((size_t)(size_of(group) * call->count) * sizeof **shares) : NULL;
  return *shares || !group->network;
}

static bool allgather(Group *group, Call *call) {
  int64_t size = size_of(group), count = call->count, received[size];
  int64_t *mine = malloc((size_t)((size + 1) * count) * sizeof *mine), *all = mine + count;
  const int64_t *shape = call->shapes;
  for (int64_t i = 0; mine && i < count; i++, shape += 1 + *shape) mine[i] = rows_of(shape);
  Array *shares;
  bool fine = find_shares(group, call, &shares) && mine &&
              exchange_numbers(group, mine, all, count, false);
  shape = call->shapes;
  for (int64_t i = 0; fine && i < count; i++, shape += 1 + *shape) {
    Array *array = &call->arrays[i];
    int64_t rows = 0, most = 0;
    for (int64_t rank = 0; rank < size; rank++) {
      rows += all[rank * count + i];
      received[rank] = all[rank * count + i] * row_bytes_of(array, shape);
      if (received[rank] > most) most = received[rank];
    }
    fine = graphsync_allocate_result(call, i, rows) &&
           (shares || exchange(group, (Exchange){array->source, array->out, NULL, received, most}));
    for (int64_t rank = 0, at = 0; fine && shares && rank < size; at += received[rank++]) {
      shares[rank * count + i] = (Array){array->source, array->out + at, .bytes = received[rank]};
    }
  }
  fine = fine && !(shares && graphsync_mpi_allgather(group, shares, count));
  free(shares);
  if (fine) free(mine); /* Otherwise MPI may still write there. */
  return fine;
}

static bool reducescatter(Group *group, Call *call) {
  int64_t size = size_of(group), me = rank_in(group), count = call->count, sent[size];
  const int64_t *shape = call->shapes;
  fenv_t callers = compute_exactly();
  Array *shares;
  bool fine = find_shares(group, call, &shares);
  for (int64_t i = 0; fine && i < count; i++, shape += 1 + *shape) {
    int64_t rows = rows_of(shape), row_bytes = row_bytes_of(&call->arrays[i], shape);
    for (int64_t rank = 0; rank < size; rank++) {
      sent[rank] = (rows / size + (rank < rows % size)) * row_bytes;
    }
    fine = graphsync_allocate_result(call, i, rows / size + (me < rows % size)) &&
           (shares || !graphsync_shm_reducescatter(group, call->arrays[i], sent));
    for (int64_t rank = 0, at = 0; shares && rank < size; at += sent[rank++]) {
      Array *share = memcpy(&shares[rank * count + i], &call->arrays[i], sizeof *share);
      share->source += at, share->bytes = sent[rank];
    }
  }
  fine = fine && !(shares && graphsync_mpi_reducescatter(group, shares, count));
  free(shares);
  fesetenv(&callers);
  return fine;
}

/* Its arrays are the rows and their splits, and its results the rows and the splits received. */
static bool alltoall(Group *group, Call *call) {
  int64_t size = size_of(group), sent[size], received[size], most = 0, rows = 0;
  int64_t row_bytes = row_bytes_of(call->arrays, call->shapes);
  int64_t(*mine)[2] = malloc(2 * (size_t)size * sizeof *mine), (*theirs)[2] = mine + size;
  const int32_t *splits = (const int32_t *)call->arrays[1].source;
  if (!mine || !graphsync_allocate_result(call, 1, size)) return free(mine), false;
  for (int64_t rank = 0; rank < size; rank++) {
    sent[rank] = splits[rank] * row_bytes;
    if (sent[rank] > most) most = sent[rank];
  }
  for (int64_t rank = 0; rank < size; rank++) mine[rank][0] = splits[rank], mine[rank][1] = most;
  if (!exchange_numbers(group, *mine, *theirs, 2, true)) return false;
  for (int64_t rank = 0; rank < size; rank++) {
    rows += ((int32_t *)call->arrays[1].out)[rank] = (int32_t)theirs[rank][0];
    received[rank] = theirs[rank][0] * row_bytes;
    if (theirs[rank][1] > most) most = theirs[rank][1];
  }
  free(mine);
  return graphsync_allocate_result(call, 0, rows) &&
         exchange(group, (Exchange){call->arrays->source, call->arrays->out, sent, received, most});
}

bool graphsync_can_run(const Call *call) {
  const Group *group = &call->record->path->group;
  int64_t kind = call->record->kind, size = size_of(group), rows = 0;
  const int64_t *shape = call->shapes;
  for (int64_t i = 0; kind != ALLREDUCE && i < call->count; i++, shape += 1 + *shape) {
    bool is_too_long = call->arrays[i].bytes > INT_MAX / size; /* For MPI's counts. */
    if (kind == ALLTOALL && group->network && is_too_long) return false;
    if (kind != ALLGATHER && !*shape) return false;
  }
  if (kind != ALLTOALL) return true;
  const int32_t *splits = (const int32_t *)call->arrays[1].source;
  shape = call->shapes + 1 + *call->shapes;
  if (*shape != 1 || shape[1] != size) return false;
  for (int64_t rank = 0; rank < size; rows += splits[rank++]) {
    if (splits[rank] < 0) return false;
  }
  return rows == rows_of(call->shapes);
}

/* The arrays of the allreduces among the calls, each with room for its result. */
bool graphsync_list_arrays(Call *const *calls, size_t count, Array **arrays, int64_t *length) {
  size_t most = 1;
  for (size_t i = 0; i < count; i++) most += (size_t)calls[i]->count;
  Array *end = *arrays = malloc(most * sizeof *end);
  for (size_t i = 0; end && i < count; i++) {
    if (calls[i]->record->kind != ALLREDUCE) continue;
    if (!graphsync_find_room(calls[i])) return false;
    end = mempcpy(end, calls[i]->arrays, (size_t)calls[i]->count * sizeof *end);
  }
  *length = end - *arrays;
  return end;
}

bool graphsync_run(Group *group, Call *const *calls, size_t count) {
  Array *arrays;
  int64_t length;
  bool fine = graphsync_list_arrays(calls, count, &arrays, &length) &&
              !graphsync_reduce(group, arrays, length);
  free(arrays);
  for (size_t i = 0; fine && i < count; i++) {
    switch (calls[i]->record->kind) {
      case ALLGATHER: fine = allgather(group, calls[i]); break;
      case REDUCESCATTER: fine = reducescatter(group, calls[i]); break;
      case ALLTOALL: fine = alltoall(group, calls[i]);
    }
  }
  return fine;
}
