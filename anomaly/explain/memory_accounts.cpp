#include "anomaly/explain/memory_accounts.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <map>
#include <new>
#include <tuple>

#include "anomaly/graph/nodes.h"
#include "anomaly/record/node_trace.h"
#include "anomaly/tensors/tensors.h"

namespace torchblame::detail {
namespace {

// A graph that has used one weight this often spans several steps. One forward pass may use it a
// few times, so fewer count only where the tensor's own line has run as often.
constexpr std::int64_t kManyUses = 8;
constexpr std::int64_t kFewUses = 4;

const NodePtr* node_of(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta != nullptr && meta->grad_fn_ ? &meta->grad_fn_ : nullptr;
}

std::uint64_t line_of(const Node& node) {
  const NodeTrace* metadata = NodeTrace::of(node);
  return metadata == nullptr ? 0 : metadata->lineage.trace.hash();
}

// Under autocast a weight is used through one cast, which all its uses share.
bool stands_for_weight(const Node& node) {
  const Edges edges = node.next_edges();
  return leaf_of(node) != nullptr ||
         (edges.size() == 1 && edges[0].function && leaf_of(*edges[0].function) != nullptr);
}

struct SavedByGraphs {
  std::vector<const NodePtr*> nodes;
  std::int64_t weight_uses = 0;
};

class Bookkeeper {
 public:
  Bookkeeper(const std::string& device, TimeLimit& limit) : device_(device), limit_(limit) {}

  void count_model(std::span<const StateTensor> model) {
    const auto count = [&](HolderKind kind, TensorRole role, auto part_of) {
      Holder holder{.kind = kind};
      for (const StateTensor& each : model) {
        if (each.role == role) holder.bytes += claim(part_of(each.tensor));
      }
      add({holder});
    };
    count(HolderKind::Parameters, TensorRole::Parameter, std::identity());
    count(HolderKind::Gradients, TensorRole::Parameter, gradient_of);
    count(HolderKind::OptimizerState, TensorRole::OptimizerState, std::identity());
    count(HolderKind::Buffers, TensorRole::Buffer, std::identity());
  }

  void count_containers(std::span<const Holding> holdings) {
    for (std::size_t i = 0; i < holdings.size(); ++i) {
      if (holdings[i].entries == 0) continue;
      Account account = own_memory_of(holdings, i, HolderKind::Container);
      SavedByGraphs graph = take_graph(holdings[i].tensors);
      // The outputs of each layer in one pass do not pile up: their graph is that pass's.
      if (graph.weight_uses >= std::min(kManyUses, holdings[i].entries)) {
        add_graph(account.holder, graph);
      } else {
        leave_as_activations(graph);
      }
      add(std::move(account));
    }
  }

  void count_chains(std::span<const Holding> holdings) {
    std::vector<std::size_t> order;
    std::vector<at::Tensor> all;
    for (std::size_t i = 0; i < holdings.size(); ++i) {
      const Holding& holding = holdings[i];
      if (holding.entries > 0 || holding.tensors.empty() || node_of(holding.tensors[0]) == nullptr)
        continue;
      order.push_back(i);
      all.push_back(holding.tensors[0]);
    }
    // What is computed from a chain holds it too. Its own link is one whose line has run often.
    ska::flat_hash_map<std::uint64_t, std::int64_t> runs_of_line;
    for (const NodePtr* node : take_graph(all).nodes) {
      ++runs_of_line[line_of(**node)];
      seen_.erase(node->get());
    }
    const auto recurs = [&](std::size_t i) {
      const std::uint64_t line = line_of(**node_of(holdings[i].tensors[0]));
      return line != 0 && runs_of_line[line] >= kFewUses;
    };
    std::ranges::stable_sort(order, {}, [&](std::size_t i) {
      const auto height =
          static_cast<std::int64_t>((*node_of(holdings[i].tensors[0]))->topological_nr());
      return std::tuple(!recurs(i), holdings[i].transience, -height);
    });
    for (const std::size_t i : order) {
      SavedByGraphs graph = take_graph(holdings[i].tensors);
      if (graph.weight_uses < (recurs(i) ? kFewUses : kManyUses)) {
        leave_as_activations(graph);
        continue;
      }
      Account account = own_memory_of(holdings, i, HolderKind::Chain);
      add_graph(account.holder, graph);
      add(std::move(account));
    }
  }

  // An op's result is often saved by the next op too, so each storage goes to its earliest saver.
  void count_activations() {
    std::ranges::sort(unheld_nodes_, {},
                      [](const NodePtr* each) { return (*each)->sequence_nr(); });
    std::map<std::uint64_t, Account> by_line;
    for (const NodePtr* node : unheld_nodes_) {
      const std::int64_t bytes = claim_saved(*node);
      if (bytes == 0) continue;
      const NodeTrace* metadata = NodeTrace::of(**node);
      const Trace trace = metadata == nullptr ? Trace() : metadata->lineage.trace;
      Account& account = by_line[trace.hash_of_lines()];
      if (account.holder.bytes == 0)
        account = {.holder = {HolderKind::Activations}, .saver = trace};
      account.holder.bytes += bytes;
      account.modules.insert(trace.innermost_module());
      account.holder.alike = std::ssize(account.modules) - 1;
    }
    for (auto& [line, found] : by_line) add(std::move(found));
  }

  // A leaf that is being optimised is no activation, although graphs hold it, so it goes first.
  void count_single_tensors(std::span<const Holding> holdings, bool of_leaves) {
    for (std::size_t i = 0; i < holdings.size(); ++i) {
      if (holdings[i].entries == 0 &&
          std::ranges::any_of(holdings[i].tensors, is_parameter) == of_leaves)
        add(own_memory_of(holdings, i, HolderKind::Tensor));
    }
  }

  std::vector<Account> accounts;

 private:
  static at::Tensor gradient_of(const at::Tensor& tensor) {
    const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
    return meta == nullptr ? at::Tensor() : meta->grad_;
  }

  void add(Account account) {
    if (account.holder.bytes > 0) accounts.push_back(std::move(account));
  }

  bool is_counted(c10::Device device) const {
    return device.type() == device_.type() &&
           (!device_.has_index() || device.index() == device_.index());
  }

  // An array and a tensor can share memory, so that is known by the address of its data.
  std::int64_t claim(const void* data, std::int64_t bytes) {
    return data != nullptr && claimed_.insert(data).second ? bytes : 0;
  }

  std::int64_t claim(const at::Tensor& tensor) {
    if (!tensor.defined()) return 0;
    const c10::StorageImpl* storage = storage_of(tensor);
    if (storage == nullptr) return claim(sparse_values(*tensor.unsafeGetTensorImpl()));
    if (!is_counted(storage->device()) || storage->sym_nbytes().is_heap_allocated()) return 0;
    return claim(data_of(*storage), static_cast<std::int64_t>(storage->nbytes()));
  }

  std::int64_t claim_saved(const NodePtr& node) {
    if (const at::Tensor* leaf = leaf_of(*node)) return claim(*leaf) + claim(gradient_of(*leaf));
    std::int64_t bytes = 0;
    if (limit_.is_over()) return bytes;
    for (const at::Tensor& saved : frontend().saved_tensors(without_view_wrapper(node)))
      bytes += claim(saved);
    return bytes;
  }

  Account own_memory_of(std::span<const Holding> holdings, std::size_t index, HolderKind kind) {
    Holder holder{.kind = kind};
    for (const at::Tensor& tensor : holdings[index].tensors) {
      const std::int64_t bytes = claim(tensor);
      holder.bytes += bytes + claim(gradient_of(tensor));
      const auto memory = memory_of(tensor);
      if (!memory || !is_counted(memory->impl->device())) continue;
      holder.shown_bytes +=
          memory->impl->numel() * static_cast<std::int64_t>(memory->impl->itemsize());
      if (holder.tensors++ == 0) holder.shape = memory->impl->sizes().vec();
    }
    for (const Array& array : device_.is_cpu() ? holdings[index].arrays : std::vector<Array>()) {
      holder.bytes += claim(array.data, array.bytes);
      holder.shown_bytes += array.shown_bytes;
      ++holder.arrays;
    }
    return {std::move(holder), index};
  }

  // The nodes behind some tensors that no earlier call has taken.
  SavedByGraphs take_graph(std::span<const at::Tensor> tensors) {
    SavedByGraphs graph;
    ska::flat_hash_map<const Node*, std::int64_t> uses;
    const auto reach = [&](const NodePtr* node) {
      if (node != nullptr && *node && seen_.insert(node->get()).second) graph.nodes.push_back(node);
    };
    for (const at::Tensor& tensor : tensors) reach(node_of(tensor));
    for (std::size_t next = 0; next < graph.nodes.size() && !limit_.is_over(); ++next) {
      for (const Edge& edge : (*graph.nodes[next])->next_edges()) {
        if (edge.function && stands_for_weight(*edge.function))
          graph.weight_uses = std::max(graph.weight_uses, ++uses[edge.function.get()]);
        reach(&edge.function);
      }
    }
    return graph;
  }

  void add_graph(Holder& holder, const SavedByGraphs& graph) {
    for (const NodePtr* node : graph.nodes) holder.graph_bytes += claim_saved(*node);
    holder.bytes += holder.graph_bytes;
    holder.weight_uses = graph.weight_uses;
  }

  void leave_as_activations(const SavedByGraphs& graph) {
    unheld_nodes_.insert(unheld_nodes_.end(), graph.nodes.begin(), graph.nodes.end());
  }

  c10::Device device_;
  TimeLimit& limit_;
  ska::flat_hash_set<const void*> claimed_;
  ska::flat_hash_set<const Node*> seen_;
  std::vector<const NodePtr*> unheld_nodes_;
};

}  // namespace

void Accounts::insert(Account account) {
  const std::int64_t bytes = account.holder.bytes;
  const auto smaller = std::ranges::find_if(
      largest_first, [&](const Account& each) { return each.holder.bytes < bytes; });
  if (bytes > 0) largest_first.insert(smaller, std::move(account));
}

Accounts draw_up_accounts(const std::string& device, std::span<const StateTensor> model,
                          std::span<const Holding> holdings, TimeLimit& limit) {
  Bookkeeper bookkeeper(device, limit);
  Accounts result;
  try {
    bookkeeper.count_model(model);
    bookkeeper.count_single_tensors(holdings, true);
    bookkeeper.count_containers(holdings);
    bookkeeper.count_chains(holdings);
    bookkeeper.count_activations();
    bookkeeper.count_single_tensors(holdings, false);
  } catch (const std::bad_alloc&) {
    result.has_run_out_itself = true;
  }
  result.largest_first = std::move(bookkeeper.accounts);
  std::ranges::stable_sort(result.largest_first, std::greater<>(),
                           [](const Account& each) { return each.holder.bytes; });
  return result;
}

}  // namespace torchblame::detail
