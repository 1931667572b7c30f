/* Has several processes meet and sum, with random lengths and delays, and checks every result.
 * Usage: library_soak WORKERS STEPS */
#include "../../graphsync/native/c/rendezvous.c"
#include "../../graphsync/native/c/sum.c"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { SHARE = 128, AREA = 4096 };

static int give_up(int naps) { return naps > 400; }

static void put(char *array, int64_t type, int64_t i, float value) {
  if (type == FLOAT32) ((float *)array)[i] = value;
  if (type == FLOAT64) ((double *)array)[i] = value;
  if (type == FLOAT16) ((uint16_t *)array)[i] = to_float16(value);
  if (type == BFLOAT16) ((uint16_t *)array)[i] = to_bfloat16(value);
}

/* Some wait so briefly that they withdraw just as the last arrives. */
static bool meets_rightly(const Group *group, Rendezvous *rendezvous, uint64_t number, unsigned *own) {
  static Offer offer;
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
    arrays[k] = (Array){source, out, (int64_t)bytes, type, group->size};
  }
  bool right = !graphsync_sum(group, arrays, length);
  for (int k = 0; k < length; k++) {
    right &= !memcmp(arrays[k].out, wanted[k], (size_t)arrays[k].bytes);
    if (arrays[k].out != arrays[k].source) free(arrays[k].out);
    free((char *)arrays[k].source);
    free(wanted[k]);
  }
  return right;
}

static int work(Group group, Rendezvous *rendezvous, long steps) {
  unsigned common = 1, own = (unsigned)group.rank;
  for (long number = 0; number < steps; number++) {
    if (rand_r(&own) % 2000 == 0) usleep((unsigned)rand_r(&own) % 1000);
    bool meets = rand_r(&common) % 2; /* Sums also follow one another directly. */
    if ((meets && !meets_rightly(&group, rendezvous, (uint64_t)number, &own)) ||
        !sums_rightly(&group, number, &common, &own)) {
      fprintf(stderr, "worker %d is wrong at step %ld\n", (int)group.rank, number);
      return 1;
    }
  }
  return 0;
}

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  int size = atoi(argv[1]), failed = 0, status;
  size_t bytes = (size_t)size * (AREA + 2 * sizeof(Offer)) + sizeof(Rendezvous);
  char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Group group = {memory, AREA, SHARE * size, AREA - 64, SHARE, 0, size, 20000, 0, give_up};
  for (int rank = 0; rank < size; rank++) {
    atomic_store(&progress_of(&group, rank)->value, UINT32_MAX - 100); /* It will wrap round. */
  }
  for (; group.rank < size; group.rank++) {
    if (!fork()) return work(group, (Rendezvous *)(memory + size * AREA), atol(argv[2]));
  }
  while (wait(&status) > 0) failed |= status;
  puts(failed ? "failed" : "all sums are right");
  return failed != 0;
}
