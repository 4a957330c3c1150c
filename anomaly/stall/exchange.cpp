#include "anomaly/stall/exchange.h"

#include <c10/util/ScopeExit.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <future>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>

#include "anomaly/base/shared_state.h"
#include "anomaly/stall/threads.h"

namespace torchblame::detail {
namespace {

using namespace std::chrono_literals;
using Accounts = std::vector<std::string>;
using StorePtr = c10::intrusive_ptr<c10d::Store>;

constexpr auto kPatience = 2s;
constexpr auto kPatienceAtExit = 500ms;
constexpr auto kPatienceInStep = 100ms;
constexpr auto kTurn = 2s;
constexpr std::int64_t kReadersInTurn = 4;

// torch would log a warning for each try at a server that has gone.
bool is_listening(const std::string& host, int port) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &wanted, &found) != 0) return false;
  bool is_connected = false;
  for (const addrinfo* each = found; each != nullptr && !is_connected; each = each->ai_next) {
    const int probe = socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const timeval limit{.tv_sec = kPatience.count()};
    setsockopt(probe, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
    is_connected = connect(probe, each->ai_addr, each->ai_addrlen) == 0;
    close(probe);
  }
  freeaddrinfo(found);
  return is_connected;
}

class Exchange {
 public:
  explicit Exchange(const ExchangeSettings& settings)
      : settings_(settings),
        programs_(StorePtr::reclaim_copy(settings.store)),
        joined_(std::filesystem::file_time_type::clock::now()) {}

  void publish(const std::string& account, bool is_request) {
    const bool is_stored = with_store([&](c10d::Store& store) {
      store.set(key_of(settings_.rank), bytes_of(account));
      if (is_request) requests_ = store.add(settings_.prefix + "requests", 1);
    });
    if (is_stored || settings_.path_prefix.empty()) return;
    if (account.empty()) return remove_file();
    const std::string path = path_of(settings_.rank);
    std::error_code ignored;
    has_file_ = true;
    std::ofstream(path + ".draft", std::ios::binary) << account;
    std::filesystem::rename(path + ".draft", path, ignored);
  }

  bool has_anyone_asked() {
    bool has_changed = false;
    const bool has_store = with_store([&](c10d::Store& store) {
      const std::int64_t requests = store.add(settings_.prefix + "requests", 0);
      has_changed = std::exchange(requests_, requests) != requests;
    });
    return has_store ? has_changed : true;
  }

  std::optional<Accounts> read(const std::vector<std::int64_t>& ranks, bool is_last_chance) {
    Accounts accounts;
    bool has_turn = true;
    const bool has_store = with_store([&](c10d::Store& store) {
      const auto turn = std::chrono::system_clock::now().time_since_epoch() / kTurn;
      const std::string key = settings_.prefix + (is_last_chance ? "last/" : "readers/");
      has_turn = store.add(key + std::to_string(turn), 1) <= kReadersInTurn;
      if (has_turn) read_store(store, ranks, accounts);
    });
    if (!has_store && !settings_.path_prefix.empty()) read_files(ranks, accounts);
    std::erase(accounts, "");
    return has_turn ? std::optional(std::move(accounts)) : std::nullopt;
  }

  void share(const std::string& topic, const std::string& bytes) {
    with_programs_store([&](c10d::Store& store) {
      store.set(key_of(settings_.rank) + "/shared/" + topic, bytes_of(bytes));
    });
  }

  std::string shared_by(std::int64_t rank, const std::string& topic) {
    std::vector<std::uint8_t> bytes;
    with_programs_store([&, key = key_of(rank) + "/shared/" + topic](c10d::Store& store) {
      if (store.check({key})) bytes = store.get(key);
    });
    return {bytes.begin(), bytes.end()};
  }

  // To set a key awaits no answer, so it is silent even if the server has just gone.
  void leave(const std::optional<std::string>& farewell) {
    const StorePtr programs = std::exchange(programs_, {});
    own_.reset();
    remove_file();
    settings_.path_prefix.clear();
    if (farewell && programs) programs->set(key_of(settings_.rank), bytes_of(*farewell));
  }

  std::timed_mutex mutex;

 private:
  static std::vector<std::uint8_t> bytes_of(const std::string& text) {
    return {text.begin(), text.end()};
  }
  std::string key_of(std::int64_t rank) const { return settings_.prefix + std::to_string(rank); }
  std::string path_of(std::int64_t rank) const {
    return settings_.path_prefix + std::to_string(rank);
  }

  // The result is false once the store has gone.
  template <class Work>
  bool with_programs_store(const Work& work) {
    try {
      if (programs_ && (settings_.host.empty() || is_listening(settings_.host, settings_.port))) {
        work(*programs_);
        return true;
      }
    } catch (const std::exception&) {  // NOLINT(*-empty-catch): the folder takes the store's place
    }
    own_.reset();
    programs_.reset();
    return false;
  }

  // The program's own connection may be blocked in a stall, so we have another. A file needs none.
  template <class Work>
  bool with_store(const Work& work) {
    return with_programs_store([&](c10d::Store& programs) {
      if (!own_ && !settings_.host.empty()) own_ = programs.clone();
      work(own_ ? *own_ : programs);
    });
  }

  // `get` would wait for a key that is missing.
  void read_store(c10d::Store& store, std::span<const std::int64_t> ranks, Accounts& into) const {
    std::vector<std::string> keys;
    for (const std::int64_t rank : ranks) keys.push_back(key_of(rank));
    if (store.check(keys)) {
      for (const auto& bytes : store.multiGet(keys)) into.emplace_back(bytes.begin(), bytes.end());
    } else if (ranks.size() > 1) {
      read_store(store, ranks.first(ranks.size() / 2), into);
      read_store(store, ranks.subspan(ranks.size() / 2), into);
    }
  }

  // A job that was killed has left its files behind.
  void read_files(std::span<const std::int64_t> ranks, Accounts& into) const {
    for (const std::int64_t rank : ranks) {
      std::error_code missing;
      if (std::filesystem::last_write_time(path_of(rank), missing) < joined_) continue;
      std::ifstream file(path_of(rank), std::ios::binary);
      into.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
    }
  }

  void remove_file() {
    if (std::exchange(has_file_, false)) unlink(path_of(settings_.rank).c_str());
  }

  ExchangeSettings settings_;
  StorePtr programs_;
  StorePtr own_;
  std::filesystem::file_time_type joined_;
  std::int64_t requests_ = 0;
  bool has_file_ = false;
};

struct OpenExchange {
  std::shared_ptr<Exchange> exchange;
};

[[maybe_unused]] const bool leaves_store_to_parent =
    on_fork([] { abandon(*Locked<OpenExchange>()); });

// The work may go on after the time is up, and so must own all that it uses.
template <class Result, class Work>
Result within(std::chrono::milliseconds time, const std::shared_ptr<Exchange>& exchange,
              const Work& work) {
  // A thread that is stuck in the store keeps the lock, and later ones give up at that.
  const auto promise = std::make_shared<std::promise<Result>>();
  std::future<Result> future = promise->get_future();
  const bool has_started =
      exchange && start_quiet_thread([=] {
        Result result{};
        const auto answer = c10::make_scope_exit([&] { promise->set_value(std::move(result)); });
        if (const std::unique_lock lock(exchange->mutex, time); lock) result = work(*exchange);
      });
  return has_started && future.wait_for(time) == std::future_status::ready ? future.get()
                                                                           : Result{};
}

std::shared_ptr<Exchange> open_one() {
  return Locked<OpenExchange>()->exchange;
}

}  // namespace

void open_exchange(const ExchangeSettings& settings) {
  auto exchange = std::make_shared<Exchange>(settings);
  std::swap(Locked<OpenExchange>()->exchange, exchange);
}

void close_exchange(const std::optional<std::string>& farewell) {
  const auto exchange = std::exchange(Locked<OpenExchange>()->exchange, nullptr);
  within<bool>(kPatienceAtExit, exchange, [=](Exchange& own) {
    try {
      own.leave(farewell);
      return true;
    } catch (const std::exception&) {  // The rank that has the store has ended first.
      return false;
    }
  });
}

void publish(const std::string& account, bool is_request) {
  within<bool>(kPatience, open_one(), [=](Exchange& own) {
    own.publish(account, is_request);
    return true;
  });
}

void withdraw_account() {
  publish("", false);
}

bool has_anyone_asked() {
  return within<bool>(kPatience, open_one(), [](Exchange& own) { return own.has_anyone_asked(); });
}

void share(const std::string& topic, const std::string& bytes) {
  within<bool>(kPatienceInStep, open_one(), [=](Exchange& own) {
    own.share(topic, bytes);
    return true;
  });
}

std::string shared_by(std::int64_t rank, const std::string& topic) {
  return within<std::string>(kPatienceInStep, open_one(),
                             [=](Exchange& own) { return own.shared_by(rank, topic); });
}

std::optional<Accounts> read_accounts(std::span<const std::int64_t> ranks, bool is_last_chance) {
  return within<std::optional<Accounts>>(
      2 * kPatience, open_one(),
      [is_last_chance, wanted = std::vector(ranks.begin(), ranks.end())](Exchange& own) {
        return own.read(wanted, is_last_chance);
      });
}

}  // namespace torchblame::detail
