#include "exceptions/report/account.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "exceptions/report/fields.h"

namespace torchblame::detail {
namespace {

// A rank that is still running may have overwritten the oldest calls while they were copied.
constexpr std::size_t kUnsafeCalls = 32;

using Entries = std::vector<std::string>;

std::string json_text(std::string_view text) {
  std::string json = "\"";
  for (const unsigned char letter : text) {
    const bool is_plain = letter >= ' ' && letter != '"' && letter != '\\';
    json += is_plain ? std::string(1, static_cast<char>(letter)) : fmt::format("\\u{:04x}", letter);
  }
  return json + '"';
}

template <class Items>
std::string json_list(const Items& items) {
  return fmt::format("[{}]", fmt::join(items, ","));
}

// Gives each text its position in a list, so that it is sent once.
class Numbering {
 public:
  std::size_t of(std::string text) {
    const auto [entry, is_new] = positions_.try_emplace(text, rows_.size());
    if (is_new) rows_.push_back(std::move(text));
    return entry->second;
  }
  const Entries& rows() const { return rows_; }

 private:
  std::map<std::string, std::size_t> positions_;
  Entries rows_;
};

// A package's model has thousands of lines, which matter only on the way to a collective.
class KeptLines {
 public:
  explicit KeptLines(const JobRecord& job)
      : lines_(job.lines.items()), is_wanted_(lines_.size() + 1) {
    is_wanted_[0] = true;
    for (std::size_t id = 1; id <= lines_.size(); ++id) {
      if (lines_[id - 1].is_users) want(id);
    }
    for (const RecordedSite& site : job.sites.items()) want(site.line);
    for (const LineId line : job.size_origins) want(line);
    want(job.standing.line);
    want(job.last_line);
  }

  /// The line itself, or its innermost caller that is kept.
  std::size_t nearest(std::size_t id) const {
    if (id > lines_.size()) return 0;
    while (id != 0 && !is_wanted_[caller_of(id)]) id = caller_of(id);
    return id;
  }

 private:
  std::size_t caller_of(std::size_t id) const {
    return lines_[id - 1].caller < id ? lines_[id - 1].caller : 0;
  }
  void want(std::size_t id) {
    for (; id <= lines_.size() && !is_wanted_[id]; id = caller_of(id)) is_wanted_[id] = true;
  }

  std::span<const RecordedLine> lines_;
  std::vector<bool> is_wanted_;
};

std::string lines_json(const JobRecord& job) {
  const KeptLines kept(job);
  Numbering names;
  const auto name_at = [&](std::size_t position) {
    const std::string_view rest =
        job.names.view().substr(std::min(position, job.names.view().size()));
    return names.of(json_text(rest.substr(0, rest.find('\0'))));
  };
  Entries lines;
  std::size_t id = 0;
  for (const RecordedLine& each : job.lines.items()) {
    if (++id; kept.nearest(id) != id || each.caller >= id) continue;
    lines.push_back(fmt::format("[{},{},{},{},{},{},{},{:d},{}]", id, each.caller,
                                name_at(each.file), name_at(each.function), each.line, each.column,
                                each.end_column, each.is_users, each.offset));
  }
  std::map<std::tuple<std::size_t, std::size_t, bool>, std::uint64_t> counts;
  for (const RecordedEdge& edge : job.edges) {
    const std::size_t from = kept.nearest(edge.from);
    const std::size_t to = kept.nearest(edge.to);
    const bool is_doubtful = edge.is_doubtful || (from == to && edge.from != edge.to);
    if (from != 0 && to != 0) counts[{from, to, is_doubtful}] += edge.count;
  }
  Entries edges;
  for (const auto& [ends, count] : counts)
    edges.push_back(
        fmt::format("[{},{},{},{:d}]", get<0>(ends), get<1>(ends), count, get<2>(ends)));
  return fmt::format(R"("names":{},"lines":{},"edges":{},"last_line":{},"has_lost_edges":{})",
                     json_list(names.rows()), json_list(lines), json_list(edges), job.last_line,
                     job.has_lost_edges);
}

std::string call_json(const RecordedCall& call) {
  return fmt::format("[{},{},{},{},{:d},{:d},{}]", call.site, call.bytes, call.root,
                     json_text(call.dtype.view()), call.is_blocking, call.is_on_device,
                     call.has_shape ? json_list(call.shape.items()) : "null");
}

std::string calls_json(const JobRecord& job) {
  struct Latest {
    std::uint64_t number = 0;
    std::vector<std::size_t> kinds;
  };
  const std::span sites = job.sites.items();
  std::map<std::size_t, Latest> latest;
  Numbering kinds;
  std::int64_t last_channel = -1;
  const std::uint64_t kept =
      std::min<std::uint64_t>(job.call_count, job.calls.size() - kUnsafeCalls);
  for (std::uint64_t i = job.call_count - kept; i < job.call_count; ++i) {
    const RecordedCall& call = job.calls[i % job.calls.size()];
    if (call.site >= sites.size()) continue;
    last_channel = sites[call.site].channel;
    Latest& own = latest[sites[call.site].channel];
    if (std::exchange(own.number, call.number) + 1 != call.number) own.kinds.clear();
    own.kinds.push_back(kinds.of(call_json(call)));
  }
  Entries groups;
  Entries channels;
  Entries counted_sites;
  for (const RecordedGroup& each : job.groups.items())
    groups.push_back(fmt::format("[{},{},{},{},{}]", json_text(each.name.view()),
                                 each.members.view().empty() ? "null" : each.members.view(),
                                 each.size, each.own_rank, each.timeout));
  for (const RecordedChannel& each : job.channels.items()) {
    const Latest& own = latest[channels.size()];
    channels.push_back(fmt::format("[{},{},{},{},{}]", each.group, static_cast<int>(each.direction),
                                   each.peer, own.kinds.empty() ? each.count : own.number,
                                   json_list(own.kinds)));
  }
  for (const RecordedSite& each : sites)
    counted_sites.push_back(fmt::format("[{},{},{},{}]", each.channel, json_text(each.op.view()),
                                        each.line, each.count));
  const std::span origins =
      std::span(job.size_origins)
          .first(job.traced_call == job.call_count ? job.size_origins.size() : 0);
  return fmt::format(
      R"("groups":{},"channels":{},"sites":{},"kinds":{},"last_channel":{},"size_origins":{},)"
      R"("has_lost_calls":{})",
      json_list(groups), json_list(channels), json_list(counted_sites), json_list(kinds.rows()),
      last_channel, json_list(origins), job.has_lost_calls);
}

std::string standing_json(const ProcessRecord& record, double now) {
  constexpr double kSecondsOfFreshLook = 2;
  const Standing& standing = record.job.standing;
  const auto fetcher = std::ranges::find_if(record.threads, [&](const RecordedThread& each) {
    return each.is_fetching && each.id == record.training_thread;
  });
  const bool is_fetching = fetcher != record.threads.end();
  const bool is_fresh = standing.calls == record.job.call_count &&
                        now - standing.seen_at < kSecondsOfFreshLook &&
                        (!is_fetching || fetcher->fetching_since < standing.seen_at);
  std::span<const std::int64_t> samples;
  if (is_fetching) samples = fetcher->samples.items();
  const std::int64_t unlisted = is_fetching ? fetcher->sample_count - std::ssize(samples) : 0;
  const bool has_sample = is_fresh && standing.has_sample;
  const std::string_view worker = record.job.awaited_worker.view();
  return fmt::format(
      R"("standing":{},"steady":{:.2f},"is_in_c10d":{},"samples":{},"unlisted_samples":{},"worker":{})",
      is_fresh ? standing.line : 0, is_fresh ? standing.seen_at - standing.since : 0,
      is_fresh && standing.is_in_c10d,
      json_list(has_sample ? std::span(&standing.sample, 1) : samples), has_sample ? 0 : unlisted,
      worker.empty() || now - record.job.awaited_at > kSecondsOfFreshLook ? "null" : worker);
}

}  // namespace

std::string account_of(const ProcessRecord& record, double now) {
  const JobRecord& job = record.job;
  if (record.signal.number != 0) now = record.signal.time;
  if (job.leaving != Leaving::NotYet) now = job.left_at;
  return fmt::format(
      R"({{"rank":{},"ranks":{},"leaving":"{}","backward_calls":{},"quiet":{:.2f},"idle":{:.2f},)"
      R"("longest_pause":{:.2f},{},{},{}}})",
      record.rank, job.ranks, enum_name(job.leaving), record.backward_calls, now - job.called_at,
      now - (job.leaving == Leaving::NotYet ? record.active_at : job.active_at_leaving),
      record.longest_pause, standing_json(record, now), calls_json(job), lines_json(job));
}

}  // namespace torchblame::detail
