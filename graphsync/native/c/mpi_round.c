/* A round over MPI: two all-reduces of fixed size, which cost O(log N) messages.
 *
 * The first brings the workers together, and gives them the first worker's tags. A tag's place in
 * that list is its number in the second, the vote: a bit vector of who lacks what, with room for
 * small values. One collective would not do, as MPI lets nobody take one back. A worker that has
 * waited too long leaves both under way, with a vote that tells the others so.
 */
#include "spans.h"

static int combine_bits(const Network *network, uint64_t *words, int64_t count, Handle *request) {
  *request = 0;
  return network->Iallreduce(network->in_place, words, (int)count, network->word,
                             network->bitwise_or, network->everyone, request);
}

static int64_t vote_words(const Network *network) {
  return VOTE_WORDS + network->size * network->payload_bytes / 8;
}

static bool ends_by(const Group *group, Handle *request, int64_t deadline) {
  for (int64_t began = now(); graphsync_mpi_test(group->network, request) < 1;) {
    if (now() > deadline) return false;
    graphsync_mpi_pause(group, now() - began);
  }
  return true;
}

bool graphsync_mpi_arrive(const Group *group, Offer *offer, int64_t deadline, uint64_t stamp) {
  Network *network = group->network;
  for (int i = 0; i < 2; i++) {
    if (!ends_by(group, &network->withdrawn[i], deadline)) return false;
  }
  memset(network->tags, 0, (1 + ROUND_TAGS) * sizeof(uint64_t));
  memset(network->votes, 0, (size_t)vote_words(network) * sizeof(uint64_t));
  if (network->rank == 0) {
    network->tags[0] = (uint64_t)least((int64_t)offer->count, ROUND_TAGS);
    memcpy(network->tags + 1, offer->tags, network->tags[0] * sizeof(uint64_t));
  }
  if (combine_bits(network, network->tags, 1 + ROUND_TAGS, &network->withdrawn[0])) return false;
  if (ends_by(group, &network->withdrawn[0], deadline)) {
    memcpy(offer, network->tags, (1 + network->tags[0]) * sizeof(uint64_t));
    return true;
  }
  network->votes[0] = stamp;
  combine_bits(network, network->votes, vote_words(network), &network->withdrawn[1]);
  return false;
}

static int64_t in_words(int64_t bytes) { return (bytes + 7) / 8 * 8; }

/* In the order of mpi.c, so that it does not matter which way an array has gone. */
static void combine_payloads(const Network *network, Array array, char *payloads) {
  char *parts[network->size], *totals[network->hosts];
  for (int64_t place = 0; place < network->size; place++) {
    parts[place] = payloads + place * network->payload_bytes;
  }
  Array early = array;
  *(divides_early(network, array.type) ? &array.divisor : &early.divisor) = 1;
  for (int64_t host = 0, first = 0; host < network->hosts; first += network->host_sizes[host++]) {
    early.out = totals[host] = parts[first];
    graphsync_combine(early, parts + first, network->host_sizes[host], -1);
  }
  graphsync_combine(array, totals, network->hosts, -1);
}

int graphsync_mpi_vote(const Group *group, Vote *vote, const Array *arrays, int64_t count) {
  const Network *network = group->network;
  char *payloads = (char *)(network->votes + VOTE_WORDS);
  int64_t bytes = 0;
  for (int64_t i = 0; i < count; i++) bytes += in_words(arrays[i].bytes);
  vote->is_sent_apart = !arrays || bytes > network->payload_bytes;
  char *mine = payloads + network->place * network->payload_bytes;
  for (int64_t i = 0; !vote->is_sent_apart && i < count; mine += in_words(arrays[i++].bytes)) {
    if (arrays[i].bytes) memcpy(mine, arrays[i].source, (size_t)arrays[i].bytes);
  }
  memcpy(network->votes, vote, sizeof *vote);
  Handle request;
  if (combine_bits(network, network->votes, vote_words(network), &request)) return 1;
  if (graphsync_mpi_wait(group, &request)) return 1;
  memcpy(vote, network->votes, sizeof *vote);
  if (vote->withdrawn || vote->is_sent_apart) return 0;
  fenv_t callers = compute_exactly();
  for (int64_t i = 0; i < count; payloads += in_words(arrays[i++].bytes)) {
    combine_payloads(network, arrays[i], payloads);
  }
  fesetenv(&callers);
  return 0;
}
