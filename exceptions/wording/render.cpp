// Lays the sentences of a report out as text. Every string of the record passes through `printable`
// here.

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include "exceptions/report/text.h"
#include "exceptions/wording/loss_text.h"
#include "torchblame/report.h"

namespace torchblame {
namespace {

using detail::display_width;
using detail::printable;

constexpr std::size_t kMaxSourceBytes = 160;
constexpr std::size_t kBytesBeforeCarets = 40;
constexpr std::size_t kMaxCallers = 6;
constexpr std::size_t kCallersWidth = 86;
constexpr std::size_t kWideLine = 110;

constexpr std::string_view kBold = "1";
constexpr std::string_view kDim = "2";
constexpr std::string_view kRed = "1;31";
constexpr std::string_view kGreen = "1;32";
constexpr std::string_view kBlue = "1;34";

std::string_view without_outer_functions(std::string_view name) {
  constexpr std::string_view kLocals = "<locals>.";
  const auto at = name.rfind(kLocals);
  return at == std::string_view::npos ? name : name.substr(at + kLocals.size());
}

std::string join_wrapped(const std::vector<std::string>& calls) {
  std::string text;
  std::size_t width = 0;
  for (const std::string& call : calls) {
    const bool wraps = width > 0 && width + call.size() > kCallersWidth;
    if (width > 0) text += wraps ? "\n    > " : " > ";
    text += call;
    width = (wraps ? 0 : width) + call.size() + 3;
  }
  return text;
}

// A part of a line that is short enough to read, and that holds the start of its expression.
std::pair<std::size_t, std::size_t> window_in(std::string_view line, std::size_t indent,
                                              std::size_t column) {
  const auto at_character = [&](std::size_t offset) {
    while (offset > indent && offset < line.size() &&
           (static_cast<unsigned char>(line[offset]) & 0xc0) == 0x80)
      --offset;
    return offset;
  };
  if (line.size() - indent <= kMaxSourceBytes) return {indent, line.size()};
  const std::size_t first = at_character(
      column < indent + (2 * kBytesBeforeCarets) ? indent : column - kBytesBeforeCarets);
  return {first, at_character(std::min(first + kMaxSourceBytes, line.size()))};
}

bool ends_lower(std::string_view one, std::string_view other) {
  return std::lexicographical_compare(one.rbegin(), one.rend(), other.rbegin(), other.rend());
}

std::size_t shared_tail(std::string_view one, std::string_view other) {
  return static_cast<std::size_t>(
      std::mismatch(one.rbegin(), one.rend(), other.rbegin(), other.rend()).first - one.rbegin());
}

// One entry of `called from`.
struct Caller {
  std::string text;
  int times = 1;
  int worth = 0;
  bool is_shown = true;
};

// A decorator's wrapper tells least, and the program's own line most.
int worth_of(const Frame& frame) {
  const std::string_view name =
      std::string_view(frame.function).substr(frame.function.rfind('.') + 1);
  const bool is_package = detail::path_in_package(frame.file).has_value();
  if (detail::contains_any(name, {"wrap", "decorat"}) || name == "inner" ||
      (is_package && (name == "__call__" || detail::contains(frame.function, "<locals>"))))
    return 0;
  return is_package ? 1 : 2;
}

// Among equals, those in the middle go first.
void hide_surplus(std::vector<Caller>& callers) {
  std::vector<std::size_t> order(callers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t i) {
    return std::pair(-callers[i].worth, std::min(2 * i, callers.size() - 1 - i));
  });
  for (std::size_t rank = kMaxCallers; rank < order.size(); ++rank)
    callers[order[rank]].is_shown = false;
}

class Renderer {
 public:
  Renderer(const Report& report, bool colour) : report_(report), colour_(colour) {
    if (report.blame.file) files_.emplace_back(*report.blame.file);
    for (const Place& place : report.related) {
      if (place.file) files_.emplace_back(*place.file);
    }
    for (const Frame& frame : report.blame.stack) files_.emplace_back(frame.file);
    std::ranges::sort(files_, ends_lower);
    files_.erase(std::unique(files_.begin(), files_.end()), files_.end());
  }

  std::string text() const {
    std::string text = paint(kBold, printable(report_.message));
    for (const std::string& section : {blamed_line(), related_lines(), closing_lines()}) {
      if (!section.empty()) text += "\n" + section;
    }
    return text;
  }

 private:
  static std::string row(std::string_view text) { return fmt::format("\n  {}", text); }

  std::string paint(std::string_view style, std::string_view text) const {
    return colour_ ? fmt::format("\x1b[{}m{}\x1b[0m", style, text) : std::string(text);
  }

  // A package's file from its top folder; any other, the shortest tail that no other file shares.
  std::string_view short_path(std::string_view path) const {
    if (const auto inside = detail::path_in_package(path)) return *inside;
    // In the order of `files_`, the longest tail is shared with a neighbour.
    const auto own = std::ranges::lower_bound(files_, path, ends_lower);
    std::size_t shared = own == files_.begin() ? 0 : shared_tail(path, own[-1]);
    if (files_.end() - own > 1) shared = std::max(shared, shared_tail(path, own[1]));
    constexpr std::string_view kPackage = "/__init__.py";
    if (path.ends_with(kPackage)) shared = std::max(shared, kPackage.size());
    const auto slash = path.substr(0, path.size() - shared).rfind('/');
    return slash == std::string_view::npos || slash == 0 ? path : path.substr(slash + 1);
  }

  std::string location(std::string_view file, int line) const {
    const std::string path = printable(short_path(file));
    return line > 0 ? fmt::format("{}:{}", path, line) : path;
  }

  std::string location(const Place& place) const {
    return place.file ? location(*place.file, place.line.value_or(0)) : "(no line)";
  }

  static std::string enclosing(const Place& place) {
    const std::string function = printable(without_outer_functions(place.function.value_or("")));
    const bool in_function = !function.empty() && function != "<module>";
    if (place.module && !place.module->empty()) {
      return " in " + printable(detail::module_text(*place.module)) +
             (in_function ? " (" + function + ")" : "");
    }
    return in_function ? " in " + function : "";
  }

  std::string snippet(const Place& place, std::string_view label, std::string_view style) const {
    if (!place.source || !place.line) return label.empty() ? "" : row("   " + printable(label));
    std::string_view source = *place.source;
    const std::size_t margin = std::min(source.find_first_not_of(" \t"), source.size());
    const auto column = static_cast<std::size_t>(std::max(place.column.value_or(0), 0));
    const auto [first, last] = window_in(source, margin, std::min(column, source.size()));
    const std::size_t indent = first;
    const std::string lead = first > margin ? "... " : "";
    source = source.substr(0, last);
    const auto within = [&](std::optional<int> offset, std::size_t otherwise) {
      return offset && *offset >= 0
                 ? std::clamp(static_cast<std::size_t>(*offset), indent, source.size())
                 : otherwise;
    };
    const std::size_t begin = within(place.column, indent);
    const std::size_t end = std::max(begin, within(place.end_column, source.size()));
    const std::size_t gap =
        lead.size() + display_width(printable(source.substr(indent, begin - indent)));
    const std::size_t span = display_width(printable(source.substr(begin, end - begin)));

    const std::string number = std::to_string(*place.line);
    const std::string gutter = paint(kBlue, std::string(number.size(), ' ') + " |") + " ";
    std::string text =
        row(paint(kBlue, number + " |") + " " + lead + printable(source.substr(indent)));
    if (source.size() < place.source->size()) text += " ...";
    const std::string carets(std::max<std::size_t>(span, 1), style == kRed ? '^' : '-');
    text += row(gutter + std::string(gap, ' ') + paint(style, carets));
    if (label.empty()) return text;
    const std::string shown = paint(style, printable(label));
    return text + (gap + span + label.size() > kWideLine ? row(gutter + shown) : " " + shown);
  }

  std::string blamed_line() const {
    const Blame& blame = report_.blame;
    std::string text;
    if (blame.file) {
      text = row(paint(kBold, location(blame) + enclosing(blame)));
    } else if (blame.module && !blame.module->empty()) {
      text = row(paint(kBold, "in " + printable(*blame.module)));
    }
    text += snippet(blame, blame.label, kRed);
    for (const std::string& fact : report_.facts) text += row("   " + printable(fact));
    return text;
  }

  std::string related_lines() const {
    std::size_t width = 0;
    for (const Place& place : report_.related) {
      const std::size_t own = display_width(location(place));
      if (own <= kWideLine) width = std::max(width, own);  // A longer one is not lined up.
    }
    std::string text;
    for (const Place& place : report_.related) {
      if (place.source) {
        text += row(location(place) + enclosing(place)) + snippet(place, place.label, kBlue);
      } else if (!place.label.empty()) {
        text += row(fmt::format("{:{}}   {}", location(place), width, printable(place.label)));
      }
    }
    return text;
  }

  std::string callers() const {
    const Blame& blame = report_.blame;
    std::vector<Caller> calls;
    for (std::size_t i = 0; i + 1 < blame.stack.size(); ++i) {
      const Frame& frame = blame.stack[i];
      std::string call = location(frame.file, frame.line);
      if (frame.function != "<module>")
        call += " " + printable(without_outer_functions(frame.function));
      if (!calls.empty() && calls.back().text == call) {
        ++calls.back().times;
      } else {
        calls.push_back({.text = std::move(call), .worth = worth_of(frame)});
      }
    }
    if (calls.empty()) return {};
    std::vector<std::string> shown;
    hide_surplus(calls);
    for (auto call = calls.begin(); call != calls.end();) {
      const auto next = std::ranges::find_if(call, calls.end(), &Caller::is_shown);
      if (next != call) shown.push_back(fmt::format("({} more)", next - call));
      if (next == calls.end()) break;
      shown.push_back(next->times > 1 ? fmt::format("{} (x{})", next->text, next->times)
                                      : next->text);
      call = next + 1;
    }
    std::string text = "called from " + join_wrapped(shown);
    if (blame.hidden_frames > 0) {
      text += fmt::format("   ({} hidden)", detail::counted(blame.hidden_frames, "torch frame"));
    }
    return row(paint(kDim, text));
  }

  std::string closing_lines() const {
    std::string text = callers();
    // The first stored reports have no trend. An error has none if its losses do not bear on it.
    const bool is_error =
        detail::is_one_of(report_.kind, {"exception", "backward_error", "death", "hang"});
    const std::string trend = report_.trend.empty() && !is_error
                                  ? detail::stored_trend_text(report_.losses)
                                  : printable(report_.trend);
    if (!trend.empty()) {
      text += row(fmt::format("loss {} {}", detail::sparkline(report_.losses), trend));
    }
    for (const std::string& note : report_.notes) text += row(printable(note));
    for (const std::string& help : report_.help) {
      text += row(paint(kGreen, "help:") + " " + printable(help));
    }
    return text;
  }

  const Report& report_;
  bool colour_;
  std::vector<std::string_view> files_;
};

}  // namespace

std::string to_string(const Report& report, bool colour) {
  return Renderer(report, colour).text();
}

}  // namespace torchblame
