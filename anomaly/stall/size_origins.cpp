#include "anomaly/stall/size_origins.h"

#include "anomaly/graph/forms.h"
#include "anomaly/graph/graph.h"
#include "anomaly/record/collective_calls.h"
#include "anomaly/record/lines.h"

namespace torchblame::detail {

void record_size_origins() {
  JobRecord* job = own_job();
  if (job == nullptr || job->traced_call == job->call_count) return;
  const std::uint64_t call = job->call_count;
  const SeenTensor operand = latest_operand();
  job->size_origins = {};
  if (operand.storage != nullptr && operand.form.rank() > 0) {
    Graph graph;
    const TensorRead read = graph.read_of(operand);
    Offender size{.tensor = facts_of(operand.form), .property = Property::Size};
    for (; size.dim < operand.form.rank(); ++size.dim) {
      const auto end = follow_form(read, size);
      if (end && end->reach == Reach::Introduced)
        job->size_origins.at(size.dim) = line_of(end->value->trace);
    }
  }
  job->traced_call = call;
}

}  // namespace torchblame::detail
