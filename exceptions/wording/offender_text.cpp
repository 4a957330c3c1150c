#include "exceptions/wording/offender_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "exceptions/report/text.h"
#include "exceptions/wording/call_text.h"
#include "exceptions/wording/tensor_text.h"

namespace torchblame::detail {
namespace {

std::string subject_of(const Offender& offender, const Evidence& evidence) {
  const auto& name = offender.tensor.name;
  // A view need not have the shape of the tensor that has the name.
  if (name && (offender.tensor.viewing == Viewing::Whole || name->role == TensorRole::Variable ||
               !is_of_shape(offender.property)))
    return path_text(*name);
  const auto& failed = evidence.failed_op;
  const std::string argument =
      failed ? argument_text(offender.tensor.argument, failed->site, failed->facts)
             : offender.tensor.argument;
  return argument.ends_with(']') ? argument : "the " + argument;
}

std::string size_text(const Offender& offender) {
  return std::to_string(offender.tensor.shape.at(static_cast<std::size_t>(offender.dim)));
}

std::string predicate_of(const Offender& offender) {
  const TensorFacts& tensor = offender.tensor;
  switch (offender.property) {
    case Property::Dtype:
      return "is " + tensor.dtype;
    case Property::Device:
      return "is on " + tensor.device;
    case Property::Rank:
      return "has " + counted(std::ssize(tensor.shape), "dimension");
    case Property::Size:
    case Property::Shape:
      return "has the shape " + list_text(tensor.shape);
    case Property::Value:
      return "has values that were refused";
    case Property::Inference:
      return "is an inference tensor";
    case Property::Graph:
      break;
  }
  return "is not in the graph of the output";
}

// "the dtype float64 of the input".
std::string property_text(const Offender& offender, const std::string& subject) {
  switch (offender.property) {
    case Property::Dtype:
      return fmt::format("the dtype {} of {}", offender.tensor.dtype, subject);
    case Property::Device:
      return fmt::format("the device {} of {}", offender.tensor.device, subject);
    case Property::Rank:
      return "the number of dimensions of " + subject;
    case Property::Size:
      return fmt::format("the size {} of {}", size_text(offender), subject);
    case Property::Shape:
      return "the shape of " + subject;
    case Property::Value:
      return "the content of " + subject;
    default:
      return subject;
  }
}

std::string maker_of(const Introduction& origin) {
  const std::string& name = origin.called.function.empty() ? origin.op : origin.called.function;
  return name == "to" ? ".to()" : name;
}

std::string change_text(const Offender& offender, const Introduction& origin) {
  if (!origin.before) return {};
  const auto change = [&](const std::string& before, const std::string& after) {
    return before == after ? ""
                           : fmt::format(": {} turned {} into {}", maker_of(origin), before, after);
  };
  if (offender.property == Property::Dtype) return change(origin.before->dtype, origin.after.dtype);
  if (offender.property == Property::Device)
    return change(origin.before->device, origin.after.device);
  return change(list_text(origin.before->shape), list_text(origin.after.shape));
}

std::string cut_text(const Introduction& origin, const std::string& subject) {
  if (origin.reach == Reach::Earliest)
    return fmt::format("this used {} before that required grad", subject);
  if (origin.reach == Reach::FirstFilled) return subject + " was made here, after the output";
  const bool is_discrete = origin.after.largest == 0;
  return fmt::format("the graph of {} was cut here{}", subject,
                     is_discrete ? fmt::format(", as {} has no gradient", origin.after.dtype) : "");
}

std::string introduced_text(const Offender& offender, const std::string& subject) {
  const Introduction& origin = *offender.introduction;
  if (offender.property == Property::Inference)
    return subject + " comes from here, which ran under inference_mode()";
  if (offender.property == Property::Value)
    return fmt::format("the values of {} come from {} here", subject,
                       maker_of(origin) == "tensor" ? "the data given" : maker_of(origin));
  return fmt::format("{} comes from here{}", property_text(offender, subject),
                     change_text(offender, origin));
}

std::string limit_label(const Offender& offender, const Evidence& evidence) {
  const IndexLimit& limit = evidence.failed_op.value().bad_index.value().limit;
  return fmt::format("the number of {}, {}, comes from here",
                     limit.of == IndexLimit::Of::Classes ? "classes" : "rows", size_text(offender));
}

// The result is empty unless the origin shows a mistake that has one known remedy.
std::string help_for(const Offender& offender) {
  const TensorFacts& tensor = offender.tensor;
  const bool is_moved =
      offender.property == Property::Dtype || offender.property == Property::Device;
  if (tensor.name && tensor.name->role == TensorRole::Attribute && is_moved)
    return fmt::format(
        "{} is a plain attribute, which .to() leaves behind; make it a buffer with "
        "register_buffer()",
        tensor.name->path);
  if (offender.property == Property::Inference)
    return "training cannot use such a tensor; make it under torch.no_grad() instead, or clone() "
           "it outside "
           "inference_mode()";
  const auto& origin = offender.introduction;
  if (origin && origin->reach == Reach::Sampled && offender.property == Property::Dtype &&
      !is_one_of(tensor.dtype, {"float32", "int64"}))
    return "the loader keeps the dtype of arrays and tensors, and makes float64 of Python's "
           "floats; "
           "convert them there";
  if (!origin || origin->reach != Reach::Introduced || !origin->called.library.empty()) return {};
  const std::string maker = maker_of(*origin);
  if (tensor.name && tensor.name->role == TensorRole::OptimizerState &&
      contains(maker, "load_state_dict") && !is_moved)
    return "an optimizer's state is matched to its parameters by position; give it the same ones, "
           "in the same order, as when it was saved";
  if (offender.property == Property::Dtype && tensor.dtype == "float64" &&
      is_one_of(maker, {"from_numpy", "as_tensor", "tensor"}))
    return maker == "from_numpy"
               ? "NumPy's default is float64; convert the tensor there, with .float()"
               : "pass dtype=torch.float32 there";
  if (offender.property == Property::Rank && maker == "squeeze" && origin->before &&
      std::ranges::count(origin->before->shape, 1) > 1 &&
      std::ranges::count(origin->after.shape, 1) == 0 && origin->before->shape[0] == 1)
    return "squeeze() also drops a first dimension of size 1, such as a batch of one; name the "
           "dimensions to drop";
  if (offender.property == Property::Value && tensor.largest == 0 && maker == "interpolate" &&
      !contains(origin->op, "nearest"))
    return "interpolation blends labels into values between them; resize labels with "
           "mode=\"nearest\"";
  return {};
}

// The result is empty unless the indices are too large for a layer.
std::string index_help(const FailedOp& failed) {
  const auto& index = failed.bad_index;
  const auto census = index && index->operand < failed.facts.operands.size()
                          ? failed.facts.operands.at(index->operand).census
                          : std::nullopt;
  if (!census || !census->max || index->value < index->limit.size) return {};
  if (index->limit.of == IndexLimit::Of::EmbeddingRows)
    return "unless the ids are wrong, give the embedding more rows; after tokens were added, that "
           "is resize_token_embeddings()";
  if (index->limit.of != IndexLimit::Of::Classes) return {};
  return census->min == 1 && census->max == index->limit.size
             ? "labels count from 0; if yours count from 1, subtract 1"
             : "";
}

// The size that is needed lies in one other dimension of data that may just be in the wrong order.
std::string order_help(const Offender& offender, const std::string& subject) {
  const std::vector<std::int64_t>& shape = offender.tensor.shape;
  const bool is_permuted =
      offender.introduction && is_one_of(offender.introduction->op, {"permute", "transpose"});
  if (offender.property != Property::Size || is_permuted || offender.dim == 0 ||
      offender.tensor.is_parameter || shape.size() < 3 || offender.needs == 1 ||
      std::count(shape.begin() + 1, shape.end(), offender.needs) != 1)
    return {};
  return fmt::format(
      "{} has the {} in dimension {}; if that is the one meant, move it with permute()", subject,
      offender.needs, std::find(shape.begin() + 1, shape.end(), offender.needs) - shape.begin());
}

}  // namespace

std::string offence_text(const Evidence& evidence) {
  std::vector<std::string> parts;
  for (const Offender& offender : evidence.offenders)
    parts.push_back(subject_of(offender, evidence) + " " + predicate_of(offender));
  return fmt::format("{}", fmt::join(parts, ", and "));
}

std::string origin_label(const Related& place, const Evidence& evidence) {
  const Offender& offender = evidence.offenders.at(place.offender.value());
  const std::string subject = subject_of(offender, evidence);
  if (place.relation == Relation::OperandMaker) return subject + " was made here";
  if (place.relation == Relation::Promotion) {
    const Introduction& promotion = offender.promotion.value();
    return fmt::format("{} promoted {} to {} here, as another of its operands is {}",
                       maker_of(promotion), promotion.before.value().dtype, promotion.after.dtype,
                       promotion.after.dtype);
  }
  const Introduction& origin = offender.introduction.value();
  if (offender.is_limit) return limit_label(offender, evidence);
  if (offender.property == Property::Graph) return cut_text(origin, subject);
  switch (origin.reach) {
    case Reach::Introduced:
      return introduced_text(offender, subject);
    case Reach::FirstFilled:
      return fmt::format(
          "{} goes back to a tensor that was filled here, and whose making was not seen",
          property_text(offender, subject));
    case Reach::LastWritten:
      return fmt::format("the memory behind {} was last written to here", subject);
    case Reach::Joined:
      return fmt::format("the values of {} were put together here", subject);
    case Reach::Shared:
      return fmt::format(
          "torch last wrote the values of {} here, but NumPy or another process may have changed "
          "them",
          subject);
    case Reach::Sampled:
      return fmt::format("{} comes from the samples that the dataset gives here",
                         property_text(offender, subject));
    case Reach::Earliest:
      break;
  }
  return fmt::format("{} can be followed back to here, and no further",
                     property_text(offender, subject));
}

void word_offenders(Draft& draft, const Evidence& evidence) {
  for (const Offender& offender : evidence.offenders) {
    const std::string subject = subject_of(offender, evidence);
    if (std::string help = help_for(offender); !help.empty() && draft.help.empty())
      draft.help.push_back(std::move(help));
    if (offender.introduction && offender.introduction->is_in_worker)
      draft.notes.push_back(fmt::format(
          "The origin of {} was seen in a DataLoader worker, for its first batch of this kind.",
          subject));
    if (offender.introduction) continue;
    draft.notes.push_back(
        offender.property == Property::Graph
            ? fmt::format("No cut between {} and the output was seen.", subject)
            : fmt::format("Where {} comes from is not known.", property_text(offender, subject)));
  }
  if (draft.help.empty() && evidence.failed_op && !evidence.offenders.empty()) {
    const Offender& first = evidence.offenders[0];
    std::string help = index_help(*evidence.failed_op);
    if (help.empty() && evidence.offenders.back().tensor.is_parameter)
      help = order_help(first, subject_of(first, evidence));
    if (!help.empty() && evidence.ops_were_watched) draft.help.push_back(std::move(help));
  }
  if (!evidence.offenders.empty() && !evidence.ops_were_watched && draft.help.empty())
    draft.help.emplace_back(
        "run this under torchblame.detect_anomaly() to find where an operand comes from");
}

}  // namespace torchblame::detail
