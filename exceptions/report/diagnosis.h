#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "exceptions/report/evidence.h"
#include "exceptions/report/frames.h"
#include "torchblame/report.h"

namespace torchblame::detail {

/// In snake case, each of these is a `kind` of stored reports, and so must keep its name.
enum class ReportKind : std::uint8_t {
  NonFinite,
  BackwardError,
  Inplace,
  FreedGraph,
  NoGraph,
  Exception,
  Check,
  DeviceFault,
  Finding,
  OutOfMemory,
  Death,
  Hang,
};

/// What a related line has to do with the failure.
enum class Relation : std::uint8_t {
  OwnCode,        ///< The blamed line is a package's, and this line of the program led there.
  ForwardCall,    ///< The blamed line is in a hook or a `backward`, which ran for this call.
  GradientGraph,  ///< This call built the graph that double backward went through.
  ParentNode,     ///< The failing node is part of this line's gradient.
  Mask,
  BecameNan,
  Harm,
  Deadline,  ///< An alarm that had been held was raised here.
  Rejection,
  LivingNan,
  Save,
  EarlierBackward,  ///< This call freed the graph.
  BackwardCall,
  GradCall,
  CheckpointCall,
  OtherCut,
  Surfacing,  ///< The error of an earlier kernel came out here.
  CheckedValues,
  Callback,
  Candidate,  ///< The value may have been born here instead.
  Underflow,
  OperandOrigin,  ///< An operand got the property here for which it was rejected.
  OperandMaker,
  Effect,           ///< The fault of a finding takes effect here.
  Request,          ///< An allocation has failed here.
  HeldTensors,      ///< The tensors of a container were made here.
  Freeze,           ///< This line has set `requires_grad` to False on some of the weights.
  Unwritten,        ///< An operand got memory here that no op was seen to write.
  Promotion,        ///< An operand's dtype has spread to a narrower tensor here.
  Checkpoint,       ///< Weights with the keys that were refused have been saved here.
  Wrapper,          ///< This has built the wrapper whose name is in the keys.
  Loader,           ///< The loader that is empty was built here.
  Sample,           ///< The dataset gives its samples here.
  Crash,            ///< The process has crashed here, on an operand that another line has spoilt.
  Standing,         ///< A thread stood here at the death, and nothing shows that it is at fault.
  CrashedOperand,   ///< An operand of the op that has crashed was made here.
  Whereabouts,      ///< Some ranks of a job that hangs are here.
  DifferingCall,    ///< Some ranks have made here the call that the others have not.
  UnequalCalls,     ///< One rank has made more calls from here than another.
  OtherFork,        ///< The ranks may have parted here instead.
  LastBeforeRaise,  ///< A rank ran its last op here before it came into the blamed handler.
};

struct Related : Place {
  Relation relation = Relation::OwnCode;
  std::optional<Birth> birth;  ///< This is set for a living NaN.
  std::optional<std::size_t>
      offender;  ///< This counts in the list of facts that the relation is about.
};

/// A module that was being called, with the line at which its own code stood.
struct ModuleCall {
  std::optional<std::string> name;  ///< The name is empty if no module owns this one.
  std::string module_class;
  std::string file;
  int line = 0;
};

/// What happened, in fields. `put_into_words` makes the public `Report` from it.
struct Diagnosis {
  ReportKind kind = ReportKind::Exception;
  Blame blame;  ///< Its label and its phase are left to the wording.
  std::optional<Phase> phase;
  std::vector<Related> related;
  std::vector<double> losses;
  std::vector<std::string> samples;
  std::optional<std::vector<ModuleCall>> modules;
  Evidence evidence;
  TORCHBLAME_FIELDS(kind, blame, phase, related, losses, samples, modules, evidence)

  /// True if the fault is another rank's, so that no line of this one is blamed.
  bool is_remote() const;

  /// Blames `place_of(stack)`. If that lies in a package, the program's own line becomes related.
  void blame_stack(Frames stack);

  /// Blames work in a backward pass: a line of the user's that `running` shows inside it, or else
  /// the forward line of the node.
  void blame_backward(Frames running, Frames forward);

  /// Relates the program's own line of a stack that ends in a package, if no line is blamed.
  void show_own_line(Frames stack);

  /// Adds a related place, unless it has no line or says nothing new.
  void relate(Relation relation, Place place, std::optional<Birth> birth = std::nullopt);
};

/// Joins what a step's first run, whose ops were not watched, and its second run have shown.
Diagnosis after_rerun(Diagnosis first, std::optional<Diagnosis> second);

}  // namespace torchblame::detail
