# Our engine stands in front of torch's and must forward every public virtual, and our metadata
# must override every one. A torch that has added one is refused: it would misbehave silently.
function(require_overrides header end_marker source)
  file(READ "${TORCHBLAME_TORCH_DIR}/include/torch/csrc/autograd/${header}" _header)
  file(READ "${PROJECT_SOURCE_DIR}/${source}" _source)
  string(REGEX REPLACE "//[^\n]*" "" _header "${_header}")
  string(FIND "${_header}" "${end_marker}" _end REVERSE)
  string(SUBSTRING "${_header}" 0 ${_end} _header)
  string(REGEX MATCHALL "virtual [^(~;]+\\(" _virtuals "${_header}")
  if(NOT _virtuals)
    message(FATAL_ERROR "torchblame cannot read ${header} of torch ${TORCHBLAME_TORCH_VERSION}")
  endif()
  foreach(_virtual IN LISTS _virtuals)
    string(REGEX MATCH "[a-z_]+\\($" _name "${_virtual}")
    string(FIND "${_source}" " ${_name}" _found)
    if(_found EQUAL -1)
      message(FATAL_ERROR "torch ${TORCHBLAME_TORCH_VERSION} is too new for this torchblame: "
                          "${header} has a virtual ${_name}) that ${source} does not override")
    endif()
  endforeach()
endfunction()

require_overrides(engine.h " protected:" anomaly/session/engine.cpp)
require_overrides(anomaly_mode.h " private:" anomaly/record/node_trace.h)
