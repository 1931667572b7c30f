/* A mock libcuda.so.1. A stream is a thread with a queue, and a card's memory is the host's. */
#define _GNU_SOURCE
#include "mock.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <sys/mman.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE = 100, INVALID_DEVICE };
enum { INVALID_CONTEXT = 201, NOT_READY = 600, MAX_CARDS = 16, HOST = -1, GRAIN = 1 << 16 };

typedef struct Task {
  struct Task *next;
  void (*run)(void *);
  void *argument;
} Task;
typedef struct {
  int card;
  bool active;
  size_t used;
  Stream *null_stream;
} Context;
typedef struct Block {
  struct Block *next;
  char *start;
  size_t bytes;
  Context *owner;
} Block;
struct Stream {
  Stream *next;
  Context *context;
  Task *first, **last;
  uint64_t given, done;
};
struct Event {
  Stream *stream;
  uint64_t position;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static Context contexts[MAX_CARDS];
static int visible = -1; /* Until cuInit. */
static Block *blocks;    /* One with no owner is pinned host memory. */
static Stream *streams;
static __thread Context *stack[64];
static __thread int depth;

#define LOCKED(...)              \
  do {                           \
    pthread_mutex_lock(&lock);   \
    __VA_ARGS__;                 \
    pthread_mutex_unlock(&lock); \
  } while (0)
#define CURRENT stack[depth]
#define NEED_CONTEXT \
  if (!CURRENT) return INVALID_CONTEXT
#define NEED_DEVICE(d) \
  if (d < 0 || d >= visible) return visible < 0 ? NOT_INITIALIZED : INVALID_DEVICE
#define COPY_OF(value) memcpy(malloc(sizeof(value)), &(value), sizeof(value))

long mock_setting(const char *name, long otherwise) {
  return getenv(name) ? atol(getenv(name)) : otherwise;
}

void mock_log(const char *format, ...) {
  const char *path = getenv("MOCK_GPU_LOG");
  int file = path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600) : -1;
  if (file < 0) return;
  char line[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  dprintf(file, "%s pid=%d\n", line, getpid());
  close(file);
}

void mock_die(const char *format, ...) {
  char line[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  fprintf(stderr, "MOCK GPU FAULT: %s\n", line);
  _exit(70);
}

/* Devices and contexts. */

static size_t card_bytes(void) { return (size_t)mock_setting("MOCK_GPU_MB", 512) << 20; }

static void find_cards(void) {
  long cards = mock_setting("MOCK_GPU_CARDS", 2);
  if (cards > MAX_CARDS) mock_die("at most %d cards can be simulated", MAX_CARDS);
  char *list = getenv("CUDA_VISIBLE_DEVICES"), *end;
  mock_log("cuInit visible=%s", list ? list : "all");
  int count = 0;
  for (; !list && count < cards; count++) contexts[count].card = count;
  for (; list && count < cards; list = *end == ',' ? end + 1 : NULL) {
    long card = strtol(list, &end, 10);
    if (end == list || card < 0 || card >= cards) break; /* A bad entry ends the list. */
    contexts[count++].card = (int)card;
  }
  visible = count;
}

int cuInit(unsigned flags) {
  LOCKED(if (visible < 0) find_cards());
  return visible ? OK : NO_DEVICE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  /* By CUdevice_attribute. Roughly an A100. */
  static const int values[] = {
      [1] = 1024,       /* Threads in a block. */
      [2] = 1024,       /* A block's x, */
      [3] = 1024,       /* y, */
      [4] = 64,         /* and z. */
      [5] = INT32_MAX,  /* A grid's x, */
      [6] = 65535,      /* y, */
      [7] = 65535,      /* and z. */
      [8] = 49152,      /* Shared memory of a block. */
      [9] = 65536,      /* Constant memory. */
      [10] = 32,        /* Warp size. */
      [11] = INT32_MAX, /* Pitch. */
      [12] = 65536,     /* Registers of a block. */
      [13] = 1410000,   /* Clock rate. */
      [16] = 108,       /* Multiprocessors. */
      [36] = 1215000,   /* Memory clock rate. */
      [37] = 5120,      /* Bus width. */
      [38] = 40 << 20,  /* L2 cache. */
      [39] = 2048,      /* Threads of a multiprocessor. */
      [41] = 1,         /* Unified addressing. */
      [75] = 8,         /* Compute capability 8.0. */
      [81] = 167936,    /* Shared memory of a multiprocessor. */
      [82] = 65536,     /* Registers of a multiprocessor. */
      [97] = 166912,    /* Shared memory that a block may opt in to. */
      [102] = 1,        /* Virtual memory management. */
      [106] = 32,       /* Blocks of a multiprocessor. */
  };
  NEED_DEVICE(device);
  *value = attribute < (int)(sizeof values / sizeof *values) ? values[attribute] : 0;
  return OK;
}

int cuDriverGetVersion(int *version) { return *version = 12050, OK; }
int cuGetErrorName(int error, const char **text) {
  return asprintf((char **)text, "mock CUDA error %d", error) < 0;
}
int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }
int cuDeviceGetCount(int *count) { return visible < 0 ? NOT_INITIALIZED : (*count = visible, OK); }
int cuDeviceGet(int *device, int d) {
  NEED_DEVICE(d);
  return *device = d, OK;
}
int cuDeviceGetName(char *name, int room, int d) {
  NEED_DEVICE(d);
  return snprintf(name, room, "Mock card %d", contexts[d].card), OK;
}
int cuDeviceGetPCIBusId(char *id, int room, int d) {
  NEED_DEVICE(d);
  return snprintf(id, room, "0000:f%x:00.0", contexts[d].card), OK;
}
int cuDeviceGetUuid(char *uuid, int d) {
  NEED_DEVICE(d);
  return memset(uuid, 0xa0 + contexts[d].card, 16), OK;
}
int cuDeviceGetUuid_v2(char *uuid, int d) { return cuDeviceGetUuid(uuid, d); }
int cuDeviceTotalMem_v2(size_t *bytes, int d) {
  NEED_DEVICE(d);
  return *bytes = card_bytes(), OK;
}
int cuDeviceCanAccessPeer(int *can, int d, int peer) { return *can = 0, OK; }
int cuDevicePrimaryCtxGetState(int d, unsigned *flags, int *active) {
  NEED_DEVICE(d);
  return *flags = 0, *active = contexts[d].active, OK;
}

int cuDevicePrimaryCtxRetain(Context **context, int d) {
  NEED_DEVICE(d);
  *context = &contexts[d];
  if (!__atomic_exchange_n(&contexts[d].active, true, __ATOMIC_SEQ_CST))
    mock_log("context card=%d", contexts[d].card);
  return OK;
}

int cuCtxGetCurrent(Context **context) { return *context = CURRENT, OK; }
int cuCtxSetCurrent(Context *context) { return CURRENT = context, OK; }
int cuCtxPushCurrent_v2(Context *context) { return stack[++depth] = context, OK; }
int cuCtxGetDevice(int *device) {
  NEED_CONTEXT;
  return *device = (int)(CURRENT - contexts), OK;
}
int cuCtxGetStreamPriorityRange(int *least, int *greatest) { return *least = *greatest = 0, OK; }
int mock_current_card(void) { return CURRENT ? CURRENT->card : -1; }

int cuCtxPopCurrent_v2(Context **context) {
  NEED_CONTEXT;
  if (context) *context = CURRENT;
  CURRENT = NULL;
  return depth -= depth > 0, OK;
}

/* Streams and events. An event is a position in a stream. Neither is ever freed. */

static void *serve(void *argument) {
  Stream *stream = argument;
  long delay = mock_setting("MOCK_GPU_DELAY_US", 2000);
  unsigned seed = (unsigned)getpid() ^ (unsigned)(uintptr_t)stream;
  for (Task *task;; free(task)) {
    LOCKED(while (!(task = stream->first)) pthread_cond_wait(&changed, &lock));
    if (delay > 0) usleep(rand_r(&seed) % delay);
    task->run(task->argument);
    LOCKED(if (!(stream->first = task->next)) stream->last = &stream->first; stream->done++;
           pthread_cond_broadcast(&changed));
  }
  return NULL;
}

static Stream *new_stream(void) { /* Under the lock. */
  Stream *stream = calloc(1, sizeof *stream);
  *stream = (Stream){streams, CURRENT, NULL, &stream->first};
  pthread_t thread;
  if (pthread_create(&thread, NULL, serve, stream)) mock_die("cannot start a stream's thread");
  return streams = stream;
}

static Stream *resolve(Stream *stream) {
  if ((uintptr_t)stream > 2) return stream; /* 0, 1 and 2 name default streams. */
  if (!CURRENT) mock_die("the default stream was used in a thread with no current context");
  LOCKED(if (!CURRENT->null_stream) CURRENT->null_stream = new_stream());
  return CURRENT->null_stream;
}

void mock_enqueue(Stream *stream, void (*run)(void *), void *argument) {
  Task *task = COPY_OF(((Task){NULL, run, argument}));
  stream = resolve(stream);
  LOCKED(*stream->last = task; stream->last = &task->next; stream->given++;
         pthread_cond_broadcast(&changed));
}

int mock_stream_card(Stream *stream) { return resolve(stream)->context->card; }
static bool reached(Event *event) {
  return !event->stream || event->stream->done >= event->position;
}
int cuEventCreate(Event **event, unsigned flags) {
  NEED_CONTEXT;
  return *event = calloc(1, sizeof(Event)), OK;
}
int cuEventRecord(Event *event, Stream *s) {
  s = resolve(s);
  LOCKED(*event = (Event){s, s->given});
  return OK;
}
int cuEventQuery(Event *event) {
  bool done;
  LOCKED(done = reached(event));
  return done ? OK : NOT_READY;
}
int cuEventSynchronize(Event *event) {
  LOCKED(Event e = *event; while (!reached(&e)) pthread_cond_wait(&changed, &lock));
  return OK;
}
static void await(void *event) { cuEventSynchronize(event), free(event); }
int cuStreamWaitEvent(Stream *s, Event *event, unsigned flags) {
  LOCKED(event = COPY_OF(*event));
  return mock_enqueue(s, await, event), OK;
}
int cuStreamCreate(Stream **s, unsigned flags) {
  NEED_CONTEXT;
  LOCKED(*s = new_stream());
  return OK;
}
int cuStreamCreateWithPriority(Stream **s, unsigned flags, int priority) {
  return cuStreamCreate(s, flags);
}
int cuStreamQuery(Stream *s) {
  Event end;
  return cuEventRecord(&end, s), cuEventQuery(&end);
}
int cuStreamSynchronize(Stream *s) {
  Event end;
  return cuEventRecord(&end, s), cuEventSynchronize(&end);
}
int cuStreamGetCtx(Stream *s, Context **context) { return *context = resolve(s)->context, OK; }
int cuStreamIsCapturing(Stream *s, int *status) { return *status = 0, OK; }
int cuLaunchHostFunc(Stream *s, void (*run)(void *), void *argument) {
  return mock_enqueue(s, run, argument), OK;
}

int cuCtxSynchronize(void) {
  NEED_CONTEXT;
  mock_log("cuCtxSynchronize card=%d", CURRENT->card);
  Stream *stream;
  LOCKED(stream = streams);
  for (; stream; stream = stream->next) {
    if (stream->context == CURRENT) cuStreamSynchronize(stream);
  }
  return OK;
}

/* Memory. A device pointer leads to a range that the host cannot touch, as on a real card.
 * The bytes lie right behind that range. */

static Block find(const void *pointer, size_t bytes) {
  const char *start = pointer;
  Block found = {0};
  LOCKED(for (Block *b = blocks; b;
              b = b->next) if (start >= b->start && start < b->start + b->bytes &&
                               start + bytes <= b->start + b->bytes) found = *b);
  return found;
}

static char *reserve(size_t bytes, bool on_card) {
  size_t guard = on_card ? bytes : 0;
  char *start = mmap(NULL, guard + bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED || mprotect(start, guard, PROT_NONE))
    mock_die("the host has no room for %zu bytes", bytes);
  return start;
}

static bool fits(size_t bytes, Context *owner) {
  return !owner || owner->used + bytes <= card_bytes();
}

static void add_block(char *start, size_t bytes, Context *owner) {
  LOCKED(blocks = COPY_OF(((Block){blocks, start, bytes, owner})); if (owner) owner->used += bytes);
  if (owner) mock_log("alloc card=%d bytes=%zu", owner->card, bytes);
}

static Block drop_block(void *start) {
  Block block = find(start, 0);
  if (block.start != start) mock_die("%p was freed, but is not the start of an allocation", start);
  LOCKED(for (Block *b = blocks; b; b = b->next) if (b->start == start) b->bytes = 0;
         if (block.owner) block.owner->used -= block.bytes);
  return block;
}

static int allocate(void **pointer, size_t bytes, Context *owner) {
  bytes = (bytes + GRAIN - 1) / GRAIN * GRAIN;
  if (!bytes || !fits(bytes, owner)) return bytes ? OUT_OF_MEMORY : INVALID_VALUE;
  return add_block(*pointer = reserve(bytes, owner), bytes, owner), OK;
}

int cuMemFree_v2(void *pointer) {
  if (!pointer) return OK;
  cuCtxSynchronize();
  Block block = drop_block(pointer);
  return munmap(pointer, block.bytes * (block.owner ? 2 : 1)), OK;
}

/* The virtual memory calls, as TensorFlow uses them: one allocation fills one reserved range. */

typedef struct {
  int type, handle_types, location_type, device;
} Properties;

int cuMemGetAllocationGranularity(size_t *bytes, Properties *properties, int option) {
  return *bytes = GRAIN, OK;
}
int cuMemAddressReserve(void **pointer, size_t bytes) {
  return *pointer = reserve(bytes, true), OK;
}
int cuMemAddressFree(void *pointer, size_t bytes) { return munmap(pointer, 2 * bytes), OK; }
int cuMemMap(void *pointer, size_t bytes, size_t offset, Context *handle) {
  return add_block(pointer, bytes, handle), OK;
}
int cuMemUnmap(void *pointer, size_t bytes) { return drop_block(pointer), OK; }

int cuMemCreate(Context **handle, size_t bytes, Properties *properties) {
  NEED_DEVICE(properties->device);
  return fits(bytes, *handle = &contexts[properties->device]) ? OK : OUT_OF_MEMORY;
}

int cuMemAlloc_v2(void **pointer, size_t bytes) {
  NEED_CONTEXT;
  return allocate(pointer, bytes, CURRENT);
}
int cuMemHostAlloc(void **pointer, size_t bytes, unsigned flags) {
  NEED_CONTEXT;
  return allocate(pointer, bytes, NULL);
}
int cuMemFreeHost(void *pointer) { return cuMemFree_v2(pointer); }
int cuMemGetInfo_v2(size_t *left, size_t *total) {
  NEED_CONTEXT;
  return *total = card_bytes(), *left = *total - CURRENT->used, OK;
}
int mock_memory_card(const void *pointer, size_t bytes) {
  Block b = find(pointer, bytes);
  return b.owner ? b.owner->card : HOST;
}

int cuPointerGetAttribute(void *value, int attribute, const void *pointer) {
  enum { CONTEXT = 1, MEMORY_TYPE = 2, DEVICE_ORDINAL = 9 };
  Block block = find(pointer, 0);
  if (block.start && attribute == MEMORY_TYPE) return *(int *)value = block.owner ? 2 : 1, OK;
  if (block.owner && attribute == CONTEXT) return *(Context **)value = block.owner, OK;
  if (block.owner && attribute == DEVICE_ORDINAL)
    return *(int *)value = (int)(block.owner - contexts), OK;
  return INVALID_VALUE;
}

void *mock_reach(const void *pointer, size_t bytes, const char *who) {
  Block block = find(pointer, bytes);
  if (!block.owner) mock_die("%s: the %zu bytes at %p are not device memory", who, bytes, pointer);
  return (char *)pointer + block.bytes;
}

typedef struct {
  char *to;
  const char *from;
  size_t bytes;
  void *staged;
  uint32_t pattern;
} Copy;

static void run_copy(void *argument) {
  Copy *copy = argument;
  if (copy->from) memmove(copy->to, copy->from, copy->bytes);
  for (size_t i = 0; !copy->from && i < copy->bytes; i++)
    copy->to[i] = (char)(copy->pattern >> i % 4 * 8);
  free(copy->staged), free(copy);
}

/* As in CUDA, pageable host memory is read at once, and a copy into it is waited for. */
int mock_copy(void *to, const void *from, size_t bytes, Stream *stream) {
  if (!bytes) return OK;
  Block target = find(to, bytes), source = find(from, bytes);
  Copy copy = {(char *)to + (target.owner ? target.bytes : 0),
               (char *)from + (source.owner ? source.bytes : 0), bytes};
  if (source.owner && !target.owner && bytes > 4096) mock_log("download bytes=%zu", bytes);
  if (target.owner && !source.owner && bytes > 4096) mock_log("upload bytes=%zu", bytes);
  if (!source.start) copy.from = copy.staged = memcpy(malloc(bytes), from, bytes);
  mock_enqueue(stream, run_copy, COPY_OF(copy));
  return target.start ? OK : cuStreamSynchronize(stream);
}

static int fill(void *to, uint32_t pattern, size_t bytes, Stream *stream) {
  if (bytes)
    mock_enqueue(stream, run_copy,
                 COPY_OF(((Copy){mock_reach(to, bytes, "memset"), NULL, bytes, NULL, pattern})));
  return OK;
}

#define COPY_CALLS(name)                                            \
  int name##Async_v2(void *to, void *from, size_t n, Stream *s) {   \
    NEED_CONTEXT;                                                   \
    return mock_copy(to, from, n, s);                               \
  }                                                                 \
  int name##_v2(void *to, void *from, size_t n) {                   \
    NEED_CONTEXT;                                                   \
    return mock_copy(to, from, n, NULL), cuStreamSynchronize(NULL); \
  }
COPY_CALLS(cuMemcpyHtoD)
COPY_CALLS(cuMemcpyDtoH)
COPY_CALLS(cuMemcpyDtoD)

int cuMemcpyPeerAsync(void *to, Context *a, void *from, Context *b, size_t n, Stream *s) {
  return mock_copy(to, from, n, s);
}
int cuMemsetD8Async(void *to, uint8_t value, size_t n, Stream *s) {
  return fill(to, value * 0x01010101u, n, s);
}
int cuMemsetD32Async(void *to, uint32_t value, size_t n, Stream *s) {
  return fill(to, value, 4 * n, s);
}
int cuMemsetD32_v2(void *to, uint32_t value, size_t n) {
  return fill(to, value, 4 * n, NULL), cuStreamSynchronize(NULL);
}

/* Kernels do nothing. The log tells of them, since whatever they should have written is garbage. */

int mock_launch(const char *kernel) {
  return mock_log("kernel card=%d name=%.200s", mock_current_card(), kernel), OK;
}
int cuModuleLoadData(void **module, const void *image) { return *module = (void *)image, OK; }
int cuModuleGetFunction(char **function, void *module, const char *name) {
  return *function = strdup(name), OK;
}
int cuLaunchKernel(const char *function) { return mock_launch(function); }
