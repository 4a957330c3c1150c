#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace c10d {
class Store;
}

// Carries the ranks' accounts between machines, through the job's store or else a folder. Each of
// these functions returns within a few seconds, whatever has become of the store.

namespace torchblame::detail {

struct ExchangeSettings {
  c10d::Store* store = nullptr;  ///< It must be one that is written in C++.
  std::string host;              ///< The store has a server there, unless this is empty.
  int port = 0;
  std::string prefix;       ///< Our keys begin with this.
  std::string path_prefix;  ///< Our files do, and there are none if it is empty.
  std::int64_t rank = 0;
};

void open_exchange(const ExchangeSettings& settings);
/// Lets go of the store, in which a last account may be left.
void close_exchange(const std::optional<std::string>& farewell);

/// An account that `is_request` asks the ranks that are busy for theirs.
void publish(const std::string& account, bool is_request);
void withdraw_account();

/// True if there has been a request since the last call.
bool has_anyone_asked();

/// The accounts that these ranks have published. Only a few ranks at a time may read them, and
/// there is no result for the others.
std::optional<std::vector<std::string>> read_accounts(std::span<const std::int64_t> ranks,
                                                      bool is_last_chance);

/// These two are for what ranks compare in a healthy job. They use the program's own connection,
/// and give up within moments. The result is empty if that rank has shared nothing.
void share(const std::string& topic, const std::string& bytes);
std::string shared_by(std::int64_t rank, const std::string& topic);

}  // namespace torchblame::detail
