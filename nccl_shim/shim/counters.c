#include "counters.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/clock.h"
#include "base/driver.gen.h"
#include "comms.h"
#include "coordinator_client.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/state.h"
#include "graphs/graph.h"
#include "graphs/graph_object.h"
#include "journal/recording.h"
#include "messages.h"
#include "submit_operations.h"

// The counts that one launch of a graph adds.
struct operation_totals {
  size_t count;
  struct operation_total {
    struct comm *comm;
    size_t channel;
    uint64_t value;
  } items[];
};

// A leaf lock, so that the coordinator gets a reply even while a blocked launch holds the big lock.
static pthread_mutex_t counter_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t quiesce_ended = PTHREAD_COND_INITIALIZER;
static uint64_t current_round_id, timeout_ns;  // 0 outside a round
static _Atomic bool is_quiesced;
static unsigned in_flight_count;  // calls that are counted, but may not be in their streams yet

// Channel 0 is the collectives; then come sends by peer, and receives by peer.
static struct channel_count describe_channel(const struct comm *comm, size_t channel) {
  int peer = (channel - 1) % comm->size;
  struct channel_count count = {comm->key, ALL_RANKS, ALL_RANKS, comm->counts[channel]};
  if (channel) count.sender = channel <= (size_t)comm->size ? comm->rank : peer;
  if (channel) count.receiver = channel <= (size_t)comm->size ? peer : comm->rank;
  return count;
}

static size_t get_channel_index(const struct comm *comm, int sender, int receiver) {
  if (sender == ALL_RANKS) return 0;
  return sender == comm->rank ? 1 + receiver : 1 + comm->size + sender;
}

static void reset_round(void) {
  current_round_id = 0;
  if (atomic_exchange(&is_quiesced, false)) pthread_cond_broadcast(&quiesce_ended);
}

static void abandon_round(bool has_timed_out) {
  send_rank_message((struct rank_message){.kind = QUIESCE_ABORTED,
                                          .quiesce_aborted = {current_round_id, has_timed_out}});
  reset_round();
}

static void quiesce_if_at_targets(void) {
  static union rank_message_buffer report;
  if (!current_round_id || is_quiesced || in_flight_count) return;
  if (changing_comm_count) return abandon_round(false);
  size_t count = 0;
  FOR_EACH_COMM(comm) {
    for (size_t channel = 0; channel < get_channel_count(comm->size); channel++) {
      if (comm->counts[channel] < comm->targets[channel]) return;
      if (count == MAX_COUNTS) return abandon_round(false);
      if (comm->counts[channel]) report.message.counts[count++] = describe_channel(comm, channel);
    }
  }
  is_quiesced = true;
  report.message = (struct rank_message){.kind = QUIESCED, .quiesced = {current_round_id}};
  send_rank_counts(&report.message, count);
}

void start_quiesce(const struct rank_message *message, size_t count) {
  pthread_mutex_lock(&counter_lock);
  reset_round();
  current_round_id = message->quiesce.round_id;
  timeout_ns = message->quiesce.timeout_ns;
  FOR_EACH_COMM(comm)
    memset(comm->targets, 0, get_channel_count(comm->size) * sizeof *comm->targets);
  for (const struct channel_count *target = message->counts; target < message->counts + count;
       target++) {
    struct comm *comm = find_comm_by_key(target->comm_key);
    if (comm)
      comm->targets[get_channel_index(comm, target->sender, target->receiver)] = target->value;
  }
  quiesce_if_at_targets();
  pthread_mutex_unlock(&counter_lock);
}

void end_quiesce(void) {
  pthread_mutex_lock(&counter_lock);
  reset_round();
  pthread_mutex_unlock(&counter_lock);
}

// Call before taking the big lock. The wait ends after `timeout_ns`, since a peer may need this
// thread to continue before it can reach the target counts. A rank in a step declines the barrier.
void wait_while_quiesced(void) {
  if (!is_quiesced || thread.in_step) return;
  pthread_mutex_lock(&counter_lock);
  uint64_t deadline_ns = get_time_ns() + timeout_ns;
  struct timespec deadline = {deadline_ns / SECOND, deadline_ns % SECOND};
  while (is_quiesced)
    if (pthread_cond_clockwait(&quiesce_ended, &counter_lock, CLOCK_MONOTONIC, &deadline) &&
        is_quiesced)
      abandon_round(true);
  pthread_mutex_unlock(&counter_lock);
}

// Under the big lock, just before a barrier is inserted. Later work waits for that lock.
bool is_barrier_allowed(uint64_t round_id) {
  pthread_mutex_lock(&counter_lock);
  bool is_allowed =
      !changing_comm_count && (round_id ? is_quiesced && round_id == current_round_id : !comms);
  if (round_id == current_round_id) reset_round();
  pthread_mutex_unlock(&counter_lock);
  return is_allowed;
}

// Under the big lock. Counts change only between this and `end_counting`.
void begin_counting(void) {
  pthread_mutex_lock(&counter_lock);
  if (is_quiesced) abandon_round(false);  // it quiesced after `wait_while_quiesced` returned
  in_flight_count++;
  pthread_mutex_unlock(&counter_lock);
}

void end_counting(void) {
  pthread_mutex_lock(&counter_lock);
  in_flight_count--;
  quiesce_if_at_targets();
  pthread_mutex_unlock(&counter_lock);
}

static void add_to_graph(struct recording *recording, struct operation_total increment) {
  struct operation_totals *totals = recording->totals;
  size_t count = totals ? totals->count : 0;
  for (size_t i = 0; i < count; i++)
    if (totals->items[i].comm == increment.comm && totals->items[i].channel == increment.channel)
      return (void)(totals->items[i].value += increment.value);
  if (!(totals = realloc(totals, sizeof *totals + (count + 1) * sizeof *totals->items)))
    return (void)disable_protection("the host is out of memory");
  totals->items[count] = increment;
  totals->count = count + 1;
  recording->totals = totals;
}

// An empty collective, an invalid peer and a send to the rank itself are not counted: no peer has a
// matching operation.
void count_operation(struct comm *comm, const struct op *op, struct recording *recording) {
  bool is_point_to_point = op->kind >= SEND;
  bool is_counted =
      is_point_to_point ? op->peer != comm->rank && has_member(comm, op->peer) : op->count > 0;
  size_t channel = 0;
  if (is_point_to_point && is_counted) channel = 1 + op->peer + (op->kind == SEND ? 0 : comm->size);
  if (recording)
    return add_to_graph(recording, (struct operation_total){comm, channel, is_counted});
  comm->counts[channel] += is_counted;
}

// Under the big lock, after the launch.
void count_graph_launch(const struct operation_totals *totals) {
  begin_counting();
  for (const struct operation_total *total = totals->items; total < totals->items + totals->count;
       total++) {
    if (!thread.in_step) total->comm->counts[total->channel] += total->value;
    total->comm->needed_until = last_barrier_id + 1;
  }
  end_counting();
}

// Calls `wait_while_quiesced` if the graph has NCCL operations.
CUresult wait_before_graph_launch(CUgraphExec virtual_handle) {
  if (!is_quiesced) return CUDA_SUCCESS;
  lock();
  struct graph *executable = find_executable(virtual_handle);
  bool has_collectives = executable && executable->recording->totals;
  unlock();
  if (has_collectives) wait_while_quiesced();
  return CUDA_SUCCESS;
}
