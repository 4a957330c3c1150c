#include "anomaly/stall/watchdog.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <thread>

#include "anomaly/base/own_record.h"
#include "anomaly/record/lines.h"
#include "anomaly/stall/exchange.h"
#include "anomaly/stall/interrupts.h"
#include "anomaly/stall/size_origins.h"
#include "anomaly/stall/threads.h"
#include "exceptions/report/account.h"

namespace torchblame::detail {
namespace {

constexpr std::chrono::milliseconds kTick{250};
constexpr double kSecondsToSample = 1;
constexpr double kSecondsToStall = 3;
// The first look tells by then whether anything need be published.
constexpr double kSecondsToPublish = 3.5;
constexpr double kSecondsToAnswerWhenBusy = 30;
constexpr double kMostSecondsBetweenAccounts = 60;

// Each job has a number, and a watchdog ends once its own is no longer this.
std::atomic<std::uint64_t> watched_job{0};

// Whoever has this may write to the record's job, which is emptied when another begins.
struct WatchdogTurn {};

bool is_same_function(const JobRecord& job, LineId one, LineId other) {
  if (one == 0 || other == 0) return false;
  const RecordedLine& a = job.lines.items()[one - 1];
  const RecordedLine& b = job.lines.items()[other - 1];
  return a.caller == b.caller && a.file == b.file && a.function == b.function;
}

// The thread has made no progress after `since`.
void note_standing(double since) {
  FrameSource* source = current_frame_source();
  const ThreadSketch seen =
      source == nullptr ? ThreadSketch() : source->look_at_thread(followed_thread());
  JobRecord* job = seen.frames.empty() ? own_job() : add_own_job();
  // The lines of a process that only wanders must leave room for those of its ops.
  if (job == nullptr || job->lines.items().size() > job->lines.capacity() / 8 * 7) return;
  const Standing before = job->standing;
  const LineId line = line_of(seen.frames);
  const double now = record_time();
  const bool is_steady = before.seen_at > since &&
                         before.sample == seen.dataset_index.value_or(0) &&
                         is_same_function(*job, before.line, line);
  job->standing = {line,
                   job->call_count,
                   now,
                   is_steady ? before.since : now,
                   seen.is_in_c10d,
                   seen.dataset_index.has_value(),
                   seen.dataset_index.value_or(0)};
}

// A look may outlive its watchdog.
struct Looking {
  std::atomic<bool> is_running{false};
  std::atomic<double> next_at{0};
  std::atomic<bool> is_job_on_this_machine{false};
};

class RankWatchdog {
 public:
  explicit RankWatchdog(LookResult (*look)()) : look_(look) {}

  void tick(ProcessRecord& record, std::uint64_t own) {
    JobRecord& job = record.job;
    if (job.called_at != called_at_) resume(job.called_at);
    const double quiet = record_time() - called_at_;
    if (quiet < kSecondsToSample || record.signal.number != 0) return;
    const bool is_idle = record_time() - record.active_at >= kSecondsToStall;
    const bool is_stalled = is_idle || quiet >= patience_of(job);
    const bool is_interrupted = latest_interrupt().time >= called_at_;
    {
      const Locked<WatchdogTurn> turn;
      if (watched_job != own) return;
      // What an interrupt makes the program do next is innocent.
      if (is_interrupted) job.standing.seen_at = record_time();
      if (!is_interrupted) note_standing(called_at_);
      if (!is_stalled) return;
      if (is_idle) record_size_origins();
    }
    has_stalled_ = true;
    if (is_interrupted && !std::exchange(has_heard_interrupt_, true))
      looking_->next_at = next_account_at_ = 0;
    if (quiet >= kSecondsToPublish) publish_if_due(record, quiet, is_idle || is_interrupted);
    look_if_due(is_idle || is_interrupted);
  }

 private:
  // A rank that runs ops and calls no collective is mostly healthy.
  static double patience_of(const JobRecord& job) {
    const std::span groups = job.groups.items();
    const double timeout = groups.empty() ? kSecondsToAnswerWhenBusy : groups[0].timeout;
    return std::clamp(timeout / 3, kSecondsToStall, kSecondsToAnswerWhenBusy);
  }

  void resume(double called_at) {
    called_at_ = called_at;
    if (!std::exchange(has_stalled_, false)) return;
    has_heard_interrupt_ = false;
    looking_->next_at = next_account_at_ = 0;
    if (std::exchange(has_published_, false)) withdraw_account();
  }

  void publish_if_due(const ProcessRecord& record, double quiet, bool is_request) {
    if (looking_->is_job_on_this_machine || record_time() < next_account_at_) return;
    next_account_at_ = record_time() + std::min(quiet / 3, kMostSecondsBetweenAccounts);
    if (!is_request && !has_anyone_asked()) return;
    has_published_ = true;
    publish(account_of(record, record_time()), is_request);
  }

  // A busy rank looks once, to learn where its peers are.
  void look_if_due(bool is_waiting) {
    if ((has_looked_ && !is_waiting) || record_time() < looking_->next_at ||
        looking_->is_running.exchange(true))
      return;
    has_looked_ = true;
    const bool has_started = start_quiet_thread([look = look_, looking = looking_] {
      const LookResult result = look();
      looking->next_at = record_time() + result.seconds_to_next;
      looking->is_job_on_this_machine = result.is_job_on_this_machine;
      looking->is_running = false;
    });
    if (!has_started) looking_->is_running = false;
  }

  LookResult (*look_)();
  std::shared_ptr<Looking> looking_ = std::make_shared<Looking>();
  double called_at_ = 0;
  double next_account_at_ = 0;
  bool has_stalled_ = false;
  bool has_looked_ = false;
  bool has_published_ = false;
  bool has_heard_interrupt_ = false;
};

// Before its first batch a worker may be stuck in `worker_init_fn`.
void tick_for_worker(const ProcessRecord& record, std::uint64_t /*own*/) {
  double since = record.training_thread == 0 ? record.active_at : record_time();
  for (const RecordedThread& thread : record.threads) {
    if (thread.is_fetching) since = std::min(since, thread.fetching_since);
  }
  if (record_time() - since >= kSecondsToSample) note_standing(since);
}

template <class Tick>
void start_watchdog(Tick tick) {
  follow_this_thread();
  start_quiet_thread([tick = std::move(tick), own = ++watched_job]() mutable {
    for (; watched_job == own; std::this_thread::sleep_for(kTick)) {
      if (ProcessRecord* record = own_record()) tick(*record, own);
    }
  });
}

}  // namespace

void watch_rank(LookResult (*look)()) {
  overhear_interrupts();
  start_watchdog([watchdog = RankWatchdog(look)](ProcessRecord& record, std::uint64_t own) mutable {
    if (record.has_job) watchdog.tick(record, own);
  });
  count_line(Trace::capture());  // The way to the first op may have a branch too.
}

void watch_worker() {
  if (own_record() != nullptr) start_watchdog(tick_for_worker);
}

void leave_job(Leaving how, bool is_job_on_this_machine) {
  JobRecord* job = own_job();
  {
    const Locked<WatchdogTurn> turn;
    ++watched_job;
  }
  if (job != nullptr) {
    job->left_at = record_time();
    job->active_at_leaving = own_record()->active_at;
    note_activity(*own_record());  // The wait is over, so a signal from now on finds no stall.
    job->leaving = how;
  }
  const bool is_needed = job != nullptr && !is_job_on_this_machine;
  close_exchange(is_needed ? std::optional(account_of(*own_record(), record_time()))
                           : std::nullopt);
}

}  // namespace torchblame::detail
