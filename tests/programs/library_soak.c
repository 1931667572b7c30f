/* Has several workers agree and reduce, with random lengths and delays, and checks every result.
 * They are threads, so that ThreadSanitizer sees the memory that they share.
 * Usage: library_soak WORKERS STEPS */
#include "../../graphsync/native/c/arithmetic.c"
#include "../../graphsync/native/c/rendezvous.c"
#include "../../graphsync/native/c/shm.c"

#include <pthread.h>
#include <stdio.h>

enum { SHARE = 128, AREA = 4096 };

static Rendezvous *shared_rendezvous;
static long steps;

static int give_up(int naps) { return naps > 400; }

static void put(char *array, int64_t type, int64_t i, float value) {
  if (type == FLOAT32) ((float *)array)[i] = value;
  if (type == FLOAT64) ((double *)array)[i] = value;
  if (type == FLOAT16) ((uint16_t *)array)[i] = to_float16(value);
  if (type == BFLOAT16) ((uint16_t *)array)[i] = to_bfloat16(value);
}

/* Some wait so briefly that they withdraw just as the last arrives. */
static bool meets_rightly(const Group *group, Rendezvous *rendezvous, uint64_t number,
                          unsigned *own) {
  Offer offer;
  const _Atomic bool never = false;
  for (int64_t began = now(); now() - began < INT64_C(20000) * MILLISECOND;) {
    offer.count = 3;
    offer.tags[0] = 8 * number;
    offer.tags[1] = 8 * number + 1 + (uint64_t)group->rank;
    offer.tags[2] = 8 * number + 7;
    int64_t wait = rand_r(own) % 2 ? rand_r(own) % 2000 : MILLISECOND;
    if (graphsync_agree(group, rendezvous, &offer, now() + wait, &never)) {
      return offer.count == 2 && offer.tags[0] == 8 * number && offer.tags[1] == 8 * number + 7;
    }
  }
  return false;
}

static bool sums_rightly(Group *group, long number, unsigned *common, unsigned *own) {
  const int types[] = {FLOAT32, FLOAT64, FLOAT16, BFLOAT16};
  Array arrays[3];
  char *wanted[3];
  int length = 1 + rand_r(common) % 3;
  for (int k = 0; k < length; k++) {
    int type = types[rand_r(common) % 4];
    int64_t count = rand_r(common) % (number % 64 ? 12 : 700);
    size_t bytes = (size_t)count * (type == FLOAT32 ? 4 : type == FLOAT64 ? 8 : 2);
    /* Blocks of the exact size, so that the sanitizer sees a byte too many. */
    char *source = malloc(bytes), *out = rand_r(own) % 2 ? source : malloc(bytes);
    wanted[k] = malloc(bytes);
    for (int64_t i = 0; i < count; i++) {
      put(source, type, i, (float)((number + i + k) % 50 + 2 * group->rank));
      put(wanted[k], type, i, (float)((number + i + k) % 50 + group->size - 1));
    }
    arrays[k] = (Array){source, out, (int64_t)bytes, type, group->size, SUM};
  }
  bool right = !graphsync_shm_reduce(group, arrays, length);
  for (int k = 0; k < length; k++) {
    right &= !memcmp(arrays[k].out, wanted[k], (size_t)arrays[k].bytes);
    if (arrays[k].out != arrays[k].source) free(arrays[k].out);
    free((char *)arrays[k].source);
    free(wanted[k]);
  }
  return right;
}

/* Worker r sends worker s a number of bytes that depends on both, and that are all alike. */
static bool exchanges_rightly(Group *group, unsigned *common) {
  int64_t size = group->size, me = group->rank, scale = rand_r(common) % 40;
  int64_t sent[size], received[size], all_sent = 0, all_received = 0;
  for (int64_t rank = 0; rank < size; rank++) {
    all_sent += sent[rank] = scale * (me + 2 * rank);
    all_received += received[rank] = scale * (rank + 2 * me);
  }
  char *source = malloc((size_t)all_sent), *out = malloc((size_t)all_received), *at = source;
  for (int64_t rank = 0; rank < size; at += sent[rank++]) {
    memset(at, (int)(scale + 8 * me + rank), (size_t)sent[rank]);
  }
  bool right =
      !graphsync_shm_exchange(group, (Exchange){source, out, sent, received, 3 * scale * size});
  at = out;
  for (int64_t rank = 0; rank < size; rank++) {
    for (int64_t i = 0; i < received[rank]; i++) right &= *at++ == (char)(scale + 8 * rank + me);
  }
  free(source);
  free(out);
  return right;
}

static void *work(void *given) {
  Group *group = given;
  unsigned common = 1, own = (unsigned)group->rank;
  for (long number = 0; number < steps; number++) {
    if (rand_r(&own) % 2000 == 0) usleep((unsigned)rand_r(&own) % 1000);
    int kind = rand_r(&common) % 8; /* Transfers also follow one another directly. */
    if ((kind % 2 && !meets_rightly(group, shared_rendezvous, (uint64_t)number, &own)) ||
        !(kind < 2 ? exchanges_rightly(group, &common)
                   : sums_rightly(group, number, &common, &own))) {
      fprintf(stderr, "worker %d is wrong at step %ld\n", (int)group->rank, number);
      exit(1);
    }
  }
  return NULL;
}

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  int size = atoi(argv[1]);
  size_t bytes = (size_t)size * (AREA + 2 * sizeof(Offer)) + sizeof(Rendezvous);
  char *memory = memset(aligned_alloc(CACHE_LINE, bytes), 0, bytes);
  shared_rendezvous = (Rendezvous *)(memory + size * AREA);
  steps = atol(argv[2]);
  Group groups[size];
  pthread_t threads[size];
  for (int rank = 0; rank < size; rank++) {
    groups[rank] =
        (Group){memory, AREA, SHARE * size, AREA - 64, SHARE, rank, size, 20000, 0, give_up, NULL};
    atomic_store(&progress_of(&groups[rank], rank)->value,
                 UINT32_MAX - 100); /* It will wrap round. */
  }
  for (int rank = 0; rank < size; rank++) pthread_create(&threads[rank], NULL, work, &groups[rank]);
  for (int rank = 0; rank < size; rank++) pthread_join(threads[rank], NULL);
  free(memory);
  puts("all results are right");
}
