// What was queued on each stream, who has waited for it, and which streams are being captured.
//
// All work finishes at once, so a missing wait cannot give a wrong value here. It shows in these
// books instead: each stream knows how far into every other stream it has waited.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "graph.h"

namespace simulated {

// For each stream, a number of pieces of work from its start.
using Clock = std::unordered_map<Stream, int64_t>;

struct Event {
  Clock reached;
  Stream stream;
  bool captured;
};

class Timeline {
 public:
  // The values of torch.cuda.set_sync_debug_mode.
  enum DebugMode { kAllow, kWarn, kRaise };

  std::atomic<int> debug_mode{kAllow};
  std::atomic<int64_t> waits{0}, operators{0};

  static Timeline& get() {
    static auto* timeline = new Timeline;
    return *timeline;
  }

  // Notes one piece of work. Returns the graph that has to record it, if there is one.
  Graph* queue(Stream stream) {
    const std::lock_guard lock(mutex_);
    if (captured_.count(stream)) return graph_;
    ++clocks_[stream][stream];
    return nullptr;
  }

  Event record(Stream stream) {
    const std::lock_guard lock(mutex_);
    return {clocks_[stream], stream, is_capturing(stream)};
  }

  void stream_waits(Stream stream, const Event& event) {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(event.captured || !is_capturing(stream),
                "CUDA error: dependency created on uncaptured work in another stream (simulated)");
    if (event.captured && graph_ != nullptr) captured_.insert(stream);
    advance(clocks_[stream], event.reached);
  }

  // The host learns that this work is done, without waiting for it.
  void host_sees(const Clock& reached, const std::string& cause) {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(graph_ == nullptr, "CUDA error: operation not permitted when stream is capturing (",
                cause, ", simulated)");
    advance(host_, reached);
  }

  void host_waits(const Clock& reached, const std::string& cause) {
    ++waits;
    host_sees(reached, cause);
    TORCH_CHECK(debug_mode != kRaise, "called a synchronizing CUDA operation (", cause, ")");
    if (debug_mode == kWarn) TORCH_WARN("called a synchronizing CUDA operation (", cause, ")");
  }

  Clock all_work_on(Device device) {
    const std::lock_guard lock(mutex_);
    Clock all;
    for (const auto& [stream, clock] : clocks_) {
      if (stream.device() == device) advance(all, clock);
    }
    return all;
  }

  // How much of `other` is certain to be done before the next work on `stream` starts.
  int64_t awaited(Stream stream, Stream other) {
    const std::lock_guard lock(mutex_);
    return std::max(clocks_[stream][other], host_[other]);
  }

  void begin_capture(Graph* graph, Stream stream) {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(stream.id() != 0, "CUDA graphs must be captured on a non-default stream.");
    TORCH_CHECK(graph_ == nullptr, "The simulated GPU captures one graph at a time.");
    graph->begin();
    graph_ = graph;
    captured_ = {stream};
  }

  void end_capture() {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(graph_ != nullptr, "No graph is being captured.");
    std::exchange(graph_, nullptr)->end();
    captured_.clear();
  }

  bool is_capturing(Stream stream) {
    const std::lock_guard lock(mutex_);
    return captured_.count(stream) > 0;
  }

 private:
  static void advance(Clock& clock, const Clock& reached) {
    for (const auto& [stream, count] : reached) clock[stream] = std::max(clock[stream], count);
  }

  std::recursive_mutex mutex_;
  std::unordered_map<Stream, Clock> clocks_;
  Clock host_;
  Graph* graph_ = nullptr;
  std::unordered_set<Stream> captured_;
};

}  // namespace simulated
