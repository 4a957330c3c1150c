#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "exceptions/report/cause.h"
#include "exceptions/report/death.h"
#include "exceptions/report/facts.h"
#include "exceptions/report/fields.h"
#include "exceptions/report/finding.h"
#include "exceptions/report/growth.h"
#include "exceptions/report/hang.h"
#include "exceptions/report/history.h"
#include "exceptions/report/memory.h"
#include "exceptions/report/rejected.h"
#include "exceptions/report/second_run.h"

// The typed part of a report. It holds no sentence: `exceptions/wording/` makes those from it.

namespace torchblame::detail {

enum class BirthWay : std::uint8_t {
  Computed,
  Literal,              ///< The program gave it to `masked_fill`, `full` or the like.
  Outside,              ///< The value was already in a tensor when an op first read that.
  Unwatched,            ///< The value was found while no op was watched.
  Received,             ///< The value came from another rank.
  FunctionBackward,     ///< The `backward` of a custom Function returned it.
  BeforeCompiledCheck,  ///< The value was born somewhere in the compiled graph that checks it.
  Candidate,       ///< The results that would prove a line were gone. This line is the likeliest.
  UntracedDevice,  ///< The value was found on a device whose ops we cannot scan.
  CapturedGraph,   ///< The replay of a CUDA graph made it or passed it on.
  Uninitialised,   ///< torch filled new memory with it, to show that nothing else had.
};

enum class Compiled : std::uint8_t { No, OpByOp, Fused };

/// How far the run had come.
struct Moment {
  bool in_backward = false;
  std::int64_t backward_calls = 0;
  std::int64_t optimizer_steps = 0;
  TORCHBLAME_FIELDS(in_backward, backward_calls, optimizer_steps)
};

/// The lines among which a birth must be looked for.
struct Candidates {
  std::int64_t lines = 0;  ///< This counts the blamed one, and those that were too many to list.
  std::int64_t unlisted = 0;
  bool is_complete = true;  ///< If not, the value may also be older than any of them.
  TORCHBLAME_FIELDS(lines, unlisted, is_complete)
};

/// An op that has rounded to zero the value at which the blamed op failed.
struct Underflow {
  OpSite site;
  std::string dtype;
  bool is_at_one = false;  ///< The op has rounded to 1, and its result was then taken from 1.
  TORCHBLAME_FIELDS(site, dtype, is_at_one)
};

/// How the blamed non-finite value came to be.
struct Birth {
  BirthWay way = BirthWay::Computed;
  Kinds kind = kNaN;
  OpSite site;
  OpFacts facts;  ///< For a value from outside, `result` describes the tensor that held it.
  std::optional<Cause> cause;
  Kinds mask = 0;                    ///< The op met a deliberate Inf of this kind.
  std::optional<OpSite> became_nan;  ///< The value was an Inf, which this op turned into NaN.
  Compiled compiled = Compiled::No;
  bool in_unselected_branch = false;  ///< `where` or a mask had left its branch out of the result.
  bool in_worker = false;
  std::optional<Moment> moment;
  std::optional<Candidates> candidates;
  std::optional<Underflow> underflow;
  /// This operand has come from `to_empty`, and no op was seen to write it.
  std::optional<TensorFacts> unwritten;
  bool has_left_worker = false;  ///< The value was in a batch as that came from a loader's worker.
  std::optional<SecondRunEnd> second_run;
  TORCHBLAME_FIELDS(way, kind, site, facts, cause, mask, became_nan, compiled, in_unselected_branch,
                    in_worker, moment, candidates, underflow, unwritten, has_left_worker,
                    second_run)
};

enum class Harmed : std::uint8_t {
  Loss,
  Gradient,
  GradResult,
  CheckedTensor,
  Parameter,
  Buffer,
  OptimizerState
};

/// The point at which harm was found.
enum class FoundAt : std::uint8_t {
  BackwardEntry,
  Accumulation,
  GradReturn,
  OptimizerEntry,
  Check,
  StepReturn,
  Audit,
  Write
};

/// No training leaves a weight this large.
inline constexpr double kAbsurdSize = 1e6;

struct WeightsState {
  std::int64_t total = 0;
  std::int64_t damaged = 0;
  std::int64_t unreadable = 0;
  std::optional<Name> first_damaged;
  double largest = 0;  ///< No finite weight has a larger magnitude.
  /// This many others hold an Inf that has come from outside, and may be meant as a mask.
  std::int64_t infinite = 0;
  TORCHBLAME_FIELDS(total, damaged, unreadable, first_damaged, largest, infinite)
};

struct GradientsState {
  bool are_computed = true;
  std::int64_t spoiled = 0;  ///< Both counts are 0 if the gradients were not counted.
  std::int64_t total = 0;
  TORCHBLAME_FIELDS(are_computed, spoiled, total)
};

/// What `max_skips` has made of a bad step.
struct Skips {
  int allowed = 0;
  int in_a_row = 0;
  bool is_tolerated = false;
  TORCHBLAME_FIELDS(allowed, in_a_row, is_tolerated)
};

/// What became of an alarm that was held under `max_skips="auto"`.
enum class Outcome : std::uint8_t {
  // The program has dealt with it in one of these ways.
  Replaced,
  Withheld,
  SkippedByScaler,
  LeftFinite,  ///< An optimizer has taken its step, and has left weights and state finite.
  MovedOn,
  /// The program has tested the value, which is still in a tensor that an update has made.
  TestedAndKept,
  EmptyBatch,
  SentAway,  ///< The bad gradients lie in the shards of other ranks only.
  // The program had not by one of these moments.
  ReachedOptimizer,
  ReachedState,
  Rebound,  ///< An update has made a bad tensor in the place of a weight.
  NextBackward,
  End,
  NeverRecovered,
};

/// What a non-finite value has reached, and the state that it has left the run in.
struct HarmFacts {
  Harmed subject = Harmed::Loss;
  FoundAt found_at = FoundAt::BackwardEntry;
  Kinds kinds = 0;
  std::optional<Name> name;
  OpSite writer;  ///< This op wrote the value, if `found_at` is `Write`.
  std::optional<WeightsState> weights;
  std::optional<GradientsState> gradients;  ///< This is set only if they are missing or not usable.
  std::int64_t damaged_tensors = 0;         ///< This counts tensors of lasting state.
  std::optional<TensorFacts> checked;
  std::optional<Skips> skips;
  std::optional<int> hopeless_scaled_steps;
  std::optional<Outcome> outcome;
  int bad_calls = 0;            ///< If the run never recovered, it had this many in a row.
  bool has_stepped = false;     ///< The run had called `backward` before the harm.
  bool has_changed = false;     ///< The program has since rewritten the gradient, as clipping does.
  bool is_forgiven = false;     ///< The program has dealt with it, and goes on.
  bool is_first_write = false;  ///< The report was made before any further weight could be written.
  TORCHBLAME_FIELDS(subject, found_at, kinds, name, writer, weights, gradients, damaged_tensors,
                    checked, skips, hopeless_scaled_steps, outcome, bad_calls, has_stepped,
                    has_changed, is_forgiven, is_first_write)
};

/// How the report's `samples` are known.
enum class SampleBasis : std::uint8_t {
  Data,     ///< The value was in those samples as they left the loader.
  Batch,    ///< The samples were the batch in use.
  Rows,     ///< The samples have the positions in the batch that the bad rows have in their tensor.
  Loading,  ///< The loader was fetching them.
};

/// An exception of torch's or of the program's.
struct ErrorFacts {
  std::string type;
  Kinds rejected = 0;  ///< torch refused a value of this kind, and `birth` is that value's.
  bool peer_has_stopped = false;
  std::string node;                  ///< In backward, this node failed.
  bool is_in_programs_code = false;  ///< A hook or a `backward` of the program's own raised it.
  bool is_torchs = true;             ///< If not, a library or the program has refused the value.
  std::optional<Refusal> refusal;
  std::optional<BadSetting> bad_setting;
  std::optional<WrappedKeys> wrapped_keys;
  std::optional<Moment> moment;  ///< This is set in a run that has called `backward`.
  std::optional<EmptyLoader> empty_loader;
  std::string message;         ///< This is the start of the exception's own.
  bool has_timed_out = false;  ///< A wait for other ranks has.
  TORCHBLAME_FIELDS(type, rejected, peer_has_stopped, node, is_in_programs_code, is_torchs, refusal,
                    bad_setting, wrapped_keys, moment, empty_loader, message, has_timed_out)
};

/// The innermost module call that an exception left. Its texts summarise the program's values.
struct FailedCall {
  std::string module_class;
  std::vector<std::string> inputs;
  std::vector<std::string> parameters;
  TORCHBLAME_FIELDS(module_class, inputs, parameters)
};

/// A write to a tensor that a node had saved.
struct Overwrite {
  std::optional<TensorFacts> tensor;
  std::optional<std::string> op;  ///< The op is empty if the write was not seen.
  TORCHBLAME_FIELDS(tensor, op)
};

enum class CutKind : std::uint8_t { Detach, NoGrad, Data, Item, Discrete, Gradient };

/// A place where a value lost its graph.
struct CutFacts {
  CutKind kind = CutKind::Detach;
  std::string op;
  bool has_line = false;
  bool in_checkpoint = false;
  /// The loss was made from plain numbers, and this is only the last value that left the graph.
  bool is_guess = false;
  TORCHBLAME_FIELDS(kind, op, has_line, in_checkpoint, is_guess)
};

/// How many of the parameters that are known require grad.
struct Trainable {
  std::int64_t count = 0;
  std::int64_t total = 0;
  TORCHBLAME_FIELDS(count, total)
};

struct NamedValue {
  std::string name;
  /// The value is spelt in full, as no one type holds the values of all dtypes.
  std::string value;
  TORCHBLAME_FIELDS(name, value)
};

/// A size or a number of an exported program that lies outside its range.
struct RangeFacts {
  std::string subject;  ///< The saved program carries these words.
  std::int64_t value = 0;
  std::optional<std::int64_t> low;
  std::optional<std::int64_t> high;
  TORCHBLAME_FIELDS(subject, value, low, high)
};

/// A check that has failed.
struct CheckFacts {
  std::string message;  ///< The program gave it.
  std::vector<std::int64_t> shape;
  std::int64_t failures = 0;
  std::vector<std::int64_t> first;
  std::vector<NamedValue> values;
  std::int64_t dropped = 0;  ///< If not 0, this stands for so many whose details were lost.
  std::optional<RangeFacts> range;
  bool demands_finite = false;  ///< The check is a `check_finite` in a CUDA graph.
  TORCHBLAME_FIELDS(message, shape, failures, first, values, dropped, range, demands_finite)
};

/// The GPU on which a check or a kernel has failed.
struct DeviceFacts {
  enum class State : std::uint8_t { Unknown, Usable, Dead };
  std::string name;
  State state = State::Unknown;
  bool in_graph = false;
  TORCHBLAME_FIELDS(name, state, in_graph)
};

/// What came of running a step again.
struct Rerun {
  bool has_reproduced = false;
  std::optional<std::string> error;  ///< The rerun raised this type of exception instead.
  bool had_changed_weights = false;
  TORCHBLAME_FIELDS(has_reproduced, error, had_changed_weights)
};

/// Everything that was observed about one failure. Each sentence of its report rests on a field
/// here.
struct Evidence {
  std::optional<HarmFacts> harm;
  std::optional<Birth> birth;
  std::optional<Divergence> divergence;  ///< This is about the loss alone.
  std::optional<WeightGrowth> growth;
  bool knows_weights = false;       ///< There is a history of their sizes.
  std::int64_t backward_calls = 0;  ///< The run had begun this many when its losses were taken.
  std::optional<SampleBasis> sample_basis;
  std::optional<ErrorFacts> error;
  std::optional<FailedOp> failed_op;
  std::optional<FailedCall> failed_call;
  std::optional<std::vector<std::string>>
      native_calls;  ///< These `forward` functions were running.
  std::optional<Overwrite> overwrite;
  std::vector<CutFacts> cuts;  ///< The likeliest comes first.
  std::optional<CheckFacts> check;
  std::optional<DeviceFacts> device;
  std::optional<Rerun> rerun;
  std::optional<std::string> batch;  ///< The text summarises the batch that `step` was given.
  bool ops_were_watched = true;
  bool lacks_forward_trace = false;
  Called called;                    ///< This is about the blamed line.
  std::vector<Offender> offenders;  ///< The likeliest to be at fault comes first.
  std::optional<Trainable> trainable;
  bool is_loss_constant = false;
  std::optional<FindingFacts> finding;
  std::optional<MemoryFacts> memory;
  std::optional<DeathFacts> death;
  std::optional<HangFacts> hang;
  std::optional<Spike> spike;  ///< This is the largest of the run.
  std::optional<Explosion> explosion;
  TORCHBLAME_FIELDS(harm, birth, divergence, growth, knows_weights, backward_calls, sample_basis,
                    error, failed_op, failed_call, native_calls, overwrite, cuts, check, device,
                    rerun, batch, ops_were_watched, lacks_forward_trace, called, offenders,
                    trainable, is_loss_constant, finding, memory, death, hang, spike, explosion)
};

}  // namespace torchblame::detail
