/* Runs the kernel in several processes, with random lengths and delays, and checks every sum.
 * Usage: kernel_soak WORKERS STEPS */
#include "../../graphsync/transport/kernel.c"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { SHARE = 128, AREA = 4096 };

static int naps;
static int give_up(void) { return ++naps > 400; }

static void put(char *array, int type, int64_t i, float value) {
  if (type == FLOAT32) ((float *)array)[i] = value;
  if (type == FLOAT64) ((double *)array)[i] = value;
  if (type == FLOAT16) ((uint16_t *)array)[i] = to_float16(value);
  if (type == BFLOAT16) ((uint16_t *)array)[i] = to_bfloat16(value);
}

static int work(Group group, long steps) {
  unsigned common = 1, own = (unsigned)group.rank;
  for (long number = 0; number < steps; number++) {
    int type = rand_r(&common) % 4;
    int64_t count = rand_r(&common) % (number % 64 ? 12 : 700);
    size_t bytes = (size_t)count * (type == FLOAT32 ? 4 : type == FLOAT64 ? 8 : 2);
    /* Blocks of the exact size, so that the sanitizer sees a byte too many. */
    char *source = malloc(bytes), *wanted = malloc(bytes);
    char *out = rand_r(&own) % 2 ? source : malloc(bytes);
    for (int64_t i = 0; i < count; i++) {
      put(source, type, i, (float)((number + i) % 50 + 2 * group.rank));
      put(wanted, type, i, (float)((number + i) % 50 + group.size - 1));
    }
    if (rand_r(&own) % 2000 == 0) usleep((unsigned)rand_r(&own) % 1000);
    Array array = {source, out, (int64_t)bytes};
    naps = 0;
    if (graphsync_sum(&group, &array, 1, type, group.size) || memcmp(out, wanted, bytes)) {
      fprintf(stderr, "worker %d is wrong at step %ld\n", (int)group.rank, number);
      return 1;
    }
    if (out != source) free(out);
    free(source);
    free(wanted);
  }
  return 0;
}

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  int size = atoi(argv[1]), failed = 0, status;
  char *memory =
      mmap(NULL, (size_t)size * AREA, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Group group = {memory, AREA, SHARE * size, AREA - 64, SHARE, 0, size, 20000, 0, give_up};
  for (int rank = 0; rank < size; rank++) {
    atomic_store(&progress_of(&group, rank)->steps, UINT32_MAX - 100); /* It will wrap round. */
  }
  for (; group.rank < size; group.rank++) {
    if (!fork()) return work(group, atol(argv[2]));
  }
  while (wait(&status) > 0) failed |= status;
  puts(failed ? "failed" : "all sums are right");
  return failed != 0;
}
