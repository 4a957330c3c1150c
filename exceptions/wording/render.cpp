// Lays the sentences of a report out as text. Every string of the record passes through `printable`
// here.

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "exceptions/text.h"
#include "exceptions/wording/loss_text.h"
#include "torchblame/report.h"

namespace torchblame {
namespace {

using detail::display_width;
using detail::printable;

constexpr std::size_t kMaxSourceBytes = 400;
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

class Renderer {
 public:
  Renderer(const Report& report, bool colour) : report_(report), colour_(colour) {
    if (report.blame.file) files_.emplace_back(*report.blame.file);
    for (const Place& place : report.related) {
      if (place.file) files_.emplace_back(*place.file);
    }
    for (const Frame& frame : report.blame.stack) files_.emplace_back(frame.file);
    std::ranges::sort(files_);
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
    for (auto slash = path.rfind('/'); slash != std::string_view::npos && slash > 0;
         slash = path.rfind('/', slash - 1)) {
      const auto shares_tail = [&](std::string_view other) {
        return other != path && other.ends_with(path.substr(slash));
      };
      if (std::ranges::none_of(files_, shares_tail)) return path.substr(slash + 1);
    }
    return path;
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
      return " in " + printable(*place.module) + (in_function ? " (" + function + ")" : "");
    }
    return in_function ? " in " + function : "";
  }

  std::string snippet(const Place& place, std::string_view label, std::string_view style) const {
    if (!place.source || !place.line) return label.empty() ? "" : row("   " + printable(label));
    const std::string_view source = std::string_view(*place.source).substr(0, kMaxSourceBytes);
    const std::size_t indent = std::min(source.find_first_not_of(" \t"), source.size());
    const auto within = [&](std::optional<int> column, std::size_t otherwise) {
      return column && *column >= 0
                 ? std::clamp(static_cast<std::size_t>(*column), indent, source.size())
                 : otherwise;
    };
    const std::size_t begin = within(place.column, indent);
    const std::size_t end = std::max(begin, within(place.end_column, source.size()));
    const std::size_t gap = display_width(printable(source.substr(indent, begin - indent)));
    const std::size_t span = display_width(printable(source.substr(begin, end - begin)));

    const std::string number = std::to_string(*place.line);
    const std::string gutter = paint(kBlue, std::string(number.size(), ' ') + " |") + " ";
    std::string text = row(paint(kBlue, number + " |") + " " + printable(source.substr(indent)));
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
      width = std::max(width, display_width(location(place)));
    }
    std::string text;
    for (const Place& place : report_.related) {
      if (place.source) {
        text += row(location(place) + enclosing(place)) + snippet(place, place.label, kBlue);
      } else {
        text += row(fmt::format("{:{}}   {}", location(place), width, printable(place.label)));
      }
    }
    return text;
  }

  std::string callers() const {
    const Blame& blame = report_.blame;
    std::vector<std::pair<std::string, int>> calls;  // With how often each repeats.
    for (std::size_t i = 0; i + 1 < blame.stack.size(); ++i) {
      const Frame& frame = blame.stack[i];
      std::string call = location(frame.file, frame.line);
      if (frame.function != "<module>")
        call += " " + printable(without_outer_functions(frame.function));
      if (!calls.empty() && calls.back().first == call) {
        ++calls.back().second;
      } else {
        calls.emplace_back(std::move(call), 1);
      }
    }
    if (calls.empty()) return {};
    std::vector<std::string> shown;
    for (std::size_t i = 0; i < calls.size(); ++i) {
      const auto& [call, times] = calls[i];
      if (i < 2 || i + kMaxCallers - 2 >= calls.size()) {
        shown.push_back(times > 1 ? fmt::format("{} (x{})", call, times) : call);
      } else if (i == 2) {
        shown.push_back(fmt::format("({} more)", calls.size() - kMaxCallers));
      }
    }
    std::string text = "called from " + join_wrapped(shown);
    if (blame.hidden_frames > 0) {
      text += fmt::format("   ({} hidden)", detail::counted(blame.hidden_frames, "torch frame"));
    }
    return row(paint(kDim, text));
  }

  std::string closing_lines() const {
    std::string text = callers();
    if (const std::string trend = detail::trend_text(report_.losses); !trend.empty()) {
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
