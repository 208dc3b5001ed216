// What torch's CUDA kernels refuse, and which of them wait for the GPU. The lists of names follow
// torch's documentation and sources, and are not complete.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

#include <string_view>

#include "timeline.h"

namespace simulated {

using at::Tensor;

// One call of one of torch's operators.
struct Call {
  const c10::FunctionSchema& schema;
  c10::ArrayRef<c10::IValue> arguments;

  bool is(std::initializer_list<std::string_view> names) const {
    const auto name = std::string_view(schema.name()).substr(strlen("aten::"));
    return std::find(names.begin(), names.end(), name) != names.end();
  }

  const c10::IValue& argument(std::string_view name) const {
    return arguments[schema.argumentIndexWithName(name).value()];
  }

  bool writes(size_t position) const {
    const c10::AliasInfo* alias = schema.arguments()[position].alias_info();
    return alias != nullptr && alias->isWrite();
  }

  bool indexes() const { return is({"index", "_index_put_impl_"}); }
};

inline std::vector<Tensor> tensors_in(const c10::IValue& value) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? std::vector{value.toTensor()} : std::vector<Tensor>{};
  }
  std::vector<Tensor> found;
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      for (Tensor& tensor : tensors_in(item)) found.push_back(std::move(tensor));
    }
  }
  return found;
}

// A strict operator refuses even a CPU tensor without axes, which the others take as a number.
inline bool may_stay_on_cpu(const Call& call, size_t position, const Tensor& tensor, bool strict) {
  if (call.indexes() && call.schema.arguments()[position].name() == "indices") return true;
  if (tensor.dim() > 0 || call.writes(position)) return false;
  return !strict || tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

// The GPU that the call runs on. Only a copy may mix devices.
inline Device device_of(const Call& call, bool strict) {
  std::vector<Device> gpus, others;
  for (size_t position = 0; position < call.arguments.size(); ++position) {
    const c10::IValue& value = call.arguments[position];
    if (value.isDevice() && value.toDevice().is_cuda()) {
      gpus.push_back(gpu(value.toDevice().index()));
    }
    for (const Tensor& tensor : tensors_in(value)) {
      if (tensor.is_cuda()) {
        gpus.push_back(tensor.device());
      } else if (!may_stay_on_cpu(call, position, tensor, strict)) {
        others.push_back(tensor.device());
      }
    }
  }
  const Device device = gpus.empty() ? current_gpu() : gpus.front();
  if (call.is({"copy_"})) return device;
  others.insert(others.end(), gpus.begin(), gpus.end());
  for (const Device other : others) {
    TORCH_CHECK(other == device, "Expected all tensors to be on the same device, but found at ",
                "least two devices, ", device, " and ", other, "! (", call.schema.name(), ")");
  }
  return device;
}

inline void refuse_what_cuda_lacks(const Call& call, Stream stream) {
  if (call.is({"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"})) {
    const auto dtype = call.arguments[0].toTensor().scalar_type();
    TORCH_CHECK_NOT_IMPLEMENTED(!c10::isIntegralType(dtype, true), "\"", call.schema.name(),
                                "\" not implemented for '", dtype, "' on CUDA");
  }
  if (call.is({"grid_sampler_2d_backward", "grid_sampler_3d_backward", "avg_pool3d_backward",
               "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward",
               "nll_loss2d_forward", "put_"})) {
    at::globalContext().alertNotDeterministic(call.schema.name());
  }
  if (call.is({"copy_"}) && Timeline::get().is_capturing(stream)) {
    for (const Tensor& tensor : {call.arguments[0].toTensor(), call.arguments[1].toTensor()}) {
      TORCH_CHECK(tensor.is_cuda() || tensor.numel() == 0 || is_pinned(tensor.storage().data()),
                  "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the ",
                  "CPU tensor is pinned.");
    }
  }
}

inline bool indexing_waits(const Call& call) {
  const std::vector<Tensor> indices = tensors_in(call.argument("indices"));
  bool masks = false;
  for (const Tensor& index : indices) {
    if (index.is_cpu()) return true;
    masks |= index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
  }
  if (call.is({"index"})) return masks;
  // One number from the host under one mask becomes masked_fill_. Otherwise it is copied over.
  const bool number = call.argument("values").toTensor().is_cpu();
  const bool fills = number && masks && indices.size() == 1;
  return fills ? call.argument("accumulate").toBool() : masks || number;
}

inline bool waits_for_the_gpu(const Call& call) {
  if (call.is({"copy_"})) {
    const Tensor &to = call.arguments[0].toTensor(), &from = call.arguments[1].toTensor();
    const bool crosses = to.is_cpu() || from.is_cpu();
    return crosses && to.numel() > 0 && !call.argument("non_blocking").toBool();
  }
  if (call.indexes()) return indexing_waits(call);
  if (call.is({"repeat_interleave"})) return call.argument("output_size").isNone();
  return call.is({"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique",
                  "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"});
}

}  // namespace simulated
