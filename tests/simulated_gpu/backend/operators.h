// The one kernel that stands for all of torch's CUDA kernels. It applies CUDA's rules, and then
// lets the CPU kernel do the work.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include "aliases.h"
#include "interfaces.h"

namespace simulated {

using torch::jit::Stack;

inline void call_cpu_kernel(const c10::OperatorHandle& op, Stack& stack) {
  // Autograd, autocast and Python's modes have seen this call, and must not see its parts.
  const c10::impl::ExcludeDispatchKeyGuard below(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
      c10::python_ks);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

inline at::Generator host_generator(const c10::IValue& given, Device device) {
  const at::Generator generator =
      given.isNone() ? Hooks().getDefaultGenerator(device.index()) : given.toGenerator();
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but ",
              "found '", generator.device(), "'");
  return generator.get<Generator>()->host;
}

inline Stack cpu_arguments(const Call& call, Device device, Aliases& aliases) {
  Stack stack;
  for (size_t position = 0; position < call.arguments.size(); ++position) {
    const c10::IValue& value = call.arguments[position];
    if (value.isDevice()) {
      stack.emplace_back(Device(c10::kCPU));
    } else if (call.schema.arguments()[position].name() == "generator") {
      stack.emplace_back(host_generator(value, device));
    } else {
      stack.push_back(with_tensors(value, [&](const Tensor& t) { return aliases.on_cpu(t); }));
    }
  }
  return stack;
}

inline Stack compute(const c10::OperatorHandle& op, const Call& call, Device device) {
  Aliases aliases(device);
  Stack stack = cpu_arguments(call, device, aliases);
  call_cpu_kernel(op, stack);
  aliases.follow_changes();
  for (c10::IValue& result : stack) {
    result = with_tensors(result, [&](const Tensor& t) { return aliases.on_gpu(t); });
  }
  return stack;
}

// On a replay, the new results go to the addresses of the captured ones.
inline void add_to_graph(Graph& graph, const c10::OperatorHandle& op, const Stack& arguments,
                         const Stack& results, Device device) {
  graph.add([=] {
    const Stack fresh = compute(op, Call{op.schema(), arguments}, device);
    for (size_t position = 0; position < results.size(); ++position) {
      const std::vector<Tensor> to = tensors_in(results[position]);
      const std::vector<Tensor> from = tensors_in(fresh[position]);
      for (size_t n = 0; n < to.size(); ++n) {
        const c10::Storage &target = to[n].storage(), &source = from[n].storage();
        if (source.nbytes() > 0) memmove(target.mutable_data(), source.data(), source.nbytes());
      }
    }
  });
}

// These never touch the elements, so their CPU kernels take tensors of any device.
inline bool changes_only_the_layout(const Call& call) {
  const auto& results = call.schema.returns();
  const bool views =
      !results.empty() && results[0].alias_info() != nullptr && !results[0].alias_info()->isWrite();
  const bool sets_storage = call.is({"set_"}) && call.arguments.size() > 1;
  return views || sets_storage || call.is({"resize_", "is_set_to"});
}

inline Stack run_on_stream(const c10::OperatorHandle& op, const Stack& arguments, Stream stream) {
  const Call call{op.schema(), arguments};
  Timeline& timeline = Timeline::get();
  refuse_what_cuda_lacks(call, stream);
  Graph* graph = timeline.queue(stream);
  ++timeline.operators;
  if (waits_for_the_gpu(call)) {
    timeline.host_waits(timeline.record(stream).reached, call.schema.name());
  }
  if (graph == nullptr) return compute(op, call, stream.device());

  for (size_t position = 0; position < arguments.size(); ++position) {
    if (!call.writes(position)) continue;
    for (const Tensor& tensor : tensors_in(arguments[position])) {
      graph->before_write(tensor.storage());
    }
  }
  const Stack results = compute(op, call, stream.device());
  add_to_graph(*graph, op, arguments, results, stream.device());
  return results;
}

template <bool Strict>
void cuda_kernel(const c10::OperatorHandle& op, Stack* stack) {
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const Call call{op.schema(), arguments};
  const Device device = device_of(call, Strict);
  const c10::DeviceGuard guard(device);
  Stack results;
  if (call.is({"record_stream"})) {
    keep_for(arguments[0].toTensor().storage().data(), arguments[1].toStream());
  } else if (changes_only_the_layout(call)) {
    results = arguments;
    call_cpu_kernel(op, results);
  } else if (call.is({"empty", "empty_strided"})) {
    results = compute(op, call, device);
    const c10::Storage& storage = results[0].toTensor().storage();
    poison(storage.mutable_data(), storage.nbytes());
  } else {
    results = run_on_stream(op, arguments, current_stream(device));
  }
  stack->insert(stack->end(), results.begin(), results.end());
}

}  // namespace simulated
