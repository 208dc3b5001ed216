#include "common/device.h"
#include "common/preparation.h"

namespace gridkit {
namespace {

// Enough for the offsets and the mirror of a 5x5x5 window. Longer lists take more launches.
constexpr int kNumbers = 512;

struct Job {
  Preparation::Fill fills[Preparation::kFills];
  int32_t* room;
  int count;
  int32_t numbers[kNumbers];
};

__global__ void prepare_kernel(const Job job) {
  for (int64_t at = first_item(); at < job.count; at += item_step()) job.room[at] = job.numbers[at];
#pragma unroll
  for (int number = 0; number < Preparation::kFills; ++number) {
    const Preparation::Fill fill = job.fills[number];
    for (int64_t at = first_item(); at < fill.count; at += item_step()) {
      fill.words[at] = fill.counts_up ? int32_t(at) : -1;
    }
  }
}

}  // namespace

void Preparation::run(const Context& context, int32_t* room, Ints first, Ints second) const {
  require(fills_.size() <= kFills, "fewer arrays to prepare");
  const size_t total = first.size() + second.size();
  for (size_t done = 0; done == 0 || done < total; done += kNumbers) {
    Job job{};
    job.room = room + done, job.count = int(smaller<size_t>(kNumbers, total - done));
    for (size_t at = done; at < done + job.count; ++at) {
      job.numbers[at - done] = at < first.size() ? first[at] : second[at - first.size()];
    }
    int64_t most = job.count;
    for (size_t number = 0; done == 0 && number < fills_.size(); ++number) {
      job.fills[number] = fills_[number];
      most = larger(most, fills_[number].count);
    }
    launch_over(context, ceil_div(most, 4), prepare_kernel, job);
  }
}

}  // namespace gridkit
