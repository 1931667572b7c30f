/* The native path: collectives that are agreed on and run with no call into Python.
 *
 * An execution of a collective is a call. Each round runs every call that all workers have posted,
 * so the order in which they were posted does not matter. A call that finds no partners in time
 * falls back to Python's engine, which can wait without a thread and explain what is wrong. So
 * nothing here has to diagnose anything.
 */
#include "graphsync.h"

#include <pthread.h>

enum { CHAINS = 256, MOST_CALLS_OF_AN_OP = 16, WAIT_FOR_PEERS = 20 * MILLISECOND };
enum { SETTLE_SLEEP = MILLISECOND / 50, SETTLE_QUIET = MILLISECOND };

/* `table` guards what follows it, and is held briefly. One thread at a time has the `turn` to
 * join a round; only that thread changes a call from POSTED. */
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER, table = PTHREAD_MUTEX_INITIALIZER;
static Call *calls[CHAINS];
static OpRecord **records;
static int64_t record_count, last_handle;

static uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * UINT64_C(0x9E3779B97F4A7C15);
  hash = (hash ^ hash >> 32) * UINT64_C(0xD6E8FEB86659FD93);
  return (hash ^ hash >> 29) + 1;
}

static OpRecord *find_record(int64_t handle) {
  int64_t index = handle & UINT32_MAX;
  OpRecord *record = index < record_count ? records[index] : NULL;
  return record && record->handle == handle ? record : NULL;
}

static Call **link_to(int64_t handle) {
  Call **link = &calls[(uint64_t)handle % CHAINS];
  while (*link && (*link)->handle != handle) link = &(*link)->next;
  return link;
}

static Call *unlink_call(Call **link) {
  Call *call = *link;
  *link = call->next;
  call->record->calls--;
  return call;
}

/* A run that has failed elsewhere never comes for its results. */
static void drop_oldest(const OpRecord *record) {
  Call **oldest = NULL;
  for (int chain = 0; chain < CHAINS; chain++) {
    for (Call **link = &calls[chain]; *link; link = &(*link)->next) {
      if ((*link)->record != record || (*link)->users) continue;
      if (!oldest || (*link)->handle < (*oldest)->handle) oldest = link;
    }
  }
  if (oldest) graphsync_free_call(unlink_call(oldest));
}

/* Op records */

bool graphsync_open_record(OpRecord *record) {
  pthread_mutex_lock(&table);
  bool is_full = !(record_count & (record_count - 1)); /* The room doubles. */
  OpRecord **longer =
      is_full ? realloc(records, (size_t)(2 * record_count + 1) * sizeof *records) : records;
  if (longer) {
    records = longer;
    record->handle |= record_count;
    records[record_count++] = record;
  }
  pthread_mutex_unlock(&table);
  return longer;
}

void graphsync_close_record(OpRecord *record) {
  pthread_mutex_lock(&table);
  for (int64_t left = record->calls; left; left--) drop_oldest(record);
  records[record->handle & UINT32_MAX] = NULL;
  pthread_mutex_unlock(&table);
}

bool graphsync_count_update(int64_t handle) {
  pthread_mutex_lock(&table);
  OpRecord *record = find_record(handle);
  if (record) ++*record->updates;
  pthread_mutex_unlock(&table);
  return record;
}

/* Calls */

/* Digests what the workers must agree on in the call's tensors. */
static uint64_t mix_in_arrays(uint64_t tag, Call *call) {
  const OpRecord *record = call->record;
  bool rows_may_differ = record->kind == ALLGATHER || record->kind == ALLTOALL;
  tag = mix(mix(mix(tag, (uint64_t)record->kind), (uint64_t)record->op), (uint64_t)record->divisor);
  const int64_t *shape = call->shapes;
  for (int64_t i = 0; i < call->count; i++, shape += 1 + *shape) {
    call->arrays[i].divisor = record->divisor;
    call->arrays[i].op = record->op;
    tag = mix(mix(tag, (uint64_t)call->arrays[i].type), (uint64_t)*shape);
    for (int64_t axis = rows_may_differ; axis < *shape; axis++) {
      tag = mix(tag, (uint64_t)shape[1 + axis]);
    }
  }
  return tag;
}

int64_t graphsync_post(Call *call, int64_t record_handle) {
  pthread_mutex_lock(&table);
  OpRecord *record = call->record = find_record(record_handle);
  int64_t handle = record ? ++last_handle : 0;
  if (record) {
    const Path *path = record->path;
    uint64_t graph = record->is_named ? 0 : ~(uint64_t)record->graph->number;
    uint64_t key = mix(mix(0, record->place), graph);
    uint64_t tag = mix(mix(mix(key, record->context), record->hint), record->asks_for_check);
    tag = mix(mix(mix(tag, (uint64_t)*record->updates), path->epoch), path->failed_runs);
    record->posts++;
    if (record->graph->step_id != call->step_id) record->graph->run_posts = 0;
    record->graph->step_id = call->step_id, record->graph->run_posts++;
    call->tag = mix_in_arrays(tag, call);
    call->fallback = &path->rendezvous->fallbacks[key % FALLBACK_FLAGS];
    bool can_run = call->step_id > path->epoch_began && graphsync_can_run(call);
    call->state = can_run ? POSTED : FALLEN_BACK;
    call->posted = now();
    call->handle = handle;
    if (record->calls >= MOST_CALLS_OF_AN_OP) drop_oldest(record);
    record->calls++;
    *link_to(handle) = call;
  }
  pthread_mutex_unlock(&table);
  return handle;
}

/* Returns once a run has posted as many calls as the last, or has stopped posting. */
void graphsync_settle(int64_t handle, double step_id) {
  for (int64_t seen = -1, seen_at = 0;; nanosleep(&(struct timespec){0, SETTLE_SLEEP}, NULL)) {
    pthread_mutex_lock(&table);
    OpRecord *record = find_record(handle);
    GraphRecord *graph = record ? record->graph : NULL;
    int64_t posts = graph && graph->step_id == step_id ? graph->run_posts : 0;
    if (posts != seen) seen = posts, seen_at = now();
    bool is_settled = !graph || posts >= graph->expected || now() - seen_at > SETTLE_QUIET;
    if (graph && is_settled && posts < graph->expected) graph->expected = posts;
    pthread_mutex_unlock(&table);
    if (is_settled) return;
  }
}

static Call *hold(int64_t handle) {
  pthread_mutex_lock(&table);
  Call *call = *link_to(handle);
  if (call) call->users++;
  pthread_mutex_unlock(&table);
  return call;
}

Call *graphsync_collect(int64_t handle) {
  pthread_mutex_lock(&table);
  Call **link = link_to(handle);
  Call *call = *link && (*link)->state == DONE && !(*link)->users ? unlink_call(link) : NULL;
  pthread_mutex_unlock(&table);
  return call;
}

/* Rounds */

static int by_tag(const void *a, const void *b) {
  uint64_t first = (*(Call *const *)a)->tag, second = (*(Call *const *)b)->tag;
  return (first > second) - (first < second);
}

/* Holds the posted calls of `mine`'s run. Of too many, all workers take those of the least tags. */
static size_t gather(const Call *mine, Call *posted[static 2 * MOST_TAGS]) {
  size_t count = 0;
  pthread_mutex_lock(&table);
  for (int chain = 0; chain < CHAINS; chain++) {
    for (Call *call = calls[chain]; call; call = call->next) {
      if (call->state != POSTED || call->step_id != mine->step_id) continue;
      if (call->record->path == mine->record->path) posted[count++] = call;
      if (count < 2 * MOST_TAGS) continue;
      qsort(posted, count, sizeof *posted, by_tag);
      count = MOST_TAGS;
    }
  }
  qsort(posted, count, sizeof *posted, by_tag);
  if (count > MOST_TAGS) count = MOST_TAGS;
  for (size_t i = 0; i < count; i++) posted[i]->users++;
  pthread_mutex_unlock(&table);
  return count;
}

/* Calls that moved together each get an equal part of the time. */
static void note_events(Path *path, Call *const *agreed, size_t count, int64_t began) {
  pthread_mutex_lock(&table);
  for (size_t i = 0; path->events && i < count; i++) {
    int64_t part = (now() - began) / (int64_t)(count - i);
    Event event = {agreed[i]->record->handle, agreed[i]->posted, began, began + part};
    path->events[path->event_count++ % path->most_events] = event;
    began += part;
  }
  pthread_mutex_unlock(&table);
}

typedef struct {
  Call *posted[2 * MOST_TAGS], *agreed[MOST_TAGS];
  size_t count, common;
  Offer offer;
} Round;

typedef enum { MISSED, AGREED, MOVED, BROKEN } Outcome;

static Outcome agree_in_memory(Path *path, Round *round, const Call *mine, int64_t deadline) {
  Offer *offer = &round->offer;
  if (!graphsync_agree(&path->group, path->rendezvous, offer, deadline, mine->fallback)) {
    return MISSED;
  }
  for (size_t i = 0; i < round->count && round->common < offer->count; i++) {
    Call *call = round->posted[i];
    if (call->tag == offer->tags[round->common]) round->agreed[round->common++] = call;
  }
  return AGREED;
}

/* Fills `agreed` with this worker's call for each of the offer's tags, and votes. */
static bool cast_vote(Path *path, Round *round, Vote *vote) {
  bool can_carry = true;
  for (size_t number = 0, i = 0; number < round->offer.count; number++) {
    uint64_t tag = round->offer.tags[number];
    while (i < round->count && round->posted[i]->tag < tag) i++;
    bool has = i < round->count && round->posted[i]->tag == tag;
    round->agreed[number] = has ? round->posted[i++] : NULL;
    vote->lacking[number / 64] |= (uint64_t)!has << number % 64;
    can_carry &= has && round->agreed[number]->record->kind == ALLREDUCE;
  }
  Array *arrays = NULL;
  int64_t length = 0;
  bool fine =
      !can_carry || graphsync_list_arrays(round->agreed, round->offer.count, &arrays, &length);
  fine = fine && !graphsync_mpi_vote(&path->group, vote, arrays, length);
  free(arrays);
  return fine;
}

static Outcome agree_over_mpi(Path *path, Round *round, int64_t deadline) {
  for (;;) {
    uint64_t stamp = UINT64_C(1) << path->engine_rounds % 64;
    Vote vote = {0};
    if (!graphsync_mpi_arrive(&path->group, &round->offer, deadline, stamp)) return MISSED;
    if (!cast_vote(path, round, &vote)) return BROKEN;
    if (vote.withdrawn & stamp) return MISSED;
    if (vote.withdrawn) continue; /* That was for a call that the engine has since run. */
    for (size_t number = 0; number < round->offer.count; number++) {
      bool is_lacking = vote.lacking[number / 64] >> number % 64 & 1;
      if (!is_lacking) round->agreed[round->common++] = round->agreed[number];
    }
    return vote.is_sent_apart ? AGREED : MOVED;
  }
}

/* Returns how many calls were run, or -1 if there was no round. */
static int64_t join_round(const Call *mine, int64_t deadline) {
  static Round round;
  Path *path = mine->record->path;
  round.count = round.offer.count = gather(mine, round.posted), round.common = 0;
  for (size_t i = 0; i < round.count; i++) round.offer.tags[i] = round.posted[i]->tag;
  Outcome outcome = path->group.network ? agree_over_mpi(path, &round, deadline)
                                        : agree_in_memory(path, &round, mine, deadline);
  int64_t began = now();
  if (outcome == AGREED && round.common &&
      !graphsync_run(&path->group, round.agreed, round.common)) {
    outcome = BROKEN;
  }
  if (outcome == BROKEN) {
    path->broken = true; /* Python fails the job, so what is half done is never used. */
    atomic_store(&path->rendezvous->closed, true);
    for (size_t i = 0; i < round.common; i++) round.agreed[i]->is_lost = true;
    round.common = 0;
  }
  note_events(path, round.agreed, round.common, began);
  pthread_mutex_lock(&table);
  for (size_t i = 0; i < round.common; i++) round.agreed[i]->state = DONE;
  for (size_t i = 0; i < round.count; i++) round.posted[i]->users--;
  pthread_mutex_unlock(&table);
  return outcome == MISSED ? -1 : (int64_t)round.common;
}

bool graphsync_wait(int64_t handle) {
  Call *call = hold(handle);
  if (!call) return false;
  OpRecord *record = call->record;
  const Path *path = record->path;
  pthread_mutex_lock(&table);
  /* Nothing tells which of two threads' calls a peer's belongs to. Python refuses both. */
  if (record->waiters++) record->overlapped = *call->fallback = true;
  pthread_mutex_unlock(&table);
  bool is_out_of_order = false;
  if (call->state == POSTED) {
    static int64_t last_run; /* Time that another thread spends moving data is no waiting. */
    int64_t began = now();
    pthread_mutex_lock(&turn);
    /* After one fruitless round, other threads may have posted what was missing. */
    for (int fruitless = 0; call->state == POSTED;) {
      bool hopeless = fruitless == 2 || *call->fallback || path->rendezvous->closed ||
                      path->awaited[record->place % FALLBACK_FLAGS];
      is_out_of_order |= fruitless == 2;
      int64_t deadline = (began > last_run ? began : last_run) + WAIT_FOR_PEERS;
      int64_t run = hopeless ? -1 : join_round(call, deadline);
      fruitless = run ? 0 : fruitless + 1;
      if (run > 0) last_run = now();
      if (run >= 0) continue;
      call->state = FALLEN_BACK;
      *call->fallback = true; /* Peers that share the memory follow at once. */
    }
    pthread_mutex_unlock(&turn);
  }
  bool is_done = call->state == DONE;
  pthread_mutex_lock(&table);
  if (is_out_of_order) record->graph->expected = INT64_MAX;
  record->waiters--;
  call->users--;
  pthread_mutex_unlock(&table);
  return is_done;
}

/* For Python */

/* The call, or NULL. An allreduce has each array's values in its `out`. */
Call *graphsync_begin_fallback(int64_t handle) {
  Call *call = hold(handle);
  if (!call || call->record->kind != ALLREDUCE) return call;
  if (!graphsync_find_room(call)) {
    call->users--;
    return NULL;
  }
  for (int64_t i = 0; i < call->count; i++) {
    const Array *array = &call->arrays[i];
    if (array->out != array->source) memcpy(array->out, array->source, (size_t)array->bytes);
  }
  return call;
}

/* A transfer that has failed may leave MPI writing to the tensors: then they are lost. */
void graphsync_end_fallback(Call *call, int code, const char *message, bool is_lost) {
  *call->fallback = false;
  pthread_mutex_lock(&table);
  call->state = DONE;
  call->code = code, call->message = code ? strdup(message) : NULL;
  call->is_lost |= is_lost;
  call->users--;
  pthread_mutex_unlock(&table);
}

void graphsync_record_events(Path *path, Event *events, int64_t most_events) {
  pthread_mutex_lock(&table);
  path->events = events, path->most_events = most_events, path->event_count = 0;
  pthread_mutex_unlock(&table);
}

/* From now on, what earlier runs post falls back; and what they have posted pairs with
 * nothing from a later run. */
void graphsync_begin_epoch(Path *path, double time) {
  pthread_mutex_lock(&table);
  path->epoch++;
  path->epoch_began = time;
  for (int64_t i = 0; i < record_count; i++) {
    if (records[i] && records[i]->path == path) records[i]->overlapped = false;
  }
  pthread_mutex_unlock(&table);
}

void graphsync_set_failed_runs(Path *path, uint64_t count) {
  pthread_mutex_lock(&table);
  path->failed_runs = count;
  pthread_mutex_unlock(&table);
}

void graphsync_close_path(Path *path) { atomic_store(&path->rendezvous->closed, true); }

int64_t graphsync_rendezvous_bytes(int64_t size) {
  return (int64_t)(sizeof(Rendezvous) + (size_t)size * 2 * sizeof(Offer));
}
