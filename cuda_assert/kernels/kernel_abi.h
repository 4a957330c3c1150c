// What the host and the kernels share. NVRTC compiles this too, so it includes nothing.

#ifndef TORCHBLAME_KERNEL_ABI_H
#define TORCHBLAME_KERNEL_ABI_H

// NOLINTBEGIN(modernize-avoid-c-arrays)
namespace torchblame::abi {

using Index = long long;
using Word = unsigned long long;

constexpr int kMaxRank = 10;
constexpr int kMaxOperands = 8;
constexpr int kMaxScalars = 16;
constexpr int kRingLength = 64;
constexpr int kMaxLanes = 4096;

struct Shape {
  Index numel;
  Index rank;
  Index sizes[kMaxRank];
};

struct View {
  const char* data;
  Index width;
  Index strides[kMaxRank];  // In bytes.
};

// Failures that are fatal have rings of their own, so that no flood of warnings can crowd them out.
enum Ring : unsigned char { kOrdinary, kTrap, kBadIndex, kRingCount };  // NOLINT(*-enum-class)

struct Record {
  Word ready;  // Its number in the ring plus one, written last.
  Word id;
  Word count;
  Word first;
  Word values[kMaxOperands];  // The operands' bits at `first`.
};

// A lane is one stream, or one check in a captured graph. Its kernels never overlap.
struct LaneReport {
  Word finished;       // The id of its latest check.
  Word dropped[2];     // Failures that found the ring full: those that raise, those that warn.
  Word dropped_id[2];  // The latest of each.
};

// In host pages, which outlive a dead context. The device writes only single aligned words here.
struct Mailbox {
  Word consumed[kRingCount];  // Written by the host.
  Record rings[kRingCount][kRingLength];
  LaneReport lanes[kMaxLanes];
};

struct LaneCounters {
  Word arrived;
  Word count;
  Word last_from_end;  // numel - first, so that 0 means none.
  Word dropped[2];
};

// In device memory, where atomics work on every card.
struct Counters {
  Word claimed[kRingCount];
  LaneCounters lanes[kMaxLanes];
};

struct Launch {
  Mailbox* mailbox;
  Counters* counters;
  Word id;
  int lane;
  Ring ring;
  bool only_warns;
};

union Scalar {
  double real;
  Index integer;
};

template <int Operands, int Scalars>
struct CheckArgs {
  Launch launch;
  Shape shape;
  View operands[Operands];
  Scalar scalars[Scalars];
};

using ConditionArgs = CheckArgs<1, 4>;
using PredicateArgs = CheckArgs<kMaxOperands, kMaxScalars>;

struct ScanSlot {
  Word counts[3];  // NaN, +inf, -inf.
  Word first_bits;
};

struct ScanArgs {
  ScanSlot* slot;
  Word mask;
  Word flip;
  Word threshold;
  bool has_inf;
  bool reads_value;
  Shape shape;
  View view;
};

struct PublishArgs {
  ScanSlot* table;
  ScanSlot* host_table;
  Index count;
};

}  // namespace torchblame::abi
// NOLINTEND(modernize-avoid-c-arrays)

#endif
