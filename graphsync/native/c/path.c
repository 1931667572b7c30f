/* The express lane: allreduces that are agreed on and summed with no call into Python.
 *
 * An execution of an allreduce is a call. Each meeting at the door sums every call that all
 * workers have posted, so the order in which they were posted does not matter. A call that finds
 * no partners in time takes the detour through Python's engine, which can wait without a thread
 * and explain what is wrong. So nothing here has to diagnose anything.
 */
#include "graphsync.h"

#include <pthread.h>
#include <stdlib.h>

enum { CHAINS = 256, MOST_CALLS_OF_A_SITE = 16, PATIENCE = 20 * MILLISECOND };

/* `table` guards what follows it, and is held briefly. One thread at a time has the `turn` to
 * go to the door; only that thread changes a call from POSTED. */
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER, table = PTHREAD_MUTEX_INITIALIZER;
static Call *calls[CHAINS];
static Site **sites;
static int64_t site_count, last_ticket;

static uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * UINT64_C(0x9E3779B97F4A7C15);
  hash = (hash ^ hash >> 32) * UINT64_C(0xD6E8FEB86659FD93);
  return (hash ^ hash >> 29) + 1;
}

static Site *find_site(int64_t handle) {
  int64_t index = handle & UINT32_MAX;
  return index < site_count && sites[index] && sites[index]->handle == handle ? sites[index] : NULL;
}

static Call **link_to(int64_t ticket) {
  Call **link = &calls[(uint64_t)ticket % CHAINS];
  while (*link && (*link)->ticket != ticket) link = &(*link)->next;
  return link;
}

static Call *unlink_call(Call **link) {
  Call *call = *link;
  *link = call->next;
  call->site->calls--;
  return call;
}

/* A run that has failed elsewhere never comes for its results. */
static void drop_oldest(const Site *site) {
  Call **oldest = NULL;
  for (int chain = 0; chain < CHAINS; chain++) {
    for (Call **link = &calls[chain]; *link; link = &(*link)->next) {
      if ((*link)->site != site || (*link)->users) continue;
      if (!oldest || (*link)->ticket < (*oldest)->ticket) oldest = link;
    }
  }
  if (oldest) graphsync_free_call(unlink_call(oldest));
}

/* Sites */

bool graphsync_open_site(Site *site) {
  pthread_mutex_lock(&table);
  Site **longer = realloc(sites, (size_t)(site_count + 1) * sizeof *sites);
  if (longer) {
    sites = longer;
    site->handle |= site_count;
    sites[site_count++] = site;
  }
  pthread_mutex_unlock(&table);
  return longer;
}

void graphsync_close_site(Site *site) {
  pthread_mutex_lock(&table);
  for (int64_t left = site->calls; left; left--) drop_oldest(site);
  sites[site->handle & UINT32_MAX] = NULL;
  pthread_mutex_unlock(&table);
}

bool graphsync_count_update(int64_t handle) {
  pthread_mutex_lock(&table);
  Site *site = find_site(handle);
  if (site) ++*site->updates;
  pthread_mutex_unlock(&table);
  return site;
}

/* Calls */

int64_t graphsync_post(Call *call, int64_t handle) {
  pthread_mutex_lock(&table);
  Site *site = call->site = find_site(handle);
  int64_t ticket = site ? ++last_ticket : 0;
  if (site) {
    uint64_t key = mix(mix(0, site->place), (uint64_t)*site->graph);
    uint64_t tag = mix(mix(mix(key, site->context), (uint64_t)*site->updates), site->lane->epoch);
    for (int64_t i = 0; i < call->count; i++) {
      call->arrays[i].divisor = site->divisor;
      tag = mix(mix(tag, (uint64_t)call->arrays[i].type), (uint64_t)site->divisor);
    }
    for (int64_t i = 0; i < call->shapes_length; i++) tag = mix(tag, (uint64_t)call->shapes[i]);
    call->tag = tag;
    call->detour = &site->lane->door->detours[key % DETOUR_FLAGS];
    call->state = call->run > site->lane->epoch_began ? POSTED : DETOURED;
    call->posted = now();
    call->ticket = ticket;
    if (site->calls >= MOST_CALLS_OF_A_SITE) drop_oldest(site);
    site->calls++;
    *link_to(ticket) = call;
  }
  pthread_mutex_unlock(&table);
  return ticket;
}

static Call *hold(int64_t ticket) {
  pthread_mutex_lock(&table);
  Call *call = *link_to(ticket);
  if (call) call->users++;
  pthread_mutex_unlock(&table);
  return call;
}

Call *graphsync_collect(int64_t ticket) {
  pthread_mutex_lock(&table);
  Call **link = link_to(ticket);
  Call *call = *link && (*link)->state == SUMMED && !(*link)->users ? unlink_call(link) : NULL;
  pthread_mutex_unlock(&table);
  return call;
}

/* Meetings */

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
      if (call->state != POSTED || call->run != mine->run) continue;
      if (call->site->lane == mine->site->lane) posted[count++] = call;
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

static bool sum_calls(Lane *lane, Call *const *agreed, size_t count) {
  int64_t began = now(), length = 0;
  for (size_t i = 0; i < count; i++) length += agreed[i]->count;
  Array *arrays = malloc((size_t)length * sizeof *arrays), *end = arrays;
  bool fine = arrays;
  for (size_t i = 0; fine && i < count; i++) {
    fine = graphsync_find_room(agreed[i]);
    end = mempcpy(end, agreed[i]->arrays, (size_t)agreed[i]->count * sizeof *arrays);
  }
  fine = fine && !graphsync_sum(&lane->group, arrays, length);
  free(arrays);
  if (fine && lane->events) {
    /* Calls that moved together each get an equal part of the time. */
    int64_t part = (now() - began) / (int64_t)count;
    for (size_t i = 0; i < count; i++, began += part) {
      Event event = {agreed[i]->site->handle, agreed[i]->posted, began, began + part};
      lane->events[lane->event_count++ % lane->most_events] = event;
    }
  }
  return fine;
}

/* Returns how many calls were summed, or -1 if there was no meeting. */
static int64_t go_to_the_door(const Call *mine, int64_t deadline) {
  static Call *posted[2 * MOST_TAGS], *agreed[MOST_TAGS];
  static Offer offer;
  Lane *lane = mine->site->lane;
  size_t count = offer.count = gather(mine, posted), common = 0;
  for (size_t i = 0; i < count; i++) offer.tags[i] = posted[i]->tag;
  bool met = graphsync_meet(&lane->group, lane->door, &offer, deadline, mine->detour);
  for (size_t i = 0; met && i < count && common < offer.count; i++) {
    if (posted[i]->tag == offer.tags[common]) agreed[common++] = posted[i];
  }
  if (common && !sum_calls(lane, agreed, common)) {
    lane->broken = true; /* Python fails the job, so what is half summed is never used. */
    atomic_store(&lane->door->closed, true);
    common = 0;
  }
  pthread_mutex_lock(&table);
  for (size_t i = 0; i < common; i++) agreed[i]->state = SUMMED;
  for (size_t i = 0; i < count; i++) posted[i]->users--;
  pthread_mutex_unlock(&table);
  return met ? (int64_t)common : -1;
}

bool graphsync_attend(int64_t ticket) {
  Call *call = hold(ticket);
  if (!call) return false;
  if (call->state == POSTED) {
    int64_t deadline = now() + PATIENCE;
    pthread_mutex_lock(&turn);
    /* After one fruitless meeting, other threads may have posted what was missing. */
    for (int fruitless = 0; call->state == POSTED;) {
      bool hopeless = fruitless == 2 || *call->detour || call->site->lane->door->closed;
      int64_t summed = hopeless ? -1 : go_to_the_door(call, deadline);
      fruitless = summed ? 0 : fruitless + 1;
      if (summed > 0) deadline = now() + PATIENCE;
      if (summed >= 0) continue;
      call->state = DETOURED;
      *call->detour = true; /* The peers follow at once. */
    }
    pthread_mutex_unlock(&turn);
  }
  bool summed = call->state == SUMMED;
  call->users--;
  return summed;
}

/* For Python */

/* The call, with each array's values in its `out`; or NULL. */
Call *graphsync_begin_detour(int64_t ticket) {
  Call *call = hold(ticket);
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

void graphsync_end_detour(Call *call, bool summed) {
  *call->detour = false;
  pthread_mutex_lock(&table);
  call->state = SUMMED;
  call->users--;
  if (!summed) graphsync_free_call(unlink_call(link_to(call->ticket)));
  pthread_mutex_unlock(&table);
}

/* From now on, what earlier runs post takes the detour; and what they have posted pairs with
 * nothing from a later run. */
void graphsync_begin_epoch(Lane *lane, double time) {
  pthread_mutex_lock(&table);
  lane->epoch++;
  lane->epoch_began = time;
  pthread_mutex_unlock(&table);
}

void graphsync_close_lane(Lane *lane) { atomic_store(&lane->door->closed, true); }

int64_t graphsync_door_bytes(int64_t size) {
  return (int64_t)(sizeof(Door) + (size_t)size * 2 * sizeof(Offer));
}
