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

// A scan stores its ticket in the word of each thing that it finds, so no slot is ever cleared.
enum Finding : unsigned char {
  kFoundNaN,
  kFoundPosInf,
  kFoundNegInf,
  kFoundHuge,
  kFindings
};  // NOLINT(*-enum-class)

struct ScanSlot {
  Word found[kFindings];
  Word has_run;     // Only a gated scan and a sample write this.
  Word first_bits;  // This is the element of an alarming scan of one, or the peak of a sample.
};

// See `Encoding` in anomaly/tensors/scan.h.
struct Format {
  Word mask;
  Word flip;
  Word threshold;
  Word huge;
  // Eight bytes need a closer look only if `((bytes & quick_mask) + quick_add) & quick_top`.
  Word quick_mask;
  Word quick_add;
  Word quick_top;
  int width;
  bool has_inf;
};

// Where the scans of one launch report. Scan number `i` has the ticket `ticket + i * step`.
struct ScanTarget {
  ScanSlot* slots;  // In host pages.
  ScanSlot* seen;   // In device memory, so that one thread of many writes to the host. May be null.
  Word* host_alarm;  // This is null unless the scans are alarming.
  Word* alarm;       // The latest alarming ticket that has found a non-finite value.
  Word ticket;
  Word gate;  // If it is not 0, nothing is scanned while `alarm` is lower.
  int step;
  bool only_samples;
};

// A sample is a few pieces of a large tensor, since reading all of it would cost too much.
constexpr Index kWholeSampleBytes = 1024;
constexpr Index kSamplePieces = 4;
constexpr Index kSamplePieceBytes = 128;

// Values that lie side by side.
struct ScanJob {
  const char* data;
  Word bytes_and_format;  // The low byte is an index into `formats`.
};

constexpr int kMaxFormats = 3;
constexpr int kPacketBytes = 16;
constexpr int kPacketsPerThread = 4;
constexpr int kScanThreads = 256;  // A block of the dense scans has this many.

template <int Jobs>
struct ScanArgs {
  static constexpr int kMaxJobs = Jobs;
  ScanTarget target;
  int count;
  Format formats[kMaxFormats];
  ScanJob jobs[Jobs];
};

// A launch copies all of its argument, which may have 4 KiB.
using FewScanArgs = ScanArgs<8>;
using ManyScanArgs = ScanArgs<232>;
static_assert(sizeof(ManyScanArgs) <= 4096);

struct StridedScanArgs {
  ScanTarget target;
  Format format;
  Shape shape;
  View view;
};

}  // namespace torchblame::abi
// NOLINTEND(modernize-avoid-c-arrays)

#endif
