#include "exceptions/wording/compiled_text.h"

#include <string>

namespace torchblame::detail {
namespace {

std::string not_run_again(const char* reason) {
  return std::string("The compiled graph was not run again to find the line inside it, as ") +
         reason + ".";
}

std::string sentence_for(SecondRunEnd end) {
  const std::string again = "Run again uncompiled on the same inputs, the graph ";
  switch (end) {
    case SecondRunEnd::Wide:
      return "Inductor's kernels keep 16-bit values in float32, so the graph was run again that "
             "way to find this line.";
    case SecondRunEnd::BadOnlyWide:
      return again +
             "is finite. It fails here once its 16-bit values are kept in float32, as Inductor's "
             "kernels keep them.";
    case SecondRunEnd::OtherNumbers:
      return "The compiled graph was run again to find this line. Its random numbers may have been "
             "other ones, and so may the values that are shown.";
    case SecondRunEnd::Finite:
      return again + "gave only finite values, so the fault is there only when compiled.";
    case SecondRunEnd::FiniteWithOtherNumbers:
      return again + "gave only finite values, but its random numbers may have been other ones.";
    case SecondRunEnd::Differed:
      return "Run again uncompiled, the graph did not have the same bad values, so the line inside "
             "it is not known.";
    case SecondRunEnd::OutOfMemory:
      return "There was too little memory to run the compiled graph again and find the line "
             "inside it.";
    case SecondRunEnd::Failed:
      return "The compiled graph could not be run again op by op, so the line inside it is not "
             "known.";
    case SecondRunEnd::Freed:
      return not_run_again("one of its inputs was gone");
    case SecondRunEnd::Overwrites:
      return not_run_again("one of its inputs is overwritten");
    case SecondRunEnd::Communicates:
      return not_run_again("it communicates with other ranks");
    case SecondRunEnd::CallsOtherCode:
      return not_run_again("it calls code that may have side effects");
    case SecondRunEnd::HasUnusualInput:
      return not_run_again("its inputs or results are not all separate, plain tensors");
    case SecondRunEnd::Draws:
      return not_run_again("its random numbers cannot be drawn again");
    case SecondRunEnd::TooOften:
      break;
  }
  return not_run_again("it has returned such values in many calls");
}

}  // namespace

void word_compiled(Draft& draft, const Birth& birth) {
  if (birth.second_run) draft.notes.push_back(sentence_for(*birth.second_run));
  const bool is_guess =
      birth.second_run == SecondRunEnd::TooOften && birth.way == BirthWay::Candidate;
  if (is_guess) draft.notes.emplace_back("Those of an earlier call were traced to this line.");
  if (birth.second_run == SecondRunEnd::BadOnlyWide) {
    draft.help.emplace_back(
        "TORCHINDUCTOR_EMULATE_PRECISION_CASTS=1 makes Inductor round as uncompiled code does");
  } else if (birth.second_run == SecondRunEnd::Finite) {
    draft.help.emplace_back(
        "compile smaller parts, or use backend=\"aot_eager\", to see where the results part");
  } else if (birth.compiled != Compiled::No || is_guess) {
    draft.help.emplace_back(
        "run again with TORCH_COMPILE_DISABLE=1, which compiles nothing, to look for the line");
  }
}

}  // namespace torchblame::detail
