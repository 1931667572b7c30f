/* The native path: allreduces that are agreed on and summed with no call into Python.
 *
 * An execution of an allreduce is a call. Each round at the rendezvous sums every call that all
 * workers have posted, so the order in which they were posted does not matter. A call that finds
 * no partners in time falls back to Python's engine, which can wait without a thread
 * and explain what is wrong. So nothing here has to diagnose anything.
 */
#include "graphsync.h"

#include <pthread.h>
#include <stdlib.h>

enum { CHAINS = 256, MOST_CALLS_OF_AN_OP = 16, WAIT_FOR_PEERS = 20 * MILLISECOND };

/* `table` guards what follows it, and is held briefly. One thread at a time has the `turn` to
 * go to the rendezvous; only that thread changes a call from POSTED. */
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
  OpRecord **longer = realloc(records, (size_t)(record_count + 1) * sizeof *records);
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

int64_t graphsync_post(Call *call, int64_t record_handle) {
  pthread_mutex_lock(&table);
  OpRecord *record = call->record = find_record(record_handle);
  int64_t handle = record ? ++last_handle : 0;
  if (record) {
    uint64_t key = mix(mix(0, record->place), record->is_named ? 0 : ~(uint64_t)record->graph->number);
    uint64_t tag = mix(mix(mix(key, record->context), record->hint), record->checksum);
    tag = mix(mix(mix(tag, (uint64_t)*record->updates), record->path->epoch), record->path->failed_runs);
    record->posts++;
    record->graph->posts++;
    for (int64_t i = 0; i < call->count; i++) {
      call->arrays[i].divisor = record->divisor;
      tag = mix(mix(tag, (uint64_t)call->arrays[i].type), (uint64_t)record->divisor);
    }
    for (int64_t i = 0; i < call->shapes_length; i++) tag = mix(tag, (uint64_t)call->shapes[i]);
    call->tag = tag;
    call->fallback = &record->path->rendezvous->fallbacks[key % FALLBACK_FLAGS];
    call->state = call->step_id > record->path->epoch_began ? POSTED : FALLEN_BACK;
    call->posted = now();
    call->handle = handle;
    if (record->calls >= MOST_CALLS_OF_AN_OP) drop_oldest(record);
    record->calls++;
    *link_to(handle) = call;
  }
  pthread_mutex_unlock(&table);
  return handle;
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
  Call *call = *link && (*link)->state == SUMMED && !(*link)->users ? unlink_call(link) : NULL;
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

static bool sum_calls(Path *path, Call *const *agreed, size_t count) {
  int64_t began = now(), length = 0;
  for (size_t i = 0; i < count; i++) length += agreed[i]->count;
  Array *arrays = malloc((size_t)length * sizeof *arrays), *end = arrays;
  bool fine = arrays;
  for (size_t i = 0; fine && i < count; i++) {
    fine = graphsync_find_room(agreed[i]);
    end = mempcpy(end, agreed[i]->arrays, (size_t)agreed[i]->count * sizeof *arrays);
  }
  fine = fine && !graphsync_sum(&path->group, arrays, length);
  free(arrays);
  if (fine && path->events) {
    /* Calls that moved together each get an equal part of the time. */
    int64_t part = (now() - began) / (int64_t)count;
    for (size_t i = 0; i < count; i++, began += part) {
      Event event = {agreed[i]->record->handle, agreed[i]->posted, began, began + part};
      path->events[path->event_count++ % path->most_events] = event;
    }
  }
  return fine;
}

/* Returns how many calls were summed, or -1 if there was no round. */
static int64_t join_round(const Call *mine, int64_t deadline) {
  static Call *posted[2 * MOST_TAGS], *agreed[MOST_TAGS];
  static Offer offer;
  Path *path = mine->record->path;
  size_t count = offer.count = gather(mine, posted), common = 0;
  for (size_t i = 0; i < count; i++) offer.tags[i] = posted[i]->tag;
  bool met = graphsync_agree(&path->group, path->rendezvous, &offer, deadline, mine->fallback);
  for (size_t i = 0; met && i < count && common < offer.count; i++) {
    if (posted[i]->tag == offer.tags[common]) agreed[common++] = posted[i];
  }
  if (common && !sum_calls(path, agreed, common)) {
    path->broken = true; /* Python fails the job, so what is half summed is never used. */
    atomic_store(&path->rendezvous->closed, true);
    common = 0;
  }
  pthread_mutex_lock(&table);
  for (size_t i = 0; i < common; i++) agreed[i]->state = SUMMED;
  for (size_t i = 0; i < count; i++) posted[i]->users--;
  pthread_mutex_unlock(&table);
  return met ? (int64_t)common : -1;
}

bool graphsync_wait(int64_t handle) {
  Call *call = hold(handle);
  if (!call) return false;
  OpRecord *record = call->record;
  pthread_mutex_lock(&table);
  /* Nothing tells which of two threads' calls a peer's belongs to. Python refuses both. */
  if (record->waiters++) record->overlapped = *call->fallback = true;
  pthread_mutex_unlock(&table);
  if (call->state == POSTED) {
    int64_t deadline = now() + WAIT_FOR_PEERS;
    pthread_mutex_lock(&turn);
    /* After one fruitless round, other threads may have posted what was missing. */
    for (int fruitless = 0; call->state == POSTED;) {
      bool hopeless = fruitless == 2 || *call->fallback || record->path->rendezvous->closed;
      int64_t summed = hopeless ? -1 : join_round(call, deadline);
      fruitless = summed ? 0 : fruitless + 1;
      if (summed > 0) deadline = now() + WAIT_FOR_PEERS;
      if (summed >= 0) continue;
      call->state = FALLEN_BACK;
      *call->fallback = true; /* The peers follow at once. */
    }
    pthread_mutex_unlock(&turn);
  }
  bool summed = call->state == SUMMED;
  pthread_mutex_lock(&table);
  record->waiters -= summed; /* Otherwise it waits on, in Python. */
  call->users--;
  pthread_mutex_unlock(&table);
  return summed;
}

/* For Python */

/* The call, with each array's values in its `out`; or NULL. */
Call *graphsync_begin_fallback(int64_t handle) {
  Call *call = hold(handle);
  if (call && !graphsync_find_room(call)) {
    call->users--;
    return NULL;
  }
  for (int64_t i = 0; call && i < call->count; i++) {
    const Array *array = &call->arrays[i];
    if (array->out != array->source) memcpy(array->out, array->source, (size_t)array->bytes);
  }
  return call;
}

void graphsync_end_fallback(Call *call, bool summed) {
  *call->fallback = false;
  pthread_mutex_lock(&table);
  call->state = SUMMED;
  call->record->waiters--;
  call->users--;
  if (!summed) graphsync_free_call(unlink_call(link_to(call->handle)));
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
